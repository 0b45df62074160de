import asyncio

import pytest

from sendledger import File, Messages
from sendledger.store import stream_reader
from sendledger.store.sql import SqlSession
from tests.store.helpers import open_store, run_sql
from tests.support.engines import create_qa

pytestmark = pytest.mark.both_databases

DELETE_EVENTS = "DELETE FROM sendledger_events WHERE stream = '{id}'"
IS_FIRST_ROW = "position = (SELECT min(position) FROM sendledger_events WHERE stream = '{id}')"
IS_LAST_ROW = IS_FIRST_ROW.replace("min", "max")


@pytest.fixture
async def ledger(database_url, monkeypatch):
    monkeypatch.setattr(stream_reader, "PAGE_ROWS", 3)
    async with Messages(database_url, {"qa": create_qa()}) as messages:
        first = await messages.send("qa:ann", "one", tags=["t"], attachments=[File(b"data")])
        await messages.send("qa:bob", "two")
        await messages.until_idle()
    assert (await messages.state.verify()).ok
    return messages.state, first.id


@pytest.mark.parametrize(
    ("corruption", "kind", "has_id"),
    [
        ("UPDATE sendledger_history SET conversation = 'eve' WHERE id = '{id}'", "projection", True),
        ("DELETE FROM sendledger_tags", "projection", True),
        ("UPDATE sendledger_counts SET sent = 7", "projection", False),
        ("UPDATE sendledger_block_index SET latest = 0", "projection", False),
        (f"{DELETE_EVENTS} AND {IS_FIRST_ROW}", "stream", True),
        (f"{DELETE_EVENTS} AND {IS_LAST_ROW}", "missing_events", False),
        (DELETE_EVENTS, "missing_events", True),
        (f"UPDATE sendledger_events SET topic = replace(topic, 'p r k', 'p k r') WHERE {IS_LAST_ROW}", "stream", True),
        ("DELETE FROM sendledger_blobs", "attachment", True),
    ],
)
async def test_verify_detects_corruption_and_rebuild_repairs_only_projections(
    ledger, database_url, corruption, kind, has_id
):
    state, id = ledger
    run_sql(database_url, corruption.format(id=id))
    assert (kind, id if has_id else None) in [problem[:2] for problem in (await state.verify()).problems]
    await state.rebuild()
    assert (await state.verify()).ok == (kind == "projection")


async def test_verify_and_rebuild_are_safe_during_traffic(start):
    messages = await start(channel := create_qa())
    sent, is_running = [], True

    async def send_repeatedly(chat):
        while is_running:
            sent.append(await messages.send(f"qa:{chat}", "hi"))

    senders = asyncio.gather(*map(send_repeatedly, range(5)))
    for _ in range(4):
        assert (await messages.state.verify()).problems == []
        await messages.state.rebuild()
    is_running = False
    await senders
    assert await messages.state.counts() == {"sent": len(sent)} == {"sent": len(channel.platform.shown())}
    assert (await messages.state.verify()).ok


async def test_verify_uses_no_connection_after_returning_it_to_the_pool(ledger, monkeypatch):
    def run_checked(session, *arguments):
        assert session.connection.is_valid
        return run_text(session, *arguments)

    run_text = SqlSession.run_text
    monkeypatch.setattr(SqlSession, "run_text", run_checked)
    assert (await ledger[0].verify()).ok


async def test_rebuild_succeeds_despite_a_concurrent_rebuild(ledger, database_url):
    state, _ = ledger
    concurrent_store = open_store(database_url)
    assert open_store(database_url).rebuild(lambda *_: concurrent_store.rebuild()) == sum(
        map(len, stream_reader.iter_stream_pages(concurrent_store.database))
    )
    assert (await state.verify()).ok
