"""Dialogues, on virtual time."""

import asyncio
from contextlib import suppress

import pytest

from sendledger import Failure, InvalidInput, QuestionChanged, Sender
from sendledger.adapters.qa import Update
from sendledger.replay.inbound import suspended_handlers
from sendledger.testkit import Sandbox

LONG_WAIT_SECONDS = suspended_handlers.MAX_SECONDS + 10


@pytest.fixture
def start_bot():
    sandboxes = []

    def start_bot(handler, **settings):
        sandboxes.append(sandbox := Sandbox())

        async def dispatch(inbound):
            await (handler(inbound) if inbound.text.endswith("start") else inbound.reply(f"New turn: {inbound.text}"))

        sandbox.start(lambda messages: messages.on_message(dispatch), **settings)
        return sandbox

    yield start_bot
    for sandbox in sandboxes:
        sandbox.close()


def click(sandbox, label, chat=None, **options):
    question = [post for post in sandbox.platform.shown(chat) if post.buttons][-1]
    sandbox.platform.press(question, label, **options)
    sandbox.advance(2)


def create_recording_handler(results, method="ask", *arguments, **options):
    async def handler(inbound):
        results.append(await getattr(inbound, method)("Question?", *arguments, **options))
        await inbound.reply(f"Result: {results[-1]}")

    return handler


@pytest.mark.parametrize("wait_seconds", [1, LONG_WAIT_SECONDS])
@pytest.mark.parametrize(
    ("method", "arguments", "typed", "expected"),
    [
        ("ask", (), "Yes!", True),
        ("ask", (), " no ", False),
        ("ask_text", (), "Order 42", "Order 42"),
        ("ask_choice", (["Tea", "Coffee"],), "coffee", "Coffee"),
        ("ask_choice", (["Tea", "Coffee"],), "1", "Tea"),
        ("ask_choice", (["2", "1"],), "1", "1"),
        ("ask_choice", (["mb", "MB"],), "mb", "mb"),
    ],
)
def test_a_typed_answer_closes_the_question(start_bot, method, arguments, typed, expected, wait_seconds):
    sandbox = start_bot(create_recording_handler(results := [], method, *arguments))
    sandbox.say("ada", "start")
    sandbox.advance(wait_seconds)
    sandbox.say("ada", typed)
    assert [(result, result.sender.id, result.timed_out) for result in results] == [(expected, "ada", False)]
    assert sandbox.platform.texts() == ["Question?", f"Result: {expected}"]
    assert not any(post.buttons for post in sandbox.platform.shown())


@pytest.mark.parametrize(("method", "arguments"), [("ask", ()), ("ask_text", ()), ("ask_choice", (["Tea"],))])
def test_a_timeout_gives_a_false_result_and_removes_the_buttons(start_bot, method, arguments):
    sandbox = start_bot(create_recording_handler(results := [], method, *arguments, timeout=600))
    sandbox.say("ada", "start")
    sandbox.advance(590)
    assert not results
    sandbox.advance(20)
    assert [(bool(result), result.sender, result.timed_out) for result in results] == [(False, None, True)]
    assert not any(post.buttons for post in sandbox.platform.shown())


def test_text_that_matches_two_choices_equally_is_not_an_answer(start_bot):
    sandbox = start_bot(create_recording_handler(results := [], "ask_choice", ["mb", "MB"]))
    sandbox.say("ada", "start")
    sandbox.say("ada", "Mb")
    assert (results, sandbox.platform.texts()) == ([], ["Question?", "New turn: Mb"])


def test_choices_are_listed_on_a_channel_without_buttons(start_bot):
    sandbox = start_bot(create_recording_handler([], "ask_choice", ["Tea", "Coffee"]), buttons=False)
    sandbox.say("ada", "start")
    sandbox.say("ada", "2")
    assert sandbox.platform.texts() == ["Question?\n\n1. Tea\n2. Coffee", "Result: Coffee"]


def test_other_messages_are_handled_while_a_question_is_open(start_bot):
    sandbox = start_bot(create_recording_handler([]))
    sandbox.say("ada", "start")
    sandbox.say("ada", "what does it cost")
    click(sandbox, "Yes")
    assert sandbox.platform.texts() == ["Question?", "New turn: what does it cost", "Result: True"]


def test_in_interrupt_mode_another_message_ends_the_waiting_turn(start_bot):
    sandbox = start_bot(create_recording_handler(results := []), dispatch="interrupt")
    sandbox.say("ada", "start")
    sandbox.say("ada", "never mind")
    sandbox.advance(4000)
    assert (results, sandbox.platform.texts()) == ([], ["Question?", "New turn: never mind"])
    assert not any(post.buttons for post in sandbox.platform.shown())


def test_only_a_long_wait_causes_a_rerun(start_bot):
    attempts = []

    async def handler(inbound):
        await inbound.ask("First?")
        await inbound.ask("Second?")
        attempts.append(inbound.attempt)

    sandbox = start_bot(handler, handler_attempts=1)
    sandbox.say("ada", "start")
    click(sandbox, "Yes")
    sandbox.advance(LONG_WAIT_SECONDS)
    click(sandbox, "Yes")
    assert (attempts, sandbox.platform.texts()) == ([2], ["First?", "Second?"])


def test_the_number_of_waiting_tasks_is_bounded(start_bot):
    running = set()

    async def handler(inbound):
        running.add(inbound.id)
        try:
            await inbound.reply(f"Result: {await inbound.ask('Question?')}")
        finally:
            running.discard(inbound.id)

    sandbox = start_bot(handler)
    for index in range(50):
        sandbox.platform.say(f"user{index}", "start")
    sandbox.advance(10)
    assert len(running) == suspended_handlers.MAX_HANDLERS
    click(sandbox, "Yes", "user0")
    sandbox.advance(LONG_WAIT_SECONDS)
    assert (running, sandbox.platform.texts("user0")) == (set(), ["Question?", "Result: True"])


def test_any_permitted_person_in_another_chat_can_answer(start_bot):
    sandbox = start_bot(create_recording_handler(results := [], to="qa:#managers", person=["kim", "lee"]))
    sandbox.say("ada", "start")
    sandbox.say("ada", "yes")
    click(sandbox, "Yes", sender="eve")
    assert not results
    sandbox.say("#managers", "yes", sender="lee")
    assert [result.sender.id for result in results] == ["lee"]
    assert sandbox.platform.texts("ada") == ["New turn: yes", "Result: True"]


def test_a_typed_yes_does_not_choose_between_several_questions(start_bot):
    sandbox = start_bot(create_recording_handler([], to="qa:kim"))
    sandbox.say("ada", "start")
    sandbox.say("bob", "start")
    sandbox.say("kim", "yes")
    assert sandbox.platform.texts("kim") == ["Question?", "Question?", "New turn: yes"]
    sandbox.say("kim", "yes", reply_to=sandbox.platform.shown("kim")[0].id)
    assert (sandbox.platform.texts("ada"), sandbox.platform.texts("bob")) == (["Result: True"], [])


@pytest.mark.parametrize("chats", [("ada", "bob", "eve"), ("bob", "eve", "ada"), ("eve", "ada", "bob")])
def test_text_answers_the_newest_of_turns_with_equal_timestamps(start_bot, chats):
    async def ask_kim(inbound):
        await inbound.reply(f"Got {await inbound.ask_text('Which?', to='qa:kim')}")

    sandbox = start_bot(ask_kim)
    for chat in chats:
        sandbox.platform.say(chat, "start")
    sandbox.settle()
    assert len({state.accepted_at for state in sandbox.env.log.inbound.values()}) == 1
    for text in ("first", "second", "third"):
        sandbox.say("kim", text)
    assert [sandbox.platform.texts(chat) for chat in chats] == [["Got third"], ["Got second"], ["Got first"]]


def test_a_redelivered_message_does_not_answer_a_later_question(start_bot):
    sandbox = start_bot(create_recording_handler(results := []))
    earlier = sandbox.platform.say("ada", "yes")
    sandbox.say("ada", "start")
    sandbox.platform.redeliver(earlier)
    sandbox.advance(5)
    assert not results


def test_a_typed_yes_does_not_approve_a_question_that_is_not_yet_posted(start_bot):
    sandbox = start_bot(create_recording_handler(results := []))
    sandbox.platform.fail(Failure("rate_limit", "slow down", not_posted=True, retry_after=20))
    sandbox.platform.say("ada", "start")
    sandbox.advance(5)
    sandbox.platform.say("ada", "yes")
    sandbox.advance(60)
    assert (results, sandbox.platform.texts()) == ([], ["Question?", "New turn: yes"])


def test_a_typed_answer_counts_while_the_question_has_no_receipt(start_bot):
    sandbox = start_bot(create_recording_handler(results := []))
    sandbox.platform.fail(Failure("transient", "no response"), after=True)
    sandbox.platform.say("ada", "start")
    sandbox.env.scheduler.run(5, lambda: bool(sandbox.platform.shown()))
    sandbox.say("ada", "yes")
    assert (results, sandbox.platform.texts()) == ([True], ["Question?", "Result: True"])


@pytest.mark.parametrize("is_reply", [False, True])
def test_a_typed_yes_to_an_earlier_wording_does_not_approve_the_new_one(start_bot, is_reply):
    paid = []

    async def handler(inbound):
        async with asyncio.TaskGroup() as tasks:
            approval = tasks.create_task(inbound.ask(f"Refund {10 * inbound.attempt}?"))
            await asyncio.sleep(1)
            assert inbound.attempt > 1
        paid.append(approval.result())

    sandbox = start_bot(handler)
    sandbox.platform.say("ada", "start")
    sandbox.env.scheduler.run(300, lambda: len(sandbox.platform.shown()) == 2)
    first, second = sandbox.platform.shown()
    sandbox.advance(0.5)
    sandbox.say("ada", "yes", **{"reply_to": first.id} if is_reply else {"at": second.at - 0.5})
    assert (paid, sandbox.platform.texts()) == ([], ["Refund 10?", "Refund 20?", "New turn: yes"])


def test_a_question_in_a_channel_is_answered_in_its_own_thread_but_in_no_other(start_bot):
    sandbox = start_bot(create_recording_handler(results := [], to="qa:#managers", person="kim"))
    sandbox.say("ada", "start")
    [question] = sandbox.platform.shown()
    sandbox.say("#managers/other", "no", sender="kim")
    sandbox.say(f"#managers/{question.id}", "yes", sender="kim", reply_to=question.id)
    assert results == [True]


def test_a_message_that_starts_a_thread_answers_a_question_in_its_channel(start_bot):
    """Slack reports every message outside a thread in this way."""
    sandbox = start_bot(create_recording_handler(results := [], to="qa:#managers", person="kim"))
    sandbox.say("ada", "start")
    sandbox.say("#managers/root", "yes", sender="kim", message="root")
    assert results == [True]


@pytest.mark.parametrize("typed", ["@bot yes", "yes @bot"])
def test_a_mention_is_not_part_of_a_typed_decision(start_bot, typed):
    sandbox = start_bot(create_recording_handler(results := []), require_mention=True)
    sandbox.say("#team", "@bot start")
    sandbox.say("#team", typed)
    assert results == [True]


def test_an_undated_answer_counts_after_the_clock_steps_forward(start_bot):
    sandbox = start_bot(create_recording_handler(results := []))
    sandbox.env.clock_offset += 600
    sandbox.say("ada", "start")
    sandbox.say("ada", "yes", at=0.0)
    assert results == [True]


def test_a_retried_dead_letter_asks_its_open_question_again(start_bot):
    async def handler(inbound):
        approval = asyncio.create_task(inbound.ask("Question?"))
        await asyncio.sleep(1)
        assert inbound.attempt > 1
        await inbound.reply(f"Result: {await approval}")

    sandbox = start_bot(handler, handler_attempts=1, failure_notice="")
    sandbox.say("ada", "start")
    sandbox.advance(2)
    sandbox.advance(5000)
    [summary] = sandbox.run(lambda messages: messages.state.list(direction="inbound"))
    sandbox.run(lambda messages: messages.state.retry(summary.id))
    sandbox.advance(5)
    click(sandbox, "Yes")
    assert sandbox.platform.texts() == ["Question?", "Question?", "Result: True"]


def test_concurrent_questions_are_answered_in_any_order(start_bot):
    async def handler(inbound):
        answers = await asyncio.gather(inbound.ask("Kim?", to="qa:kim"), inbound.ask("Lee?", to="qa:lee"))
        await inbound.reply(f"Result: {answers}")

    sandbox = start_bot(handler)
    sandbox.say("ada", "start")
    click(sandbox, "No", "lee")
    sandbox.advance(LONG_WAIT_SECONDS)
    click(sandbox, "Yes", "kim")
    assert sandbox.platform.texts("ada") == ["Result: [True, False]"]


def test_a_cancelled_wait_withdraws_its_question(start_bot):
    async def handler(inbound):
        with suppress(TimeoutError):
            await asyncio.wait_for(inbound.ask("Question?"), 5)
        await inbound.reply("Continued")

    sandbox = start_bot(handler)
    sandbox.say("ada", "start")
    sandbox.advance(10)
    assert [(post.text, post.buttons) for post in sandbox.platform.shown()] == [("Question?", ()), ("Continued", ())]
    assert sandbox.run(lambda messages: messages.state.counts())["handled"] == 1


def test_an_approval_does_not_cover_a_rerun_whose_earlier_reply_differs(start_bot):
    paid = []

    async def handler(inbound):
        amount = min(10 * inbound.attempt, 20)
        await inbound.reply(f"I can refund {amount}")
        if await inbound.ask("Refund it?"):
            paid.append(amount)

    sandbox = start_bot(handler)
    sandbox.say("ada", "start")
    sandbox.crash()
    click(sandbox, "Yes")
    assert not paid and sandbox.platform.texts().count("Refund it?") == 2


@pytest.mark.parametrize(("second_label", "expected"), [("Yes", [True, True]), ("No", [True, QuestionChanged])])
def test_a_delivered_approval_is_never_contradicted(start_bot, second_label, expected):
    results = []

    async def handler(inbound):
        try:
            results.append(await inbound.ask(f"Wording {inbound.attempt}?", name="refund"))
        except QuestionChanged as error:
            results.append(type(error))
        await asyncio.sleep(30)

    sandbox = start_bot(handler)
    sandbox.say("ada", "start")
    click(sandbox, "Yes")
    sandbox.crash()
    sandbox.advance(5)
    click(sandbox, second_label)
    assert results == expected


def test_a_refusal_applies_to_a_reworded_named_question(start_bot):
    async def handler(inbound):
        await inbound.reply(f"Result: {await inbound.ask(f'Wording {inbound.attempt}?', name='refund')}")

    sandbox = start_bot(handler)
    sandbox.say("ada", "start")
    sandbox.advance(LONG_WAIT_SECONDS)
    click(sandbox, "No")
    assert sandbox.platform.texts() == ["Wording 1?", "Result: False"]


def test_answers_are_in_the_transcript(start_bot):
    transcripts = []

    async def handler(inbound):
        transcripts.append([entry.body.text for entry in await inbound.transcript()])
        await inbound.ask("Refund?")
        await inbound.ask_text("Why?")
        transcripts.append([entry.body.text for entry in await inbound.transcript()])
        await inbound.reply("Done")

    sandbox = start_bot(handler)
    sandbox.say("ada", "start")
    click(sandbox, "Yes")
    sandbox.advance(LONG_WAIT_SECONDS)
    sandbox.say("ada", "Broken")
    dialogue = ["start", "Refund?", "Yes", "Why?", "Broken"]
    assert transcripts == [["start"], ["start"], dialogue]
    entries = sandbox.run(lambda messages: messages.state.transcript("qa:ada"))
    assert [entry.body.text for entry in entries] == [*dialogue, "Done"]


@pytest.mark.parametrize(
    ("method", "arguments", "options", "phrase"),
    [
        ("ask", (), {"to": "qa:#managers"}, "not a direct chat, so the question needs the argument person"),
        ("ask", (), {"to": "other:kim"}, "unknown channel 'other'"),
        ("ask", (), {"person": []}, "person must have 1 to 1000 user ids, got 0"),
        ("ask", (), {"person": Sender("kim")}, r"person must be a user id or several, got Sender\(id='kim'"),
        ("ask", (), {"person": ["kim", None]}, "person must be a user id or several, got None"),
        ("ask", (), {"timeout": 0}, "timeout must be a positive, finite number of seconds, got 0"),
        ("ask_text", (), {"timeout": float("inf")}, "timeout must be a positive, finite number of seconds, got inf"),
        ("ask_choice", ([],), {}, "choices must be 1 to 25 different strings"),
        ("ask_choice", (["A", "A"],), {}, "choices must be 1 to 25 different strings"),
        ("ask_choice", ("AB",), {}, "choices must be a list of strings"),
    ],
)
def test_an_invalid_question_records_nothing(start_bot, method, arguments, options, phrase):
    async def handler(inbound):
        with pytest.raises(InvalidInput, match=phrase):
            await getattr(inbound, method)("Question?", *arguments, **options)
        await inbound.reply("Checked")

    sandbox = start_bot(handler)
    sandbox.say("ada", "start")
    assert sandbox.platform.texts() == ["Checked"]


def test_an_interruption_that_waits_for_a_step_ends_a_turn_that_asks_meanwhile(start_bot):
    async def handler(inbound):
        step = asyncio.create_task(inbound.run_step("refund", asyncio.sleep, 10, idempotent=False))
        await asyncio.sleep(5)
        await asyncio.gather(step, inbound.ask("Question?"))

    sandbox = start_bot(handler, dispatch="interrupt")
    sandbox.platform.say("ada", "start")
    sandbox.advance(2)
    sandbox.platform.say("ada", "never mind")
    sandbox.advance(15)
    assert sandbox.run(lambda messages: messages.state.counts())["handled"] == 2
    assert not any(post.buttons for post in sandbox.platform.shown())


def test_a_question_in_a_receive_context_times_out_by_the_wall_clock(start_bot):
    sandbox = start_bot(create_recording_handler(results := [], timeout=3600))

    async def dispatch(messages):
        async with messages.receive_context("qa", Update("1", "ada", "ada", text="start").raw) as context:
            asyncio.get_running_loop().call_later(5, setattr, sandbox.env, "clock_offset", 3600)
            await context.dispatch()

    sandbox.run(dispatch)
    assert [result.timed_out for result in results] == [True] and sandbox.env.now < 60
