import asyncio
import json
import os
import sys

from tests.support.telegram_server import TelegramServer
from tests.support.wait import wait_until
from tests.system.docs.pages import ROOT, list_code_blocks

BOT_SOURCE = next(
    block.source for block in list_code_blocks(ROOT / "README.md") if "on_message" in block.source
).strip()


async def run_command(directory, *arguments):
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-m", "sendledger", *arguments, cwd=directory, stdout=asyncio.subprocess.PIPE
    )
    output, _ = await process.communicate()
    assert process.returncode == 0
    return output


def test_readme_bot_has_at_most_twenty_lines():
    assert len(BOT_SOURCE.splitlines()) <= 20


async def test_readme_bot_replies_and_commands_find_its_ledger(tmp_path):
    async with TelegramServer() as server:
        patched_source = BOT_SOURCE.replace("Telegram(token=", f"Telegram(api_url={server.url!r}, token=")
        assert patched_source != BOT_SOURCE
        environment = os.environ | {"TELEGRAM_TOKEN": server.token}
        process = await asyncio.create_subprocess_exec(
            sys.executable, "-c", patched_source, cwd=tmp_path, env=environment
        )
        try:
            server.say(7, "2 * 3 <b>")
            assert await wait_until(lambda: server.texts(7)) == ["You said: 2 * 3 <b>"]
            status = json.loads(await run_command(tmp_path, "status", "--json"))
            assert [(health["channel"], health["has_worker"]) for health in status["channels"]] == [("tg", True)]
        finally:
            process.terminate()
            assert await process.wait() == 0
