"""The work that `enqueue_many` and `broadcast` do for each page and for each message."""

import asyncio
import gc
import tempfile

import pytest

from sendledger import File, InvalidMessage, Messages, StoreUnavailable
from sendledger.domain.outbound.events import Restored
from sendledger.messages import broadcast, draft_spool
from sendledger.messages.validation import DraftBuilder
from sendledger.store import blobs
from sendledger.store.async_event_store import AsyncEventStore
from sendledger.store.event_store import EventStore
from tests.store.helpers import run_sql
from tests.support.engines import create_qa


def record_calls(monkeypatch, owner, name):
    calls, method = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda self, *arguments: calls.append(arguments) or method(self, *arguments))
    return calls


@pytest.mark.both_databases
@pytest.mark.parametrize(("key", "read_count"), [(None, 0), ("k", 1)])
async def test_a_page_takes_one_commit_and_reads_only_for_keys(database_url, monkeypatch, key, read_count):
    messages = Messages(database_url, {"qa": create_qa()})
    appends, reads = record_calls(monkeypatch, EventStore, "append"), record_calls(monkeypatch, AsyncEventStore, "read")
    drafts = [messages.draft(f"qa:p{index}", "hi", key=key) for index in range(50)]
    results = await messages.enqueue_many(drafts)
    assert [(result.id, result.status) for result in results] == [(draft.id, "queued") for draft in drafts]
    assert ([len(changesets) for (changesets,) in appends], len(reads)) == ([50], read_count)


@pytest.mark.both_databases
async def test_repeated_drafts_without_keys_are_recorded_once(database_url):
    async with Messages(database_url, {"qa": (channel := create_qa())}) as messages:
        earlier, first, second = (messages.draft("qa:ann", text) for text in ("earlier", "first", "second"))
        await messages.enqueue_many([earlier])
        await messages.until_idle()
        results = await messages.enqueue_many(drafts := [first, earlier, first, second])
        await messages.until_idle()
    assert ([result.id for result in results], results[1].status) == ([draft.id for draft in drafts], "sent")
    assert channel.platform.texts() == ["earlier", "first", "second"]


@pytest.mark.parametrize(("file_count", "commit_sizes"), [(1, [20]), (20, [8, 8, 4])])
async def test_a_shared_attachment_counts_once_in_a_commit(sqlite_url, monkeypatch, file_count, commit_sizes):
    messages = Messages(sqlite_url, {"qa": create_qa()})
    appends, lookups = record_calls(monkeypatch, EventStore, "append"), record_calls(monkeypatch, blobs, "exists")
    files = [File(b"content %d" % (index % file_count), "a.txt") for index in range(20)]
    await messages.enqueue_many(messages.draft("qa:ann", attachments=[file]) for file in files)
    assert ([len(changesets) for (changesets,) in appends], len(lookups)) == (commit_sizes, file_count)


async def test_a_failed_commit_is_reported_once(sqlite_url, monkeypatch):
    def fail_append(*_):
        raise StoreUnavailable("disk I/O error")

    messages, unretrieved_errors = Messages(sqlite_url, {"qa": create_qa()}), []
    asyncio.get_running_loop().set_exception_handler(lambda _, context: unretrieved_errors.append(context))
    monkeypatch.setattr(EventStore, "append", fail_append)
    with pytest.raises(StoreUnavailable, match="disk I/O error"):
        await messages.enqueue_many(messages.draft("qa:ann", "hi") for _ in range(3))
    await asyncio.sleep(0)
    gc.collect()
    assert unretrieved_errors == []


async def test_repeating_a_call_after_a_failed_commit_keeps_the_order(sqlite_url, monkeypatch):
    def fail_once(*_):
        monkeypatch.undo()
        raise StoreUnavailable("database is locked")

    messages = Messages(sqlite_url, {"qa": create_qa()})
    # The attachments divide the page into three commits.
    files = [File(b"content %d" % index, f"{index}.txt") for index in range(20)]
    drafts = [messages.draft("qa:ann", attachments=[file], key=str(index)) for index, file in enumerate(files)]
    monkeypatch.setattr(EventStore, "append", fail_once)
    with pytest.raises(StoreUnavailable, match="database is locked"):
        await messages.enqueue_many(drafts)
    await messages.enqueue_many(drafts)
    rows = run_sql(sqlite_url, "SELECT stream FROM sendledger_events ORDER BY position")
    assert rows == [(draft.id,) for draft in drafts]


async def test_an_item_that_is_not_a_draft_is_rejected_before_any_is_recorded(sqlite_url):
    messages = Messages(sqlite_url, {"qa": create_qa()})
    with pytest.raises(InvalidMessage, match=r"drafts\[1\] must be a result of draft\(\), not tuple"):
        await messages.enqueue_many([messages.draft("qa:ann", "hi"), ("qa:bo", "hi")])
    assert await messages.state.counts() == {}


@pytest.mark.parametrize("max_memory_bytes", [1, 1 << 20])
async def test_broadcast_builds_each_draft_once(sqlite_url, monkeypatch, max_memory_bytes):
    monkeypatch.setattr(draft_spool, "MAX_MEMORY_BYTES", max_memory_bytes)
    monkeypatch.setattr(broadcast, "PAGE_SIZE", 4)
    builds = record_calls(monkeypatch, DraftBuilder, "build_draft")
    async with Messages(sqlite_url, {"qa": (channel := create_qa())}) as messages:
        await messages.broadcast([(f"qa:p{index}", f"text {index}") for index in range(10)], key="k")
        await messages.until_idle()
    assert len(builds) == 10
    assert [channel.platform.texts(f"p{index}") for index in range(10)] == [[f"text {index}"] for index in range(10)]


def test_a_spool_returns_equal_drafts(sqlite_url, monkeypatch):
    monkeypatch.setattr(draft_spool, "MAX_MEMORY_BYTES", 1)
    messages = Messages(sqlite_url, {"qa": create_qa()})
    files, restored = [File(b"content", "a.txt"), "https://example.com/b.png"], Restored(2.0, 1.0, 0.5, "boot")
    pages = [
        [messages.draft("qa:ann", "two\nlines\r\u2028", tags=["t"], reply_to="7", buttons=["Yes"], expire_after=60)],
        [messages.draft("qa:bo", attachments=files), messages.draft("qa:#ops", "hi", visible_to="cy")],
        [draft := messages.draft("qa:cy", attachments=files)._replace(restored=restored, record_creation=print)],
    ]
    assert all(draft), "every field must have a value to compare"
    with draft_spool.DraftSpool() as spool:
        for page in pages:
            spool.add_page(page)
        assert list(spool.iterate_pages()) == list(spool.iterate_pages()) == pages


async def test_a_broadcast_that_cannot_be_spooled_records_nothing(sqlite_url, monkeypatch, tmp_path):
    monkeypatch.setattr(draft_spool, "MAX_MEMORY_BYTES", 1)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    messages = Messages(sqlite_url, {"qa": create_qa()})
    with pytest.raises(StoreUnavailable, match=r"temporary file: .*missing"):
        await messages.broadcast(["qa:ann"], "hi", key="k")
    assert await messages.state.counts() == {}
