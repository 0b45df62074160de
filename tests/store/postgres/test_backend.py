import asyncio
import socket
from random import Random

import psycopg
import pytest
from sqlalchemy import make_url

from sendledger import IncompatibleStore, InvalidConfig, Messages, StoreUnavailable
from sendledger.store import async_event_store
from sendledger.store.backends.postgres import Postgres, cursor
from sendledger.store.maintenance.rebuild import Rebuild
from tests.messages.inbound.bots import Bot
from tests.store.helpers import open_store, run_sql
from tests.support.engines import create_qa
from tests.support.wait import wait_until

pytestmark = pytest.mark.both_databases

PASSWORD = "hunter2"


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        (f"postgresql://me:x@{PASSWORD}@127.0.0.1/db", "%40"),
        (f"postgresql://me:{PASSWORD}@127.0.0.1/db?shema=a", "unknown option 'shema'"),
        (f"postgresql://me:{PASSWORD}@127.0.0.1/db?schema=a;b", "schema"),
        (f"postgresql://me:{PASSWORD}@127.0.0.1/db?timeout=soon", "timeout"),
        (f"postgresql://me:{PASSWORD}/db", "URL"),
    ],
)
def test_invalid_url_is_rejected_without_exposing_the_password(url, cause):
    with pytest.raises(InvalidConfig, match=cause) as raised:
        Messages(url)
    assert PASSWORD not in str(raised.value)


def test_connection_error_names_the_server_without_the_password(postgres_server):
    wrong_url = make_url(postgres_server.url).set(password=PASSWORD)
    with socket.socket() as unlistening_socket:
        unlistening_socket.bind(("127.0.0.1", 0))
        for url, cause in [
            (wrong_url, "authentication failed"),
            (wrong_url.set(port=unlistening_socket.getsockname()[1]), "refused"),
        ]:
            with pytest.raises(StoreUnavailable, match=f"127.0.0.1:{url.port}/postgres.*{cause}") as raised:
                Messages(url.render_as_string(hide_password=False), {"qa": create_qa()}).enqueue_sync("qa:ann", "hi")
            assert PASSWORD not in f"{raised.value} {raised.value.__cause__}"


def test_non_utf8_database_is_rejected(postgres_server):
    with psycopg.connect(postgres_server.url, autocommit=True) as connection:
        connection.execute("CREATE DATABASE latin ENCODING 'LATIN1' TEMPLATE template0")
    with pytest.raises(IncompatibleStore, match="UTF8"):
        open_store(postgres_server.url.removesuffix("postgres") + "latin")


async def test_ledgers_in_two_schemas_share_nothing(postgres_url):
    first, second = (
        Messages(url, {"qa": create_qa()}) for url in (postgres_url, postgres_url.replace("=test_", "=Other_", 1))
    )
    await first.enqueue("qa:ann", "ours", key="k")
    await second.enqueue("qa:ann", "theirs", key="k")
    assert [(await messages.state.get("k")).intent.body.text for messages in (first, second)] == ["ours", "theirs"]


async def test_notification_reaches_a_worker_without_polling(postgres_url, monkeypatch):
    monkeypatch.setattr(async_event_store, "POLL_SECONDS", 600)
    async with Messages(postgres_url, {"qa": (channel := create_qa())}):
        for count in range(1, 4):
            await Messages(postgres_url, {"qa": create_qa()}).enqueue("qa:ann", "hi")
            await wait_until(lambda count=count: len(channel.platform.shown()) == count)


async def test_polling_finds_a_commit_without_a_notification(postgres_url, monkeypatch):
    monkeypatch.setattr(Postgres, "listen", lambda *_: asyncio.Event().wait())
    async with Messages(postgres_url, {"qa": (channel := create_qa())}) as worker:
        await worker.send("qa:bob", "follows the worker's initial scan")
        await Messages(postgres_url, {"qa": create_qa()}).enqueue("qa:ann", "hi")
        await wait_until(lambda: channel.platform.texts("ann"))


def test_a_commit_takes_three_round_trips(postgres_url, monkeypatch):
    messages, execute_pipeline, round_trips = Messages(postgres_url, {"qa": create_qa()}), cursor.execute_pipeline, []
    messages.enqueue_sync("qa:ann", "opens the ledger")
    monkeypatch.setattr(cursor, "execute_pipeline", lambda *args: round_trips.append(args) or execute_pipeline(*args))
    messages.enqueue_sync("qa:ann", "hi", tags=["a"])
    assert len(round_trips) == 3


def test_statement_error_in_the_commit_pipeline_is_a_definite_failure(postgres_url):
    messages = Messages(postgres_url, {"qa": create_qa()})
    messages.enqueue_sync("qa:ann", "first")
    run_sql(postgres_url, "ALTER TABLE sendledger_jobs ADD CHECK (size < 10)")
    with pytest.raises(StoreUnavailable, match="check constraint") as raised:
        messages.enqueue_sync("qa:ann", "private words")
    assert "private" not in str(raised.value)
    assert run_sql(postgres_url, "SELECT count(*) FROM sendledger_events") == [(1,)]


async def test_quotes_and_nuls_round_trip(database_url):
    text = "a\0b \\u0000 \\' %(x)s %% '); --"
    async with Bot(database_url) as bot:
        bot.platform.say("#room", text, sender=text)
        [event] = await bot.wait_until_finished(1)
        key = text.replace("\0", "")
        await bot.send("qa:ann", text, key=key)
        assert (await bot.state.get(key)).intent.body.text == text
    assert (event.envelope.incoming.body.text, event.envelope.incoming.sender.id) == (text, text)
    assert (await bot.state.verify()).ok


async def test_an_id_too_long_for_an_index_fails_no_commit(database_url):
    long_id = Random(1).randbytes(5000).hex()
    async with Bot(database_url) as bot:
        bot.platform.say("ann", "hi", message=long_id)
        [event] = await bot.wait_until_finished(1)
    assert (event.status, event.envelope.incoming.platform_id) == ("handled", long_id)
    assert (await bot.state.verify()).ok


def test_reader_gets_no_lock_with_which_it_could_deadlock_a_rebuild(postgres_url, postgres_server, monkeypatch):
    def lock_and_swap(rebuild, session):
        with psycopg.connect(postgres_server.url) as reader, pytest.raises(psycopg.errors.LockNotAvailable):
            reader.execute(f"LOCK {session.backend.schema}.sendledger_history IN ACCESS SHARE MODE NOWAIT")
        swaps.append(swap(rebuild, session))

    swap, swaps = Rebuild._swap, []
    monkeypatch.setattr(Rebuild, "_swap", lock_and_swap)
    open_store(postgres_url).rebuild()
    assert swaps


@pytest.mark.parametrize("table", ["sendledger_history", "sendledger_open_work"])
async def test_rebuild_waits_for_a_table_lock_without_blocking_sends(postgres_url, postgres_server, monkeypatch, table):
    try_lock_tables, results = Postgres.try_lock_tables, []
    monkeypatch.setattr(
        Postgres, "try_lock_tables", lambda *arguments: results.append(try_lock_tables(*arguments)) or results[-1]
    )
    async with Messages(postgres_url, {"qa": create_qa()}) as messages:
        run_sql(postgres_url, "CREATE TABLE sendledger_open_work (id text)")
        with psycopg.connect(postgres_server.url) as backup:
            backup.execute(f"LOCK {make_url(postgres_url).query['schema']}.{table} IN ACCESS SHARE MODE")
            rebuilding = asyncio.create_task(messages.state.rebuild())
            await wait_until(lambda: results)
            assert ((await messages.send("qa:ann", "hi")).status, rebuilding.done()) == ("sent", False)
        await rebuilding
        assert (await messages.state.verify()).ok


def test_a_partial_index_has_its_condition(postgres_url):
    open_store(postgres_url).database.close()
    query = "SELECT indexdef FROM pg_indexes WHERE indexname LIKE '%%jobs_due' AND schemaname = current_schema()"
    [(definition,)] = run_sql(postgres_url, query)
    assert definition.endswith("WHERE (due_at IS NOT NULL)")
