"""A ledger behind a real PgBouncer, in each pool mode."""

import asyncio
import signal
import time
from contextlib import ExitStack

import psycopg
import pytest
from sqlalchemy import make_url

from sendledger import IncompatibleStore, Messages
from sendledger.adapters.qa import QAPlatform
from sendledger.store import async_event_store
from sendledger.store.backends.postgres import liveness
from sendledger.store.leases import WorkerRegistry
from tests.store.helpers import open_store, run_sql
from tests.support.engines import create_qa
from tests.support.pgbouncer import start_pgbouncer
from tests.support.processes import Worker
from tests.support.wait import wait_until
from tests.system.test_workers import run_worker, wait_for_balance

SESSION_STATE = """SELECT 'setting ' || name FROM pg_settings
        WHERE source = 'session' AND name NOT IN ('application_name', 'client_encoding')
    UNION ALL SELECT 'channel ' || pg_listening_channels()
    UNION ALL SELECT 'lock ' || objid FROM pg_locks WHERE locktype = 'advisory' AND pid = pg_backend_pid()
    UNION ALL SELECT 'prepared ' || name FROM pg_prepared_statements"""
"""PgBouncer itself sets the two excluded settings for each client."""


def connect_application(url):
    url = make_url(url).set(query={}).render_as_string(hide_password=False)
    return psycopg.connect(url, autocommit=True, prepare_threshold=None)


def open_server_connections(url, connection_count):
    with ExitStack() as stack:
        for _ in range(connection_count):
            stack.enter_context(connect_application(url)).execute("BEGIN")


def register_worker(url, worker, expires_at):
    database = open_store(url).database
    registry = WorkerRegistry(worker, database.backend.create_liveness_detector())
    database.write(lambda session: registry.renew(session, expires_at))
    return registry


async def test_transaction_mode_delivers_through_one_server_connection_and_leaves_no_session_state(postgres_url):
    with start_pgbouncer(postgres_url, "transaction", default_pool_size=1) as url, connect_application(url) as client:
        async with Messages(url, {"qa": (channel := create_qa())}) as messages:
            results = await asyncio.gather(*(messages.send("qa:ann", str(number)) for number in range(20)))
            assert {result.status for result in results} == {"sent"}
            await Messages(url, {"qa": create_qa()}).enqueue("qa:bob", "from a producer")
            await wait_until(lambda: channel.platform.texts("bob"))
            assert client.execute(SESSION_STATE).fetchall() == []
            assert (await messages.state.verify()).ok
        assert client.execute(SESSION_STATE).fetchall() == []


@pytest.mark.parametrize(
    ("pool_mode", "server_round_robin", "connection_count"),
    [("session", 0, 3), ("session", 1, 3), ("transaction", 0, 3), ("transaction", 1, 2), ("transaction", 1, 3)],
)
def test_the_pool_mode_is_detected(postgres_url, pool_mode, server_round_robin, connection_count):
    with start_pgbouncer(postgres_url, pool_mode, server_round_robin=server_round_robin) as url:
        open_server_connections(url, connection_count)
        assert open_store(url).database.backend._connector.pool_mode == pool_mode


def test_statement_mode_is_rejected_before_any_change(postgres_url):
    with start_pgbouncer(postgres_url, "statement") as url, connect_application(url) as client:
        with pytest.raises(IncompatibleStore, match=r"pool_mode = statement.*set pool_mode to transaction or session"):
            Messages(url, {"qa": create_qa()}).enqueue_sync("qa:ann", "hi")
        assert client.execute(SESSION_STATE).fetchall() == []
        assert client.execute("SELECT to_regnamespace(%s)", [make_url(url).query["schema"]]).fetchone() == (None,)


@pytest.mark.parametrize("observer", ["direct", "pooled"])
def test_a_worker_in_transaction_mode_is_alive_until_its_lease_expires(postgres_url, observer, monkeypatch):
    monkeypatch.setattr(liveness, "RECONNECT_GRACE_SECONDS", 0)
    with start_pgbouncer(postgres_url, "transaction") as url:
        expires_at = time.time() + 600
        registries = [register_worker(url, "a", expires_at), register_worker(postgres_url, "b", expires_at)]
        database = open_store(url if observer == "pooled" else postgres_url).database
        registry = WorkerRegistry("", database.backend.create_liveness_detector())
        database.write(registry.remove_dead_workers)
        assert database.read(lambda session: registry.list_live_workers(session, expires_at - 1)).keys() == {"a", "b"}
        assert database.read(lambda session: registry.list_live_workers(session, expires_at + 1)) == {}
        registries[1].release_liveness_lock()


def test_rows_of_crashed_pooled_workers_are_deleted(postgres_url):
    with start_pgbouncer(postgres_url, "transaction") as url:
        register_worker(url, "crashed", time.time() - 2 * 86400)
        for _ in range(2):
            register_worker(url, "running", time.time() + 600)
    assert run_sql(postgres_url, "SELECT id FROM sendledger_workers ORDER BY id") == [("pooled:running",), ("running",)]


@pytest.mark.parametrize(("pool_mode", "lease_seconds"), [("session", 600), ("transaction", 3)])
async def test_a_killed_workers_shards_fail_over(postgres_url, tmp_path, pool_mode, lease_seconds):
    database = open_store(postgres_url).database
    with (
        start_pgbouncer(postgres_url, pool_mode) as url,
        Worker(run_worker, url, tmp_path / "chats", lease_seconds) as worker,
    ):
        killed_workers = await wait_for_balance(database, 1)
        async with Messages(url, {"qa": create_qa()}):
            await wait_for_balance(database, 2)
            worker.signal(signal.SIGKILL)
            await wait_for_balance(database, 1, without=killed_workers)


async def test_pooled_and_direct_workers_share_a_ledger_without_duplicates(postgres_url):
    platform, texts = QAPlatform(), [str(number) for number in range(5)]
    with start_pgbouncer(postgres_url, "transaction", default_pool_size=2, server_round_robin=1) as url:
        pooled, direct = (
            Messages(worker_url, {"qa": create_qa(platform=platform)}) for worker_url in (url, postgres_url)
        )
        async with pooled, direct:
            await wait_for_balance(open_store(postgres_url).database, 2)
            await pooled.enqueue_many([pooled.draft(f"qa:{chat}", text) for text in texts for chat in range(20)])
            await pooled.until_idle()
            assert await direct.state.counts() == {"sent": 100}
    assert all(platform.texts(str(chat)) == texts for chat in range(20))


async def test_session_mode_delivers_notifications(postgres_url, monkeypatch):
    monkeypatch.setattr(async_event_store, "POLL_SECONDS", 600)
    with start_pgbouncer(postgres_url, "session") as url:
        async with Messages(url, {"qa": (channel := create_qa())}):
            for count in range(1, 4):
                await Messages(url, {"qa": create_qa()}).enqueue("qa:ann", "hi")
                await wait_until(lambda count=count: len(channel.platform.shown()) == count)
