import asyncio
import json
import signal
import sys

import pytest

from sendledger.adapters.qa import QAPlatform
from sendledger.ops.cli import main
from tests.messages.inbound.bots import NOTICE, fail, refund_with_unknown_outcome
from tests.support.engines import create_rejection, list_calls
from tests.support.wait import wait_until

pytestmark = pytest.mark.both_databases

BOT = """
from sendledger import Messages
from sendledger.adapters.qa import QA

messages = Messages("sqlite:///bot.db", {"qa": QA("chats.jsonl")})

@messages.on_message
async def answer(inbound):
    await inbound.reply(inbound.text.upper())
"""


@pytest.fixture
def cli(database_url, tmp_path, capsys):
    """Its configuration names only the database, as for a bot that is set up in code."""
    (config := tmp_path / "sendledger.toml").write_text(f'database = "{database_url}"')

    async def run(*arguments, status=0):
        def get_exit_code():
            with pytest.raises(SystemExit) as stop:
                main([*arguments, "--config", str(config)])
            return stop.value.code

        assert await asyncio.to_thread(get_exit_code) == status
        out = capsys.readouterr().out
        return [json.loads(line) for line in out.splitlines()] if "--json" in arguments else out

    return run


async def test_history_links_event_and_reply(start, cli):
    bot = await start()
    bot.platform.say("ann", "hi\x1b[2J")
    await bot.wait_until_finished(1)
    event, reply = await cli("list", "--json")
    assert (event["direction"], event["to"], event["status"]) == ("inbound", "qa:ann", "handled")

    expected_reply = {"id": reply["id"], "status": "sent", "platform_ids": [bot.platform.shown()[0].id]}
    assert (await cli("history", event["id"], "--json"))[0]["replies"] == [expected_reply]
    assert (await cli("history", reply["id"], "--json"))[0]["cause"] == event["id"]
    page = await cli("history", event["id"])
    assert r'message from ann in qa:ann, "hi\x1b[2J"' in page
    assert page.splitlines()[-1].split()[:3] == [reply["id"], "sent", *expected_reply["platform_ids"]]
    assert f"caused by {event['id']}" in await cli("history", reply["id"])


async def test_dead_letter_can_be_listed_retried_and_cancelled(create_bot, cli):
    async with create_bot(fail, handler_attempts=1) as broken:
        broken.platform.say("ann", "1")
        broken.platform.say("ann", "2")
        await broken.wait_until_finished(2)
    first, second = [summary["id"] for summary in await cli("list", "--status", "dead_letter", "--json")]
    assert await cli("retry", first) == f"{first} is received\n"
    assert await cli("cancel", second) == f"{second} is dropped\n"
    await cli("retry", second, status=2)
    async with create_bot(platform=broken.platform) as repaired:
        assert await repaired.wait_for_outcomes(2) == ["handled", "dismissed"]
    await cli("cancel", first, status=2)
    assert repaired.platform.texts() == [NOTICE, NOTICE, "re: 1"]


async def test_status_shows_last_poll_and_error(create_bot, cli):
    bot = create_bot()
    bot.platform.fail(create_rejection("conflict"), method="poll", skip=1, times=float("inf"))
    bot.platform.say("ann", "hi")
    async with bot:
        await wait_until(lambda: len(list_calls(bot.channel, "poll")) > 2)
    [channel] = (await cli("status", "--json"))[0]["channels"]
    assert "conflict" in channel["poll_problem"]
    row = (await cli("status")).splitlines()[-1]
    assert row.split()[:2] == ["qa", channel["last_good_poll"]]
    assert row.endswith(channel["poll_problem"])


async def test_run_imports_messages_object_and_receives(tmp_path):
    (tmp_path / "bot.py").write_text(BOT)
    platform = QAPlatform(tmp_path / "chats.jsonl")
    platform.say("ann", "hi")
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-m", "sendledger", "run", "bot:messages", cwd=tmp_path
    )
    try:
        assert await wait_until(platform.texts) == ["HI"]
    finally:
        process.send_signal(signal.SIGTERM)
        assert await process.wait() == 0


@pytest.mark.parametrize(
    ("flags", "expected_text"),
    [
        (["--completed", "--result", '"r1"'], "Refund r1"),
        (["--completed"], "Refund None"),
        (["--rerun"], "Refund rerun"),
    ],
)
async def test_resolve_decides_a_held_step(start, cli, flags, expected_text):
    bot = await start(refund_with_unknown_outcome)
    bot.platform.say("ann", "hi")
    [event] = await bot.wait_until_finished(1)
    for invalid in (["--sent"], ["--rerun", "--completed"], ["--rerun", "--result=1"], ["--completed", "--result=r1"]):
        await cli("resolve", event.id, *invalid, status=2)
    await cli("resolve", event.id, "--rerun", "--attempt=2", status=2)
    assert (await bot.state.inbound(event.id)).version == event.version

    assert await cli("resolve", event.id, *flags) == f"{event.id} is received\n"
    assert await bot.wait_for_outcomes(1) == ["handled"]
    assert bot.platform.texts()[-1] == expected_text


async def test_history_describes_steps_and_questions(start, cli):
    async def handler(inbound):
        await inbound.run_step("search", lambda: "x" * 5000, idempotent=True)
        await inbound.ask_choice("Which?", ["Tea", "Coffee"], name="drink")
        await inbound.ask("Sure?")

    bot = await start(handler)
    bot.platform.say("ann", "hi")
    await bot.wait_until_finished(1)
    bot.platform.say("ann", "tea")
    event, _ = await bot.wait_until_finished(2)
    assert await cli("cancel", event.id) == f"{event.id} is being cancelled\n"
    assert await bot.wait_for_outcomes(2) == ["dismissed", "handled"]

    history = " ".join((await cli("history", event.id)).split())
    assert f'The step completed: search, result "{"x" * 79}... ' in history
    assert "Asked a question: question drink, in qa:ann, for ann, Tea / Coffee" in history
    assert 'The question was closed: question drink, ann answered "Tea"' in history
    assert event.steps["search"].start.arguments_digest not in history
    assert event.questions[0].opened.code not in history
