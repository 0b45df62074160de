"""Health names a process that is stopped while it holds SQLite's write lock."""

import asyncio
import json
import os
import signal
import sqlite3
import sys
from contextlib import closing
from itertools import cycle

import pytest

from sendledger import Messages, StoreUnavailable
from sendledger.ops.cli import main
from sendledger.store.backends.sqlite import lock_holder
from sendledger.store.database import Database
from tests.ops.web.test_monitoring import get_problems
from tests.support.engines import create_qa
from tests.support.processes import Worker
from tests.support.wait import wait_until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the lock's holder is read from /proc")


@pytest.fixture(autouse=True)
def shorten_stall(monkeypatch):
    monkeypatch.setattr(lock_holder, "STALL_SECONDS", 0.1)


async def stop_in_transaction(database_url, pid_path, is_ledger_connection):
    def stop_process(_=None):
        pid_path.write_text(str(os.getpid()))
        os.kill(os.getpid(), signal.SIGSTOP)

    if is_ledger_connection:
        Database(database_url).write(stop_process)
    else:
        with closing(sqlite3.connect(database_url.removeprefix("sqlite:///"))) as connection:
            connection.execute("BEGIN IMMEDIATE")
            stop_process()


def run_status(config, *arguments):
    with pytest.raises(SystemExit, match="0"):
        main(["status", *arguments, "--config", str(config)])


@pytest.mark.parametrize("is_ledger_connection", [True, False], ids=["OFD lock", "POSIX lock"])
async def test_every_interface_names_the_stopped_process(client, database_url, tmp_path, capsys, is_ledger_connection):
    pid_path, config = tmp_path / "pid", tmp_path / "sendledger.toml"
    config.write_text(f'database = "{database_url}"\nchannels.qa = {{ type = "qa" }}')
    messages = Messages(f"{database_url}?timeout=0.1", {"qa": create_qa()})
    with Worker(stop_in_transaction, database_url, pid_path, is_ledger_connection) as worker:
        pid = await wait_until(lambda: pid_path.exists() and pid_path.read_text())
        expected = f"process {pid} is stopped and holds the write lock: resume it with `kill -CONT {pid}`, or kill it"

        async def is_reported():
            return (await messages.state.get_health(["qa"]))["qa"].problems == {"locked": expected}

        await wait_until(is_reported)
        assert await get_problems(client) == {"locked": expected}
        await client.sign_in()
        assert expected in (await client.get("/")).text
        await asyncio.to_thread(run_status, config, "--json")
        assert json.loads(capsys.readouterr().out)["channels"][0]["locked"] == expected
        await asyncio.to_thread(run_status, config)
        assert f"process {pid} is stopped" in capsys.readouterr().out
        with pytest.raises(StoreUnavailable, match=f"database is locked; process {pid} is stopped"):
            await messages.enqueue("qa:ann", "Hello")

        worker.signal(signal.SIGCONT)
        assert await worker.wait_for_exit() == 0
    assert await get_problems(client) == {}


async def test_open_transaction_of_a_running_process_is_reported_until_it_ends(client, database_url):
    with closing(sqlite3.connect(database_url.removeprefix("sqlite:///"))) as connection:
        connection.execute("BEGIN IMMEDIATE")
        assert await get_problems(client) == {"locked": f"process {os.getpid()} holds the write lock"}
        connection.rollback()
        assert await get_problems(client) == {}


async def test_lock_is_reported_although_some_reads_of_the_lock_list_skip_it(client, database_url, monkeypatch):
    lists_write_lock, is_skipped = lock_holder._lists_write_lock, cycle([True, True, False])

    def skip_entry(path, shm):
        return lists_write_lock(path, shm) and not (path.name == "locks" and next(is_skipped))

    monkeypatch.setattr(lock_holder, "_lists_write_lock", skip_entry)
    with closing(sqlite3.connect(database_url.removeprefix("sqlite:///"))) as connection:
        connection.execute("BEGIN IMMEDIATE")
        assert await get_problems(client) == {"locked": f"process {os.getpid()} holds the write lock"}
