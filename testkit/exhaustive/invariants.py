"""The safety invariants. They compare the ledger with the platform's side, and call none of the engine's policies."""

from msgspec.structs import replace

from ...domain.event import Event
from ...domain.failure import Failure
from ...domain.live.events import CleanupFinished, PreviewsAbandoned
from ...domain.outbound import events as e
from ...domain.outbound.result import build_send_result
from ..machines.environment import check_send_result
from .bounds import Scenario
from .system_state import History, Request, SystemState


def record_in_history(state: SystemState, history: History, event: Event, scenario: Scenario) -> History:
    """Check `event`, which is part of a commit in `state`, and return `history` with it."""
    match event:
        case e.AttemptStarted():
            assert event.unit not in history.receipt_indexes, "P3: a part is attempted again after its receipt"
            assert state.message.expires_at > 0, "P2: an expired message is attempted"
        case e.PartRecorded() | e.LateReceiptRecorded() | e.Found():
            return replace(history, receipt_indexes=history.receipt_indexes | {event.parts[0].index})
        case e.ResendChosen():
            if event.by is None:
                assert scenario.options.on_unknown == "resend", "P3: a part is resent with on_unknown='hold'"
                assert not state.delayed_requests, "P3: a part is resent while an earlier request can still arrive"
            history = replace(history, resent_indexes=(*history.resent_indexes, state.message.next_unit_index))
            return replace(history, has_operator_resend=history.has_operator_resend or event.by is not None)
        case e.Overtaken() | e.Retried():
            return replace(history, records_overtaking=True)
        case CleanupFinished(failure=Failure()):
            return replace(history, has_failed_cleanup=True)
        case PreviewsAbandoned() if any(part.platform_id is None for part in state.message.parts):
            return replace(history, has_failed_cleanup=True)
        case e.LateArrivalPossible():
            return replace(history, records_late_arrival=True)
    return history


def check_post(state: SystemState, request: Request, scenario: Scenario) -> None:
    """Check that `request` may add a message to the chat."""
    history, capabilities = state.history, scenario.capabilities
    copy_count = 1 + sum(post.index == request.unit.index for post in state.posts)
    invariant = "P4" if capabilities.reconcile or capabilities.idempotency_window else "P3"
    is_allowed = copy_count <= 1 + history.resent_indexes.count(request.unit.index)
    assert is_allowed, f"{invariant}: part {request.unit.index} appears {copy_count} times"
    if copy_count > 1:
        # P5 orders only the first copy of each part.
        return
    # An operator's resend does not wait for the earlier request, which can then arrive after anything.
    is_in_order = history.has_operator_resend or all(post.index <= request.unit.index for post in state.posts)
    assert is_in_order, f"P5: part {request.unit.index} appears after a later part"
    if state.is_later_message_posted:
        is_late_arrival_recorded = history.records_late_arrival or history.has_operator_resend
        is_recorded = history.records_overtaking if request.follows_later_message else is_late_arrival_recorded
        assert is_recorded, (
            f"P5: part {request.unit.index} appears after a later message, and the history does not say so"
        )


def check_state(state: SystemState) -> None:
    message, history = state.message, state.history
    check_send_result(message)
    # An operator resolves a part without its id.
    posted_ids = {(post.index, platform_id) for post in state.posts for platform_id in (post.platform_id, None)}
    for part in message.parts + message.duplicates:
        assert (part.index, part.platform_id) in posted_ids, f"P2: the receipt of part {part.index} names no post"
    index = message.next_unit_index
    if build_send_result(message).status in ("failed", "partial_failed") and index not in history.resent_indexes:
        indexes = [post.index for post in state.posts] + [request.unit.index for request in state.delayed_requests]
        assert index not in indexes, f"P2: the message is reported as failed, although part {index} appears"
    if message.job.state == "done":
        is_held = message.status == "unknown_after_send" and message.is_held
        has_ended = is_held or message.status in ("sent", "failed", "cancelled")
        assert has_ended, f"P2: the job is done while the message is {message.status}"
        assert message.status != "sent" or history.has_run_success_hook, "P2: after_send_success never runs"
