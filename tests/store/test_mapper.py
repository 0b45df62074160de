from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from sendledger.domain.errors import InvalidMessage
from sendledger.domain.event_registry import EVENT_TYPES
from sendledger.domain.outbound import events as e
from sendledger.store.mapper import Recorded, StructMapper, encode
from sendledger.testkit import strategies

PINNED = dict(line.split() for line in Path(__file__).with_name("topics.txt").read_text().splitlines())


@pytest.mark.parametrize("topic", sorted(EVENT_TYPES))
@settings(max_examples=12, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(data=st.data())
def test_every_event_round_trips_through_the_mapper(topic, data):
    recorded = Recorded("stream", 3, data.draw(strategies.values(EVENT_TYPES[topic])))
    stored = StructMapper().to_stored_event(recorded)
    assert stored.topic == topic
    assert StructMapper().to_domain_event(stored) == recorded


def test_every_event_type_is_pinned():
    assert set(PINNED) == set(EVENT_TYPES)


@pytest.mark.parametrize("topic", PINNED)
def test_a_stored_topic_keeps_its_name_and_fields_and_requires_no_new_one(topic):
    event_type, pinned = EVENT_TYPES[topic], set(PINNED[topic].split(","))
    fields = event_type.__struct_encode_fields__
    assert set(fields[: len(fields) - len(event_type.__struct_defaults__)]) <= pinned <= set(fields)


@pytest.mark.parametrize(
    "event", [e.Cancelled(0, 7), e.Cancelled(0, "\ud800"), e.UnitPrepared(0, {"a": object()}), e.Held(float("nan"))]
)
def test_event_that_cannot_be_decoded_is_rejected(event):
    with pytest.raises(InvalidMessage):
        encode(event)
