"""A connection that commits continuously does not starve another one of SQLite's write lock."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace

import pytest

from sendledger import StoreUnavailable
from sendledger.store.backends.sqlite import connection, locks
from tests.store.helpers import open_store, run_sql

pytestmark = pytest.mark.skipif(not locks.supports_ofd_locks(), reason="requires Linux's OFD locks")


@pytest.fixture
def database(sqlite_url):
    database = open_store(f"{sqlite_url}?timeout=60").database
    run_sql(sqlite_url, "CREATE TABLE writers (name)")
    return database


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(monotonic=time.monotonic, sleep=time.sleep)
    monkeypatch.setattr(connection, "time", clock)
    return clock


def insert_writer(database, name):
    database.write(lambda session: session.run_text("INSERT INTO writers VALUES (:name)", {"name": name}))


def list_writers(url):
    return [name for (name,) in run_sql(url, "SELECT name FROM writers ORDER BY rowid")]


@contextmanager
def suspend_waiter(database, clock):
    """Suspend a waiting thread once it has priority. Yields a function that resumes it and waits for its commit."""
    has_priority, is_resumed = threading.Event(), threading.Event()
    poll_counts = iter(range(connection._POLLS_BEFORE_PRIORITY))

    def sleep_in_waiter(_):
        if next(poll_counts, None) is None:
            has_priority.set()
            is_resumed.wait()

    def start_waiter(_):
        waiter = executor.submit(insert_writer, database, "waiter")
        has_priority.wait()
        return waiter

    def resume_waiter():
        is_resumed.set()
        waiter.result()

    clock.sleep = sleep_in_waiter
    with ThreadPoolExecutor() as executor:
        waiter = database.write(start_waiter)
        try:
            yield resume_waiter
        finally:
            resume_waiter()


def test_a_writer_yields_to_a_waiter_after_its_commit(sqlite_url, database, clock):
    with suspend_waiter(database, clock) as resume_waiter:
        clock.sleep = lambda _: resume_waiter()
        insert_writer(database, "previous writer")
    assert list_writers(sqlite_url) == ["waiter", "previous writer"]


def test_a_stopped_waiter_delays_a_write_by_one_poll(sqlite_url, database, clock):
    with suspend_waiter(database, clock):
        sleeps = []
        clock.sleep = sleeps.append
        insert_writer(database, "previous writer")
        assert sleeps == [connection._POLL_INTERVAL_SECONDS]
    assert list_writers(sqlite_url) == ["previous writer", "waiter"]


def test_a_waiter_loses_its_priority_at_its_timeout(sqlite_url, database, clock):
    other_database = open_store(f"{sqlite_url}?timeout=1").database
    sleeps = []
    clock.sleep, clock.monotonic = sleeps.append, lambda: len(sleeps) / 50
    with pytest.raises(StoreUnavailable, match="locked"):
        database.write(lambda _: insert_writer(other_database, "waiter"))
    assert len(sleeps) == 50
    insert_writer(database, "previous writer")
    assert len(sleeps) == 50


def test_the_loser_of_a_race_for_the_lock_polls_outside_sqlite(sqlite_url, database, clock, monkeypatch):
    """Both connections find the lock free. SQLite's busy handler would then block the second until its timeout."""
    other_database = open_store(f"{sqlite_url}?timeout=0.05").database
    monkeypatch.setattr(locks.LockDescriptor, "is_locked_elsewhere", lambda *_: False)
    sleeps = []
    clock.sleep, clock.monotonic = sleeps.append, lambda: len(sleeps)
    with pytest.raises(StoreUnavailable, match="locked"):
        database.write(lambda _: insert_writer(other_database, "waiter"))
    assert len(sleeps) == 1
