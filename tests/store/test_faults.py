"""What a user of `Messages` sees when the database is full, locked, damaged or too new."""

import asyncio
import json
import os
import sqlite3
import stat
from contextlib import closing, contextmanager
from pathlib import Path

import pytest
from sqlalchemy import NullPool, create_engine

from sendledger import (
    File,
    IncompatibleStore,
    InvalidConfig,
    Messages,
    StoreUnavailable,
    UnreadableStream,
    WriteUncertain,
)
from sendledger.adapters.qa import QA
from sendledger.replay.outbound.fast_path import FastPath
from tests.store.helpers import break_commits, open_store, run_sql, start_python
from tests.support.wait import wait_until

pytestmark = pytest.mark.both_databases

FULL_DISK = """
import asyncio, json, logging, resource, sys
from sendledger import Messages, StoreUnavailable
from sendledger.domain.errors import StoreError
from sendledger.adapters.qa import QA
from sendledger.store.event_store import EventStore

def append_and_count_failures(store, changesets, append=EventStore.append):
    try:
        return append(store, changesets)
    except StoreError:
        failed_appends.append(changesets)
        raise

def set_file_size_limit(size):
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, resource.getrlimit(resource.RLIMIT_FSIZE)[1]))

class DiskFillingAdapter(QA):
    async def send(self, call):
        if call.unit.text == "in flight":
            set_file_size_limit(0)
            full.set()
        return await super().send(call)

async def main():
    qa, results = DiskFillingAdapter(reconcile=False), {}
    EventStore.append = append_and_count_failures
    async with Messages(sys.argv[1], {"qa": qa}) as messages:
        await messages.enqueue_many([messages.draft("qa:ann", text, key=text) for text in ("in flight", "waiting")])
        await full.wait()
        try:
            await messages.send("qa:bob", "rejected", timeout=1)
        except StoreUnavailable:
            results["rejected"] = True
        while len(failed_appends) < 5:
            await asyncio.sleep(0.01)
        results["while full"] = qa.platform.texts()
        set_file_size_limit(resource.getrlimit(resource.RLIMIT_FSIZE)[1])
        await messages.send("qa:ann", "after")
        results["after recovery"], results["counts"] = qa.platform.texts(), await messages.state.counts()
    print(json.dumps(results))

logging.disable()
full, failed_appends = asyncio.Event(), []
asyncio.run(main())
"""


def get_path(url):
    return Path(url.removeprefix("sqlite:///"))


@contextmanager
def hold_write_lock(url):
    with closing(sqlite3.connect(get_path(url), timeout=20, isolation_level=None)) as connection:
        connection.execute("BEGIN IMMEDIATE")
        yield


@pytest.fixture
def qa():
    return QA(reconcile=False)


@pytest.fixture
async def messages(sqlite_url, qa, monkeypatch):
    # The deferred projections use a second connection, whose commit can outlast the lock timeout.
    monkeypatch.setattr("sendledger.replay.deferred_projections.INTERVAL_SECONDS", 600)
    async with Messages(f"{sqlite_url}?timeout=0.05", {"qa": qa}) as messages:
        yield messages


def test_full_disk_rejects_new_messages_and_delays_sends_until_it_recovers(sqlite_url):
    assert json.loads(start_python(FULL_DISK, sqlite_url).communicate()[0]) == {
        "rejected": True,
        "while full": ["in flight"],
        "after recovery": ["in flight", "waiting", "after"],
        "counts": {"sent": 3},
    }


async def test_locked_database_rejects_a_required_send_and_recovers(messages, sqlite_url, qa):
    with hold_write_lock(sqlite_url):
        with pytest.raises(StoreUnavailable, match="locked"):
            await messages.send("qa:ann", "rejected")
        assert await messages.state.counts() == {}
    assert (await messages.send("qa:ann", "after")).status == "sent"
    assert qa.platform.texts() == ["after"]


@pytest.mark.parametrize("durability", ["best_effort", "disabled"])
async def test_weaker_durability_sends_directly_with_durable_false(messages, sqlite_url, qa, durability):
    with hold_write_lock(sqlite_url):
        result = await messages.send("qa:ann", "direct", durability=durability)
    await messages.until_idle()
    assert (result.status, result.durable, result.receipt.primary_id) == ("sent", False, "1")
    assert (qa.platform.texts(), await messages.state.counts()) == (["direct"], {})


@pytest.mark.parametrize("durability", ["required", "best_effort"])
@pytest.mark.parametrize("outcome", ["committed", "rolled back"])
@pytest.mark.parametrize("uses_fast_path", [False, True])
async def test_an_uncertain_write_is_never_sent_directly(
    database_url, qa, monkeypatch, durability, outcome, uses_fast_path
):
    """The fast path retries its own commit, so it records and sends the message even after a rollback."""
    expected_texts = ["hi"] if outcome == "committed" or uses_fast_path else []
    if not uses_fast_path:
        monkeypatch.setattr(FastPath, "try_start", lambda *_: None)
    async with Messages(database_url, {"qa": qa}) as messages:
        await messages.send("qa:bob", "waits for the dispatcher's first scan")
        await messages.until_idle()
        break_commits(monkeypatch, outcome, "rolled back")
        with pytest.raises(WriteUncertain) as raised:
            await messages.send("qa:ann", "hi", key="k", durability=durability)
        await wait_until(lambda: qa.platform.texts("ann") == expected_texts)
        await messages.until_idle()
        assert qa.platform.texts("ann") == expected_texts
        assert len(await messages.state.list(to="qa:ann", status="sent")) == len(expected_texts)
        retry_result = await messages.send("qa:ann", "hi", key="k", durability=durability)
    assert (retry_result.id, retry_result.status, retry_result.durable, qa.platform.texts("ann")) == (
        raised.value.id,
        "sent",
        True,
        ["hi"],
    )


def overwrite_file(url):
    get_path(url).write_bytes(b"not a database " * 500)


def truncate_file(url):
    os.truncate(get_path(url), 6000)


def delete_format_version(url):
    run_sql(url, "DELETE FROM sendledger_meta")


@pytest.mark.parametrize("damage", [overwrite_file, truncate_file, delete_format_version])
async def test_corrupt_database_is_reported_and_not_modified(sqlite_url, qa, damage):
    open_store(sqlite_url).database.close()
    damage(sqlite_url)
    before, messages = get_path(sqlite_url).read_bytes(), Messages(sqlite_url, {"qa": qa})
    with pytest.raises(StoreUnavailable, match=r"ledger\.db"):
        messages.enqueue_sync("qa:ann", "hi")
    with pytest.raises(StoreUnavailable, match=r"ledger\.db"):
        await messages.__aenter__()
    async with Messages(sqlite_url, {"qa": qa}, durability="best_effort") as best_effort:
        assert not (await best_effort.send("qa:ann", "direct")).durable
    assert (get_path(sqlite_url).read_bytes(), qa.platform.texts()) == (before, ["direct"])


@pytest.mark.parametrize("journal", ["WAL", "DELETE"])
@pytest.mark.parametrize("column", ["format_version", "projections_version"])
async def test_newer_format_is_rejected_and_not_modified(sqlite_url, qa, tmp_path, column, journal):
    open_store(sqlite_url).database.close()
    with closing(sqlite3.connect(get_path(sqlite_url))) as connection:
        connection.executescript(f"UPDATE sendledger_meta SET {column} = 99; PRAGMA journal_mode = {journal}")
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    messages = Messages(sqlite_url, {"qa": qa}, durability="best_effort")
    for operation in (lambda: messages.enqueue("qa:ann", "hi"), messages.state.rebuild, messages.__aenter__):
        with pytest.raises(IncompatibleStore, match="upgrade sendledger"):
            await operation()
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before


async def assert_stream_is_skipped(url, qa, caplog, damage):
    messages = Messages(url, {"qa": qa})
    ids = [(await messages.enqueue("qa:ann", text, key=text)).id for text in ("one", "two", "three")]
    run_sql(url, damage.format(id=ids[1]))
    async with messages:
        await asyncio.wait_for(messages.until_idle(), 10)
    assert qa.platform.texts() == ["one", "three"]
    assert f"{ids[1]} is unreadable" in caplog.text
    for _ in range(2):
        assert [summary.id for summary in await messages.state.list(status="unreadable")] == [ids[1]]
        await messages.state.rebuild()
    for operation in (messages.state.get(ids[1]), messages.enqueue("qa:ann", "two", key="two")):
        with pytest.raises(UnreadableStream):
            await operation


@pytest.mark.parametrize(
    "damage",
    [
        "UPDATE sendledger_events SET state = 'torn' WHERE stream = '{id}'",
        "UPDATE sendledger_events SET topic = 'outbound.unknown_topic' WHERE stream = '{id}'",
        "UPDATE sendledger_events SET topic = 'outbound.held' WHERE stream = '{id}'",
        "INSERT INTO sendledger_events VALUES (4, '{id}', 3, 'outbound.queued', '{{\"at\":1}}', 0, NULL)",
        "INSERT INTO sendledger_events "
        "VALUES (4, '{id}', 2, 'outbound.receipt_amended', '{{\"at\":1,\"parts\":[]}}', 0, NULL)",
    ],
    ids=["bad JSON", "unknown topic", "no initial event", "missing event", "invalid event"],
)
async def test_unreadable_stream_is_reported_and_skipped(database_url, qa, caplog, damage):
    await assert_stream_is_skipped(database_url, qa, caplog, damage)


async def test_stream_with_invalid_utf8_is_reported_and_skipped(sqlite_url, qa, caplog):
    damage = "UPDATE sendledger_events SET state = replace(state, 'two', CAST(x'ff' AS TEXT)) WHERE stream = '{id}'"
    await assert_stream_is_skipped(sqlite_url, qa, caplog, damage)


async def test_staged_row_with_corrupt_attachment_bytes_fails_only_its_message(sqlite_url, qa):
    messages, engine = Messages(sqlite_url, {"qa": qa}), create_engine(sqlite_url, poolclass=NullPool)
    with engine.begin() as connection:
        await messages.enqueue("qa:ann", "one", attachments=[File(b"data")], connection=connection)
    run_sql(sqlite_url, "UPDATE sendledger_staged SET contents = x'c1'")
    await messages.enqueue("qa:ann", "two")
    await messages.run(until_idle=True)
    assert (await messages.state.counts(), qa.platform.texts()[-1]) == ({"failed": 1, "sent": 1}, "two")


async def test_files_are_private_regardless_of_umask(sqlite_url, qa, tmp_path):
    umask = os.umask(0)
    try:
        async with Messages(sqlite_url, {"qa": qa}) as messages:
            await messages.enqueue("qa:ann", "hi")
            await wait_until(qa.platform.texts)
            modes = {file.name: stat.S_IMODE(file.stat().st_mode) for file in tmp_path.rglob("*")}
    finally:
        os.umask(umask)
    assert {"ledger.db", "ledger.db-wal", "ledger.db-shm", "ledger.db-workers"} < modes.keys()
    assert set(modes.values()) == {0o600, 0o700}


def test_every_commit_is_synced_to_disk(sqlite_url):
    read = open_store(sqlite_url).database.read
    assert read(lambda session: session.run_text("SELECT * FROM pragma_journal_mode, pragma_synchronous")) == [
        ("wal", 2)
    ]


@pytest.mark.parametrize(
    "url",
    ["bot.db", "sqlite://", "sqlite:///:memory:", "mysql://host/db"]
    + [f"sqlite:///bot.db?{query}" for query in ("timeuot=1", "timeout=soon", "timeout=nan", "timeout=-1")],
)
def test_invalid_database_url_is_rejected(url):
    with pytest.raises(InvalidConfig):
        Messages(url)
