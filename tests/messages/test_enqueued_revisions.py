"""`enqueue_edit`, `enqueue_delete`, `enqueue_cancel` and their `_sync` variants, with and without `connection=`."""

import asyncio
import os
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import psycopg
import pytest
from psycopg.rows import dict_row, scalar_row
from sqlalchemy import make_url
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine

from sendledger import (
    Failure,
    IllegalMove,
    IncompatibleStore,
    InvalidInput,
    InvalidMessage,
    KeyReused,
    MessageErased,
    Messages,
    NotFound,
)
from sendledger.store import outbox
from sendledger.store.async_event_store import AsyncEventStore
from tests.messages.test_transactions import configure_django, create_application_engine, deliver_all, run_in_thread
from tests.support.engines import (
    MULTIPART_TEXT,
    PARTS,
    SMALL_TEXT_LIMIT,
    BlockingAdapter,
    create_qa,
    create_rejection,
    get_event_types,
    list_calls,
)
from tests.support.processes import KILLED, kill_current_process, run_worker

pytestmark = pytest.mark.both_databases

SPECIAL_KEY = 'order 100%_/\\"é'


@pytest.fixture
def messages(database_url):
    return Messages(database_url, {"qa": create_qa()})


@pytest.fixture
def connection(database_url):
    with closing(connect_driver(database_url)) as connection:
        yield connection


def get_conninfo(database_url):
    return make_url(database_url).difference_update_query(["schema"]).render_as_string(hide_password=False)


def connect_driver(database_url, **options):
    """Return a psycopg or sqlite3 connection whose factories differ from the defaults."""
    if not database_url.startswith("sqlite"):
        factories = {"row_factory": dict_row, "cursor_factory": psycopg.RawCursor}
        return psycopg.connect(get_conninfo(database_url), **factories, **options)
    connection = sqlite3.connect(make_url(database_url).database, **options)
    connection.row_factory, connection.text_factory = lambda cursor, row: {"row": row}, bytes
    return connection


def enqueue_revisions(messages, connection=None):
    """Enqueue three messages, of which only the text "new" remains in the chat."""
    messages.enqueue_sync("qa:ann", "old", key=SPECIAL_KEY, connection=connection)
    edit = messages.enqueue_edit_sync(SPECIAL_KEY, "newer", connection=connection)
    messages.enqueue_edit_sync(edit, "new", connection=connection)
    deleted, cancelled = (messages.enqueue_sync("qa:ann", text, connection=connection) for text in ("del", "can"))
    messages.enqueue_delete_sync(deleted, connection=connection)
    messages.enqueue_cancel_sync(cancelled.id, by="shop", connection=connection)


async def enqueue_revisions_async(messages, connection=None):
    await messages.enqueue("qa:ann", "old", key=SPECIAL_KEY, connection=connection)
    edit = await messages.enqueue_edit(SPECIAL_KEY, "newer", connection=connection)
    await messages.enqueue_edit(edit, "new", connection=connection)
    deleted, cancelled = [await messages.enqueue("qa:ann", text, connection=connection) for text in ("del", "can")]
    await messages.enqueue_delete(deleted, connection=connection)
    await messages.enqueue_cancel(cancelled.id, by="shop", connection=connection)


async def check_revisions_applied(messages):
    assert await deliver_all(messages) == ["new"]
    assert await messages.state.counts() == {"sent": 5, "cancelled": 1}
    [cancelled] = await messages.state.list(status="cancelled")
    state = await messages.state.get(cancelled.id)
    assert (state.failure.detail, state.attempts) == ("cancelled by shop", 0)


async def test_sync_revisions_need_no_event_loop(messages):
    await asyncio.to_thread(enqueue_revisions, messages)
    await check_revisions_applied(messages)


async def test_async_revisions_need_no_running_engine(messages):
    await enqueue_revisions_async(messages)
    await check_revisions_applied(messages)


@pytest.mark.parametrize("connect", [connect_driver, lambda url: create_application_engine(url).connect()])
async def test_revisions_in_same_sync_transaction_commit_or_roll_back(messages, database_url, connect):
    with closing(connect(database_url)) as connection:
        enqueue_revisions(messages, connection)
        connection.rollback()
        assert await messages.state.counts() == {}
        enqueue_revisions(messages, connection)
        connection.commit()
    await check_revisions_applied(messages)


async def check_async_transaction(messages, connection):
    with pytest.raises(InvalidInput, match="await"):
        messages.enqueue_cancel_sync("id", connection=connection)
    await enqueue_revisions_async(messages, connection)
    await connection.rollback()
    assert await messages.state.counts() == {}
    await enqueue_revisions_async(messages, connection)
    await connection.commit()
    await check_revisions_applied(messages)


async def test_revisions_in_async_sqlalchemy_transaction(messages, database_url):
    async with AsyncSession(create_application_engine(database_url, create_async_engine)) as session:
        await check_async_transaction(messages, session)


async def test_revisions_in_async_psycopg_transaction(postgres_url):
    async with await psycopg.AsyncConnection.connect(get_conninfo(postgres_url), row_factory=scalar_row) as connection:
        await check_async_transaction(Messages(postgres_url, {"qa": create_qa()}), connection)


async def test_revisions_in_psycopg_pipeline(postgres_url):
    messages = Messages(postgres_url, {"qa": create_qa()})
    with connect_driver(postgres_url) as connection, connection.pipeline():
        enqueue_revisions(messages, connection)
    await check_revisions_applied(messages)


def revise_with_django(database_url):
    from django.db import connection, transaction

    configure_django(database_url)
    messages = Messages(database_url, {"qa": create_qa()})
    with transaction.atomic():
        enqueue_revisions(messages, connection)
        with suppress(LookupError), transaction.atomic():
            messages.enqueue_cancel_sync(SPECIAL_KEY, connection=connection)
            raise LookupError


async def test_revisions_in_django_transaction(messages, database_url):
    assert await run_worker(run_in_thread, revise_with_django, database_url) == 0
    await check_revisions_applied(messages)


async def test_autocommit_connection_commits_each_operation(messages, database_url):
    with closing(connect_driver(database_url, autocommit=True)) as connection:
        enqueue_revisions(messages, connection)
        await check_revisions_applied(messages)


async def test_cancellation_in_later_outbox_page_precedes_attempt(messages, connection, monkeypatch):
    monkeypatch.setattr(outbox, "PAGE_ROWS", 1)
    enqueue_revisions(messages, connection)
    connection.commit()
    await check_revisions_applied(messages)


async def test_staged_message_can_be_revised_without_connection(messages, connection):
    edited, cancelled = (messages.enqueue_sync("qa:ann", text, connection=connection) for text in ("old", "can"))
    connection.commit()
    assert messages.enqueue_cancel_sync(cancelled).failure.kind == "cancelled"
    messages.enqueue_edit_sync(edited, "new")
    assert await deliver_all(messages) == ["new"]


async def test_committed_cancellation_precedes_attempt_without_polling(messages, connection, monkeypatch):
    monkeypatch.setattr(AsyncEventStore, "_poll_external_commits", lambda _: asyncio.Event().wait())
    result = messages.enqueue_sync("qa:ann", "cancelled")
    assert messages.enqueue_cancel_sync(result, connection=connection).status == "queued"
    connection.commit()
    assert [summary.id for summary in await messages.state.list()] == [result.id]
    async with messages:
        await messages.until_idle()
    assert list_calls(messages.channels["qa"]) == []


@pytest.mark.parametrize(
    ("text", "failure", "expected_status", "expected_outcome"),
    [
        (PARTS[0], None, "sent", "sent"),
        (MULTIPART_TEXT, None, "cancelled", "partial_failed"),
        (PARTS[0], create_rejection("transient"), "cancelled", "failed"),
        (PARTS[0], create_rejection("permission"), "cancelled", "failed"),
        (PARTS[0], Failure("unknown", "no response"), "cancelled", "unknown"),
    ],
    ids=["posted", "first_part_posted", "retryable", "rejected", "unknown_outcome"],
)
async def test_no_attempt_starts_after_cancellation_during_attempt(
    start, connection, text, failure, expected_status, expected_outcome
):
    messages = await start(channel := BlockingAdapter(PARTS[0], **SMALL_TEXT_LIMIT))
    result = await messages.enqueue("qa:ann", text)
    await channel.blocked.wait()
    await messages.enqueue_cancel(result, by="shop", connection=connection)
    connection.commit()
    assert (await messages.enqueue_cancel(result, by="repeat")).status == "queued"
    if failure is not None:
        channel.platform.fail(failure)
    channel.proceed.set()
    await messages.until_idle()

    state = await messages.state.get(result)
    assert (state.status, (await messages.wait(result.id)).status) == (expected_status, expected_outcome)
    assert list_calls(channel) == ["ann"]
    assert (await get_event_types(messages, result.id)).count("cancellation_requested") == 1
    assert expected_status == "sent" or state.failure.detail == "cancelled by shop"


async def cancel_during_attempt_and_crash(database_url):
    async with Messages(database_url, {"qa": (channel := BlockingAdapter("racing", timeout=5))}) as messages:
        result = await messages.enqueue("qa:ann", "racing")
        await channel.blocked.wait()
        with closing(connect_driver(database_url)) as connection:
            await messages.enqueue_cancel(result, connection=connection)
            connection.commit()
        kill_current_process()


async def test_cancellation_during_attempt_survives_crash(messages, database_url):
    assert await run_worker(cancel_during_attempt_and_crash, database_url) == KILLED
    assert (await deliver_all(messages), await messages.state.counts()) == ([], {"cancelled": 1})


async def test_cancellation_of_sent_message_raises(messages, connection):
    result = messages.enqueue_sync("qa:ann", "sent")
    await deliver_all(messages)
    for caller in (None, connection):
        with pytest.raises(IllegalMove, match="is sent"):
            messages.enqueue_cancel_sync(result, connection=caller)


async def test_cancellation_that_commits_after_send_has_no_effect(postgres_url, caplog):
    messages = Messages(postgres_url, {"qa": create_qa()})
    result = messages.enqueue_sync("qa:ann", "racing")
    with connect_driver(postgres_url) as connection:
        messages.enqueue_cancel_sync(result, connection=connection)
        await deliver_all(messages)
    messages.enqueue_sync("qa:ann", "next")
    assert await deliver_all(messages) == ["racing", "next"]
    assert "cancelled" not in await get_event_types(messages, result.id)
    assert f"a committed cancellation has no effect: {result.id} is sent" in caplog.text


@pytest.mark.parametrize("in_transaction", [False, True])
async def test_revision_key_is_idempotent(messages, connection, in_transaction):
    caller, sent = connection if in_transaction else None, messages.enqueue_sync("qa:ann", "old")
    first = messages.enqueue_edit_sync(sent, "new", key="edit", connection=caller)
    connection.commit()
    assert messages.enqueue_edit_sync(sent, "new", key="edit", connection=caller).id == first.id
    with pytest.raises(KeyReused):
        messages.enqueue_edit_sync(sent, "other", key="edit", connection=caller)
    with pytest.raises(KeyReused):
        messages.enqueue_delete_sync(sent, key="edit", connection=caller)
    connection.commit()
    assert (await deliver_all(messages), await messages.state.counts()) == (["new"], {"sent": 2})


async def test_invalid_reference_raises_and_transaction_stays_usable(messages, connection):
    messages.enqueue_sync("qa:bob", "committed", key="shared")
    result = messages.enqueue_sync("qa:ann", "uncommitted", key="shared", connection=connection)
    with pytest.raises(InvalidInput, match="several conversations"):
        messages.enqueue_delete_sync("shared", connection=connection)
    for name in ("SHARED", "sha%", "\0"):
        with pytest.raises(NotFound):
            messages.enqueue_cancel_sync(name, connection=connection)
    with pytest.raises(NotFound):
        messages.enqueue_delete_sync(result)
    with pytest.raises(InvalidMessage, match="`by`"):
        messages.enqueue_cancel_sync(result, by="", connection=connection)
    connection.commit()
    assert sorted(await deliver_all(messages)) == ["committed", "uncommitted"]


async def test_lookup_in_sqlite_transaction_waits_for_write_lock(sqlite_url):
    messages = Messages(sqlite_url, {"qa": create_qa()})
    messages.enqueue_sync("qa:ann", "old", key="k")
    path = make_url(sqlite_url).database
    with closing(sqlite3.connect(path, autocommit=False)) as caller, closing(sqlite3.connect(path, timeout=0)) as other:

        def commit_other_transaction(sql):
            if sql.startswith("INSERT"):
                with suppress(sqlite3.OperationalError):
                    other.execute("CREATE TABLE orders (id INTEGER)")

        caller.set_trace_callback(commit_other_transaction)
        messages.enqueue_edit_sync("k", "new", connection=caller)
        caller.commit()
    assert await deliver_all(messages) == ["new"]


async def test_driver_connection_to_other_database_is_rejected(messages, postgres_server, tmp_path):
    sent = messages.enqueue_sync("qa:ann", "hi")
    for url in (f"sqlite:///{tmp_path / 'other.db'}", postgres_server.url.removesuffix("postgres") + "template1"):
        with closing(connect_driver(url)) as connection:
            with pytest.raises(InvalidInput, match="another database"):
                messages.enqueue_cancel_sync(sent, connection=connection)
            assert connection.execute("SELECT 1").fetchone()
    assert await deliver_all(messages) == ["hi"]


async def test_erasure_removes_staged_revisions(messages, connection):
    enqueue_revisions(messages, connection)
    result = messages.enqueue_sync("qa:ann", "erased", connection=connection)
    connection.commit()
    assert await messages.state.erase("qa:ann") == 7
    with pytest.raises(MessageErased):
        messages.enqueue_edit_sync(result, "new", connection=connection)
    assert (await deliver_all(messages), await messages.state.counts()) == ([], {"erased": 7})


async def test_backup_and_copy_keep_staged_cancellation(messages, connection, database_url, tmp_path):
    enqueue_revisions(messages, connection)
    connection.commit()
    await messages.state.backup(tmp_path / "backup.db")
    assert await Messages(f"sqlite:///{tmp_path / 'backup.db'}").state.counts() == {"pending": 5, "cancelled": 1}
    target = Messages(f"sqlite:///{tmp_path / 'copy.db'}", {"qa": create_qa()})
    await target.state.copy_from(database_url)
    await check_revisions_applied(target)
    with pytest.raises(IncompatibleStore):
        messages.enqueue_cancel_sync(SPECIAL_KEY, connection=connection)


def revise_in_threads_and_fork(database_url):
    messages = Messages(database_url, {"qa": create_qa()})
    results = [messages.enqueue_sync(f"qa:user{index}", "old") for index in range(5)]

    def edit_message(result):
        with closing(connect_driver(database_url)) as connection:
            messages.enqueue_edit_sync(result, "new", connection=connection)
            connection.commit()

    with ThreadPoolExecutor(4) as executor:
        list(executor.map(edit_message, results[1:]))
    if (pid := os.fork()) == 0:
        try:
            edit_message(results[0])
        finally:
            os._exit(0)
    os.waitpid(pid, 0)


async def test_revisions_from_threads_and_forked_child(messages, database_url):
    assert await run_worker(run_in_thread, revise_in_threads_and_fork, database_url) == 0
    assert await deliver_all(messages) == ["new"] * 5
