"""Recovery from an unknown outcome: idempotent retry, reconciliation, resend or hold."""

import asyncio

import pytest
from msgspec.structs import replace

from sendledger import Broadcast, Failure, IllegalMove, Messages
from sendledger.adapters import ReceiptPart
from sendledger.adapters.qa import QA
from sendledger.messages.injection import MessagesWithRuntime
from tests.support.engines import (
    FAST_RETRY,
    IDEMPOTENT,
    MULTIPART_TEXT,
    NO_RECONCILE,
    PARTS,
    SMALL_TEXT_LIMIT,
    BlockingAdapter,
    Clock,
    create_qa,
    create_rejection,
    get_event_types,
    list_calls,
)
from tests.support.wait import wait_for_event, wait_for_status

pytestmark = [pytest.mark.both_databases, pytest.mark.usefixtures("idle_clock")]

SHORT_TIMEOUT = {"timeout": 1.0}
"""Shortens the late-arrival wait, which starts at an attempt's deadline."""


async def test_lost_response_is_retried_inside_idempotency_window(start):
    channel = create_qa(idempotency_window=300, **SMALL_TEXT_LIMIT)
    channel.platform.lose_answer(skip=1, times=2)
    result = await (await start(channel)).send("qa:ann", MULTIPART_TEXT)
    assert (result.status, result.receipt.platform_ids) == ("sent", ("1", "2", "3"))
    assert channel.platform.texts() == PARTS
    assert (len(list_calls(channel)), list_calls(channel, "reconcile")) == (5, [])


class SlowAdapter(QA):
    """Each send advances the monotonic time of `clock` by 100 s, and leaves its wall time unchanged."""

    async def send(self, call):
        try:
            return await super().send(call)
        finally:
            self.clock.advance(100)
            self.clock.jump(-100)


async def test_idempotency_window_is_measured_monotonically_from_first_attempt(start):
    channel = SlowAdapter(idempotency_window=320, timeout=30, **NO_RECONCILE, **FAST_RETRY)
    channel.clock = Clock()
    channel.platform.lose_answer(times=10)
    result = await (await start(channel, runtime=channel.clock)).send("qa:ann", "hello")
    assert (result.status, len(list_calls(channel))) == ("unknown", 3)


async def test_message_is_held_if_idempotency_window_closes_during_pause(start):
    clock, channel = Clock(), create_qa(idempotency_window=300, **NO_RECONCILE)
    channel.platform.lose_answer()
    channel.platform.fail(create_rejection("transient", outage=True), method="probe", times=float("inf"))
    messages = await start(channel, runtime=clock)
    sent = await messages.enqueue("qa:ann", "hello")
    await wait_for_event(messages, sent.id, "repeat_allowed")
    clock.advance(300)
    channel.platform.clear_faults()
    await wait_for_event(messages, sent.id, "held")
    assert len(list_calls(channel)) == 1


async def test_possibly_sent_unit_stays_unknown_after_rejection(start):
    channel = create_qa(**IDEMPOTENT)
    channel.platform.lose_answer()
    channel.platform.fail(create_rejection("not_found"))
    messages = await start(channel)
    result = await messages.send("qa:ann", "hello")
    assert (result.status, await messages.state.counts()) == ("unknown", {"unknown_after_send": 1})


async def test_found_message_does_not_wait_for_late_arrival_window(start):
    channel = create_qa(timeout=3600)
    channel.platform.lose_answer()
    result = await (await start(channel)).send("qa:ann", "hello")
    assert (result.status, result.receipt.primary_id, channel.platform.texts()) == ("sent", "1", ["hello"])


async def test_absence_counts_only_after_late_arrival_window(start):
    channel = create_qa(settle=0.3, **SHORT_TIMEOUT)
    channel.platform.fail(Failure("conflict", "no response"))
    messages = await start(channel)
    result = await messages.send("qa:ann", "hello")
    assert (result.status, channel.platform.texts()) == ("sent", ["hello"])
    attempt = await wait_for_event(messages, result.id, "attempt_started")
    assert (await wait_for_event(messages, result.id, "proved_not_sent")).at >= attempt.deadline + 0.3


async def test_forward_clock_step_does_not_shorten_late_arrival_wait(database_url):
    channel = create_qa(timeout=600)
    channel.platform.fail(Failure("conflict", "no response"))
    async with Messages(database_url, {"qa": channel}) as messages:
        await wait_for_event(messages, (await messages.enqueue("qa:ann", "hello", key="k")).id, "check_deferred")
    clock = Clock()
    clock.jump(3600)
    async with MessagesWithRuntime(database_url, {"qa": channel}, runtime=clock) as messages:
        await messages.send("qa:bob", "marker")
        assert len(list_calls(channel, "reconcile")) == 1
    async with MessagesWithRuntime(database_url, {"qa": channel}, runtime=Clock(offset_seconds=606)) as messages:
        await wait_for_status(messages, "k", "sent")


async def test_message_is_held_after_max_checks(start):
    channel = create_qa(max_checks=3, **SHORT_TIMEOUT)
    channel.platform.lose_answer()
    channel.platform.fail(create_rejection("permission"), method="reconcile", times=float("inf"))
    messages = await start(channel)
    result = await messages.send("qa:ann", "hello")
    event_types = [entry.type for entry in await messages.state.history(result.id)]
    assert (result.status, event_types.count("check_unresolved"), len(list_calls(channel))) == ("unknown", 3, 1)
    assert len(list_calls(channel, "reconcile")) == 3 + event_types.count("check_deferred") <= 4


async def test_held_message_is_logged_runs_hook_and_can_be_resolved(start, caplog):
    channel, notified_ids = create_qa(**NO_RECONCILE, **SMALL_TEXT_LIMIT), []
    channel.platform.lose_answer(skip=1)
    messages = await start(channel)
    messages.on_unknown(lambda message, result: notified_ids.append(result.id))
    result = await messages.send("qa:ann", MULTIPART_TEXT)
    await messages.until_idle()
    assert (result.status, result.receipt.platform_ids, notified_ids) == ("unknown", ("1",), [result.id])
    assert f"sendledger resolve {result.id}" in caplog.text
    with pytest.raises(IllegalMove, match="resolve it instead"):
        await messages.state.retry(result.id)

    await messages.state.resolve(result.id, sent=True, platform_id="2")
    assert (await wait_for_status(messages, result.id, "sent")).receipt.platform_ids == ("1", "2", "3")
    assert channel.platform.texts() == PARTS


async def test_resolving_a_stale_attempt_is_rejected(start):
    channel = create_qa(**NO_RECONCILE)
    channel.platform.lose_answer(times=2)
    messages = await start(channel)
    result = await messages.send("qa:ann", "hello")
    await messages.state.resolve(result.id, sent=False, attempt=1)
    await messages.until_idle()
    for stale_attempt in (1, 3):
        with pytest.raises(IllegalMove, match="not the latest attempt"):
            await messages.state.resolve(result.id, sent=False, attempt=stale_attempt)
    assert len(list_calls(channel)) == 2


@pytest.mark.parametrize(("label_repeats", "expected_text"), [(True, "(may be a repeat)\nhello"), (False, "hello")])
async def test_resends_are_bounded_and_optionally_labelled(start, label_repeats, expected_text):
    channel = create_qa(
        on_unknown="resend", max_resends=2, label_repeats=label_repeats, **NO_RECONCILE, **SHORT_TIMEOUT
    )
    channel.platform.lose_answer(times=10)
    assert (await (await start(channel)).send("qa:ann", "hello")).status == "unknown"
    assert channel.platform.texts() == ["hello", expected_text, expected_text]


async def test_on_unknown_can_differ_by_relation(start):
    channel = create_qa(on_unknown={"broadcast": "resend"}, **NO_RECONCILE, **SHORT_TIMEOUT)
    channel.platform.lose_answer(times=2)
    messages = await start(channel)
    assert (await messages.send("qa:ann", "alert")).status == "unknown"
    assert (await messages.send("qa:ann", "news", relation=Broadcast())).status == "sent"


async def test_timed_out_call_has_unknown_outcome(start):
    channel = BlockingAdapter("hello", posted=True, **NO_RECONCILE, **SHORT_TIMEOUT)
    result = await (await start(channel)).send("qa:ann", "hello")
    assert (result.status, result.failure.not_posted, channel.platform.texts()) == ("unknown", False, ["hello"])


async def test_unexpected_adapter_exception_has_unknown_outcome(start):
    class RaisingAdapter(QA):
        async def send(self, call):
            raise KeyError("ts")

    result = await (await start(RaisingAdapter(**NO_RECONCILE))).send("qa:ann", "hello")
    assert (result.status, result.failure.detail) == ("unknown", "KeyError: 'ts'")


async def test_edit_is_retried_without_idempotency_keys(start):
    channel = create_qa(**NO_RECONCILE, **SHORT_TIMEOUT)
    channel.platform.lose_answer(method="edit")
    messages = await start(channel)
    assert (await messages.edit(await messages.send("qa:ann", "old"), "new")).status == "sent"
    assert (channel.platform.texts(), len(list_calls(channel, "edit"))) == (["new"], 2)


async def test_request_is_not_written_after_deadline(start):
    class SlowConnectAdapter(QA):
        async def send(self, call):
            call.mark_not_written()
            clock.advance(delays.pop())
            call.mark_written()
            return await super().send(call)

    clock, delays, channel = Clock(), [0, 31], SlowConnectAdapter(**NO_RECONCILE, **FAST_RETRY)
    messages = await start(channel, runtime=clock)
    result = await messages.send("qa:ann", "hello")
    assert (result.status, channel.platform.texts(), delays) == ("sent", ["hello"], [])
    assert "outcome_unknown" not in await get_event_types(messages, result.id)


@pytest.mark.parametrize("posted", [True, False])
async def test_late_result_from_worker_with_expired_lease_resolves_outcome(start, posted):
    stalled_channel = BlockingAdapter("hello", **NO_RECONCILE)
    if not posted:
        stalled_channel.platform.fail(create_rejection("transient"))
    enqueue_task = asyncio.create_task((await start(stalled_channel, lease=600)).enqueue("qa:ann", "hello", key="k"))
    await stalled_channel.blocked.wait()
    successor = await start(
        create_qa(platform=stalled_channel.platform, **NO_RECONCILE), runtime=Clock(offset_seconds=700)
    )
    await wait_for_event(successor, "k", "held")
    stalled_channel.proceed.set()
    await wait_for_status(successor, (await enqueue_task).id, "sent")
    assert ("late_receipt_recorded" if posted else "proved_not_sent") in await get_event_types(successor, "k")
    assert stalled_channel.platform.texts() == ["hello"]


class InvalidReceiptAdapter(QA):
    """Returns a platform id that cannot be stored, from both a send and a lookup."""

    async def send(self, call):
        await super().send(call)
        return ReceiptPart("\udc80")

    async def reconcile(self, call):
        return replace(await super().reconcile(call), parts=(ReceiptPart("\udc80"),))


@pytest.mark.parametrize("is_response_lost", [False, True])
async def test_posted_unit_with_an_unstorable_receipt_is_sent_without_an_id(start, is_response_lost):
    channel = InvalidReceiptAdapter(**SHORT_TIMEOUT | FAST_RETRY)
    if is_response_lost:
        channel.platform.lose_answer()
    result = await (await start(channel)).send("qa:ann", "hello")
    assert (result.status, channel.platform.texts()) == ("sent", ["hello"])
    assert result.receipt.platform_ids == ()
