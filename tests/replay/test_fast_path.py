"""A send that nothing delays takes two commits, and never overtakes an earlier message."""

import asyncio

import pytest

from sendledger import Messages
from sendledger.messages.client import get_engine
from tests.support.engines import create_qa, get_event_types

pytestmark = pytest.mark.both_databases


@pytest.fixture
async def messages(database_url):
    async with Messages(database_url, {"qa": create_qa()}) as messages:
        await messages.send("qa:other", "waits for the dispatcher's first scan")
        await messages.until_idle()
        yield messages


async def test_consecutive_sends_take_two_commits_each(messages):
    commits = []
    get_engine(messages).store.listeners.append(lambda commit: commits.extend(commit.changesets))
    for text in ("one", "two", "three"):
        await messages.send("qa:ann", text)
    assert [[event.get_type_name() for event in changeset.events] for changeset in commits] == [
        ["intent_recorded", "batch_rendered", "attempt_started"],
        ["part_recorded", "receipt_committed", "acked"],
    ] * 3


async def test_attempt_is_withdrawn_if_an_earlier_message_shares_its_commit(messages):
    _, result = await asyncio.gather(messages.enqueue("qa:ann", "first"), messages.send("qa:ann", "second"))
    assert messages.channels["qa"].platform.texts("ann") == ["first", "second"]
    assert (await get_event_types(messages, result.id))[2:5] == [
        "attempt_started",
        "retry_scheduled",
        "attempt_started",
    ]


async def test_message_of_another_process_that_the_dispatcher_has_not_seen_goes_first(messages, database_url):
    # The blocking call keeps the event loop, and so the dispatcher, from noticing the commit.
    Messages(database_url, {"qa": create_qa()}).enqueue_sync("qa:ann", "first")
    result = await messages.send("qa:ann", "second")
    assert messages.channels["qa"].platform.texts("ann") == ["first", "second"]
    assert "retry_scheduled" in await get_event_types(messages, result.id)
