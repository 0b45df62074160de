"""Each recording is made in a sandbox, and is replayed both as a ledger and as an export."""

import asyncio
from datetime import timedelta
from itertools import count

import pytest

from sendledger import Button, InvalidInput, Messages, StepError
from sendledger.adapters import Failure
from sendledger.testkit import replay
from tests.testkit.recordings.bots import (
    assert_same,
    create_bot,
    echo,
    list_changes,
    press_last,
    quote_transcript,
    say_all,
)


async def show_everything(inbound, messages, variant=None):
    if inbound.kind == "action":
        await inbound.show_toast("Saved")
        await inbound.edit_message(f"Chose {len(inbound.value)}" + ("!" if variant == "click" else ""))
        return

    async def stream():
        for word in ("one ", "two ", "four" if variant == "stream" else "three"):
            yield word
            await asyncio.sleep(2)

    await inbound.add_reaction("👎" if variant == "reaction" else "👍")
    first, second = await inbound.reply("Draft"), await inbound.reply("Temporary")
    await messages.edit(first, "Other" if variant == "edit" else "Final")
    if variant != "delete":
        await messages.delete(second)
    await inbound.reply(stream())
    await inbound.reply("Link", attachments=[f"https://example.org/{'b' if variant == 'file' else 'a'}.pdf"])
    await messages.send("tg:9", "Other" if variant == "chat" else "Copy", key=f"{inbound.id}:copy")
    await inbound.reply("Later" if variant == "schedule" else "Soon", send_at=timedelta(days=9), timeout=0)
    await inbound.reply("Pick", buttons=[Button("A", "a" * 100), Button("C" if variant == "button" else "B")])
    await inbound.reply("Done" if variant == "markup" else "**Done**")


def use_everything(sandbox):
    sandbox.say("tg:1", "go")
    press_last(sandbox, "tg:1", "A")


def test_each_kind_of_content_is_compared(record):
    path = record(create_bot(show_everything, working_reaction="👀"), use_everything)
    assert_same(create_bot(show_everything, working_reaction="👀"), path, 2)
    expected = {
        "click": "Chose 100!",
        "stream": "one two four",
        "reaction": "(reaction 👎)",
        "edit": "Other",
        "delete": "Temporary",
        "file": "Link (file b.pdf)",
        "chat": "Other",
        "schedule": "Later",
    }
    for variant, text in expected.items():
        bot = create_bot(lambda *args, variant=variant: show_everything(*args, variant))
        [difference] = replay(bot, path).differences
        assert text in set(difference.replayed) - set(difference.recorded), variant
    [difference] = replay(create_bot(lambda *args: show_everything(*args, "markup")), path).differences
    assert "<b>Done</b>" in set(difference.recorded) - set(difference.replayed)


def test_buttons_and_hooks_are_compared(record):
    path = record(create_bot(show_everything), say_all("go"))
    [difference] = replay(create_bot(lambda *args: show_everything(*args, "button")), path).differences
    assert "Pick [A] [B]" in difference.recorded
    assert "Pick [A] [C]" in difference.replayed
    bot = create_bot(show_everything)
    bot.before_send(lambda message: message.body.text.replace("Final", "Censored"))
    assert "Censored" in replay(bot, path).differences[0].replayed


def test_transcripts_include_resets_other_senders_and_history(record):
    times = []

    def scenario(sandbox):
        for text in ("a", "new", "b"):
            sandbox.say("tg:1", text)
        sandbox.run(lambda messages: messages.send("tg:1", "cron"))
        sandbox.say("tg:2", "other")
        sandbox.advance(100)
        times.append(sandbox.now)
        sandbox.say("tg:1", "c")

    bot = create_bot(quote_transcript)
    path = record(bot, scenario)
    assert_same(bot, path, 5)
    assert_same(bot, path, 1, since=times[0] - 1)
    assert_same(bot, path, 4, until=times[0] - 1)
    assert_same(bot, path, 4, to="tg:1")
    assert_same(bot, path, 1, text="other")
    assert list_changes(replay(create_bot(echo), path, since=times[0] - 1))[0][2] == ["c"]


def test_steps_return_recorded_outcomes_without_running(record):
    calls = []

    async def handler(inbound, _, extra_step=False):
        async def call_model(text):
            calls.append(text)
            await inbound.reply("Thinking")
            await asyncio.sleep(20)
            if text == "bad" or len(calls) == 1:
                raise ValueError("overloaded")
            return len(calls)

        try:
            number = await inbound.run_step("model", call_model, inbound.text, idempotent=True)
        except StepError as error:
            number = error
        if extra_step:
            await inbound.run_step("audit", calls.append, "audit", idempotent=False)
        await inbound.reply(f"Result {number}")

    path = record(create_bot(handler), say_all("good", "bad"))
    calls.clear()
    assert_same(create_bot(handler), path, 2)
    changed = create_bot(lambda *args: handler(*args, extra_step=True))
    assert [difference.notes for difference in replay(changed, path).differences] == [
        ["the step 'audit' has no recorded result"]
    ] * 2
    assert calls == []
    assert_same(changed, path, 2, run_steps=True)
    assert calls == ["audit", "audit"]


@pytest.mark.parametrize("step_seconds", [5.0, 5.0003, 5.0006])
def test_reply_that_replaces_status_line_of_step_is_compared(record, step_seconds):
    """With at least one `step_seconds`, the step's completion and the reply are in the same millisecond."""

    async def handler(inbound, _, prefix="Found"):
        async def search():
            await inbound.progress("Searching")
            await asyncio.sleep(step_seconds)
            return 3

        await inbound.reply(f"{prefix} {await inbound.run_step('search', search, idempotent=True)}")

    path = record(create_bot(handler), say_all("go"))
    assert_same(create_bot(handler), path, 1)
    assert list_changes(replay(create_bot(lambda *args: handler(*args, "Got")), path)) == [
        ("tg:1", ["Found 3"], ["Got 3"])
    ]


def test_question_within_step_is_not_asked_again(record):
    async def handler(inbound, _):
        async def confirm():
            return bool(await inbound.ask("Sure?"))

        await inbound.reply(str(await inbound.run_step("confirm", confirm, idempotent=True)))

    result = replay(create_bot(handler), record(create_bot(handler), say_all("go", "yes")))
    assert result.differences == []


async def ask_manager(inbound, _, question="Refund?"):
    reason = await inbound.ask_text("Why?")
    approved = await inbound.ask(question, to="tg:9", timeout=3 * 86400)
    await inbound.reply(f"{reason}: {approved}")


def test_answers_reach_questions_in_other_chats_and_reworded_ones(record):
    def scenario(sandbox):
        say_all("refund", "broken")(sandbox)
        sandbox.crash()
        sandbox.advance(600)
        press_last(sandbox, "tg:9", "Yes")
        sandbox.say("tg:2", "refund")
        sandbox.advance(3700)

    bot = create_bot(ask_manager)
    path = record(bot, scenario)
    assert_same(bot, path, 4)
    assert_same(bot, path, 3, to="tg:1")
    assert assert_same(bot, path, 3, to="tg:1", crash=True).crash_count > 20
    result = replay(create_bot(lambda *args: ask_manager(*args, "OK?")), path, to="tg:1")
    assert list_changes(result) == [("tg:9", ["Refund? [Yes] [No]"], ["OK? [Yes] [No]"])]


@pytest.mark.parametrize("dispatch", ["serial", "collect", "interrupt", "concurrent"])
def test_bursts_albums_and_cancellations(record, dispatch):
    async def handler(inbound, _):
        await inbound.reply(f"Reading {inbound.text}")
        await inbound.run_step("model", asyncio.sleep, 8, idempotent=True)
        await inbound.reply(f"Answer to {inbound.text}")

    def scenario(sandbox):
        for text, seconds in [("a", 0.3), ("b", 3), ("c", 3), ("d", 40), ("e", 2), ("f", 2), ("/stop", 30)]:
            sandbox.platform.say("tg:1", text)
            sandbox.advance(seconds)
        for text in "xy":
            sandbox.platform.say("tg:1", text, album="album")

    bot = create_bot(handler, dispatch=dispatch)
    assert_same(bot, record(bot, scenario), 9)


def test_message_written_before_question_is_not_its_answer(record):
    async def handler(inbound, _):
        for number in range(8 if inbound.text == "start" else 0):
            await inbound.reply(f"Line {number}")  # The rate limit delays the question.
        await inbound.reply(await inbound.ask_text("Name?") if inbound.text == "start" else "Noted")

    def scenario(sandbox):
        sandbox.platform.say("tg:1", "start")
        sandbox.advance(1)
        say_all("early", "Ada")(sandbox)

    assert_same(create_bot(handler), record(create_bot(handler), scenario), 3)


def test_answers_of_one_poll_keep_their_order(record):
    async def handler(inbound, _):
        await inbound.reply(await inbound.ask_text("Name?"))

    def scenario(sandbox):
        for _ in range(2):
            sandbox.say("tg:1", "/ask")
        for text in ("Ada", "Bob"):
            sandbox.platform.say("tg:1", text)

    assert_same(create_bot(handler), record(create_bot(handler), scenario), 4)


def test_operator_decisions_and_held_steps(record):
    async def handler(inbound, _):
        if inbound.text == "ask":
            await inbound.reply(str(await inbound.ask("Sure?")))
        else:
            await inbound.reply(str(await inbound.run_step("pay", asyncio.sleep, 5, idempotent=False)))

    async def resolve_last(messages):
        held = (await messages.state.list(status="dead_letter"))[-1]
        await messages.state.resolve_step(held.id, completed=True, result="paid")

    async def dismiss(messages):
        await messages.state.cancel((await messages.state.list(status="waiting"))[0].id)

    def scenario(sandbox):
        for _ in range(2):
            sandbox.platform.say("tg:1", "pay")
            sandbox.advance(1)
            sandbox.crash()
            sandbox.settle()
        sandbox.run(resolve_last)
        sandbox.say("tg:1", "ask")
        sandbox.run(dismiss)
        sandbox.say("tg:1", "yes")

    assert_same(create_bot(handler), record(create_bot(handler), scenario), 4)


def test_erased_session_reset_still_hides_history(record):
    def scenario(sandbox):
        sandbox.say("tg:-5", "hidden", sender="1")
        sandbox.say("tg:-5", "new", sender="2")
        sandbox.run(lambda messages: messages.state.erase(sender="tg:2"))
        sandbox.say("tg:-5", "next", sender="1")

    bot = create_bot(quote_transcript)
    assert_same(bot, record(bot, scenario), 2, to="tg:-5")


def test_recorded_failures_and_retries(record):
    attempts = count()

    async def handler(inbound, _):
        is_first = inbound.text == "flaky" and not next(attempts)
        await inbound.reply("First try" if is_first else inbound.text)
        if is_first or inbound.text == "bug":
            raise ValueError("no luck")
        await inbound.reply((await inbound.reply("Second")).status)

    def scenario(sandbox):
        say_all("flaky", "bug")(sandbox)
        sandbox.platform.lose_answer()
        sandbox.say("tg:1", "lost")
        sandbox.platform.fail(Failure("permission", "blocked", not_posted=True), skip=1)
        sandbox.say("tg:1", "blocked")

    path = record(create_bot(handler), scenario)
    assert_same(create_bot(handler), path, 4)
    fixed = {difference.text: difference for difference in replay(create_bot(echo), path).differences}["bug"]
    assert (fixed.recorded, fixed.replayed) == (
        ["bug", "Sorry, something went wrong and I could not answer that."],
        ["bug"],
    )


def test_new_exception_is_reported(record):
    async def fail(*_):
        raise KeyError("price")

    [difference] = replay(create_bot(fail), record(create_bot(echo), say_all("a"))).differences
    assert difference.notes == ["the handler failed: KeyError: 'price'"]


def test_present_filters_decide_what_is_dropped(record):
    bot = create_bot(echo, allow_users=[1])
    path = record(bot, lambda sandbox: [sandbox.say(chat, "hi") for chat in ("tg:1", "tg:2")])
    assert_same(bot, path, 2)
    assert list_changes(replay(create_bot(echo, allow_users=[2]), path)) == [("tg:1", ["hi"], []), ("tg:2", [], ["hi"])]


def test_erased_conversations_are_left_out(record):
    def scenario(sandbox):
        sandbox.say("tg:1", "secret")
        sandbox.say("tg:2", "public")
        sandbox.run(lambda messages: messages.state.erase("tg:1"))
        sandbox.say("tg:1", "again")

    bot = create_bot(quote_transcript)
    assert_same(bot, record(bot, scenario), 2)


def test_turn_that_needs_unrecorded_bytes_is_skipped(record):
    async def handler(inbound, messages):
        if inbound.attachments:
            await inbound.reply((await inbound.attachments[0].read()).decode())
        await quote_transcript(inbound, messages)

    def scenario(sandbox):
        sandbox.say("tg:1", attachments=[sandbox.platform.upload(b"data", "a.txt")])
        sandbox.say("tg:1", "next")

    path = record(create_bot(handler), scenario)
    with pytest.raises(InvalidInput, match=r"1 skipped because the handler reads an attachment .* allow_skipped=True"):
        replay(create_bot(handler), path)
    result = replay(create_bot(handler), path, allow_skipped=True)
    assert (result.differences, result.turn_count) == ([], 1)
    assert result.skipped == {"the handler reads an attachment outside a step": 1}


def test_order_across_conversations_and_recorded_times_are_kept(record):
    tickets = []

    async def handler(inbound, _):
        tickets.append(inbound.address)
        await inbound.reply(f"Ticket {len(tickets)}")
        await inbound.reply("Reminder", send_at=timedelta(minutes=2), timeout=0)

    def scenario(sandbox):
        for chat in (1, 2, 1, 3, 2, 1):
            sandbox.say(f"tg:{chat}", "hi")
        sandbox.advance(200)

    path = record(create_bot(handler), scenario)
    tickets.clear()
    assert_same(create_bot(handler), path, 6)


def test_crash_finds_unkeyed_send(record):
    async def greet(inbound, messages):
        await messages.send(inbound.address, "Hello")

    bot = create_bot(greet)
    path = record(bot, say_all("a", "b"))
    assert_same(bot, path, 2)
    result = replay(bot, path, crash=True)
    assert list_changes(result) == [("tg:1", ["Hello"], ["Hello", "Hello"])] * 2
    assert result.differences[0].notes[0].startswith('with a crash after the ledger recorded "Accepted"')


def test_crash_passes_correct_bot(record):
    bot = create_bot(quote_transcript)
    assert assert_same(bot, record(bot, say_all("a", "b", "c")), 3, crash=True).crash_count >= 3 * 10


def test_invalid_source_or_empty_selection_is_rejected(record, tmp_path):
    bot = create_bot(echo)
    path = record(bot, say_all("a"))
    with pytest.raises(InvalidInput, match="no inbound event to replay"):
        replay(bot, path, to="tg:404")
    with pytest.raises(InvalidInput, match=r"1 skipped because the bot has no handler .* 'tg'"):
        replay(Messages(), path)
    with pytest.raises(InvalidInput, match=r"cannot read the source .*missing"):
        replay(bot, tmp_path / "missing")
    with pytest.raises(InvalidInput, match=r"there is no ledger in .*missing"):
        replay(bot, f"sqlite:///{tmp_path}/missing")
    assert not (tmp_path / "missing").exists()
    (tmp_path / "rows.csv").write_text("id,direction\n")
    with pytest.raises(InvalidInput, match=r"rows\.csv, line 1, is not"):
        replay(bot, tmp_path / "rows.csv")
