import os
import pty
import re
import subprocess
import sys
from contextlib import contextmanager

import pytest

from tests.system.docs.pages import ROOT, list_code_blocks
from tests.system.docs.test_readme import BOT_SOURCE

COMMAND = [sys.executable, "-m", "sendledger", "chat", "bot:messages"]

SHOP_SOURCE = r"""
import asyncio, os, pathlib
from sendledger import File, Messages
from sendledger.adapters.irc import IRC
from sendledger.adapters.telegram import Telegram

messages = Messages("sqlite:///bot.db", {"tg": Telegram("1:a"), "irc": IRC(host="irc.invalid", nick="ledger")})

async def generate_words():
    yield "first part"
    while not pathlib.Path("continue").exists():
        await asyncio.sleep(0.05)
    yield " and the rest"

@messages.on_command("stream")
async def stream(inbound):
    await inbound.reply(generate_words())

@messages.on_command("order")
async def order(inbound):
    await inbound.reply(await inbound.ask("Ship it?") and "Shipped" or "Cancelled")

@messages.on_command("block")
async def block(inbound):
    await inbound.reply(f"pid {os.getpid()}.")
    if inbound.attempt == 1:
        await asyncio.Event().wait()
    await inbound.reply("Recovered")

@messages.on_command("escape")
async def escape(inbound):
    text = "a\x1b[2J\x9bb"
    print(text)
    await inbound.reply(f"{text}\nyou> c", plain=True, buttons=[text])
    await inbound.reply(attachments=[File(b"d", name=f"../{text}")])

@messages.on_command("exit")
async def exit(inbound):
    os._exit(7)

@messages.on_message
async def describe(inbound):
    files = [File((await file.read()).upper(), name=file.name) for file in inbound.attachments]
    await inbound.reply(f"{inbound.address} {inbound.sender.id} {inbound.text}", plain=True, attachments=files)
"""


@pytest.fixture(autouse=True)
def bot_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("TELEGRAM_TOKEN", raising=False)
    (path := tmp_path / "bot.py").write_text(SHOP_SOURCE)
    yield path
    assert not list(tmp_path.glob("bot.db*"))


def run_chat(lines, *options):
    return subprocess.run([*COMMAND, *options], input=lines, capture_output=True, text=True)


@contextmanager
def start_chat(stdin=subprocess.PIPE):
    with subprocess.Popen(COMMAND, stdin=stdin, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, bufsize=0) as process:
        try:
            yield process
        finally:
            process.terminate()


def read_until(process, pattern):
    text = ""
    while not (match := re.search(pattern, text)):
        chunk = process.stdout.read(1)
        assert chunk, text
        text += chunk.decode()
    return match


def test_readme_bot_answers_as_documented(bot_path):
    bot_path.write_text(BOT_SOURCE)
    example = next(
        block.source for block in list_code_blocks(ROOT / "docs/testing.md") if "| sendledger chat" in block.source
    )
    command, *expected_lines = example.strip().splitlines()

    result = run_chat(command.split("'")[1].replace(r"\n", "\n"))

    assert (result.returncode, result.stdout.splitlines()) == (0, expected_lines)
    assert result.stderr == "using a placeholder for TELEGRAM_TOKEN\n"


def test_buttons_files_and_chat_selection(tmp_path):
    (tmp_path / "my note.txt").write_text("content")
    lines = [
        ":file 'my note.txt' Ada's",
        "/order",
        ":press 2",
        "/order",
        ":press Yes",
        ":chat irc",
        ":sender lee",
        "::x",
    ]

    result = run_chat("\n".join(lines), "--chat", "tg:-5", "--sender", "7", "--output-directory", "out")

    assert (result.returncode, result.stderr) == (0, "")
    assert [line for line in result.stdout.splitlines() if line.startswith(("bot>", " "))] == [
        "bot> tg:-5 7 Ada's",
        "     [file: out/1-my_note.txt]",
        *("bot> Ship it?", "     [1: Yes] [2: No]", "bot> Cancelled"),
        *("bot> Ship it?", "     [1: Yes] [2: No]", "bot> Shipped"),
        "bot> irc:ada lee :x",
    ]
    assert (tmp_path / "out/1-my_note.txt").read_text() == "CONTENT"


def test_stream_is_printed_before_it_ends(tmp_path):
    with start_chat() as process:
        process.stdin.write(b"/stream\n")
        read_until(process, "bot> first part")
        (tmp_path / "continue").touch()
        assert process.communicate()[0] == b" and the rest\n"


def test_crash_kills_process_and_handler_resumes():
    with start_chat() as process:
        process.stdin.write(b"/block\n")
        pid = int(read_until(process, r"pid (\d+)\.")[1])
        rest = process.communicate(b":crash\n")[0].decode()

    assert f"* killed process {pid} with SIGKILL" in rest
    assert [line for line in rest.splitlines() if line.startswith("bot>")] == ["bot> Recovered"]
    with pytest.raises(ProcessLookupError):
        os.kill(pid, 0)


def test_crash_next_interrupts_the_next_reply(tmp_path):
    with start_chat() as process:
        process.stdin.write(b":crash next\n:sender 7\n/stream\n")
        read_until(process, r"you> /stream\nbot> first part\n\* killed process \d+")
        (tmp_path / "continue").touch()
        rest = process.communicate(b"hi\n")[0].decode()

    assert rest.splitlines()[1:] == ["bot (edited)> first part and the rest", "you> hi", "bot> tg:12345 7 hi"]


def test_failing_handler_does_not_delay_the_next_line(bot_path):
    bot_path.write_text(BOT_SOURCE.replace("escape(inbound.text)", "int(inbound.text)"))

    result = run_chat("one\n2\n")

    assert [line for line in result.stdout.splitlines() if line.startswith("bot>")] == [
        "bot> Sorry, something went wrong and I could not answer that.",
        "bot> You said: 2",
    ]
    assert "ValueError: invalid literal" in result.stderr


def test_control_characters_and_file_names_are_harmless(tmp_path):
    result = run_chat("/escape\n", "--output-directory", "out")

    assert (result.stdout + result.stderr).replace("\n", "").isprintable()
    assert r"log: a\x1b[2J\x9bb" in result.stderr
    assert "\n     you> c\n" in result.stdout
    assert [path.read_bytes() for path in (tmp_path / "out").iterdir()] == [b"d"]


def test_terminal_session_prompts_when_idle_and_continues_after_invalid_line():
    controller, terminal = pty.openpty()
    with (
        os.fdopen(controller, "wb", buffering=0) as keyboard,
        os.fdopen(terminal, "rb") as stdin,
        start_chat(stdin) as process,
    ):
        read_until(process, "you> ")
        keyboard.write(b":press 1\n")
        assert read_until(process, "you> ").string == "error: tg:12345 has no button '1'\nyou> "
        keyboard.write(b"hi\n")
        assert read_until(process, "you> ").string == "bot> tg:12345 12345 hi\nyou> "
        keyboard.write(b":quit\n")
        assert process.wait() == 0


@pytest.mark.parametrize(
    ("lines", "options", "status", "error"),
    [
        (":file missing.txt", [], 2, "cannot read the attachment missing.txt"),
        ("", ["--chat", "slack"], 2, "one of the channels ['tg', 'irc'], got 'slack'"),
        ("/exit", [], 1, "exited with status 7"),
    ],
)
def test_error_ends_piped_session(lines, options, status, error):
    result = run_chat(lines, *options)
    assert result.returncode == status
    assert error in result.stderr
    assert "Traceback" not in result.stderr


def test_run_names_the_unset_variable_that_chat_replaces(bot_path, cli):
    bot_path.write_text(BOT_SOURCE)
    process = cli.start("run", "bot:messages")
    assert process.communicate()[1] == "error: cannot import bot: the environment variable TELEGRAM_TOKEN is not set\n"
    assert process.returncode == 2
