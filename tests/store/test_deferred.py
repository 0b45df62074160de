"""Deferred projections, tested with copies of the message index and of its summary, the status counts."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from sendledger import IncompatibleStore, Messages, StoreUnavailable
from sendledger.adapters.qa import QA
from sendledger.domain.failure import Failure
from sendledger.domain.outbound.events import Cancelled, Failed
from sendledger.domain.tombstone import Erased
from sendledger.projections import READ_MODELS
from sendledger.projections.message_index import MessageIndex
from sendledger.projections.status_counts import StatusCounts
from sendledger.replay import deferred_projections
from sendledger.store import deferred
from sendledger.store.changeset import Changeset
from sendledger.store.maintenance.integrity_check import IntegrityCheck
from sendledger.store.maintenance.stream_erasure import replace_streams
from sendledger.store.projection import define_table
from sendledger.store.stream_reader import read_state
from tests.store.helpers import create_changeset, open_store, run_sql
from tests.support.wait import wait_until

pytestmark = pytest.mark.both_databases


class DeferredIndex(MessageIndex):
    table = define_table("sendledger_test_index", *(column._copy() for column in MessageIndex.table.c))


class DeferredCounts(StatusCounts):
    table = define_table("sendledger_test_counts", *(column._copy() for column in StatusCounts.table.c))
    source = DeferredIndex.table

    def find_mismatches(self, session):
        return []


MODELS = READ_MODELS._replace(deferred=(DeferredIndex(), DeferredCounts()))
COUNTS_SQL = "SELECT pending, erased FROM sendledger_test_counts"


@pytest.fixture
def store(database_url):
    store = open_store(database_url, MODELS)
    store.append([create_changeset("a"), create_changeset("b")])
    return store


def read_counts(store):
    return store.read_deferred(lambda session: session.run_text(COUNTS_SQL))


def erase_stream(store, id):
    tombstone = Erased(2.0, "erased", "ann", 1, 1.0, "outbound", "system")
    store.write(lambda session: replace_streams(store, session, {id: (1, tombstone)}))


def list_problems(store):
    return [problem[:2] for problem in IntegrityCheck(store.database, MODELS, lambda *_: ()).run().problems]


def test_commit_writes_no_row_and_a_query_catches_up(store, database_url):
    assert run_sql(database_url, COUNTS_SQL) == []
    assert read_counts(store) == [(2, 0)]


def test_concurrent_queries_apply_each_batch_once(store, database_url):
    store.append([create_changeset(f"m{number}") for number in range(deferred.MAX_BATCH_EVENTS * 2)])
    with ThreadPoolExecutor(3) as threads:
        results = list(threads.map(read_counts, [open_store(database_url, MODELS) for _ in range(3)]))
    assert results == [[(deferred.MAX_BATCH_EVENTS * 2 + 2, 0)]] * 3


def test_batch_is_limited_by_its_size(store):
    store.append([create_changeset(id, "x" * deferred.MAX_BATCH_CHARACTERS) for id in "cd"])
    assert deferred.CatchUp(store.database, MODELS, 4).apply_next_batch() is None
    assert store.database.read(deferred.read_cursor).position == 3


@pytest.fixture
def applied_ids(monkeypatch):
    """The id of each stream that a batch applies. A batch has one event."""
    ids, reproject = [], deferred.reproject

    def record_and_reproject(session, tables, streams):
        ids.extend(stream.after.id for stream in streams)
        reproject(session, tables, streams)

    monkeypatch.setattr(deferred, "MAX_BATCH_EVENTS", 1)
    monkeypatch.setattr(deferred, "reproject", record_and_reproject)
    return ids


def append_event(store, id, event):
    store.append([Changeset(store.database.read(lambda session: read_state(session, id, None)), [event])])


@pytest.mark.parametrize(("max_tracked_streams", "expected_ids"), [(2, ["a", "b"]), (1, ["a", "b", "b"])])
def test_stream_with_events_in_several_batches_is_applied_once(
    store, applied_ids, monkeypatch, max_tracked_streams, expected_ids
):
    monkeypatch.setattr(deferred, "MAX_TRACKED_STREAMS", max_tracked_streams)
    for id in "ab":
        append_event(store, id, Cancelled(2.0, "ann"))
    assert read_counts(store) == [(0, 0)]
    assert applied_ids == expected_ids


@pytest.mark.parametrize("interruption", ["append", "rebuild"])
def test_stream_is_applied_again_if_its_rows_become_outdated(store, applied_ids, interruption):
    append_event(store, "a", Failed(2.0, Failure("permission", "blocked")))
    catch_up = deferred.CatchUp(store.database, MODELS, 4 if interruption == "append" else 3)
    catch_up.apply_next_batch()
    if interruption == "append":
        append_event(store, "a", Cancelled(3.0, "ann"))
    else:
        store._run_rebuild()
    while catch_up.apply_next_batch() is None:
        pass
    assert (applied_ids.count("a"), list_problems(store)) == (2, [])


def test_erasure_replaces_rows_in_its_transaction(store, database_url):
    store.catch_up()
    erase_stream(store, "a")
    rows = run_sql(database_url, "SELECT id, conversation FROM sendledger_test_index ORDER BY id")
    assert rows == [("a", ""), ("b", "ann")]
    assert read_counts(store) == [(1, 1)]


def test_batch_that_was_read_before_an_erasure_does_not_restore_it(store, database_url, monkeypatch):
    read_batch = deferred.CatchUp._read_batch

    def read_and_erase(*arguments):
        batch = read_batch(*arguments)
        erase_stream(store, "a")
        return batch

    monkeypatch.setattr(deferred.CatchUp, "_read_batch", read_and_erase)
    deferred.CatchUp(store.database, MODELS, 2).apply_next_batch()
    assert run_sql(database_url, COUNTS_SQL) == [(1, 1)]


def test_verify_checks_applied_streams_and_rebuild_repairs_them(store, database_url):
    store.catch_up()
    store.append([create_changeset("c")])
    assert list_problems(store) == []
    run_sql(database_url, "DELETE FROM sendledger_test_index WHERE id = 'a'")
    assert list_problems(store) == [("projection", "a")]
    store.rebuild()
    assert (list_problems(store), run_sql(database_url, COUNTS_SQL)) == ([], [(3, 0)])


def test_snapshot_that_precedes_a_rebuild_gets_no_error_from_the_cursor(store):
    def rebuild_and_check(session):
        with session.backend.read_snapshot(session):
            session.run_text("SELECT count(*) FROM sendledger_events")
            store._run_rebuild()
            return deferred.has_reached(session, 2), bool(session.run_text(COUNTS_SQL))

    store.catch_up()
    has_reached, has_rows = store.database.read(rebuild_and_check)
    assert has_reached == has_rows


def test_query_is_repeated_after_a_concurrent_rebuild(store):
    rebuilds = [store._run_rebuild]

    def rebuild_and_read(session):
        if rebuilds:
            rebuilds.pop()()
        return session.run_text(COUNTS_SQL)

    assert store.read_deferred(rebuild_and_read) == [(2, 0)]


def test_moved_ledger_answers_queries(store, database_url):
    run_sql(database_url, "UPDATE sendledger_meta SET moved_to = 'other'")
    assert read_counts(store) == [(2, 0)]


def test_read_only_ledger_fails_only_while_it_is_behind(store, monkeypatch):
    def begin_read_only(session):
        session.run_text("PRAGMA query_only = ON" if store.database.backend.shards == 1 else "BEGIN READ ONLY")

    with monkeypatch.context() as patch:
        patch.setattr(store.database.backend, "begin_write", begin_read_only)
        with pytest.raises(StoreUnavailable, match=r"cannot update the search and report tables: .*read-?only"):
            read_counts(store)
    store.catch_up()
    monkeypatch.setattr(store.database.backend, "begin_write", begin_read_only)
    assert read_counts(store) == [(2, 0)]


def test_outdated_code_applies_no_batch(store, database_url):
    run_sql(database_url, "UPDATE sendledger_meta SET projections_version = projections_version + 1")
    with pytest.raises(IncompatibleStore):
        store.catch_up()


async def test_idle_worker_catches_up(database_url, monkeypatch):
    monkeypatch.setattr("sendledger.messages.engine.READ_MODELS", MODELS)
    monkeypatch.setattr(deferred_projections, "INTERVAL_SECONDS", 0.01)
    async with Messages(database_url, {"qa": QA()}) as messages:
        await messages.send("qa:ann", "hi")
        await wait_until(lambda: run_sql(database_url, "SELECT sent FROM sendledger_test_counts") == [(1,)])
