"""`backup` and `copy` with missing, foreign, leftover and concurrently written databases."""

import asyncio
import os
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest
from sqlalchemy import NullPool, create_engine, make_url, text
from sqlalchemy.exc import IntegrityError

from sendledger import IncompatibleStore, InvalidInput, Messages
from sendledger.store import outbox
from sendledger.store.maintenance import database_copy
from tests.ops.cli.test_missing_ledger import assert_nothing_created
from tests.store.helpers import run_sql
from tests.support.engines import NO_RECONCILE, create_qa


@pytest.fixture
def target_url(tmp_path):
    return f"sqlite:///{tmp_path / 'target.db'}"


async def create_source(url):
    source = Messages(url, {"qa": create_qa(**NO_RECONCILE)})
    await source.enqueue("qa:ann", "waiting")
    return source


@pytest.mark.both_databases
async def test_copy_from_a_missing_source_creates_neither_ledger(database_url, target_url, tmp_path):
    with pytest.raises(InvalidInput, match="holds no ledger"):
        await Messages(target_url).state.copy_from(database_url)
    assert_nothing_created(database_url, tmp_path)
    assert list(tmp_path.iterdir()) == []


async def test_copy_does_not_modify_a_source_with_other_tables(sqlite_url, target_url):
    run_sql(sqlite_url, "CREATE TABLE orders (id INTEGER)")
    with pytest.raises(InvalidInput, match="holds no ledger"):
        await Messages(target_url).state.copy_from(sqlite_url)
    assert run_sql(sqlite_url, "SELECT name FROM sqlite_master") == [("orders",)]


@pytest.mark.both_databases
async def test_backup_rejects_a_moved_ledger(database_url, target_url, tmp_path):
    source = await create_source(database_url)
    await Messages(target_url).state.copy_from(database_url)
    with pytest.raises(IncompatibleStore, match="use the new database"):
        await source.state.backup(tmp_path / "backup.db")


async def test_backup_rejects_a_destination_with_a_leftover_wal(sqlite_url, tmp_path):
    (tmp_path / "backup.db-wal").touch()
    with pytest.raises(InvalidInput, match=r"backup\.db-wal already exists"):
        await (await create_source(sqlite_url)).state.backup(tmp_path / "backup.db")


@pytest.mark.both_databases
async def test_second_copy_into_a_recreated_target_sends_nothing_twice(database_url, tmp_path):
    await create_source(database_url)
    channel, directory = create_qa(**NO_RECONCILE), tmp_path / "target"
    for expected_status in ("sent", "unknown_after_send"):
        directory.mkdir()
        target = Messages(f"sqlite:///{directory / 'target.db'}", {"qa": channel})
        await target.state.copy_from(database_url)
        await target.run(until_idle=True)
        assert await target.state.counts() == {expected_status: 1}
        shutil.rmtree(directory)
    assert channel.platform.texts() == ["waiting"]


@pytest.mark.both_databases
async def test_source_is_unfenced_if_another_writer_fills_the_target(database_url, target_url, monkeypatch):
    source, transfer = await create_source(database_url), database_copy._transfer

    def enqueue_and_transfer(*arguments):
        Messages(target_url, {"qa": create_qa()}).enqueue_sync("qa:bob", "concurrent")
        return transfer(*arguments)

    monkeypatch.setattr(database_copy, "_transfer", enqueue_and_transfer)
    with pytest.raises(InvalidInput, match="is not empty"):
        await Messages(target_url).state.copy_from(database_url)
    assert (await source.enqueue("qa:ann", "later")).status == "queued"
    with create_caller_engine(database_url, poolclass=NullPool).begin() as connection:
        assert (await source.enqueue("qa:ann", "staged", connection=connection)).status == "queued"


def create_caller_engine(url, **options):
    parsed = make_url(url).set(query={})
    return create_engine(parsed if url.startswith("sqlite") else parsed.set(drivername="postgresql+psycopg"), **options)


def copy_before_outbox_insert(monkeypatch, source_url, target_url):
    """Run a whole `copy` between a caller's fence check and its insert."""
    build_row = outbox.build_row

    def copy_and_build_row(*arguments):
        asyncio.run(Messages(target_url).state.copy_from(source_url))
        return build_row(*arguments)

    monkeypatch.setattr(outbox, "build_row", copy_and_build_row)


def assert_late_insert_is_rejected(monkeypatch, url, target_url, error_type, pattern, **options):
    source, engine = asyncio.run(create_source(url)), create_caller_engine(url, **options)
    copy_before_outbox_insert(monkeypatch, url, target_url)
    with engine.begin() as connection, pytest.raises(error_type, match=pattern):
        source.enqueue_sync("qa:bob", "late", connection=connection)
    engine.dispose()
    assert run_sql(url, "SELECT count(*) FROM sendledger_staged") == [(0,)]


@pytest.mark.both_databases
def test_outbox_insert_after_a_copy_is_rejected(database_url, target_url, monkeypatch):
    assert_late_insert_is_rejected(monkeypatch, database_url, target_url, IncompatibleStore, "use the new database")


def test_outbox_insert_from_a_snapshot_before_the_copy_is_rejected(postgres_url, target_url, monkeypatch):
    assert_late_insert_is_rejected(
        monkeypatch, postgres_url, target_url, IntegrityError, "ledger_was_moved", isolation_level="REPEATABLE READ"
    )


async def test_copy_includes_a_row_staged_in_an_open_transaction(postgres_url, target_url):
    source, target = await create_source(postgres_url), Messages(target_url)
    engine = create_caller_engine(postgres_url)
    lock_waiters = text("SELECT count(*) FROM pg_locks WHERE pg_backend_pid() = ANY(pg_blocking_pids(pid))")
    with engine.begin() as connection:
        await source.enqueue("qa:bob", "staged", connection=connection)
        copy_task = asyncio.create_task(target.state.copy_from(postgres_url))
        while not copy_task.done() and not connection.scalar(lock_waiters):
            await asyncio.wait([copy_task], timeout=0.02)
    engine.dispose()
    await copy_task
    assert await target.state.counts() == {"pending": 2}


@pytest.mark.both_databases
async def test_restore_does_not_modify_the_backup(database_url, target_url, tmp_path):
    path = tmp_path / "backup.db"
    await (await create_source(database_url)).state.backup(path)
    contents = path.read_bytes()
    assert await Messages(target_url).state.copy_from(f"sqlite:///{path}") == 1
    assert (path.read_bytes(), list(tmp_path.glob("backup.db*"))) == (contents, [path])
    with closing(sqlite3.connect(path)) as connection:
        assert connection.execute("PRAGMA journal_mode").fetchall() == [("delete",)]


async def test_backup_to_a_full_disk_names_the_destination_and_leaves_no_file(sqlite_url, tmp_path):
    mount = "mount -t tmpfs -o size=16k tmpfs small"
    (tmp_path / "small").mkdir()
    if os.geteuid() != 0 or subprocess.run(f"unshare --mount {mount}", shell=True, cwd=tmp_path).returncode:
        pytest.skip("needs a mount namespace")
    await create_source(sqlite_url)
    (tmp_path / "sendledger.toml").write_text(f'database = "{sqlite_url}"')
    script = f'{mount} && "$0" -m sendledger backup small/backup.db; ls -A small'
    command = ["unshare", "--mount", "sh", "-c", script, sys.executable]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert "cannot write a backup to small/backup.db" in result.stderr
    assert result.stdout == ""
