"""No statement's cost may grow with history, so none may scan a table that does."""

import re
from datetime import timedelta

import pytest

from sendledger import File, Messages
from sendledger.adapters.qa import QA
from sendledger.projections import job_queue, message_index, receipt_index
from sendledger.projections.search import Search, search
from sendledger.store import stream_reader
from sendledger.store.append import find_changed_streams
from sendledger.store.sql import SqlSession
from tests.store.helpers import open_store

BOUNDED_TABLES = r"sendledger_(meta|leases|staged|workers|deferred_cursor|counts(__\w+)?)\b"


@pytest.fixture
def plans(monkeypatch):
    """The query plan of every statement that runs, by its SQL text."""
    steps_by_statement, run_text = {}, SqlSession.run_text

    def explain_and_run(session, text, params=None):
        if text.startswith(("SELECT", "INSERT", "UPDATE", "DELETE")) and text not in steps_by_statement:
            steps_by_statement[text] = [row[3] for row in run_text(session, f"EXPLAIN QUERY PLAN {text}", params)]
        return run_text(session, text, params)

    monkeypatch.setattr(SqlSession, "run_text", explain_and_run)
    return steps_by_statement


def find_table_scans(plans):
    steps = [(step, text) for text, steps in plans.items() for step in steps if not re.search(BOUNDED_TABLES, step)]
    return [(step, text) for step, text in steps if re.match(r"SCAN sendledger_|.*sendledger_.*AUTOMATIC", step)]


async def test_send_query_and_rebuild_scan_no_unbounded_table(sqlite_url, plans):
    messages = Messages(sqlite_url, {"qa": QA()})
    await messages.enqueue("qa:ann", "due", send_at=timedelta(milliseconds=1))
    await messages.enqueue("qa:ann", "backlog", key="k", tags=["t"], attachments=[File(b"data")])
    for _ in range(2):
        async with messages:
            await messages.edit(await messages.send("qa:ann", "hi"), "hello")
            await messages.until_idle()
        assert await messages.state.history("k")
        assert await messages.state.list(tag="t")
        assert not await messages.state.list(status="failed")
        await messages.state.rebuild()
    assert len(plans) > 30
    assert find_table_scans(plans) == []


@pytest.mark.parametrize(
    ("query", "index"),
    [
        (
            lambda session: job_queue.list_ready_jobs(session, "q", (0, 0), 9),
            "_ready (queue=? AND (sort_position,position)>",
        ),
        (
            lambda session: job_queue.find_first_job_queued_since(session, "q", (0, 0), 0),
            "_ready (queue=? AND (sort_position,position)>",
        ),
        (
            lambda session: job_queue.list_partition_jobs(session, "q", "l", (0, 0), (9, 9), 9),
            "_partition (queue=? AND partition_key=?",
        ),
        (lambda session: job_queue.list_scheduled_jobs(session, "q", 9), "_due (queue=?"),
        (lambda session: job_queue.list_reserved_jobs(session, "q"), "_owner (queue=?"),
        (lambda session: receipt_index.find_message_ids(session, "ann", "1"), "_platform_id (platform_id=? AND chat=?"),
        (lambda session: message_index.list_ids_by_cause(session, "id"), "_cause (cause=?"),
        (lambda session: search(session, Search(status="failed")), "_status (status=?"),
        (lambda session: search(session, Search(channel="qa", sender="ann")), "_sender (sender=?"),
        (lambda session: find_changed_streams(session, [("id", 1)]), "_stream (stream=?"),
        (lambda session: stream_reader.load_states(session, ["id"]), "_stream (stream=?"),
    ],
)
def test_query_uses_its_index_without_sorting(sqlite_url, plans, query, index):
    database = open_store(sqlite_url).database
    plans.clear()
    database.read(query)
    [steps] = plans.values()
    assert index in " ".join(steps)
    assert "TEMP B-TREE" not in " ".join(steps)


def test_table_scan_is_detected(sqlite_url, plans):
    open_store(sqlite_url).database.read(lambda session: session.run_text("SELECT detail FROM sendledger_history"))
    assert len(find_table_scans(plans)) == 1
