import asyncio
from contextlib import aclosing

import pytest

from sendledger import InvalidInput, Messages
from tests.store.helpers import run_sql
from tests.support.engines import create_console_state, create_qa

pytestmark = pytest.mark.both_databases


async def test_feed_misses_no_event_under_concurrent_writers(database_url):
    def write(name):
        writer = Messages(database_url, {"qa": create_qa()})
        return [writer.enqueue_sync(f"qa:{name}", "hi").id for _ in range(60)]

    async def follow():
        async with aclosing(Messages(database_url).state.feed()) as feed:
            return [await anext(feed) for _ in range(240)]

    entries, *written = await asyncio.gather(follow(), *(asyncio.to_thread(write, name) for name in "abcd"))
    assert [entry.position for entry in entries] == list(range(1, 241))
    for ids in written:
        assert [entry.stream for entry in entries if entry.stream in ids] == ids


async def test_feed_resumes_from_position_and_passes_corrupt_event(database_url):
    messages = Messages(database_url, {"qa": create_qa()})
    await messages.enqueue_many([messages.draft("qa:ann", text) for text in "abc"])
    run_sql(database_url, "UPDATE sendledger_events SET state = 'torn' WHERE position = 2")
    corrupt, last = [entry async for entry in messages.state.feed(after=1, follow=False)]
    assert (corrupt.event, last.topic, last.event.intent.body.text) == (None, "outbound.intent_recorded", "c")
    with pytest.raises(InvalidInput, match="position"):
        await anext(messages.state.feed(after="1"))


async def test_feed_rejects_a_position_that_a_restore_discarded(database_url, tmp_path):
    original = Messages(database_url, {"qa": create_qa()})
    await original.enqueue("qa:ann", "kept")
    await original.state.backup(path := tmp_path / "backup.db")
    await original.enqueue("qa:ann", "lost")
    restored = Messages(f"sqlite:///{path}", {"qa": create_qa()})
    await restored.state.mark_restored()
    await restored.enqueue("qa:ann", "new")
    with pytest.raises(InvalidInput, match=r"position 2: .* after=1$"):
        await anext(restored.state.feed(await original.state.position()))
    first, last = [entry async for entry in restored.state.feed(after=1, follow=False)]
    assert (first.topic, last.position) == ("outbound.restored", await restored.state.position())
    assert [entry async for entry in restored.state.feed(first.position, follow=False)] == [last]
    assert sum((await create_console_state(restored).count_events(first.position, last.position)).values()) == 1
