"""Every way to read the log returns the appended events, however they were grouped into rows."""

import json
from datetime import date
from decimal import Decimal
from functools import partial
from itertools import count
from math import inf, nan

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec import Raw
from msgspec.structs import replace

from sendledger.domain.batch import Unit
from sendledger.domain.clock import ClockAnchor
from sendledger.domain.content import Body
from sendledger.domain.errors import InvalidMessage
from sendledger.domain.event_registry import Unreadable
from sendledger.domain.live.events import FinalRecorded, LiveOpened
from sendledger.domain.outbound import events as e
from sendledger.domain.outbound.intent import Intent
from sendledger.domain.outbound.state import IntentRecorded
from sendledger.domain.receipt import ReceiptPart
from sendledger.domain.target import Target
from sendledger.projections.status_counts import read_counts
from sendledger.store.changeset import Changeset
from sendledger.store.compact_events import LAYOUTS
from sendledger.store.maintenance.log_scan import read_event_times
from sendledger.store.maintenance.stream_erasure import iter_streams_with_topic
from sendledger.store.mapper import decode, encode
from sendledger.store.segments import encode_changeset, unpack_rows
from sendledger.store.stream_reader import iter_stream_pages, load_states
from tests.store.helpers import copy_ledger, open_store, run_sql

TEXT = 'A "quoted" text / with a slash'


def create_intent(text):
    return Intent("qa", "ann", Target("direct", "ann"), Body(text), 60.0)


def create_events(text=TEXT):
    return [
        IntentRecorded(1.5, create_intent(text)),
        e.BatchRendered(1.5, (Unit(text=text),)),
        e.AttemptStarted(2.5, 1, 0, 30.0, "worker", 7.0, "boot"),
        e.PartRecorded(3.5, (ReceiptPart("1"),)),
        e.ReceiptCommitted(3.5),
        e.Acked(3.5),
    ]


def create_changesets(stream, events, sizes):
    changesets, remaining = [Changeset.create_stream(stream, events[0]).add(*events[1 : sizes[0]])], events[sizes[0] :]
    for size in sizes[1:]:
        changesets.append(Changeset(changesets[-1].after, remaining[:size]))
        remaining = remaining[size:]
    return changesets


def encode_rows(changesets):
    segments = [segment for changeset in changesets for segment in encode_changeset(changeset)]
    return [(s.originator_version, s.originator_id, s.originator_version, s.topic, s.state) for s in segments]


def decode_rows(rows):
    return [decode(topic, payload) for *_, topic, payload in unpack_rows(rows)]


def test_stored_form_of_a_send_is_pinned():
    first, second = encode_rows(create_changesets("m", create_events("Hello"), [3, 3]))
    intent = b'[1.5,"qa","ann","direct","Hello",60.0,null]'
    assert first[3:] == ("i b a", b'[%b,[0,null],[4194304,1,0,27.5,"worker",7.0,"boot"]]' % intent)
    assert second[3:] == ("p r k", b'[[3.5,["1"]],[0],[0]]')


def test_stored_form_of_optional_fields_is_pinned():
    intent = Intent("qa", "ann/7", Target("thread", "ann", "7"), Body("**a**\nb", silent=True), 60.0, key="k")
    events = [
        IntentRecorded(1.5, intent, anchor=ClockAnchor("boot", 0.5), turn_id="t"),
        e.BatchRendered(1.5, (Unit(text="<b>a</b>\nb", plain="a\nb"), Unit(text="**a**\nb", index=1))),
        e.AttemptStarted(1.5, 1, 0, 30.0, "worker", 7.0, "boot"),
        e.PartRecorded(1.6, (ReceiptPart("1", url="u"),)),
        e.Rerouted(1.6, Target("direct", "bob")),
        e.Cancelled(2.0, "ops"),
    ]
    rows = encode_rows(create_changesets("m", events, [1, 1, 1, 2, 1]))
    target, body = {"kind": "thread", "id": "ann", "thread": "7"}, {"text": "**a**\nb", "silent": True}
    other_fields, new_target = {"intent": {"key": "k"}, "turn_id": "t"}, {"kind": "direct", "id": "bob"}
    assert [(topic, json.loads(state)) for *_, topic, state in rows] == [
        ("i", [[1.5, "qa", "ann/7", target, body, 60.0, ["boot", 0.5], other_fields]]),
        ("b", [[1.5, [[["<b>a</b>", 1], ["a", 1]], [[], None, {"index": 1}]]]]),
        ("a", [[1.5, 1, 0, 28.5, "worker", 7.0, "boot"]]),
        ("p outbound.rerouted", [[1.6, [{"platform_id": "1", "url": "u"}]], [0, {"target": new_target}]]),
        ("outbound.cancelled", {"at": 2.0, "by": "ops"}),
    ]
    assert decode_rows(rows) == events


TEXTS = st.lists(st.sampled_from(["\n", "\r", "a", "b", "0", '"', "\\", "\u2028"]), max_size=8).map("".join)
TIMES = st.floats(-1e12, 1e12) | st.floats(1.8e9, 1.8e9 + 1) | st.integers(0, 3)


@settings(max_examples=100, derandomize=True, deadline=None)
@given(TEXTS, st.lists(st.tuples(TEXTS, st.none() | TEXTS), min_size=1, max_size=3), st.sampled_from([[6], [1, 5]]))
def test_any_rendered_text_round_trips(intent_text, unit_texts, sizes):
    events = create_events(intent_text)
    events[1] = replace(events[1], units=tuple(Unit(text=text, plain=plain) for text, plain in unit_texts))
    assert decode_rows(encode_rows(create_changesets("m", events[:4], sizes))) == events[:4]


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.lists(TIMES, min_size=6, max_size=6), TIMES)
def test_any_times_round_trip_exactly(times, deadline):
    events = [replace(event, at=at) for event, at in zip(create_events(), times, strict=True)]
    events[2] = replace(events[2], deadline=deadline)
    assert decode_rows(encode_rows(create_changesets("m", events, [3, 3]))) == events


@pytest.mark.parametrize("target", [Target("group", "ann"), Target("direct", "7"), Target("direct", "ann", label="A")])
@pytest.mark.parametrize("body", [Body(), Body(silent=True), Body("text", native={"text": ["a"], "at": 1})])
@pytest.mark.parametrize("part", [ReceiptPart(), ReceiptPart(url="u"), ReceiptPart("")])
def test_values_without_a_short_form_round_trip(target, body, part):
    events = create_events()
    events[0] = IntentRecorded(1.5, Intent("qa", "ann", target, body, 60.0))
    events[1], events[3] = e.BatchRendered(1.5, (Unit(),)), e.PartRecorded(3.5, (part,))
    assert decode_rows(encode_rows(create_changesets("m", events, [3, 3]))) == events


class Name(str):
    __slots__ = ()


@pytest.mark.parametrize(
    "value",
    [
        b"data",
        {1},
        {1: 2, 1.5: 3},
        {Name("a"): Name("b")},
        1 << 70,
        nan,
        Decimal("1.1"),
        date(2030, 1, 2),
        Raw(b"[1]"),
    ],
)
def test_untyped_value_is_stored_as_in_a_json_object(value):
    events = create_events()
    events[3] = e.PartRecorded(3.5, (ReceiptPart("1", raw={"value": value}),))
    rows = encode_rows(create_changesets("m", events, [3, 3]))
    assert decode_rows(rows)[3] == decode(e.PartRecorded.TOPIC, encode(events[3]))


def test_unencodable_string_in_an_unvalidated_event_is_an_invalid_message():
    events = [*create_events()[:5], e.Acked(3.5, ("\ud800",))]
    with pytest.raises(InvalidMessage, match="cannot be encoded as UTF-8"):
        encode_rows(create_changesets("m", events, [3, 3]))


def test_every_stream_of_format_1_round_trips_as_one_row(tmp_path):
    store = open_store(copy_ledger(1, tmp_path))
    streams = [stream for page in iter_stream_pages(store.database) for stream in page]
    assert {event.TOPIC for stream in streams for event in stream.events} > LAYOUTS.keys()
    for stream in streams:
        assert decode_rows(encode_rows([stream])) == stream.events
    store.database.close()


@pytest.mark.parametrize("sizes", [[5], [2, 3], [3, 2], [2, 1, 1, 1]])
@pytest.mark.parametrize("rendered_text", [TEXT, "The text of the final"])
def test_text_reference_is_to_the_latest_intent(sizes, rendered_text):
    events = [
        IntentRecorded(1.0, create_intent(TEXT), "worker"),
        LiveOpened(1.0, "partial"),
        FinalRecorded(1.0, create_intent("The text of the final")),
        e.Queued(1.0),
        e.BatchRendered(1.0, (Unit(text=rendered_text),)),
    ]
    assert decode_rows(encode_rows(create_changesets("m", events, sizes))) == events


@pytest.mark.both_databases
@pytest.mark.parametrize("sizes", [[6], [3, 3], [1, 2, 3], [1, 1, 1, 1, 1, 1]])
def test_every_range_of_the_log_has_its_events(database_url, sizes):
    store, events, log, positions = open_store(database_url), create_events(), [], count(1)
    for changesets in zip(*(create_changesets(stream, events, sizes) for stream in "ab"), strict=True):
        store.append(changesets)
        for item in changesets:
            numbered = enumerate(item.events, item.after.version - len(item.events) + 1)
            log += [(next(positions), item.after.id, version, event) for version, event in numbered]

    def read_log(*arguments):
        rows = store.recorder.select_notifications(*arguments)
        return [(row.id, row.originator_id, row.originator_version, decode(row.topic, row.state)) for row in rows]

    for start in range(1, 14):
        assert read_log(start, 2) == log[start - 1 : start + 1]
        assert read_log(start, 100, start + 1) == log[start - 1 : start + 1]
        expected_times = [(position, stream, event.at) for position, stream, _, event in log[start - 1 : start + 1]]
        assert store.database.read(partial(read_event_times, after=start - 1, limit=2)) == expected_times
        batches = [entry for entry in log[start - 1 :] if entry[3] == events[1]]
        assert read_log(start, 1, None, [e.BatchRendered.TOPIC]) == batches[:1]
    assert [recorded.event for recorded in store.events.get("a", gt=1, lte=4)] == events[1:4]
    assert [store.read_state("b", version).version for version in range(1, 7)] == [1, 2, 3, 4, 5, 6]
    for topic, expected in ((e.AttemptStarted.TOPIC, [["a", "b"]]), (e.Held.TOPIC, [])):
        assert store.database.read(lambda session: list(iter_streams_with_topic(session, topic))) == expected  # noqa: B023
    states = store.database.read(lambda session: session.run_text("SELECT state FROM sendledger_events"))
    assert len(states) == 2 * len(sizes) and sum(state.count("with a slash") for (state,) in states) == 2
    store.database.close()


CORRUPT_BATCH_ROWS = [
    f'[[1.5,"qa","ann","direct","Hello",60.0,null],{batch},[0,1,0,27.5,"worker",7.0,"boot"]]'
    for batch in ("[0,[[[1],null]]]", "[0,[[[null],null]]]", "[0,null,{},{}]", "[0,null,7]", "[null,null]", "[0]")
]


@pytest.mark.parametrize("state", ["torn", "[]", "[1,2,3]", "{}", "[[1.0],[0],[0]]", *CORRUPT_BATCH_ROWS])
def test_corrupt_row_makes_its_stream_unreadable(sqlite_url, state):
    store = open_store(sqlite_url)
    store.append(create_changesets("m", create_events(), [3]))
    store.write(lambda session: session.run_text("UPDATE sendledger_events SET state = :state", {"state": state}))
    assert isinstance(store.database.read(lambda session: load_states(session, ["m"]))["m"], Unreadable)
    assert [row.id for row in store.recorder.select_notifications(1, 10)] == [1, 2, 3]
    store.database.close()


@pytest.mark.parametrize("topic", ["i", e.UnitPrepared.TOPIC])
def test_row_that_exceeds_the_recursion_limit_makes_its_stream_unreadable(sqlite_url, topic):
    store = open_store(sqlite_url)
    store.append([create_changesets(stream, create_events(), [1])[0] for stream in "ab"])
    params = {"topic": topic, "state": f'{{"at":1,"prepared":{{"a":{"[" * 1_000_000}{"]" * 1_000_000}}}}}'}
    statement = "UPDATE sendledger_events SET topic = :topic, state = :state WHERE stream = 'a'"
    store.write(lambda session: session.run_text(statement, params))
    store.rebuild()
    assert store.database.read(read_counts) == {"unreadable": 1, "pending": 1}
    assert [time.at for time in store.database.read(partial(read_event_times, after=0, limit=2))] == [-inf, 1.5]
    store.database.close()


def test_row_with_extra_topics_does_not_take_the_position_of_another_stream(sqlite_url):
    store = open_store(sqlite_url)
    store.append([create_changesets(stream, create_events(), [3])[0] for stream in "ab"])
    run_sql(sqlite_url, "UPDATE sendledger_events SET topic = 'i b a p r k' WHERE stream = 'b'")
    assert store.rebuild() == 2
    assert run_sql(sqlite_url, "SELECT position, id FROM sendledger_history ORDER BY position") == [(1, "a"), (4, "b")]
    store.database.close()
