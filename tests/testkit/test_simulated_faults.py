"""Regression tests for faults that the simulator found in the engine."""

import asyncio
from contextlib import suppress
from datetime import timedelta

import pytest

from sendledger import IllegalMove, StoreError
from sendledger.adapters import Body, Intent, ReceiptPart, Target, Unit
from sendledger.adapters.qa import QA, Update
from sendledger.adapters.qa.platform import LOST_RESPONSE
from sendledger.domain.batch import get_unit_key
from sendledger.domain.capabilities import Capabilities
from sendledger.domain.clock import ClockReading
from sendledger.domain.event_registry import fold
from sendledger.domain.live import events as preview
from sendledger.domain.options import ChannelOptions
from sendledger.domain.outbound import events as outbound
from sendledger.domain.outbound import retry_policy, unknown_outcome_policy
from sendledger.domain.outbound.delivery_reports import Report, decide_on_delivery_report
from sendledger.domain.outbound.state import IntentRecorded
from sendledger.replay.channel.admission import Permit
from sendledger.replay.queue.loader import JobLoader
from sendledger.testkit.simulation.environment import FaultSource
from tests.support.engines import IDEMPOTENT, NO_RECONCILE, create_rejection

MARKER = "\n(interrupted)"
PAGINATED = {"text_limit": 48, "caption_limit": 0, "preview_interval": 0.2}
TWO_PARAGRAPHS = "the first paragraph\n\nthe second"


@pytest.fixture
def sandbox(sendledger_sandbox):
    return sendledger_sandbox


class ScriptedCommits(FaultSource):
    """Lets `after` commits of events succeed, and gives the next ones these `results`."""

    def __init__(self, sandbox, *results, after=0):
        self.results, self.env = ["ok"] * after + list(results), sandbox.env
        sandbox.env.faults = self

    def choose_commit_result(self, process):
        is_retry = self.results[:1] == ["fail_retry"]
        return (
            self.results.pop(0).replace("fail_retry", "disk_full")
            if is_retry or (self.results and self.env.log.read_new_rows())
            else "ok"
        )


def get_single_state(states):
    [state] = states.values()
    return state


def create_producer(*chunks, error=None, interval=1):
    """Return a producer that appends `chunks` and never finishes."""

    async def write(messages):
        async with messages.live("qa:ada", key="answer") as live:
            for chunk in chunks:
                await (live.append(chunk) if isinstance(chunk, str) else chunk(live))
                await asyncio.sleep(interval)
            if error:
                raise error
            await asyncio.Event().wait()

    return write


def run_in_background(sandbox, work, seconds):
    async def spawn(messages):
        return asyncio.ensure_future(work(messages))

    task = sandbox.run(spawn)
    sandbox.env.scheduler.run(seconds)
    return task


async def reserve_send(messages):
    async with messages.send_context("qa:ada", "Hello"):
        pass


async def reserve_live(messages):
    async with messages.live("qa:ada") as live:
        await live.cancel()


async def reserve_event(messages):
    async with messages.receive_context("qa", Update("1", "ada", "ada", text="Hi").raw) as context:
        await context.record()


@pytest.mark.parametrize("reserve", [reserve_send, reserve_live, reserve_event])
@pytest.mark.parametrize(
    ("results", "after"),
    [(("uncertain_commit", "fail_retry"), 0), (("disk_full", "disk_full"), 1)],
    ids=["open", "end"],
)
def test_failed_write_releases_reservation(sandbox, reserve, results, after):
    sandbox.start(lambda messages: messages.on_message(ignore_event))
    ScriptedCommits(sandbox, *results, after=after)
    with pytest.raises(StoreError):
        sandbox.run(reserve)
    sandbox.advance(5)

    assert get_single_state(sandbox.env.log.outbound | sandbox.env.log.inbound).job.state == "done"


async def ignore_event(inbound):
    pass


def test_live_message_is_released_when_second_owner_dies(sandbox):
    sandbox.start()
    run_in_background(sandbox, create_producer("Hello"), 2)
    successor = sandbox.env.spawn("successor")
    successor_messages = sandbox.env.create_messages(successor, {"qa": QA(platform=sandbox.platform)})

    async def take_over():
        await successor_messages.__aenter__()
        await create_producer()(successor_messages)

    successor.create_task(take_over())
    sandbox.advance(2)
    sandbox.env.kill(successor, "on request")
    sandbox.advance(5)

    assert sandbox.platform.texts() == [f"Hello{MARKER}"]


def test_send_context_cannot_fail_message_with_call_in_flight(sandbox):
    async def fail_context(messages):
        async with messages.send_context("qa:ada", "Hello") as context:
            await context.send(timeout=1)
            with pytest.raises(IllegalMove, match="may still post"):
                await context.fail("too slow")

    sandbox.start()
    sandbox.platform.latency = 5
    sandbox.run(fail_context)
    sandbox.settle()

    assert get_single_state(sandbox.env.log.outbound).status == "sent"


def test_auth_pause_is_resumable_after_disk_full(sandbox):
    sandbox.start()
    sandbox.platform.fail(create_rejection("auth"))
    sandbox.platform.fail(create_rejection("auth"), method="probe", times=float("inf"))
    sandbox.platform.latency = 0.1

    class DiskFullOnPause(FaultSource):
        failure_count = 2

        def choose_commit_result(self, process):
            is_pausing = self.failure_count and any(
                row[3] == "channel.paused" for row in sandbox.env.log.read_new_rows()
            )
            self.failure_count -= bool(is_pausing)
            return "disk_full" if is_pausing else "ok"

    sandbox.env.faults = DiskFullOnPause()
    sandbox.run(lambda messages: messages.enqueue("qa:ada", "Hello"))
    sandbox.advance(3)

    assert sandbox.run(lambda messages: messages.state.resume("qa"))
    sandbox.settle()
    assert sandbox.platform.texts() == ["Hello"]


def test_stalled_cursor_with_empty_page_does_not_busy_poll(sandbox):
    async def reply_without_ack(inbound):
        await inbound.reply("Hello")

    def poll(account, cursor):
        polls.append(sandbox.now)
        assert len(polls) < 1000
        return original_poll(account, cursor)

    polls, original_poll = [], sandbox.platform.poll
    sandbox.platform.poll = poll
    sandbox.start(lambda messages: messages.on_message(reply_without_ack), ack="manual")
    sandbox.say("ada", "Hi")
    # Another worker has confirmed the event, so the page has only the bot's own reply.
    original_poll("bot", 1)
    sandbox.advance(2)

    assert len(polls) < 20


def test_exception_of_interrupted_handler_is_retrieved(sandbox):
    async def handle(inbound):
        inbound._context.end("timed_out")
        raise ValueError("a credential")

    sandbox.start(lambda messages: messages.on_message(handle), handler_attempts=1)
    sandbox.say("ada", "Hi")

    assert [task for task in sandbox.env.processes[-1].tasks if task._log_traceback] == []


def test_rerun_progress_does_not_overwrite_short_answer(sandbox):
    sandbox.start()
    run_in_background(sandbox, create_producer("Hello"), 2)
    sandbox.crash()
    run_in_background(sandbox, create_producer(lambda live: live.progress("thinking about it")), 3)

    assert sandbox.platform.texts()[0].startswith("Hello")


def record_text_losses(sandbox, word):
    """Return a list that collects the chat's texts after each edit that removes `word` from it."""
    losses, change = [], sandbox.platform.change

    def recording_change(id, **fields):
        was_visible = word in str(sandbox.platform.texts())
        changed = change(id, **fields)
        if was_visible and word not in str(sandbox.platform.texts()):
            losses.append(sandbox.platform.texts())
        return changed

    sandbox.platform.change = recording_change
    return losses


def test_pagination_keeps_text_visible_after_unconfirmed_edit(sandbox):
    async def overflow(live):
        sandbox.platform.fail(LOST_RESPONSE, method="edit", after=True)
        await live.append("\n\nthe second")
        await asyncio.sleep(0.1)
        await live.append(" grows too long")

    sandbox.start(**PAGINATED)
    losses = record_text_losses(sandbox, "second")
    run_in_background(sandbox, create_producer("the first paragraph", overflow), 5)

    assert sandbox.platform.texts() == ["the first paragraph", "the second grows too long"]
    assert losses == []


def test_text_stays_in_preview_when_next_page_is_rejected(sandbox):
    async def overflow(live):
        sandbox.platform.fail(create_rejection("invalid_payload"), method="edit")
        await live.append(" grows too long")

    sandbox.start(**PAGINATED, **NO_RECONCILE)
    run_in_background(sandbox, create_producer(TWO_PARAGRAPHS, overflow), 5)

    assert sandbox.platform.texts() == [TWO_PARAGRAPHS, "…"]


class KillBeforeEdit(FaultSource):
    def __init__(self, env):
        self.env = env

    def on_boundary(self, process, name, stream):
        if name.startswith("before") and name.endswith("preview_edited"):
            self.env.kill(process, name)


def test_rerun_fills_placeholder_before_shortening_previous_preview(sandbox):
    async def overflow(live):
        sandbox.env.faults = KillBeforeEdit(sandbox.env)
        await live.append(" grows too long")

    sandbox.start(**PAGINATED, **NO_RECONCILE)
    losses = record_text_losses(sandbox, "second")
    run_in_background(sandbox, create_producer(TWO_PARAGRAPHS, overflow), 2)
    sandbox.env.faults = FaultSource()
    sandbox.advance(2)
    assert sandbox.platform.texts() == [TWO_PARAGRAPHS, f"…{MARKER}"]
    run_in_background(sandbox, create_producer(f"{TWO_PARAGRAPHS} grows too long"), 3)

    assert sandbox.platform.texts() == ["the first paragraph", "the second grows too long"]
    assert losses == []


def test_marker_is_reapplied_after_late_final_edit(sandbox):
    async def write(messages):
        async with messages.live("qa:ada") as live:
            await live.append("Hello")
            await asyncio.sleep(1)
            sandbox.platform.fail(LOST_RESPONSE, method="edit")
            sandbox.platform.fail(create_rejection("permission"), method="edit")
            sandbox.platform.fail(create_rejection("permission"))

    sandbox.start()
    run_in_background(sandbox, write, 10)
    assert sandbox.platform.texts() == [f"Hello{MARKER}"]
    sandbox.platform.change("1", text="Hello")
    sandbox.advance(40)

    assert sandbox.platform.texts() == [f"Hello{MARKER}"]


def test_preview_reconciled_after_interruption_is_marked(sandbox):
    sandbox.start()
    sandbox.platform.lose_answer()
    run_in_background(sandbox, create_producer("Hello"), 2)
    sandbox.crash()
    sandbox.advance(60)

    assert sandbox.platform.texts() == [f"Hello{MARKER}"]


@pytest.mark.parametrize(
    "settings", [{}, {"live": "native", "native_stream": True, **NO_RECONCILE}], ids=["reconciled", "unmatched"]
)
def test_preview_confirmed_late_by_frozen_worker_is_marked(sandbox, settings):
    class FreezeAfterPosting(FaultSource):
        def on_boundary(self, process, name, stream):
            process.is_frozen |= name.startswith("after the platform's send")

    sandbox.start(**settings)
    frozen_process = sandbox.env.spawn("frozen")
    messages = sandbox.env.create_messages(frozen_process, {"qa": QA(platform=sandbox.platform, **settings)})

    async def write():
        await messages.__aenter__()
        with suppress(StoreError):
            await create_producer("Hello\n\n")(messages)

    sandbox.env.faults = FreezeAfterPosting()
    frozen_process.create_task(write())
    sandbox.advance(80)
    frozen_process.resume()
    sandbox.advance(5)

    assert sandbox.platform.texts() == [f"Hello{MARKER}"]


def test_message_accepted_during_promotion_follows_due_message(sandbox, monkeypatch):
    async def load_after_a_send(loader, entries):
        if any(entry.due_at for entry in entries):
            await sandbox.messages.enqueue("qa:ada", "Second")
        return await load(loader, entries)

    load = JobLoader.load
    monkeypatch.setattr(JobLoader, "load", load_after_a_send)
    sandbox.start()
    sandbox.run(lambda messages: messages.enqueue("qa:ada", "First", send_at=timedelta(seconds=1)))
    sandbox.advance(2)

    assert sandbox.platform.texts() == ["First", "Second"]


def test_final_does_not_treat_duplicate_previews_as_pages(sandbox):
    sandbox.start(**PAGINATED)
    sandbox.platform.fail(create_rejection("transient"), method="reconcile", times=float("inf"))
    for text in ("the first", TWO_PARAGRAPHS):
        sandbox.platform.lose_answer()
        run_in_background(sandbox, create_producer(text), 1)
        sandbox.crash()
    sandbox.platform.clear_faults()
    sandbox.advance(90)
    assert sandbox.platform.texts() == [f"the first{MARKER}", f"{TWO_PARAGRAPHS}{MARKER}"]
    losses = record_text_losses(sandbox, "paragraph")
    run_in_background(sandbox, create_producer(lambda live: live.finish(f"{TWO_PARAGRAPHS} grows too long")), 5)

    assert sandbox.platform.texts() == [f"{TWO_PARAGRAPHS} grows too long"]
    assert losses == []


def test_reposted_preview_is_recorded_despite_concurrent_takeover(sandbox):
    sandbox.start(**IDEMPOTENT)
    sandbox.platform.fail(LOST_RESPONSE)
    run_in_background(sandbox, create_producer("Hello"), 2)
    sandbox.platform.latency = 3
    sandbox.crash()
    sandbox.env.scheduler.run(10, sandbox.platform.texts)
    task = run_in_background(sandbox, create_producer(), 0.5)
    sandbox.advance(5)

    assert get_single_state(sandbox.env.log.outbound).live.posted_ids == ("1",)
    assert not task.done()


def test_idempotency_window_allows_for_late_arrival():
    capabilities, options = Capabilities(text_limit=10, idempotency_window=100), ChannelOptions(timeout=30, settle=5)
    first = ClockReading(0, 0, "boot")

    assert unknown_outcome_policy.is_within_idempotency_window(
        first, ClockReading(64, 64, "boot"), capabilities, options
    )
    assert not unknown_outcome_policy.is_within_idempotency_window(
        first, ClockReading(66, 66, "boot"), capabilities, options
    )


def test_stale_probe_cannot_pause_resumed_channel(sandbox):
    async def check_probes(messages):
        channel, target = messages._engine.running._workers["qa"].channel, Target("direct", "ada")
        for is_trial, result in [(False, LOST_RESPONSE), (True, LOST_RESPONSE), (True, None)]:
            permit = Permit(
                channel.admission, target.id, "send", channel.breaker.generation if is_trial else None, False
            )
            await channel.record_call_result(permit, target, result, may_post=True)
        await asyncio.sleep(0.1)
        return [channel.admission.try_acquire(target.id, (), "send").is_trial for _ in range(2)]

    sandbox.start(backoff=0.02)
    assert sandbox.run(check_probes) == [False, False]


def fold_message(*events):
    intent = Intent("qa", "ada", Target("direct", "ada"), Body(), 60)
    return fold("id", None, [IntentRecorded(0, intent, "worker"), preview.LiveOpened(0, "partial"), *events])


def fold_live(*events):
    return fold_message(*events).live


def create_preview_started(number, text):
    return preview.PreviewStarted(number, number, 30, 0, "boot", text)


def test_reposted_preview_is_kept_after_first_post_was_rejected():
    after = fold_live(
        create_preview_started(1, "the answer"),
        outbound.Cancelled(2, "ann"),
        preview.PreviewFailed(3, 1, create_rejection("cancelled")),
        preview.PreviewShown(4, 1, ReceiptPart("7")),
    )
    assert (after.parts_to_delete, after.cleanup_task) == ((), "mark_interrupted")


def test_reconciled_preview_is_kept_when_final_fails():
    first, final = ReceiptPart("1"), Intent("qa", "ada", Target("direct", "ada"), Body("one two"), 60)
    after = fold_live(
        create_preview_started(1, "one"),
        preview.PreviewShown(1, 1, first),
        create_preview_started(2, "two"),
        preview.FinalRecorded(3, final),
        outbound.Released(3),
        outbound.BatchRendered(3, (Unit(text="two"), Unit(text="one", action="edit", target_part=first, index=1))),
        outbound.Failed(4, create_rejection("permission")),
        preview.PreviewSought(5, None, 2, (ReceiptPart("2"),)),
    )
    assert (after.parts_to_delete, [preview.text for preview in after.previews]) == ((), ["one", "two"])


def test_reconciled_preview_is_kept_when_replacing_edit_is_rejected():
    after = fold_live(
        create_preview_started(1, "one"),
        create_preview_started(2, "…"),
        preview.PreviewShown(2, 2, ReceiptPart("2")),
        preview.PreviewEdited(3, 3, 30, 0, "boot", preview_index=0, prefix_length=0, suffix="one"),
        preview.PreviewFailed(3, 3, create_rejection("rate_limit")),
        preview.LiveInterrupted(4, "its producer died"),
        preview.PreviewSought(5, None, 1, (ReceiptPart("1"),)),
    )
    assert (after.parts_to_delete, [preview.part.platform_id for preview in after.previews]) == ((), ["2", "1"])


def test_report_for_abandoned_unit_does_not_confirm_current_unit():
    def create_attempt(number):
        return outbound.AttemptStarted(number, number, number - 1, 30, "worker", 0, "boot")

    first, final = ReceiptPart("1"), Intent("qa", "ada", Target("direct", "ada"), Body("one two"), 60)
    added = Unit(text="two")
    state = fold_message(
        create_preview_started(1, "one"),
        preview.PreviewShown(1, 1, first),
        preview.FinalRecorded(1, final),
        outbound.Released(1),
        outbound.BatchRendered(1, (added, Unit(text="one", action="edit", target_part=first, index=1))),
        create_attempt(1),
        outbound.PartRecorded(1, retry_policy.annotate_receipt_parts([ReceiptPart("2")], added, 1)),
        create_attempt(2),
        preview.PreviewsAbandoned(2, create_rejection("invalid_payload")),
        outbound.BatchRendered(3, (Unit(text="one two", index=2),)),
        create_attempt(3),
    )
    assert decide_on_delivery_report(state, Report("delivered", "2", key=get_unit_key("id", added)), 4) == []
