"""The result of a send, as returned to the caller."""

from typing import Literal

from ..failure import Failure
from ..receipt import Receipt
from ..value import Value
from .state import Outbound

type Outcome = Literal["sent", "suppressed", "partial_failed", "failed", "queued", "unknown"]


class SendResult(Value, frozen=True, omit_defaults=False):
    """The outcome of a send, an edit, a delete or a reaction, at the time that the call returned."""

    status: Outcome
    id: str
    receipt: Receipt | None = None
    failure: Failure | None = None
    durable: bool = True
    """False if the message was sent directly, with no record in the ledger."""
    superseded: bool = False
    """A handler retry produced different content for this reply. This is the result of the recorded one."""


def build_send_result(state: Outbound, *, durable: bool = True) -> SendResult:
    return SendResult(_get_outcome(state), state.id, state.receipt, state.failure, durable)


def is_finished(state: Outbound) -> bool:
    """Return whether no further attempt is made without an operator command."""
    return state.job.is_held or state.status in ("sent", "failed", "cancelled")


def is_posted_or_finished(state: Outbound) -> bool:
    return state.status == "committing" or is_finished(state)


def _get_outcome(state: Outbound) -> Outcome:
    if state.status in ("sent", "committing"):
        return "partial_failed" if state.skipped else "sent"
    if state.unknown_outcome is not None:
        return "unknown"
    if state.status in ("pending", "sending"):
        return "queued"
    if state.is_suppressed:
        return "suppressed"
    if state.may_have_lost_post:
        return "unknown"
    if state.parts:
        return "sent" if state.is_complete and not state.skipped else "partial_failed"
    return "failed"
