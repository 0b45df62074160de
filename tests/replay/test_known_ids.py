"""The message ids that reconciliation reads from the log."""

import tracemalloc
from types import SimpleNamespace

from sendledger import Messages
from sendledger.domain.outbound.events import AttemptStarted
from sendledger.replay.outbound import known_ids
from sendledger.store.stream_reader import read_streams
from tests.store.helpers import open_store
from tests.support.engines import create_qa

MESSAGE_COUNT = 120
TEXT_LENGTH = 8000


async def test_ids_are_read_without_keeping_the_texts_in_memory(sqlite_url, monkeypatch):
    def read_ids(session):
        [stream] = read_streams(session, [results[0].id])
        [attempt] = [event for event in stream.events if isinstance(event, AttemptStarted)]
        check = SimpleNamespace(first_call=attempt, last_call=attempt)
        call = SimpleNamespace(check=check, message_id=stream.after.id, intent=stream.after.intent)
        return known_ids.read_known_messages(session, call, channel).ids

    async with Messages(sqlite_url, {"qa": (channel := create_qa(text_limit=TEXT_LENGTH))}) as messages:
        results = [await messages.send(f"qa:p{index}", "x" * TEXT_LENGTH) for index in range(MESSAGE_COUNT)]
    monkeypatch.setattr(known_ids, "PAGE_POSITIONS", 7)
    database = open_store(sqlite_url).database
    tracemalloc.start()
    try:
        ids = database.read(read_ids)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
        database.close()
    assert [known.part for known in ids] == [part for result in results for part in result.receipt.parts]
    assert peak_bytes < MESSAGE_COUNT * TEXT_LENGTH
