"""The cleanup of a live message, for orders of events that need a stalled worker or an operator."""

from math import inf

import pytest
from msgspec.structs import replace

from sendledger.domain.actions import Append, CallPlatform, Observation
from sendledger.domain.batch import Unit
from sendledger.domain.capabilities import Capabilities
from sendledger.domain.clock import ClockReading
from sendledger.domain.content import Body
from sendledger.domain.event_registry import fold
from sendledger.domain.live import decider
from sendledger.domain.live import events as e
from sendledger.domain.options import ChannelOptions
from sendledger.domain.outbound import events as outbound
from sendledger.domain.outbound.intent import Intent
from sendledger.domain.outbound.state import IntentRecorded
from sendledger.domain.receipt import ReceiptPart
from sendledger.domain.target import Target
from sendledger.testkit.machines.environment import NO_RESPONSE, create_changeset, create_policy
from tests.support.engines import create_rejection

INTENT = Intent("qa", "ann", Target("direct", "ann"), Body(), 60)
NOW = ClockReading(0, 0, "boot")
OBSERVATION = Observation(NOW, 0, NOW, NOW, {})
POLICY = create_policy(ChannelOptions(), Capabilities(text_limit=40, idempotency_window=inf))
INTERRUPTED = e.LiveInterrupted(0, "a crash")


def fold_message(*events):
    return fold("id", None, [IntentRecorded(0, INTENT, "worker"), e.LiveOpened(0, "partial"), *events])


def create_post(number, text):
    return e.PreviewStarted(0, number, 1, 0, "boot", text)


def create_receipt(number):
    return e.PreviewShown(0, number, ReceiptPart(str(number)))


def run_cleanup(state, journal_result=None):
    """Let every call succeed. Return the operation and the target's platform id of each."""
    observation, calls = replace(OBSERVATION, facts={"preview_result": journal_result, "revisions": []}), []
    while state.job.state == "cleanup":
        if isinstance(action := decider.decide_next_action(state, observation, POLICY), Append):
            state = create_changeset(state, action.events).after
            continue
        calls.append((action.operation, action.unit.target_part and action.unit.target_part.platform_id))
        state = state.apply(action.start_event) if action.start_event else state
        result = None if action.unit.target_part else (ReceiptPart("reposted"),)
        state = create_changeset(state, decider.decide_on_result(state, action, result, observation, POLICY)).after
    return calls


@pytest.mark.parametrize("source", ["a stalled worker", "the journal"])
@pytest.mark.parametrize("is_reposted", [False, True])
def test_rejection_resolves_post_only_before_its_repost(source, is_reposted):
    state, rejection = fold_message(create_post(1, "one"), INTERRUPTED), create_rejection("transient")
    observation = replace(OBSERVATION, facts={"preview_result": None})
    while is_reposted and not isinstance(
        action := decider.decide_next_action(state, observation, POLICY), CallPlatform
    ):
        state = create_changeset(state, action.events).after

    if source == "the journal":
        calls = run_cleanup(state, rejection)
    else:
        calls = run_cleanup(state.apply(e.PreviewFailed(0, 1, rejection)))

    assert calls == ([("repost_preview", None), ("interrupt_preview", "reposted")] if is_reposted else [])


@pytest.mark.parametrize("is_taken_over", [False, True])
@pytest.mark.parametrize(
    ("events", "expected_ids"),
    [
        ([create_post(1, "one"), create_post(2, "one two"), INTERRUPTED, create_receipt(1), create_receipt(2)], "21"),
        ([create_post(1, "one two"), create_post(2, "one"), create_receipt(2), create_receipt(1), INTERRUPTED], "12"),
        ([create_post(1, "one"), create_receipt(1), create_post(2, "two"), INTERRUPTED, create_receipt(2)], "2"),
    ],
    ids=["both are late", "the earlier one is late", "the next page is late"],
)
def test_each_preview_without_next_page_is_marked(events, expected_ids, is_taken_over):
    state = fold_message(*events, *[e.LiveTakenOver(0, "rerun", "partial"), INTERRUPTED] * is_taken_over)

    assert run_cleanup(state) == [("interrupt_preview", id) for id in expected_ids]


def test_preview_that_retry_has_edited_into_final_is_not_marked():
    edits = [Unit(text="final", action="edit", target_part=ReceiptPart(id), index=int(id == "1")) for id in "21"]
    failed = outbound.Failed(0, create_rejection("permission"))
    state = fold_message(
        *[create_post(1, "one"), create_receipt(1), create_post(2, "two"), create_receipt(2)],
        *[e.FinalRecorded(0, INTENT), outbound.Released(0), outbound.BatchRendered(0, tuple(edits)), failed],
        outbound.Retried(0, "operator"),
        outbound.AttemptStarted(0, 1, 0, 1, "worker", 0, "boot"),
        outbound.PartRecorded(0, (ReceiptPart("2", attempt=1, action="edit"),)),
        failed,
    )

    assert state.live.cleanup_task is None


def test_marker_does_not_undo_final_edit_that_was_resent():
    edit = Unit(text="one two", action="edit", target_part=ReceiptPart("1"))
    state = fold_message(
        *[create_post(1, "one"), create_receipt(1)],
        *[e.FinalRecorded(0, INTENT), outbound.Released(0), outbound.BatchRendered(0, (edit,))],
        outbound.AttemptStarted(0, 1, 0, 1, "worker", 0, "boot"),
        outbound.OutcomeUnknown(0, NO_RESPONSE),
        outbound.ResendChosen(0, "operator"),
        outbound.Failed(0, create_rejection("transient")),
    )

    assert decider.decide_next_action(state, OBSERVATION, POLICY).unit.text == "one two\n(interrupted)"


@pytest.mark.parametrize("is_overwritten", [False, True])
def test_reapplication_is_repeated_after_late_response_during_its_call(is_overwritten):
    def create_edit(number, **fields):
        return e.PreviewEdited(0, number, 1, 0, "boot", 0, 3, " two", **fields)

    events = [e.PreviewShown(0, 3), create_edit(4, revision_attempt_count=0)]
    state = fold_message(
        *[create_post(1, "one"), create_receipt(1), create_edit(2), create_edit(3), INTERRUPTED, e.PreviewMarked(0)],
        e.PreviewShown(0, 2),
        *(reversed(events) if is_overwritten else events),
        e.PreviewShown(0, 4),
    )

    assert run_cleanup(state) == [("interrupt_preview", "1")] * is_overwritten


def test_preview_stays_if_abandoned_final_has_part_without_id():
    units = (Unit(text="two"), Unit(text="one", action="edit", target_part=ReceiptPart("1"), index=1))
    state = fold_message(
        *[create_post(1, "one"), create_receipt(1)],
        *[e.FinalRecorded(0, INTENT), outbound.Released(0), outbound.BatchRendered(0, units)],
        outbound.AttemptStarted(0, 1, 0, 1, "worker", 0, "boot"),
        outbound.OutcomeUnknown(0, NO_RESPONSE),
        outbound.Found(0, (ReceiptPart(),), "operator"),
        e.PreviewsAbandoned(0, create_rejection("permission")),
        outbound.Failed(0, create_rejection("permission")),
    )

    assert run_cleanup(state) == [("interrupt_preview", "1")]
