"""Replays ledgers that a real process wrote, in real time."""

import asyncio
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from sendledger import Button, Messages
from sendledger.adapters.qa import QA
from sendledger.adapters.telegram import Telegram
from sendledger.testkit import replay
from tests.support.telegram_server import TelegramServer
from tests.support.wait import wait_until
from tests.system.docs.test_readme import BOT_SOURCE
from tests.testkit.recordings.bots import create_bot

FORMAT_1 = Path(__file__).parents[2] / "store" / "formats" / "format-1.sqlite"


def run_command(*arguments):
    command = [str(Path(sys.executable).with_name("sendledger")), *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def read_ledger_files(directory):
    return {path.name: data for path in directory.glob("*.db*") if is_data(path) and (data := path.read_bytes())}


def is_data(path):
    return path.suffix in (".db", ".db-wal")


@pytest.mark.parametrize("is_killed", [False, True])
async def test_readme_bot_is_replayed_from_its_own_ledger(write_bot, tmp_path, is_killed):
    async with TelegramServer() as server:
        source = BOT_SOURCE.replace("Telegram(token=", f"Telegram(api_url={server.url!r}, token=")
        environment = os.environ | {"TELEGRAM_TOKEN": server.token}
        process = await asyncio.create_subprocess_exec(sys.executable, "-c", source, env=environment)
        try:
            for chat, text, count in ((7, "2 < 3", 1), (8, "hi", 1), (7, "bye", 2)):
                server.say(chat, text)
                await wait_until(lambda chat=chat, count=count: len(server.texts(chat)) == count)
        finally:
            process.kill() if is_killed else process.terminate()
            await process.wait()
    files = read_ledger_files(tmp_path)
    assert ("sendledger.db-wal" in files) == is_killed
    write_bot()
    unchanged = run_command("replay", "bot:messages", "--crash")
    assert (unchanged.returncode, unchanged.stderr) == (0, "")
    assert "crashes: no differences" in unchanged.stdout
    write_bot(BOT_SOURCE.replace("You said", "I heard") + "\nprint('loaded')")
    changed = run_command("replay", "bot:messages", "--to", "tg:8")
    assert changed.returncode == 1
    assert "  user  hi\n  saw   You said: hi\n  now   I heard: hi\n" in changed.stdout
    [first, *_] = map(json.loads, run_command("replay", "bot:messages", "--json", "--text", "bye").stdout.splitlines())
    assert (first["address"], first["recorded"], first["replayed"]) == ("tg:7", ["You said: 2 < 3"], ["I heard: 2 < 3"])
    assert read_ledger_files(tmp_path) == files


@pytest.mark.both_databases
async def test_clicks_questions_and_streams_through_telegram(database_url):
    async with TelegramServer() as server:
        channel = Telegram(server.token, api_url=server.url, rate_limit=False)
        messages = Messages(database_url, {"tg": channel})

        @messages.on_message
        async def answer(inbound):
            async def stream():
                for word in ("Looking", " it", " up"):
                    yield word
                    await asyncio.sleep(0.05)

            await inbound.reply(stream())
            if await inbound.ask("Continue?"):
                await inbound.reply("Pick", buttons=[Button("Long", "x" * 100)])

        @messages.on_action
        async def pick(inbound):
            await inbound.edit_message(f"Picked {len(inbound.value)}")

        async with messages:
            for chat in (7, -100):
                server.say(chat, "hi", user=7)
                for text in ("Continue?", "Pick"):
                    await wait_until(lambda chat=chat, text=text: text in server.texts(chat))
                    await messages.until_idle()
                    sent = server.messages(chat)[-1]
                    data = sent["reply_markup"]["inline_keyboard"][0][0]["callback_data"]
                    server.press(chat, sent["message_id"], data, user=7)
                await wait_until(lambda chat=chat: "Picked 100" in server.texts(chat))
            await messages.until_idle()
        request_count = len(server.requests)
        result = await asyncio.to_thread(replay, messages)
        assert (result.differences, result.turn_count) == ([], 6)
        assert [request for request in server.requests[request_count:] if request.method != "getUpdates"] == []


@pytest.mark.parametrize("record", ["export"], indirect=True)
def test_skipped_turn_is_listed_and_changes_the_exit_status(write_bot, record):
    write_bot(
        BOT_SOURCE.replace(
            "    await inbound", "    [await file.read() for file in inbound.attachments]\n    await inbound"
        )
    )
    ids = []

    def scenario(sandbox):
        sandbox.say("tg:1", "file", attachments=[sandbox.platform.upload(b"data", "a.txt")])
        sandbox.say("tg:1", "text")
        ids.extend(sandbox.env.log.inbound)

    path = record(create_bot(lambda inbound, _: inbound.reply(f"**You said:** {inbound.text}")), scenario)
    result = run_command("replay", "bot:messages", "--source", path)
    assert result.returncode == 3
    assert result.stdout.splitlines() == [
        "skipped 1 event: the handler reads an attachment outside a step",
        f"  {ids[0]}",
        "replayed 1 event in 1 conversation: no differences, 1 skipped",
    ]
    assert run_command("replay", "bot:messages", "--source", path, "--allow-skipped").returncode == 0


def test_format_1_ledger_is_not_migrated(tmp_path):
    shutil.copy(FORMAT_1, tmp_path / "old.db")
    messages = Messages(f"sqlite:///{tmp_path}/old.db", {"qa": QA(), "archive": QA()})

    @messages.on_message
    async def answer(inbound):
        await inbound.reply("New")

    result = replay(messages)
    assert ["New"] in [difference.replayed for difference in result.differences]
    assert read_ledger_files(tmp_path) == {"old.db": FORMAT_1.read_bytes()}
