import asyncio
import io
import json
import subprocess
import sys
import threading
from contextlib import AsyncExitStack
from typing import NamedTuple

import pytest

from sendledger.adapters.qa import QAPlatform
from sendledger.ops.cli import main
from tests.support.telegram_server import TOKEN, TelegramServer

QA_CHANNEL = '[channels.qa]\ntype = "qa"\npath = "chat.jsonl"\n'


class CommandResult(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def objects(self):
        return [json.loads(line) for line in self.out.splitlines()]

    def assert_rejected(self, *fragments):
        """Expect exit status 2, and one line on stderr that contains every fragment."""
        assert (self.status, self.out, self.err.count("\n")) == (2, "", 1), self
        assert all(fragment in self.err for fragment in fragments), self.err

    def assert_invalid_rows(self, *fragments):
        assert (self.status, self.out) == (2, ""), self
        assert all(fragment in self.err for fragment in (*fragments, "nothing was recorded; columns found")), self.err


class CommandRunner:
    """Runs commands in a directory that has a configuration file."""

    def __init__(self, directory, capsys, monkeypatch):
        self.directory, self._capsys, self._monkeypatch = directory, capsys, monkeypatch
        self.processes = []
        self.configure(QA_CHANNEL)

    def __call__(self, *arguments, stdin=b""):
        self._monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        with pytest.raises(SystemExit) as raised:
            main(arguments)
        return CommandResult(raised.value.code, *self._capsys.readouterr())

    def start(self, *arguments, program=("-m", "sendledger")):
        command = [sys.executable, *program, *arguments]
        self.processes.append(subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True))
        return self.processes[-1]

    def configure(self, text):
        (self.directory / "sendledger.toml").write_text(text)

    def send_file(self, content, *arguments):
        (self.directory / "rows").write_bytes(content if isinstance(content, bytes) else content.encode())
        return self("send", "--file", "rows", *arguments)

    def list_posts(self, chat=None):
        return QAPlatform(self.directory / "chat.jsonl").shown(chat)

    def list_texts(self, chat=None):
        return [post.text for post in self.list_posts(chat)]

    def list_field(self, field, *arguments):
        return [record[field] for record in self("list", "--json", *arguments).objects]


@pytest.fixture
def cli(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runner = CommandRunner(tmp_path, capsys, monkeypatch)
    yield runner
    for process in runner.processes:
        with process:
            process.kill()


@pytest.fixture
def enter_in_thread():
    """Enters async context managers on another thread, since commands need the main one for their signals."""
    loop, stack = asyncio.new_event_loop(), AsyncExitStack()
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    yield lambda manager: asyncio.run_coroutine_threadsafe(stack.enter_async_context(manager), loop).result()
    asyncio.run_coroutine_threadsafe(stack.aclose(), loop).result()
    loop.call_soon_threadsafe(loop.stop)
    thread.join()
    loop.close()


@pytest.fixture
def telegram(cli, enter_in_thread, monkeypatch):
    monkeypatch.setenv("BOT_TOKEN", TOKEN)
    server = enter_in_thread(TelegramServer())
    settings = f'token = "${{BOT_TOKEN}}"\napi_url = "{server.url}"\nrate_limit = false\nbackoff = 0.01\nsettle = 0'
    cli.configure(f'{QA_CHANNEL}[channels.tg]\ntype = "telegram"\n{settings}\ntimeout = 1.5\n')
    return server
