import asyncio
import re
import signal

import pytest

from sendledger import Messages
from sendledger.adapters.qa import QAPlatform
from tests.messages.inbound.bots import Bot
from tests.support.engines import Clock, create_qa, create_rejection
from tests.support.processes import KILLED, Worker, signal_worker_when

pytestmark = pytest.mark.both_databases


def create_asking_handler(question="Deploy?", **options):
    async def handler(inbound):
        await inbound.reply("approved" if await inbound.ask(question, **options) else "declined")

    return handler


@pytest.mark.parametrize(("label", "expected_reply"), [("Yes", "approved"), ("No", "declined")])
async def test_only_first_answer_of_asked_user_counts(start, label, expected_reply):
    bot = await start(create_asking_handler(person="boss"))
    bot.platform.say("#room", "deploy", sender="ann")
    [question] = await bot.wait_for_posts(1)
    for sender, clicked_label in [("eve", "Yes"), ("ann", "No"), ("boss", label), ("boss", "Yes"), ("boss", "No")]:
        bot.platform.press(question, clicked_label, sender=sender)
    assert await bot.wait_for_outcomes(6) == ["handled", *["stray_answer"] * 2, "handled", *["stray_answer"] * 2]
    assert bot.platform.texts() == ["Deploy?", expected_reply]


async def test_typed_answer_needs_approval_code(start):
    bot = await start(create_asking_handler(), buttons=False, require_mention=True)
    bot.platform.say("#room", "@bot deploy")
    [question] = await bot.wait_for_posts(1)
    bot.platform.say("#room", "yes")
    bot.platform.say("#room", re.search(r"no \w{6}", question.text)[0].upper() + "!")
    assert await bot.wait_for_outcomes(3) == ["handled", "not_mentioned", "handled"]
    assert bot.platform.texts()[1:] == ["declined"]


async def ask_then_stop(create_bot):
    async with create_bot(create_asking_handler(), grace=60) as bot:
        bot.platform.say("ann", "deploy")
        [question] = await bot.wait_for_posts(1)
    return bot.platform, question


async def test_question_survives_restart_without_resend(create_bot):
    platform, question = await asyncio.wait_for(ask_then_stop(create_bot), 30)
    async with create_bot(create_asking_handler(), platform=platform, handler_attempts=1) as bot:
        platform.press(question, "Yes")
        await bot.wait_until_finished(2)
    assert platform.texts() == ["Deploy?", "approved"]


async def test_restart_does_not_extend_question_timeout(create_bot):
    platform, question = await ask_then_stop(create_bot)
    platform.press(question, "Yes")
    async with create_bot(create_asking_handler(), platform=platform, runtime=Clock(3601)) as bot:
        await bot.wait_until_finished(2)
    assert platform.texts() == ["Deploy?", "declined"]


@pytest.mark.usefixtures("idle_clock")
async def test_approval_does_not_apply_to_changed_question(create_bot):
    platform, question = await ask_then_stop(create_bot)
    platform.press(question, "Yes")
    async with create_bot(create_asking_handler("Delete everything?", timeout=0.5), platform=platform) as bot:
        await bot.wait_for_posts(3)
    assert platform.texts() == ["Deploy?", "Delete everything?", "declined"]


async def wait_for_answer(database_url, path):
    async with Bot(database_url, create_asking_handler(), path=path):
        await asyncio.Event().wait()


async def test_answer_recorded_while_worker_is_dead_counts(create_bot, database_url, tmp_path):
    platform = QAPlatform(path := tmp_path / "chats.jsonl")
    platform.say("ann", "deploy")
    state = Messages(database_url).state
    await state.counts()
    worker = Worker(wait_for_answer, database_url, path)
    code, _ = await signal_worker_when(worker, signal.SIGKILL, when=lambda: state.list(status="waiting"))
    assert code == KILLED
    [question] = platform.shown()
    async with Messages(database_url, {"qa": create_qa(path)}) as without_handlers:
        await without_handlers.receive("qa", platform.press(question, "Yes").raw)
    async with create_bot(create_asking_handler(), path=path, handler_attempts=1, runtime=Clock(60)) as bot:
        asker, _ = await bot.wait_until_finished(2)
    assert (asker.counted_failures, platform.texts()) == (0, ["Deploy?", "approved"])


async def test_undeliverable_question_declines(start):
    bot = await start(create_asking_handler())
    bot.platform.fail(create_rejection("permission"))
    bot.platform.say("ann", "deploy")
    assert (await bot.wait_for_outcomes(1), bot.platform.texts()) == (["handled"], ["declined"])


async def test_rerun_with_other_labels_asks_again(start):
    async def handler(inbound):
        await inbound.ask("Deploy?", yes=f"Yes {inbound.attempt}", person=7)
        assert inbound.attempt > 1

    bot = await start(handler)
    bot.platform.say("#room", "deploy")
    for attempt in (1, 2):
        bot.platform.press((await bot.wait_for_posts(attempt))[-1], f"Yes {attempt}", sender="7")
    assert await bot.wait_for_outcomes(3) == ["handled"] * 3
