"""QA channels with short retry delays, and an adjustable clock."""

import asyncio
from unittest.mock import AsyncMock

from sendledger import Failure
from sendledger.adapters import Verdict
from sendledger.adapters.qa import QA
from sendledger.domain.inbound.incoming import Incoming
from sendledger.domain.outbound.delivery_reports import Report
from sendledger.messages.admin.console import ConsoleState
from sendledger.messages.client import get_engine
from sendledger.messages.construction import create_instance
from sendledger.store.runtime import Runtime

FAST_RETRY = {"backoff": 0.01, "max_backoff": 0.05, "settle": 0.05}
NO_RECONCILE = {"reconcile": False}
"""A channel with neither idempotency keys nor reconciliation, like IRC."""
IDEMPOTENT = {"reconcile": False, "idempotency_window": float("inf")}

PARTS = ["first part", "second part", "third part"]
MULTIPART_TEXT = "\n\n".join(PARTS)
SMALL_TEXT_LIMIT = {"text_limit": 12, "caption_limit": 0}
"""A channel on which `MULTIPART_TEXT` is sent as `PARTS`."""


def create_qa(path=None, **settings):
    return QA(path, **FAST_RETRY | settings)


def create_rejection(kind, **details):
    return Failure(kind, f"refused as {kind}", not_posted=True, **details)


def revoke_credentials(platform, failure=None):
    """Reject every send and probe, until `platform.clear_faults()`."""
    for method in ("send", "probe"):
        platform.fail(failure or create_rejection("auth"), method=method, times=float("inf"))


def defer_reconciliation(messages):
    """Make the lookups of `messages` inconclusive, so that a later engine decides its unknown outcomes."""
    for adapter in messages.channels.values():
        adapter.reconcile = AsyncMock(return_value=Verdict("unresolved"))
    return messages


def list_calls(channel, method="send"):
    """Return the chat id of each call of `method` that the platform received."""
    return [chat for called_method, chat in channel.platform.calls if called_method == method]


def create_console_state(messages):
    return create_instance(ConsoleState, get_engine(messages))


async def get_event_types(messages, id):
    return [entry.type for entry in await messages.state.history(id)]


class BlockingAdapter(QA):
    """Blocks a send of `text` until `proceed` is set: before it is posted, or after that if `posted` is true."""

    def __init__(self, text, *, posted=False, **settings):
        super().__init__(**FAST_RETRY | settings)
        self.blocked, self.proceed = asyncio.Event(), asyncio.Event()
        self._text, self._posted = text, posted

    async def send(self, call):
        receipt = await super().send(call) if self._posted else None
        if call.unit.text == self._text:
            self.blocked.set()
            await self.proceed.wait()
        return receipt or await super().send(call)


class Clock(Runtime):
    """A clock with an initial offset in seconds. Adjusting it does not affect timers that are already scheduled."""

    def __init__(self, offset_seconds=0.0):
        self._elapsed_seconds, self._step_seconds = offset_seconds, 0.0

    def advance(self, seconds):
        self._elapsed_seconds += seconds

    def jump(self, seconds):
        """Step the wall clock without changing the monotonic clock."""
        self._step_seconds += seconds

    def now(self):
        return super().now() + self._elapsed_seconds + self._step_seconds

    def read_monotonic(self):
        return super().read_monotonic() + self._elapsed_seconds


class OtherMachineClock(Clock):
    def get_boot_id(self):
        return "other"


async def report_delivery(messages, result, delivery, detail=None):
    report = Report(delivery, result.receipt.primary_id, detail=detail)
    await messages.receive(
        result.receipt.channel, Incoming(f"{result.id}-{delivery}", "other", result.receipt.target, report=report)
    )
