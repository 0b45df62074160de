"""`bypass_queue` and `cancel_running`. Most tests run on virtual time."""

import asyncio

import pytest

from sendledger import InvalidConfig, Messages
from sendledger.adapters.qa import QAPlatform
from sendledger.testkit import crash_test
from tests.messages.inbound.bots import hang
from tests.support.engines import create_qa
from tests.support.wait import wait_until


async def stop(inbound):
    await inbound.reply(f"Stopped {await inbound.cancel_running()}")


async def answer_slowly(inbound):
    await asyncio.sleep(20)
    await inbound.reply(f"re: {inbound.text}")


def create_setup(handler, stop_handler=stop):
    def register(messages):
        messages.on_message(handler)
        messages.on_command("stop", bypass_queue=True)(stop_handler)

    return register


def say(sandbox, *texts, chat="ada", **fields):
    for text in texts:
        sandbox.platform.say(chat, text, **fields)
        sandbox.advance(1)


def list_turns(sandbox):
    summaries = sandbox.run(lambda messages: messages.state.list(direction="inbound"))
    return list(sandbox.run(lambda messages: messages.state.find_many([each.id for each in summaries])).values())


def get_turn(sandbox, text):
    return next(turn for turn in list_turns(sandbox) if turn.message.body.text == text)


@pytest.mark.parametrize("dispatch", ["serial", "concurrent"])
def test_stop_ends_running_and_queued_turns_but_no_later_one(sandbox, dispatch):
    sandbox.start(create_setup(answer_slowly), dispatch=dispatch)
    say(sandbox, "elsewhere", chat="bob")
    say(sandbox, "one", "two")
    sandbox.platform.say("ada", "/stop")
    say(sandbox, "three")
    assert sandbox.platform.texts() == ["Stopped 2"]
    sandbox.crash()
    sandbox.settle()
    assert sorted(sandbox.platform.texts()) == ["Stopped 2", "re: elsewhere", "re: three"]
    assert get_turn(sandbox, "one").attempts == 1


def test_stop_ends_a_turn_in_backoff(sandbox):
    async def fail(inbound):
        raise RuntimeError

    sandbox.start(create_setup(fail), handler_attempts=100)
    say(sandbox, "one")
    sandbox.advance(60)
    say(sandbox, "/stop")
    assert (sandbox.platform.texts(), get_turn(sandbox, "one").status) == (["Stopped 1"], "handled")


@pytest.mark.parametrize("dispatch", ["serial", "interrupt"])
def test_stop_ends_a_waiting_turn_and_removes_its_buttons(sandbox, dispatch):
    async def ask(inbound):
        await inbound.reply(f"Approved: {await inbound.ask('Deploy?')}")

    sandbox.start(create_setup(ask), dispatch=dispatch)
    say(sandbox, "deploy")
    [question] = sandbox.platform.shown()
    say(sandbox, "/stop")
    sandbox.platform.press(question, "Yes")
    sandbox.advance(7200)
    assert [(each.text, each.buttons) for each in sandbox.platform.shown()] == [("Deploy?", ()), ("Stopped 1", ())]


def test_stop_marks_a_live_reply_as_interrupted(sandbox):
    async def stream():
        for index in range(100):
            yield f"word{index} "
            await asyncio.sleep(0.5)

    async def reply_with_stream(inbound):
        await inbound.reply(stream())

    sandbox.start(create_setup(reply_with_stream))
    say(sandbox, "talk")
    sandbox.advance(3)
    say(sandbox, "/stop")
    sandbox.settle()
    preview, confirmation = sandbox.platform.texts()
    assert preview.startswith("word0") and "word20" not in preview and "interrupted" in preview.lower()
    assert confirmation == "Stopped 1"


@pytest.mark.parametrize("trigger", ["stop", "stop_while_waiting", "newer_message"])
def test_step_in_flight_records_its_result_before_the_turn_ends(sandbox, trigger):
    calls = []

    async def handler(inbound):
        async def refund():
            await asyncio.sleep(10)
            return await inbound.run_step("nested", lambda: "r1", idempotent=False)

        async def refund_and_continue():
            await inbound.run_step("refund", refund, idempotent=False)
            calls.append("continued")

        if inbound.text == "refund":
            await asyncio.gather(refund_and_continue(), *([inbound.ask("OK?")] if "waiting" in trigger else []))

    sandbox.start(create_setup(handler), dispatch="interrupt" if trigger == "newer_message" else "serial")
    say(sandbox, "refund", "never mind" if trigger == "newer_message" else "/stop")
    assert ("Stopped 1" in sandbox.platform.texts()) == (trigger != "newer_message")
    sandbox.advance(15)
    turn = get_turn(sandbox, "refund")
    assert (turn.status, turn.steps["refund"].completion.result, calls) == ("handled", '"r1"', [])


@pytest.mark.parametrize("action", ["step", "question"])
def test_no_step_or_question_starts_after_the_request(sandbox, action):
    calls, is_requested = [], asyncio.Event()

    async def handler(inbound):
        await is_requested.wait()
        try:
            if action == "question":
                await inbound.ask("Refund?")
            await inbound.run_step("refund", calls.append, "refund", idempotent=False)
        except Exception as error:
            calls.append(error)

    async def release_after_request(messages):
        while not (await messages.state.inbound(id)).cancelled_by:
            await asyncio.sleep(0.001)
        is_requested.set()

    sandbox.start(create_setup(handler))
    say(sandbox, "refund")
    id = get_turn(sandbox, "refund").id
    sandbox.platform.say("ada", "/stop")
    sandbox.run(release_after_request)
    sandbox.settle()
    assert (calls, get_turn(sandbox, "refund").steps, sandbox.platform.texts()) == ([], {}, ["Stopped 1"])


def test_unknown_outcome_in_a_cancelled_turn_is_logged(sandbox, caplog):
    async def handler(inbound):
        await inbound.run_step("refund", asyncio.sleep, 100, idempotent=False)

    sandbox.start(create_setup(handler))
    say(sandbox, "refund", "/stop")
    sandbox.crash()
    sandbox.settle()
    assert get_turn(sandbox, "refund").status == "handled"
    assert "its step 'refund' may or may not have run" in caplog.text


def test_stop_in_a_group_ends_only_the_senders_turns(sandbox):
    sandbox.start(create_setup(answer_slowly), session_scope="sender", require_mention=False)
    say(sandbox, "bob's", chat="#team", sender="bob")
    say(sandbox, "ada's", "/stop", chat="#team", sender="ada")
    sandbox.settle()
    assert sandbox.platform.texts() == ["Stopped 1", "re: bob's"]


def test_rerun_of_stop_keeps_its_count_and_spares_later_turns(sandbox):
    async def stop_slowly(inbound):
        count = await inbound.cancel_running()
        await asyncio.sleep(5)
        await inbound.reply(f"Stopped {count}")

    sandbox.start(create_setup(answer_slowly, stop_slowly))
    say(sandbox, "one", "/stop", "two")
    sandbox.crash()
    sandbox.settle()
    assert sandbox.platform.texts() == ["Stopped 1", "re: two"]


def test_stop_survives_a_crash_at_every_boundary():
    def assert_stops_once(sandbox):
        say(sandbox, "one", "two", "/stop")
        sandbox.settle()
        assert sandbox.platform.texts() == ["Stopped 2"]

    assert any("cancellation_requested" in each for each in crash_test(create_setup(answer_slowly), assert_stops_once))


async def has_running_count(messages, expected_count):
    return (await messages.state.counts()).get("handling") == expected_count


@pytest.mark.both_databases
async def test_stop_recorded_by_a_process_without_handlers_cancels_handlers_in_any_process(database_url, create_bot):
    worker, updates = create_bot(hang), QAPlatform()
    worker.on_command("stop", bypass_queue=True)(stop)
    async with worker, Messages(database_url, {"qa": create_qa(platform=worker.platform)}, webhooks=None) as web:
        await web.receive("qa", updates.say("ada", "in the worker").raw)
        async with web.receive_context("qa", updates.say("ada", "in the other process").raw) as context:
            dispatch = asyncio.create_task(context.dispatch(hang))
            await wait_until(lambda: has_running_count(web, 2))
            await web.receive("qa", updates.say("ada", "/stop").raw)
            assert await dispatch is False
        assert await worker.wait_for_outcomes(3) == ["handled"] * 3
    assert worker.platform.texts() == ["Stopped 2"]


def test_bypass_queue_requires_a_command_name():
    with pytest.raises(InvalidConfig, match="bypass_queue"):
        Messages("sqlite:///unused.db").on_command(stop, bypass_queue=True)
