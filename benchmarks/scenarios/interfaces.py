"""The overhead of sending through HTTP or the command line."""

import asyncio
import json
import os
import secrets
import subprocess
import sys
from functools import partial
from itertools import count as numbers
from pathlib import Path
from time import perf_counter

from aiohttp import ClientSession, TCPConnector

from .. import sample_text
from ..fake_server import count_server_messages, start_configured_server
from ..scenario import Implementation, Metrics, Ratio, Scenario
from ..workload import compute_rate, run_conversations
from .telegram import CHATS, measure_sendledger


def measure_http_api(count: int, directory: Path) -> Metrics:
    token = secrets.token_hex(16)
    command = [sys.executable, "-m", "sendledger", "console", "--work", "--listen", "127.0.0.1:0"]
    environment = os.environ | {"SENDLEDGER_TOKENS": f"bench:{token}"}
    with start_configured_server(directory) as url:
        with subprocess.Popen(command, cwd=directory, env=environment, stdout=subprocess.PIPE, text=True) as server:
            try:
                seconds = asyncio.run(_time_http_sends(server.stdout.readline().split()[-1], token, count))
            finally:
                server.terminate()
        return compute_rate(count, count_server_messages(url), seconds)


async def _time_http_sends(url: str, token: str, count: int) -> float:
    keys, auth_headers = numbers(), {"Authorization": f"Bearer {token}"}

    async def send(session: ClientSession, chat: int, text: str) -> None:
        body, headers = {"to": f"tg:{chat}", "text": text}, {"Idempotency-Key": str(next(keys))}
        async with session.post("/api/v1/messages?wait=60", json=body, headers=headers) as response:
            if (result := await response.json()).get("outcome") != "sent":
                raise RuntimeError(f"a message was not sent: {result}")

    async with ClientSession(url, headers=auth_headers, connector=TCPConnector(limit=CHATS)) as session:
        return await run_conversations(partial(send, session), count, CHATS)


def measure_file_send(count: int, directory: Path) -> Metrics:
    """The seconds include the command's start-up."""
    rows = (
        {"to": f"tg:{index % CHATS + 1}", "text": text} for index, text in enumerate(sample_text.create_texts(count))
    )
    (directory / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    with start_configured_server(directory) as url:
        started_at = perf_counter()
        command = [sys.executable, "-m", "sendledger", "send", "--file", "rows.jsonl"]
        subprocess.run(command, cwd=directory, check=True, capture_output=True)
        return compute_rate(count, count_server_messages(url), perf_counter() - started_at)


_PYTHON = Implementation("send()", measure_sendledger, 8000)
_OTHERS = [Implementation("HTTP API", measure_http_api, 8000), Implementation("send --file", measure_file_send, 20_000)]

SCENARIO = Scenario(
    "interfaces",
    f"{CHATS} chats on the fake server, each message followed until it is `sent`",
    [_PYTHON, *_OTHERS],
    [Ratio([_PYTHON.name], numerator=interface.name) for interface in _OTHERS],
)
