"""What a ledger's transactions expose to the server and to its other clients."""

import asyncio
from contextlib import closing

import psycopg
import pytest
from sqlalchemy import make_url

from sendledger import Messages, StoreUnavailable, WriteUncertain
from sendledger.domain.errors import StoreError
from sendledger.store import recorder
from sendledger.store.backends.postgres import write_lock
from tests.store.helpers import open_store
from tests.support.engines import create_qa
from tests.support.pgbouncer import start_pgbouncer
from tests.support.postgres import start_dedicated_server
from tests.support.wait import wait_until

BEGIN_SNAPSHOT = "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY"
WAITING_FOR_STANDBY = "SELECT 1 FROM pg_stat_activity WHERE wait_event = 'SyncRep'"
PRIVATE_TEXT = "the diagnosis is confidential"


@pytest.fixture
def admin_connection(postgres_server):
    with psycopg.connect(postgres_server.url, autocommit=True) as connection:
        yield connection


@pytest.fixture(params=["direct", "session", "transaction"])
def ledger_url(request, postgres_url):
    if request.param == "direct":
        yield postgres_url
    else:
        with start_pgbouncer(postgres_url, request.param) as url:
            yield url


def get_schema(url):
    return make_url(url).query["schema"]


@pytest.mark.parametrize("error", ["lock timeout", "terminating connection"])
async def test_message_text_is_in_neither_activity_nor_server_log(
    postgres_url, postgres_server, admin_connection, error
):
    messages, schema = Messages(f"{postgres_url}&timeout=2", {"qa": create_qa()}), get_schema(postgres_url)
    await messages.enqueue("qa:ann", "creates the ledger")
    log_path = postgres_server.directory / "log"
    log_offset = log_path.stat().st_size
    blocked = "SELECT pid, query FROM pg_stat_activity WHERE application_name = %s AND wait_event = 'relation'"
    with psycopg.connect(postgres_server.url) as blocker:
        blocker.execute(f"LOCK {schema}.sendledger_events IN SHARE MODE")
        task = asyncio.create_task(asyncio.to_thread(messages.enqueue_sync, "qa:ann", PRIVATE_TEXT))
        pid, query = await wait_until(lambda: admin_connection.execute(blocked, [schema]).fetchone())
        if error == "terminating connection":
            admin_connection.execute("SELECT pg_terminate_backend(%s)", [pid])
        with pytest.raises(StoreUnavailable if error == "lock timeout" else WriteUncertain, match=error):
            await task
    server_log = log_path.read_bytes()[log_offset:].decode()
    for text in (query, server_log):
        assert "INSERT INTO sendledger_events" in text
        assert PRIVATE_TEXT not in text


async def test_a_commit_that_waits_for_a_standby_does_not_block_another_ledger(postgres_installed):
    with start_dedicated_server(fsync=False) as server, psycopg.connect(server.url, autocommit=True) as connection:
        replicated = Messages(f"{server.url}?schema=replicated", {"qa": create_qa()})
        await replicated.enqueue("qa:ann", "creates the ledger")
        local = Messages(
            f"{server.url}?schema=local&timeout=1&options=-csynchronous_commit%3Dlocal", {"qa": create_qa()}
        )
        await local.enqueue("qa:ann", "creates the ledger")

        def set_standby_names(names):
            connection.execute(f"ALTER SYSTEM SET synchronous_standby_names = '{names}'")
            connection.execute("SELECT pg_reload_conf()")

        def enqueue_until_released():
            while not is_released:
                replicated.enqueue_sync("qa:ann", "waits for the standby")

        is_released = False
        set_standby_names("absent")
        task = asyncio.create_task(asyncio.to_thread(enqueue_until_released))
        try:
            await wait_until(lambda: connection.execute(WAITING_FOR_STANDBY).fetchone())
            assert connection.execute("SELECT mode FROM pg_locks WHERE locktype = 'object'").fetchall() == []
            assert (await local.enqueue("qa:ann", "hi")).status == "queued"
        finally:
            is_released = True
            set_standby_names("")
            await task


async def test_a_notify_that_times_out_does_not_fail_the_commit(postgres_installed):
    with start_dedicated_server(fsync=False) as server, psycopg.connect(server.url, autocommit=True) as connection:
        messages = Messages(server.url, {"qa": create_qa()})
        messages.enqueue_sync("qa:ann", "creates the ledger")
        # The application's commit waits for an absent standby while it holds the cluster-wide NOTIFY lock.
        connection.execute("ALTER ROLE ledger SET synchronous_commit = local")
        connection.execute("ALTER SYSTEM SET synchronous_standby_names = 'absent'")
        server.crash()
        server.start()
        with closing(psycopg.connect(server.url, options="-csynchronous_commit=on")) as application:
            application.execute("CREATE TABLE orders (); NOTIFY orders")
            application.pgconn.send_query(b"COMMIT")
            database = open_store(server.url).database
            await wait_until(lambda: database.read(lambda session: session.run_text(WAITING_FOR_STANDBY)))
            assert Messages(server.url, {"qa": create_qa()}).enqueue_sync("qa:ann", "hi").status == "queued"
            assert database.read(recorder.get_head_position) == 2
            assert "lock timeout" in (server.directory / "log").read_text()


def test_schemas_with_equal_checksums_have_separate_write_locks(postgres_installed):
    schemas = ["bot_1aea8d66", "bot_8bc2b416"]
    assert len({write_lock.compute_schema_checksum(schema) for schema in schemas}) == 1
    with start_dedicated_server(fsync=False) as server:
        first, second = (open_store(f"{server.url}?schema={schema}&timeout=0").database for schema in schemas)
        assert first.write(
            lambda session: (recorder.get_head_position(session), second.write(recorder.get_head_position))
        ) == (0, 0)
        with pytest.raises(StoreUnavailable, match="lock timeout"):
            second.write(
                lambda session: (recorder.get_head_position(session), second.write(recorder.get_head_position))
            )


def test_format_1_writer_holds_the_write_lock(postgres_url, admin_connection):
    database = open_store(f"{postgres_url}&timeout=0").database
    key = [write_lock.FORMAT_1_LOCK_CLASS, write_lock.compute_schema_checksum(get_schema(postgres_url))]
    admin_connection.execute("SELECT pg_advisory_lock(%s, %s)", key)
    with pytest.raises(StoreUnavailable, match="lock timeout"):
        database.write(recorder.get_head_position)


def test_a_lock_holder_that_stops_inside_a_pipeline_is_terminated(ledger_url):
    holder, waiter = open_store(ledger_url).database, open_store(ledger_url).database
    waiter.backend.set_idle_transaction_timeout(3)

    def stop_before_sync(session):
        recorder.get_head_position(session)
        pgconn = session.cursor._connection.pgconn
        pgconn.enter_pipeline_mode()
        pgconn.send_query_params(b"SELECT 1", None)
        pgconn.flush()
        heads.append(waiter.write(recorder.get_head_position))
        recorder.get_head_position(session)

    heads = []
    with pytest.raises(StoreUnavailable, match=r"administrator command|closed the connection"):
        holder.write(stop_before_sync)
    assert heads == [0]


@pytest.mark.parametrize("value_bytes", [10, 100_000, 3_000_000, 30_000_000])
@pytest.mark.parametrize("statement_count", [1, 3])
def test_the_error_names_why_the_server_disconnected_a_writer(
    postgres_url, admin_connection, statement_count, value_bytes
):
    def write_after_idle_timeout(session):
        session.run_text("CREATE TABLE notes (text text)")
        [(pid,)] = session.run_text("SELECT pg_backend_pid()")
        session.run_text("SET LOCAL idle_in_transaction_session_timeout = 1")
        while admin_connection.execute("SELECT 1 FROM pg_stat_activity WHERE pid = %s", [pid]).fetchone():
            pass
        for _ in range(statement_count):
            session.run_text("INSERT INTO notes VALUES (%(text)s)", {"text": "x" * value_bytes})

    with pytest.raises(StoreError, match="idle-in-transaction timeout"):
        open_store(postgres_url).database.write(write_after_idle_timeout)


def test_a_read_snapshot_is_consistent_and_has_no_idle_timeout(ledger_url):
    messages, database = Messages(ledger_url, {"qa": create_qa()}), open_store(ledger_url).database
    get_timeout = "SHOW idle_in_transaction_session_timeout"
    assert database.write(lambda session: session.run_text(get_timeout)) == [("5s",)]

    def read_snapshot(session):
        session.run_text(BEGIN_SNAPSHOT)
        heads = [recorder.get_head_position(session)]
        messages.enqueue_sync("qa:ann", "hi")
        heads.append(recorder.get_head_position(session))
        assert session.run_text(get_timeout) == [("0",)]
        session.run_text("COMMIT")
        return [*heads, recorder.get_head_position(session)]

    assert database.read(read_snapshot) == [0, 0, 1]


def test_an_abandoned_snapshot_is_not_reused(postgres_url):
    database = open_store(postgres_url).database
    database.close()

    def fail_in_snapshot(session):
        session.run_text(BEGIN_SNAPSHOT)
        raise LookupError(recorder.get_head_position(session))

    with pytest.raises(LookupError):
        database.read(fail_in_snapshot)
    Messages(postgres_url, {"qa": create_qa()}).enqueue_sync("qa:ann", "hi")
    assert database.read(recorder.get_head_position) == 1
