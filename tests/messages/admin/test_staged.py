"""Rows that are staged, and not yet in the log, in every listing."""

import json
import tracemalloc

import pytest

from sendledger import Followup, KeyReused, Messages
from sendledger.messages.admin import bulk_commands
from sendledger.store import outbox
from tests.messages.test_transactions import create_application_engine
from tests.store.helpers import run_sql
from tests.support.engines import Clock, create_qa

pytestmark = pytest.mark.both_databases


def stage_messages(messages, database_url, rows):
    with create_application_engine(database_url).begin() as connection:
        return [messages.enqueue_sync(to, text, connection=connection, **options) for to, text, options in rows]


def count_rows(database_url):
    return [run_sql(database_url, f"SELECT count(*) FROM sendledger_{name}")[0][0] for name in ("events", "staged")]


def move_staged_rows(messages):
    messages._engine.sync_store.drain_outbox()


@pytest.fixture
async def messages(database_url, monkeypatch):
    """One message in the log and seven staged rows, of which one is a duplicate and one reuses a key."""
    monkeypatch.setattr(outbox, "PAGE_BYTES", 300)
    messages = Messages(database_url, {"qa": create_qa()})
    logged = await messages.enqueue("qa:ann", "logged")
    rows = [
        ("qa:ann", "one", {"key": "first", "tags": ["orders"]}),
        ("qa:ann", "one", {"key": "first"}),
        ("qa:bob", "two", {"key": "second"}),
        ("qa:ann", "three", {"key": "third"}),
        ("qa:cy", "four", {"tags": ["orders"]}),
        ("qa:cy", "five", {"relation": Followup("qa:cy", previous=logged.id)}),
        ("qa:bob", "conflicting", {"key": "second"}),
    ]
    stage_messages(messages, database_url, rows)
    return messages


async def read_listings(state):
    summaries = await state.list()
    middle = summaries[3].accepted_at
    filters = [
        *({"status": status} for status in ("pending", "failed", "sent")),
        *({"direction": direction} for direction in ("inbound", "outbound")),
        *({"to": "qa:ann"}, {"channel": "qa"}, {"channel": "other"}, {"key": "third"}, {"tag": "orders"}),
        *({"relation": "system"}, {"platform_id": "1"}, {"since": middle}, {"until": middle}),
        *({"newest_first": True}, {"after": 2, "before": 6}, {"newest_first": True, "before": 6, "limit": 2}),
    ]
    return [
        summaries,
        await state.counts(),
        [await state.list(**query) for query in filters],
        ["".join([chunk async for chunk in state.export(format)]) for format in ("jsonl", "csv")],
        [[await read(summary.id) for read in (state.get, state.history, state.timeline)] for summary in summaries],
        await state.transcript("qa:ann"),
        await state.find("third", version=1),
        await state.cancel_all(dry_run=True),
        await state.retry_all(dry_run=True),
        await state.erase("qa:ann", dry_run=True),
        await state.prune(Clock(offset_seconds=60).now(), dry_run=True),
    ]


async def test_listings_write_nothing_and_equal_those_after_the_move(messages, database_url):
    staged = await read_listings(messages.state)
    assert count_rows(database_url) == [1, 7]
    assert staged[1] == {"pending": 6, "failed": 1}
    move_staged_rows(messages)
    assert count_rows(database_url) == [7, 0]
    assert staged == await read_listings(messages.state)


@pytest.mark.parametrize("newest_first", [False, True])
@pytest.mark.parametrize("is_moved", [False, True])
async def test_paging_lists_each_message_once(messages, newest_first, is_moved):
    expected = await messages.state.list(newest_first=newest_first)
    listed, cursor = [], {}
    while page := await messages.state.list(limit=3, newest_first=newest_first, **cursor):
        listed += page
        cursor = {"before" if newest_first else "after": page[-1].position}
        if is_moved:
            move_staged_rows(messages)
    assert (len(listed), listed) == (7, expected)


async def test_export_lists_each_message_once_when_positions_shift(messages, database_url, monkeypatch):
    monkeypatch.setattr(bulk_commands, "PAGE_SIZE", 3)
    texts = []
    async for chunk in messages.state.export():
        if chunk and not texts:
            run_sql(
                database_url,
                "INSERT INTO sendledger_events VALUES (50, 'channel:qa', 1, 'channel.resumed', '{}', 0, NULL)",
            )
        elif chunk:
            move_staged_rows(messages)
        texts += [json.loads(line)["text"] for line in chunk.splitlines()]
    assert texts == ["logged", "one", "two", "three", "four", "five", "conflicting"]


async def test_dry_run_of_enqueue_many_sees_staged_keys(messages, database_url):
    assert len(await messages.enqueue_many([messages.draft("qa:ann", "one", key="first")], dry_run=True)) == 1
    with pytest.raises(KeyReused):
        await messages.enqueue_many([messages.draft("qa:ann", "other", key="first")], dry_run=True)
    assert count_rows(database_url) == [1, 7]


async def test_staged_messages_can_be_retried_cancelled_and_erased(messages):
    [conflict] = await messages.state.list(status="failed")
    assert (await messages.state.retry(conflict.id)).status == "pending"
    assert (await messages.state.cancel("third")).status == "cancelled"
    assert await messages.state.erase("qa:cy") == 2


async def test_memory_does_not_grow_with_staged_rows(sqlite_url):
    messages = Messages(sqlite_url, {"qa": create_qa()})
    await messages.state.counts()
    stage_messages(messages, sqlite_url, [("qa:ann", "x" * 2000, {})])
    run_sql(
        sqlite_url,
        "WITH RECURSIVE series(n) AS (SELECT 2 UNION ALL SELECT n + 1 FROM series WHERE n < 10000) "
        "INSERT INTO sendledger_staged SELECT n, printf('%024x', n), state, NULL FROM series, sendledger_staged",
    )
    tracemalloc.start()
    try:
        assert await messages.state.counts() == {"pending": 10_000}
        assert await messages.state.list(tag="absent") == []
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes < 10_000_000  # Half of the rows' text.
