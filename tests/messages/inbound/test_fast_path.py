"""An event that nothing delays is committed with the start of its handler, and never overtakes an earlier event."""

import asyncio
import gc
import weakref

import pytest

from sendledger.adapters import Body, Incoming, Target
from sendledger.domain.message import Sender
from sendledger.messages.client import get_engine
from sendledger.store.changeset import Lease
from sendledger.store.segments import encode_changeset
from sendledger.testkit.recordings.ledger import LedgerReader
from sendledger.testkit.recordings.turn import RecordedTurn
from tests.messages.inbound.bots import answer
from tests.support.engines import get_event_types

pytestmark = pytest.mark.both_databases


def create_event(text, chat="ann"):
    return Incoming(text, "message", target=Target("direct", chat), sender=Sender(chat), body=Body(text))


def get_ingress(bot):
    return get_engine(bot).running.get_inbound_channel("qa").ingress


@pytest.fixture
def runs():
    return []


@pytest.fixture
async def bot(start, runs):
    async def record_run(inbound):
        runs.append((inbound.text, inbound.attempt))
        await answer(inbound)

    bot = await start(record_run)
    await get_ingress(bot).ingest([create_event("waits for the dispatcher's first scan", "other")])
    await bot.wait_until_finished(1)
    runs.clear()
    return bot


async def test_event_is_committed_with_the_start_of_its_handler(bot, runs):
    changesets = []
    get_engine(bot).store.listeners.append(lambda commit: changesets.extend(commit.changesets))
    [state], _ = await get_ingress(bot).ingest([create_event("one")])
    await bot.wait_until_finished(2)
    assert [[event.get_type_name() for event in each.events] for each in changesets if each.after.id == state.id] == [
        ["received", "acked", "handler_started"],
        ["handled"],
    ]
    assert runs == [("one", 1)]


async def test_redelivery_runs_no_handler(bot, runs):
    for is_new in (True, False):
        assert (await get_ingress(bot).ingest([create_event("one")]))[1] is is_new
        await bot.wait_until_finished(2)
    await get_ingress(bot).ingest([create_event("two")])
    await bot.wait_until_finished(3)
    assert runs == [("one", 1), ("two", 1)]


async def test_start_is_retracted_if_an_earlier_event_shares_its_commit(bot, runs):
    ingestor = get_ingress(bot).ingestor
    first, second = [await ingestor.resolve("bot", create_event(text)) for text in ("first", "second")]
    await asyncio.gather(ingestor.record(first), ingestor.record(second, fast_path=ingestor.fast_path))
    await bot.wait_until_finished(3)
    assert runs == [("first", 1), ("second", 1)]
    assert (await get_event_types(bot, second.id))[2:] == [
        "handler_started",
        "handed_over",
        "handler_started",
        "handled",
    ]
    recording = LedgerReader(get_engine(bot).sync_store.database)
    first_turn, second_turn = [RecordedTurn(recording.find_stream(each.id)) for each in (first, second)]
    assert first_turn.ended_at <= second_turn.started_at


async def test_event_of_another_process_that_the_dispatcher_has_not_seen_goes_first(bot, runs):
    ingestor = get_ingress(bot).ingestor
    first, second = [await ingestor.resolve("bot", create_event(text)) for text in ("first", "second")]
    # The synchronous store does not notify the dispatcher.
    changeset = ingestor._create_changeset(first, None, None)
    changeset.encoded_events = encode_changeset(changeset)
    get_engine(bot).sync_store.append([changeset])
    await ingestor.record(second, fast_path=ingestor.fast_path)
    await bot.wait_until_finished(3)
    assert runs == [("first", 1), ("second", 1)]
    assert "handed_over" in await get_event_types(bot, second.id)


async def test_event_is_recorded_without_a_start_if_the_lease_is_lost(bot, runs, monkeypatch):
    store, rejected_changesets = get_engine(bot).store, []
    append = store.append

    def append_with_outdated_lease(changeset):
        if changeset.before is None and changeset.lease is not None and not rejected_changesets:
            changeset.lease = Lease(changeset.lease.name, changeset.lease.epoch - 1)
            rejected_changesets.append(changeset)
        return append(changeset)

    monkeypatch.setattr(store, "append", append_with_outdated_lease)
    [state], is_new = await get_ingress(bot).ingest([create_event("one")])
    await bot.wait_until_finished(2)
    assert (len(rejected_changesets), state.status, is_new, runs) == (1, "received", True, [("one", 1)])


async def test_finished_turn_is_freed_without_the_cycle_collector(start):
    references = []

    async def keep_reference(inbound):
        references.append(weakref.ref(inbound))
        await answer(inbound)

    bot = await start(keep_reference)
    gc.disable()
    try:
        for count in range(1, 6):
            await get_ingress(bot).ingest([create_event(str(count))])
            await bot.wait_until_finished(count)
        assert [reference() for reference in references] == [None] * 5
    finally:
        gc.enable()
