"""`enqueue(..., connection=)`."""

import asyncio
from contextlib import ExitStack, suppress

import pytest
from sqlalchemy import NullPool, create_engine, make_url, text
from sqlalchemy.ext.asyncio import AsyncSession, async_scoped_session, async_sessionmaker, create_async_engine
from sqlalchemy.orm import Session, scoped_session, sessionmaker

from sendledger import InvalidInput, KeyReused, Messages, StoreUnavailable
from sendledger.store import outbox
from tests.store.helpers import open_store, run_sql
from tests.support.engines import create_qa
from tests.support.processes import KILLED, kill_current_process, run_worker
from tests.support.wait import wait_until

pytestmark = pytest.mark.both_databases


def create_application_engine(database_url, create=create_engine):
    """Create the application's engine, which does not use the ledger's schema."""
    url = make_url(database_url).difference_update_query(["schema"])
    sqlite = "sqlite" if create is create_engine else "sqlite+aiosqlite"
    return create(
        url.set(drivername=sqlite if url.drivername == "sqlite" else "postgresql+psycopg"), poolclass=NullPool
    )


@pytest.fixture
def channel():
    return create_qa()


@pytest.fixture
def messages(database_url, channel):
    return Messages(database_url, {"qa": channel})


@pytest.fixture
def engine(database_url):
    return create_application_engine(database_url)


async def deliver_all(messages):
    await messages.run(until_idle=True)
    return messages.channels["qa"].platform.texts()


@pytest.mark.parametrize("kind", [lambda engine: engine.connect(), Session, lambda e: scoped_session(sessionmaker(e))])
async def test_only_committed_sync_transaction_is_sent(messages, engine, kind):
    caller = kind(engine)
    messages.enqueue_sync("qa:ann", "rolled back", connection=caller)
    caller.rollback()
    result = messages.enqueue_sync("qa:ann", "one", connection=caller)
    await messages.enqueue("qa:ann", "two", connection=caller)
    caller.commit()
    caller.close()
    assert await deliver_all(messages) == ["one", "two"]
    assert (result.status, (await messages.state.get(result)).status) == ("queued", "sent")


@pytest.mark.parametrize("kind", ["connection", "session", "scoped session"])
async def test_only_committed_async_transaction_is_sent(messages, database_url, kind):
    engine = create_application_engine(database_url, create_async_engine)
    scoped = async_scoped_session(async_sessionmaker(engine), asyncio.current_task)
    caller = await engine.connect() if kind == "connection" else AsyncSession(engine) if kind == "session" else scoped
    await messages.enqueue("qa:ann", "rolled back", connection=caller)
    await caller.rollback()
    await messages.enqueue("qa:ann", "committed", connection=caller)
    with pytest.raises(InvalidInput, match="await"):
        messages.enqueue_sync("qa:ann", "rejected", connection=caller)
    await caller.commit()
    await caller.close()
    assert await deliver_all(messages) == ["committed"]


def configure_django(database_url):
    from django.conf import settings

    url = make_url(database_url)
    server_settings = {"HOST": url.host or "", "PORT": url.port or "", "USER": url.username, "PASSWORD": url.password}
    backend = "sqlite3" if url.drivername == "sqlite" else "postgresql"
    settings.configure(
        DATABASES={"default": {"ENGINE": f"django.db.backends.{backend}", "NAME": url.database, **server_settings}}
    )


def use_django(database_url, attachment):
    from django.db import connection, transaction

    configure_django(database_url)
    messages = Messages(database_url, {"qa": create_qa()})
    with transaction.atomic():
        messages.enqueue_sync("qa:ann", "100% committed", attachments=[attachment], connection=connection)
        with suppress(LookupError), transaction.atomic():
            messages.enqueue_sync("qa:ann", "its savepoint is rolled back", connection=connection)
            raise LookupError
    with suppress(LookupError), transaction.atomic():
        messages.enqueue_sync("qa:ann", "rolled back", connection=connection)
        raise LookupError
    kill_current_process()


async def run_in_thread(function, *arguments):
    await asyncio.to_thread(function, *arguments)


async def test_django_commit_is_sent_once_after_crash(messages, database_url, tmp_path):
    (attachment := tmp_path / "invoice.bin").write_bytes(bytes(range(256)))
    assert await run_worker(run_in_thread, use_django, database_url, attachment) == KILLED
    assert await deliver_all(messages) == ["100% committed"]
    assert messages.channels["qa"].platform.shown()[0].data == bytes(range(256))


async def commit_and_die(database_url):
    with create_application_engine(database_url).begin() as connection:
        for number in range(30):
            Messages(database_url, {"qa": create_qa()}).enqueue_sync("qa:ann", str(number), connection=connection)
    kill_current_process()


async def test_concurrent_workers_drain_outbox_once_in_order(messages, channel, database_url, monkeypatch):
    monkeypatch.setattr(outbox, "PAGE_ROWS", 4)
    async with messages, Messages(database_url, {"qa": create_qa(platform=channel.platform)}):
        assert await run_worker(commit_and_die, database_url) == KILLED
        await messages.until_idle()
    assert channel.platform.texts() == [str(number) for number in range(30)]


async def test_later_send_follows_committed_message(messages, channel, engine):
    async with messages:
        with engine.begin() as connection:
            messages.enqueue_sync("qa:ann", "first", connection=connection)
        await messages.send("qa:ann", "second")
    assert channel.platform.texts() == ["first", "second"]


async def test_open_transaction_blocks_nothing_on_postgresql(postgres_url, channel):
    engine = create_application_engine(postgres_url)
    async with Messages(postgres_url, {"qa": channel}) as messages:
        with engine.begin() as slow:
            await messages.enqueue("qa:ann", "slow", key="slow", connection=slow)
            assert (await messages.send("qa:ann", "plain")).status == "sent"
            with engine.begin() as quick:
                await messages.enqueue("qa:ann", "quick", connection=quick)
            await messages.state.rebuild()
            await messages.until_idle()
            assert channel.platform.texts() == ["plain", "quick"]
        await wait_until(lambda: channel.platform.texts() == ["plain", "quick", "slow"])


@pytest.mark.parametrize("is_drained", [False, True])
async def test_existing_key_returns_first_message_or_raises(messages, engine, is_drained):
    with engine.begin() as connection:
        first = messages.enqueue_sync("qa:ann", "hi", key="k", connection=connection)
    if is_drained:
        await deliver_all(messages)
    with engine.begin() as connection:
        again = messages.enqueue_sync("qa:ann", "hi", key="k", connection=connection)
        with pytest.raises(KeyReused):
            messages.enqueue_sync("qa:ann", "other", key="k", connection=connection)
    assert (again.id, again.status) == (first.id, "sent" if is_drained else "queued")
    assert await deliver_all(messages) == ["hi"]


async def test_key_conflict_found_after_commit_is_failed_message(messages, engine):
    failures = []
    messages.on_failed(lambda message, result: failures.append(result))
    with engine.begin() as connection:
        for body in ("hi", "hi", "other"):
            messages.enqueue_sync("qa:ann", body, key="k", connection=connection)
    assert await deliver_all(messages) == ["hi"]
    [failed] = await messages.state.list(status="failed")
    assert ("already used for other content" in failed.detail, len(failures)) == (True, 1)
    await messages.state.retry(failed.id)
    assert await deliver_all(messages) == ["hi", "other"]


async def test_corrupt_row_is_listed_unreadable_and_blocks_nothing(messages, engine, database_url):
    with engine.begin() as connection:
        ids = [messages.enqueue_sync("qa:ann", body, connection=connection).id for body in ("torn", "whole")]
    run_sql(database_url, f"UPDATE sendledger_staged SET state = 'torn' WHERE stream = '{ids[0]}'")
    assert await deliver_all(messages) == ["whole"]
    assert [summary.id for summary in await messages.state.list(status="unreadable")] == ids[:1]


async def test_connection_to_other_database_is_rejected_and_stays_usable(
    messages, database_url, postgres_server, tmp_path
):
    open_store(other_url := f"sqlite:///{tmp_path / 'elsewhere.db'}")
    with ExitStack() as connections:
        for url in (other_url, postgres_server.url.removesuffix("postgres") + "template1"):
            connection = connections.enter_context(create_application_engine(url).begin())
            with pytest.raises(InvalidInput, match="another database"):
                messages.enqueue_sync("qa:ann", "hi", connection=connection)
            assert connection.scalar(text("SELECT 1")) == 1
    with pytest.raises(InvalidInput, match="not Engine"):
        messages.enqueue_sync("qa:ann", "hi", connection=create_application_engine(database_url))
    assert await deliver_all(messages) == []


async def test_connection_may_use_other_path_to_same_file(sqlite_url, tmp_path):
    messages = Messages(sqlite_url, {"qa": create_qa()})
    (tmp_path / "link").symlink_to(tmp_path)
    with create_application_engine(f"sqlite:///{tmp_path}/link/ledger.db").begin() as connection:
        messages.enqueue_sync("qa:ann", "hi", connection=connection)
    assert await deliver_all(messages) == ["hi"]


def test_first_use_behind_callers_lock_explains_fix(sqlite_url):
    with create_application_engine(sqlite_url).begin() as connection:
        connection.execute(text("CREATE TABLE orders (id INTEGER)"))
        connection.execute(text("INSERT INTO orders VALUES (1)"))
        with pytest.raises(StoreUnavailable, match="outside a transaction"):
            Messages(f"{sqlite_url}?timeout=0.05", {"qa": create_qa()}).enqueue_sync(
                "qa:ann", "hi", connection=connection
            )


async def test_committed_message_can_be_cancelled_before_drain(sqlite_url):
    messages = Messages(sqlite_url, {"qa": create_qa()})
    await messages.state.counts()
    engine = create_engine(sqlite_url)
    with engine.begin() as connection:
        messages.enqueue_sync("qa:ann", "a bad batch", tags=["bad"], connection=connection)
    engine.dispose()
    assert (await messages.state.cancel_all(tag="bad")).messages == 1
