"""A fake server, in a process of its own."""

import json
import pickle
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any
from urllib.request import ProxyHandler, Request, build_opener

from tests.support.telegram_server import TOKEN

ROOT = Path(__file__).parent.parent
TIMEOUT_SECONDS = 120


def start_telegram_server() -> AbstractContextManager[str]:
    """Yields its URL."""
    return _start_server("tests.support.telegram_server")


@contextmanager
def start_configured_server(directory: Path) -> Iterator[str]:
    """Start a Telegram server, and configure it as the channel `tg` in `directory`. Yields its URL."""
    with start_telegram_server() as url:
        channel = f'type = "telegram", token = "{TOKEN}", api_url = "{url}", rate_limit = false'
        (directory / "sendledger.toml").write_text(f"channels.tg = {{ {channel} }}")
        yield url


@contextmanager
def start_harness_server(harness: str, chats: int) -> Iterator[tuple[str, Callable[..., Any], list[str]]]:
    """Yields the URL of a contract harness's fake server, its adapter factory, and its chats' addresses."""
    with _start_server("benchmarks.server_main", harness, str(chats)) as line:
        yield pickle.loads(bytes.fromhex(line))


@contextmanager
def _start_server(*module_and_arguments: str) -> Iterator[str]:
    """Yields the first line that it prints."""
    command = [sys.executable, "-m", *module_and_arguments]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True) as server:
        try:
            if not (line := server.stdout.readline().strip()):
                raise RuntimeError("the fake server did not start")
            yield line
        finally:
            server.terminate()


def count_server_messages(url: str) -> int:
    return _request_json(Request(f"{url}/control/counts"))["messages"]


def measure_reply_times(url: str, texts: list[str], **options: object) -> list[float]:
    """Make users send `texts`, and return the seconds until the server received the echo of each."""
    return _request_json(Request(f"{url}/control/converse", json.dumps({"texts": texts, **options}).encode()))


def _request_json(request: Request) -> Any:
    with build_opener(ProxyHandler({})).open(request, timeout=TIMEOUT_SECONDS) as response:
        return json.load(response)
