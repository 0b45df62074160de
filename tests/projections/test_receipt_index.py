"""The receipt index finds a message by its platform ids, however its events were grouped into commits."""

from functools import partial

import pytest

from sendledger.domain.batch import Unit
from sendledger.domain.outbound import events as e
from sendledger.domain.receipt import ReceiptPart
from sendledger.domain.target import Target
from sendledger.projections.receipt_index import find_message_ids
from tests.store.helpers import open_store, run_sql
from tests.store.test_segments import create_changesets, create_events


@pytest.mark.both_databases
@pytest.mark.parametrize("sizes", [[7], [3, 1, 1, 2], [1, 3, 3]])
def test_receipts_follow_a_rerouted_message(database_url, sizes):
    store = open_store(database_url)
    intent, _, attempt, *_ = create_events()
    for stream, last_chat in (("a", "bob"), ("b", "cy")):
        events = [
            intent,
            e.BatchRendered(1.5, (Unit(text="one"), Unit(text="two", index=1))),
            attempt,
            e.PartRecorded(3.5, (ReceiptPart(f"{stream}1"),)),
            e.Rerouted(5.5, Target("direct", last_chat)),
            e.AttemptStarted(6.5, 2, 1, 30.0, "worker", 11.0, "boot"),
            e.PartRecorded(7.5, (ReceiptPart(f"{stream}2", index=1),)),
        ]
        for changeset in create_changesets(stream, events, sizes):
            store.append([changeset])
    expected_rows = [(1, "a1", "bob"), (1, "a2", "bob"), (8, "b1", "cy"), (8, "b2", "cy")]
    assert run_sql(database_url, "SELECT * FROM sendledger_receipt_index ORDER BY platform_id") == expected_rows
    assert store.database.read(partial(find_message_ids, chat="cy", platform_id="b1")) == {"qa": "b"}
    assert store.database.read(partial(find_message_ids, chat="ann", platform_id="b1")) == {}
    store.database.close()
