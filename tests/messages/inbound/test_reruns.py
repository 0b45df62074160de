"""Reruns that differ from the earlier run, on virtual time."""

import asyncio
from contextlib import closing

import pytest

from sendledger import File
from sendledger.replay.inbound import suspended_handlers
from sendledger.testkit import Sandbox, crash_test
from tests.messages.inbound.test_questions import click
from tests.messages.live.streams import ANSWER, INTERRUPTED_MARKER, PAGES, stream_chunks
from tests.support.engines import create_rejection, get_event_types

EVICTION_SECONDS = suspended_handlers.MAX_SECONDS + 70


@pytest.fixture
def run_turn():
    with closing(Sandbox()) as sandbox:

        def run_turn(handler, **settings):
            sandbox.start(lambda messages: messages.on_message(handler), **settings)
            sandbox.say("ada", "start")
            return sandbox

        run_turn.platform = sandbox.platform
        yield run_turn


def create_scripted_handler(*runs):
    """Each run is a string of replies, of which those that start with `~` are streamed. All but the last run fail."""

    async def handler(inbound):
        for text in runs[inbound.attempt - 1].split():
            await inbound.reply(stream_chunks(text[1:]) if text.startswith("~") else text)
        if inbound.attempt < len(runs):
            raise RuntimeError

    return handler


def get_inbound_event_types(sandbox):
    [id] = sandbox.env.log.inbound
    return sandbox.run(lambda messages: get_event_types(messages, id))


@pytest.mark.parametrize("can_edit", [True, False])
@pytest.mark.parametrize(
    ("runs", "expected_with_edit", "expected_without_edit"),
    [
        (["wait", "answer"], "answer", "wait answer"),
        (["wait", "~answer"], "answer", "wait answer"),
        (["~wait", "answer"], "answer", "wait answer"),
        (["~first", "~second"], "first", "first"),
        (["wait more", "answer"], "wait answer", "wait more answer"),
        (["wait answer", "answer"], "wait answer", "wait answer"),
        (["wait answer", "reworded answer"], "wait answer", "wait answer"),
        (["wait ~first", "reworded ~second"], "wait first", "wait first"),
        (["first", "wait second"], "wait second", "first wait second"),
        (["a", "b c", "b c"], "b c", "a b c"),
        (["a", "b c", "a"], "b a", "a b c a"),
        (["a", "~b c", "~d c"], "b c", "a b c"),
        (["a", "b", "a"], "a", "a"),
        (["NO_REPLY", "answer"], "answer", "answer"),
        (["answer", "NO_REPLY"], "answer", "answer"),
    ],
    ids=str,
)
def test_the_reader_gets_an_answer(run_turn, can_edit, runs, expected_with_edit, expected_without_edit):
    sandbox = run_turn(create_scripted_handler(*runs), edit=can_edit)
    assert " ".join(sandbox.platform.texts()) == (expected_with_edit if can_edit else expected_without_edit)


def test_the_history_and_the_transcript_show_a_correction(run_turn):
    sandbox = run_turn(create_scripted_handler("wait", "answer"))
    assert get_inbound_event_types(sandbox)[-3:] == ["reply_superseded", "reply_corrected", "handled"]
    transcript = sandbox.run(lambda messages: messages.state.transcript("qa:ada"))
    assert [message.body.text for message in transcript] == ["start", "answer"]


@pytest.mark.parametrize("can_edit", [True, False])
def test_a_correction_is_sent_once_after_a_crash_at_any_boundary(can_edit):
    async def handler(inbound):
        if not await inbound.replies():
            await inbound.reply("wait")
            raise RuntimeError
        await inbound.reply("answer")

    def scenario(sandbox):
        sandbox.say("ada", "start")
        assert sandbox.platform.texts() == (["answer"] if can_edit else ["wait", "answer"])
        assert "reply_corrected" in get_inbound_event_types(sandbox)

    crash_test(lambda messages: messages.on_message(handler), scenario, edit=can_edit)


def test_a_rejected_edit_becomes_a_new_message(run_turn):
    run_turn.platform.fail(create_rejection("not_found"), method="edit")
    sandbox = run_turn(create_scripted_handler("wait", "answer"))
    assert sandbox.platform.texts() == ["wait", "answer"]
    # A retry of the edit would show the answer twice.
    assert sandbox.run(lambda messages: messages.state.list(status="failed")) == []


def test_a_correction_with_an_attachment_is_a_new_message(run_turn):
    async def handler(inbound):
        await inbound.reply("report", attachments=[File(b"rows", "report.txt")] * (inbound.attempt - 1))
        assert inbound.attempt > 1

    assert [bool(post.file) for post in run_turn(handler).platform.shown()] == [False, True]


def test_a_named_reply_is_not_corrected(run_turn):
    async def handler(inbound):
        await inbound.reply(f"draft {inbound.attempt}", name="summary")
        assert inbound.attempt > 1
        await inbound.reply("new")

    assert run_turn(handler).platform.texts() == ["draft 1", "new"]


@pytest.mark.parametrize("tags", [[], ["correction"]])
def test_a_correction_does_not_overwrite_the_edit_of_the_handler(tags):
    async def handler(inbound):
        result = await inbound.reply(f"working {inbound.attempt}")
        assert inbound.attempt > 1
        await sandbox.messages.edit(result, "done", tags=tags)

    with closing(Sandbox()) as sandbox:
        sandbox.start(lambda messages: messages.on_message(handler))
        sandbox.say("ada", "start")
        assert sandbox.platform.texts() == ["done"]


def test_a_handler_that_gives_up_delivers_its_reply(run_turn):
    async def handler(inbound):
        await inbound.reply("wait" if inbound.attempt == 1 else "cannot")
        assert inbound.attempt > 1
        await inbound.give_up("no stock")

    assert run_turn(handler).platform.texts() == ["cannot"]


def test_a_differing_final_follows_the_recorded_blocks(run_turn):
    async def handler(inbound):
        async with inbound.live(mode="block") as live:
            await live.append(ANSWER if inbound.attempt == 1 else f"Other start. {PAGES[-1]}")
        assert inbound.attempt > 1

    assert run_turn(handler, block_size=10).platform.texts() == [*PAGES, f"Other start. {PAGES[-1]}"]


# Approvals


@pytest.mark.parametrize("name", [None, "offer"])
@pytest.mark.parametrize("footers", [[], ["Terms apply"]])
def test_the_new_text_precedes_the_new_question_which_is_not_asked_again(run_turn, name, footers):
    paid = []

    async def handler(inbound):
        amount = min(10 * inbound.attempt, 20)
        await inbound.reply(f"I can refund {amount}", name=name)
        for footer in footers:
            await inbound.reply(footer)
        if await inbound.ask("Refund it?"):
            paid.append(amount)

    sandbox = run_turn(handler)
    expected = ["I can refund 10", *footers, "Refund it?", "I can refund 20", "Refund it?"]
    for expected_paid in ([], [20]):
        sandbox.advance(EVICTION_SECONDS)
        click(sandbox, "Yes")
        assert (sandbox.platform.texts(), paid) == (expected, expected_paid)


def test_an_approval_covers_only_the_shown_amount_after_a_crash_at_any_boundary():
    paid = set()
    approved_amounts = []

    async def handler(inbound):
        amount = 20 if approved_amounts else 10
        await inbound.reply(f"Refund {amount}")
        if await inbound.ask("Proceed?"):
            paid.add(amount)

    def scenario(sandbox):
        paid.clear()
        approved_amounts.clear()
        sandbox.say("ada", "start")
        sandbox.advance(EVICTION_SECONDS)
        approved_amounts.append(10)
        click(sandbox, "Yes")
        sandbox.settle()
        assert (sandbox.platform.texts(), paid) == (["Refund 10", "Proceed?", "Refund 20", "Proceed?"], set())

    crash_test(lambda messages: messages.on_message(handler), scenario)


def test_an_approval_does_not_cover_a_reply_that_a_rerun_adds_before_it(run_turn):
    paid = []

    async def handler(inbound):
        await inbound.reply("I can refund 10")
        if inbound.attempt > 1:
            await inbound.reply("It is 20 now")
        paid.append(await inbound.ask("Refund it?"))

    sandbox = run_turn(handler)
    sandbox.advance(EVICTION_SECONDS)
    click(sandbox, "Yes")
    assert (sandbox.platform.texts()[-2:], paid) == (["It is 20 now", "Refund it?"], [])


def test_a_question_is_not_asked_if_the_correction_before_it_fails(run_turn):
    results = []

    async def handler(inbound):
        await inbound.reply(f"I can refund {10 * inbound.attempt}")
        assert inbound.attempt > 1
        run_turn.platform.fail(create_rejection("invalid_payload"))
        results.append(await inbound.ask("Refund it?"))

    assert (run_turn(handler, edit=False).platform.texts(), results) == (["I can refund 10"], [False])


def test_a_name_that_one_run_uses_twice_does_not_repeat_a_question(run_turn):
    async def handler(inbound):
        for text in ("first", "second"):
            await inbound.reply(text, name="only")
        await inbound.reply(str(await inbound.ask("Refund it?")))

    sandbox = run_turn(handler)
    sandbox.advance(EVICTION_SECONDS)
    click(sandbox, "Yes")
    assert sandbox.platform.texts() == ["first", "Refund it?", "True"]


def test_a_refusal_applies_to_a_reworded_reply(run_turn):
    async def handler(inbound):
        await inbound.reply(f"Wording {inbound.attempt}")
        await inbound.reply("Refunded" if await inbound.ask("Refund it?") else "Not refunded")

    sandbox = run_turn(handler)
    sandbox.advance(EVICTION_SECONDS)
    click(sandbox, "No")
    assert sandbox.platform.texts() == ["Wording 1", "Refund it?", "Not refunded"]


# Streams


@pytest.mark.parametrize("mode", ["partial", "block", "off"])
def test_a_recorded_stream_is_closed_unstarted(run_turn, mode):
    starts, streams, outcomes = [], [], []

    async def generate(attempt):
        starts.append(attempt)
        yield ANSWER

    async def handler(inbound):
        streams.append(generate(inbound.attempt))
        async with inbound.live(mode=mode) as live:
            await live.append("Re: ")
            await live.feed(streams[-1])
            await live.append(".")
        outcomes.append((live.text, live.result))
        assert inbound.attempt > 1

    sandbox = run_turn(handler, block_size=10)
    assert (starts, streams[1].ag_frame, outcomes[1]) == ([1], None, outcomes[0])
    assert "\n\n".join(sandbox.platform.texts()) == outcomes[0][0] == f"Re: {ANSWER}."


@pytest.mark.parametrize("first_reply", ["after_status", "error"])
def test_a_final_that_was_not_streamed_does_not_replace_a_stream(run_turn, first_reply):
    async def handler(inbound):
        if inbound.attempt > 1:
            await inbound.reply(stream_chunks("answer"))
            return
        if first_reply == "after_status":
            await inbound.progress("Searching")
            await inbound.reply("wait")
        else:
            async with inbound.live(mode="off") as live:
                await live.feed(stream_chunks("partial"))
                await live.finish("failed", error=True)
        raise RuntimeError

    assert run_turn(handler).platform.texts() == ["answer"]


def test_a_skipped_stream_leaves_the_names_after_it_unchanged(run_turn):
    calls, results = [], []

    async def look_up(value):
        calls.append(value)
        return value

    async def handler(inbound):
        async def generate():
            await inbound.reply("aside")
            yield await inbound.run_step("look_up", look_up, "inner", idempotent=True)

        await inbound.reply(generate())
        results.append(await inbound.run_step("look_up", look_up, "outer", idempotent=True))
        await inbound.reply("after")
        assert inbound.attempt > 1

    sandbox = run_turn(handler, live="off")
    assert (calls, results) == (["inner", "outer"], ["outer", "outer"])
    assert sandbox.platform.texts() == ["aside", "inner", "after"]


def create_streaming_asker(get_offer):
    async def handler(inbound):
        async def generate():
            yield get_offer(inbound.attempt)
            await asyncio.sleep(5)
            yield " Done." if await inbound.ask("Refund it?") else " Not done."

        await inbound.reply(generate())

    return handler


def test_an_eviction_leaves_the_preview_unmarked(run_turn):
    sandbox = run_turn(create_streaming_asker(lambda _: "I can refund 10."))
    sandbox.advance(EVICTION_SECONDS)
    assert sandbox.platform.texts() == ["I can refund 10.", "Refund it?"]
    click(sandbox, "Yes")
    sandbox.settle()
    assert sandbox.platform.texts() == ["I can refund 10. Done.", "Refund it?"]


def test_an_approval_does_not_cover_a_stream_whose_text_differs(run_turn):
    sandbox = run_turn(create_streaming_asker(lambda attempt: "Pay 100." if attempt == 1 else "Pay 9."))
    for _ in range(2):
        sandbox.advance(EVICTION_SECONDS)
        assert "Done" not in str(sandbox.platform.texts())
        click(sandbox, "Yes")
        sandbox.settle()
    assert sandbox.platform.texts() == ["Pay 9. Done.", "Refund it?", "Pay 9.\n\nRefund it?"]


@pytest.mark.parametrize("is_failing", [False, True])
def test_a_preview_is_marked_if_its_turn_ends_without_it(run_turn, is_failing):
    async def handler(inbound):
        if inbound.attempt == 1:
            await create_streaming_asker(lambda _: "I can refund 10.")(inbound)
        assert not is_failing

    sandbox = run_turn(handler)
    sandbox.advance(EVICTION_SECONDS)
    click(sandbox, "Yes")
    sandbox.settle()
    assert sandbox.platform.texts()[0] == "I can refund 10." + INTERRUPTED_MARKER
