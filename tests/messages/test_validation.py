"""Bad input gets an error that names the cause, before anything is recorded."""

import asyncio
import os
from datetime import datetime, timedelta
from pathlib import Path

import pytest

from sendledger import Button, File, InvalidConfig, InvalidInput, Messages, NotRunning, Poll, Reply
from sendledger.adapters.telegram import Telegram
from sendledger.domain.limits import MAX_ATTACHMENT_BYTES, MAX_TEXT_BYTES
from tests.support.engines import create_qa
from tests.support.telegram_server import TOKEN, TelegramServer

pytestmark = pytest.mark.both_databases

INVALID_SENDS = [
    ({"text": "é" * (MAX_TEXT_BYTES // 2 + 1)}, "over the limit of 1 MiB"),
    ({"text": "half of a pair: \ud83d"}, "UTF-8"),
    ({"text": b"bytes"}, "must be a string"),
    ({"text": None}, "must be a string"),
    ({"to": "tgg:1"}, "did you mean 'tg'"),
    ({"to": "12345"}, "channel:target"),
    ({"to": "tg:ann"}, "not a Telegram chat"),
    ({"to": 12345}, "must be a string"),
    ({"key": 42}, "key must be a string"),
    ({"key": ""}, "1 to 512"),
    ({"key": "a\0b"}, "control"),
    ({"silnet": True}, "did you mean 'silent'"),
    ({"silent": "yes"}, "silent"),
    ({"plain": 1}, "plain"),
    ({"tags": "one"}, "tags must be a list"),
    ({"buttons": [3]}, "a button is"),
    ({"buttons": [Button("\ud800")]}, "UTF-8"),
    ({"buttons": [Button("Yes", 3)]}, "value"),
    ({"poll": "Lunch?"}, "poll"),
    ({"poll": Poll("Lunch?", (1, 2))}, "options"),
    ({"native": {"a": object()}}, "cannot be stored"),
    ({"native": [1]}, "native"),
    ({"relation": "reply"}, "relation"),
    ({"relation": Reply(7)}, "reply_to"),
    ({"reply_to": object()}, "platform's message id"),
    ({"atomicity": "all"}, "atomicity"),
    ({"attachments": ["report.pdf"]}, "pathlib.Path"),
    ({"attachments": [Path("no such file")]}, "cannot read"),
    ({"attachments": [File(b"")]}, "empty"),
    ({"attachments": [File(b"a", 7)]}, "name"),
    ({"send_at": datetime(2030, 1, 1)}, "time zone"),  # noqa: DTZ001
    ({"send_at": timedelta.max}, "send_at is outside the range"),
    ({"expire_after": -1}, "expire_after"),
    ({"timeout": "5"}, "timeout"),
    ({"timeout": float("nan")}, "timeout"),
    ({"durability": "requird"}, "did you mean 'required'"),
]


@pytest.mark.parametrize("durability", ["required", "disabled"])
async def test_invalid_send_names_cause_and_records_nothing(database_url, durability):
    mismatches = []
    async with TelegramServer() as server, Messages(database_url, {"tg": Telegram(TOKEN, server.url)}) as messages:
        for arguments, cause in INVALID_SENDS:
            try:
                outcome = await messages.send(**{"to": "tg:1", "text": "hello", "durability": durability} | arguments)
            except Exception as error:
                outcome = error
            if not (isinstance(outcome, InvalidInput) and cause in str(outcome)):
                mismatches.append((cause, outcome))
        assert not mismatches, repr(mismatches)
        assert (await messages.state.list(), server.requests) == ([], [])


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"lease": "5"}, "lease .* got '5'"),
        ({"lease": 0}, "lease .* got 0"),
        ({"channels": [create_qa()]}, "channels must map names to adapters, .* not list"),
    ],
)
def test_invalid_constructor_argument_is_named(arguments, cause):
    with pytest.raises(InvalidConfig, match=cause):
        Messages(**arguments)


async def test_oversized_attachment_is_rejected(database_url):
    with pytest.raises(InvalidInput, match="50 MiB"):
        await Messages(database_url, {"qa": create_qa()}).enqueue(
            "qa:ann", attachments=[File(bytes(MAX_ATTACHMENT_BYTES + 1))]
        )


@pytest.mark.parametrize(
    ("document", "cause"),
    [
        ('databse = "sqlite:///a.db"', "did you mean 'database'"),
        ('durability = "always"', "durability"),
        ("database = ", "not valid TOML"),
        ('[channels.a]\ntoken = "1:a"', '"type" is missing'),
        ('[channels.a]\ntype = "telgram"', "did you mean 'telegram'"),
        ('[channels.a]\ntype = "telegram"', "'token' is missing"),
        ('[channels.a]\ntype = "telegram"\ntoken = 1', "bad setting 'token'"),
        ('[channels.a]\ntype = "telegram"\ntoken = "${NO_SUCH_VARIABLE}"', "NO_SUCH_VARIABLE is not set"),
        ('[channels.a]\ntype = "qa"\non_unkown = "hold"', "channels.a: .*did you mean 'on_unknown'"),
        ('[channels.a]\ntype = "qa"\non_unknown = "retry"', "on_unknown"),
        ('[channels.a]\ntype = "qa"\nconcurrency = 0', "concurrency"),
        ('[channels."a:b"]\ntype = "qa"', "no colon"),
    ],
)
def test_invalid_setting_is_named_and_creates_no_database(tmp_path, document, cause):
    (path := tmp_path / "sendledger.toml").write_text(document)
    with pytest.raises(InvalidConfig, match=cause):
        Messages.from_config(path)
    assert list(tmp_path.iterdir()) == [path]


async def test_config_expands_variables_and_resolves_database_path(tmp_path, monkeypatch):
    monkeypatch.setenv("CALL_TIMEOUT", "7")
    (path := tmp_path / "sendledger.toml").write_text('[channels.a]\ntype = "qa"\ntimeout = "${CALL_TIMEOUT}"')
    async with Messages.from_config(path) as messages:
        assert (await messages.send("a:ann", "hello")).status == "sent"
    assert messages.channels["a"].options.timeout == 7
    assert (tmp_path / "sendledger.db").exists()


@pytest.mark.parametrize("suffix", ["", "-wal", "-shm"])
async def test_database_files_are_rejected_as_attachments(sqlite_url, tmp_path, suffix):
    async with Messages(sqlite_url, {"qa": create_qa()}) as messages:
        with pytest.raises(InvalidInput, match="ledger's own file"):
            await messages.send("qa:ann", attachments=[tmp_path / f"ledger.db{suffix}"])


@pytest.mark.parametrize("url", ["sqlite://bot.db", "sqlite://data/bot.db"])
def test_sqlite_url_with_two_slashes_is_rejected(url):
    with pytest.raises(InvalidConfig, match="three slashes"):
        Messages(url)


def test_old_sqlite_is_rejected(sqlite_url, monkeypatch):
    monkeypatch.setattr("sqlite3.sqlite_version_info", (3, 32, 3))
    with pytest.raises(InvalidConfig, match=r"3\.33"):
        Messages(sqlite_url)


async def test_unusual_valid_arguments_are_accepted(database_url):
    messages = Messages(database_url, {"qa": create_qa()})
    first, again = await messages.enqueue_many(iter([messages.draft("qa:a", "x", native={"k": {1: 2}}, key="k")] * 2))
    assert (await messages.enqueue("qa:a", "x", native={"k": {1: 2}}, key="k")).id == first.id == again.id
    assert (await messages.state.get("k", version=10**20)).version == 1


async def test_send_from_other_loop_is_rejected_before_recording(start):
    messages = await start(create_qa())
    with pytest.raises(NotRunning, match="enqueue"):
        await asyncio.to_thread(asyncio.run, messages.send("qa:ann", "hello"))
    assert await messages.state.list() == []


async def test_pipe_attachment_is_read_completely(database_url):
    read_descriptor, write_descriptor = os.pipe()
    os.write(write_descriptor, b"a whole log")
    os.close(write_descriptor)
    draft = Messages(database_url, {"qa": create_qa()}).draft(
        "qa:ann", attachments=[Path(f"/dev/fd/{read_descriptor}")]
    )
    os.close(read_descriptor)
    assert list(draft.contents.values()) == [b"a whole log"]


@pytest.mark.parametrize("name", ["p%20x", "q?x"])
def test_database_path_allows_url_characters_in_directory(tmp_path, name):
    (config := tmp_path / name / "sendledger.toml").parent.mkdir()
    config.write_text('channels.qa.type = "qa"')
    Messages.from_config(config).enqueue_sync("qa:ann", "hi")
    assert config.with_name("sendledger.db").exists()


async def test_transcript_rejects_a_negative_limit(database_url):
    with pytest.raises(InvalidInput, match="limit must be an integer from 0"):
        await Messages(database_url).state.transcript("tg:1", limit=-1)


async def test_unstorable_value_is_reported_once(database_url):
    with pytest.raises(InvalidInput, match=r"^cannot be stored: Expected `str"):
        await Messages(database_url, {"tg": Telegram(TOKEN)}).enqueue("tg:1", "hello", relation=Reply(7))
