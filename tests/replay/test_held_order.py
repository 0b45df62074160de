"""A held message keeps its conversation's order, or its history says that it does not. These tests use virtual time."""

import asyncio
from datetime import timedelta

import pytest

from sendledger import Failure, Messages
from sendledger.adapters.qa import QA
from sendledger.domain.event_registry import fold
from sendledger.domain.outbound.events import Restored
from sendledger.domain.outbound.operator_commands import cancel
from sendledger.domain.outbound.retry_policy import decide_on_success
from sendledger.domain.outbound.state import IntentRecorded
from sendledger.domain.receipt import ReceiptPart
from tests.support.engines import MULTIPART_TEXT, NO_RECONCILE, PARTS, SMALL_TEXT_LIMIT, get_event_types


@pytest.fixture
def sandbox(sendledger_sandbox):
    sendledger_sandbox.start(**NO_RECONCILE, **SMALL_TEXT_LIMIT)
    return sendledger_sandbox


def send(sandbox, text, to="qa:ann", **options):
    return sandbox.run(lambda messages: messages.send(to, text, **options))


def list_event_types(sandbox, id):
    return sandbox.run(lambda messages: get_event_types(messages, id))


def resolve_and_list_overtaking_ids(sandbox, id):
    sandbox.run(lambda messages: messages.state.resolve(id, sent=True, attempt=1))
    sandbox.settle()
    history = sandbox.run(lambda messages: messages.state.history(id))
    return [entry.event.later_message_id for entry in history if entry.type == "overtaken"]


def hold_multipart_message(sandbox):
    sandbox.platform.lose_answer()
    return send(sandbox, MULTIPART_TEXT).id


@pytest.mark.parametrize("has_crash", [False, True])
def test_next_message_waits_for_settle_after_timeout(sandbox, has_crash):
    sandbox.platform.latency, started_at = 100, sandbox.now
    held = send(sandbox, "slow")
    assert (held.status, sandbox.now - started_at) == ("unknown", pytest.approx(30, abs=0.5))
    sandbox.platform.latency = 0
    if has_crash:
        sandbox.crash()

    assert send(sandbox, "next").status == "sent"
    assert sandbox.now - started_at >= 35
    event_types = list_event_types(sandbox, held.id)
    assert event_types[event_types.index("held") :] == ["held", "late_arrival_window_ended", "acked"]


def test_hold_early_in_late_arrival_window_is_recorded(sandbox):
    started_at = sandbox.now
    held_id = hold_multipart_message(sandbox)

    assert send(sandbox, "next").status == "sent"
    assert sandbox.now - started_at < 5
    assert list_event_types(sandbox, held_id)[-3:] == ["held", "late_arrival_possible", "acked"]


def test_cancel_in_late_arrival_window_is_recorded(sendledger_sandbox):
    sandbox = sendledger_sandbox
    sandbox.start(on_unknown="resend", **NO_RECONCILE)
    sandbox.platform.lose_answer()
    unknown = send(sandbox, "hello", timeout=1)
    sandbox.run(lambda messages: messages.state.cancel(unknown.id))

    assert "late_arrival_possible" in list_event_types(sandbox, unknown.id)


def test_remaining_parts_record_the_message_that_overtook_them(sandbox):
    held_id = hold_multipart_message(sandbox)
    later_ids = [send(sandbox, text).id for text in ("next", "last")]

    assert resolve_and_list_overtaking_ids(sandbox, held_id) == later_ids[:1]
    assert sandbox.platform.texts() == [PARTS[0], "next", "last", *PARTS[1:]]


def test_message_that_became_due_during_hold_overtakes(sandbox):
    scheduled = sandbox.run(lambda messages: messages.enqueue("qa:ann", "due", send_at=timedelta(seconds=10)))
    held_id = hold_multipart_message(sandbox)
    sandbox.run(lambda _: asyncio.sleep(11))

    assert resolve_and_list_overtaking_ids(sandbox, held_id) == [scheduled.id]


def test_held_message_that_is_queued_for_a_resend_overtakes(sandbox):
    earlier = send(sandbox, "earlier")
    held_id = hold_multipart_message(sandbox)
    sandbox.platform.lose_answer()
    later_id = send(sandbox, "later").id

    async def resolve_both(messages):
        # A slow edit keeps both in the queue.
        sandbox.platform.latency = 5
        await messages.edit(earlier, "edited", timeout=0)
        await messages.state.resolve(held_id, sent=True)
        await messages.state.resolve(later_id, sent=False)

    sandbox.run(resolve_both)
    sandbox.settle()
    assert "overtaken" in list_event_types(sandbox, held_id)


@pytest.mark.parametrize("on_unknown", ["hold", "resend"])
def test_failed_message_that_a_late_receipt_resumes_records_overtaking(sendledger_sandbox, on_unknown):
    sandbox = sendledger_sandbox
    sandbox.start(on_unknown=on_unknown, label_repeats=False, **NO_RECONCILE, **SMALL_TEXT_LIMIT)
    sandbox.platform.lose_answer()
    sandbox.platform.fail(Failure("permission", "muted", not_posted=True))
    id = send(sandbox, MULTIPART_TEXT, timeout=100).id
    if on_unknown == "hold":
        sandbox.run(lambda messages: messages.state.resolve(id, sent=False))
        sandbox.settle()
    later_id = send(sandbox, "next").id

    async def record_receipt_of_replaced_worker(messages):
        state = await messages.state.get(id)
        assert state.status == "failed"
        store = messages._engine.store
        await store.update_with_retry(
            state, lambda latest: decide_on_success(latest, (ReceiptPart("1"),), store.runtime.now())
        )

    sandbox.run(record_receipt_of_replaced_worker)
    sandbox.settle()

    history = sandbox.run(lambda messages: messages.state.history(id))
    assert [entry.event.later_message_id for entry in history if entry.type == "overtaken"] == [later_id]
    assert sandbox.platform.texts() == [PARTS[0], "next", *PARTS[1:]]


def test_nothing_is_recorded_if_order_is_kept(sandbox):
    earlier = send(sandbox, "earlier")
    held_id = hold_multipart_message(sandbox)
    send(sandbox, "other chat", to="qa:bob")
    sandbox.run(lambda messages: messages.edit(earlier, "edited"))
    sandbox.platform.fail(Failure("permission", "muted", not_posted=True))
    assert send(sandbox, "rejected").status == "failed"

    assert resolve_and_list_overtaking_ids(sandbox, held_id) == []
    assert sandbox.platform.texts("ann") == ["edited", *PARTS]


@pytest.mark.parametrize("is_held_again", [False, True])
def test_overtaking_is_recorded_after_restore(sandbox, is_held_again):
    """The ledger has no attempt of the later message. With `is_held_again`, the next part is held after it."""
    held_id = hold_multipart_message(sandbox)
    later = sandbox.run(lambda messages: messages.enqueue("qa:ann", "later", send_at=timedelta(seconds=5)))

    async def restore(messages):
        store, now = messages._engine.store, messages._engine.runtime.read_clock()
        for id in (held_id, later.id):
            event = Restored(now.wall, now.wall, now.monotonic_time, now.boot_id)
            await store.update_with_retry(await messages.state.get(id), lambda _, event=event: [event])

    sandbox.run(restore)
    sandbox.advance(100)
    for is_sent in [True, False] if is_held_again else [False]:
        sandbox.run(lambda messages, is_sent=is_sent: messages.state.resolve(held_id, sent=is_sent))
        sandbox.settle()

    assert "attempt_started" not in list_event_types(sandbox, later.id)
    assert list_event_types(sandbox, held_id).count("overtaken") == 1


def test_cancellation_after_restore_records_possible_late_arrival():
    intent = Messages(channels={"qa": QA()}).draft("qa:ann", "text").intent
    state = fold("id", None, [IntentRecorded(0, intent), Restored(1, 0, 1, "boot")])

    events = cancel(state, 1, "operator")

    assert [event.get_type_name() for event in events] == ["cancelled", "late_arrival_possible"]
    assert not fold("id", state, events).failure.not_posted
