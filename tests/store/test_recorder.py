"""eventsourcing's own test cases, run from a function because a `TestCase` cannot take a fixture's parameters."""

from unittest import defaultTestLoader
from uuid import uuid4

import pytest
from eventsourcing.persistence import IntegrityError, StoredEvent
from eventsourcing.tests import persistence

from tests.store.helpers import create_changeset, open_store

pytestmark = pytest.mark.both_databases

CASES = [
    (case, method)
    for case in (persistence.ApplicationRecorderTestCase, persistence.NonInterleavingNotificationIDsBaseCase)
    for method in defaultTestLoader.getTestCaseNames(case)
]


@pytest.mark.parametrize(("case", "method"), CASES)
def test_recorder_passes_the_eventsourcing_conformance_suite(database_url, case, method):
    store = open_store(database_url)

    class RecorderTestCase(case):
        def create_recorder(self):
            return store.recorder

        def new_originator_id(self):
            return uuid4().hex

    RecorderTestCase(method).debug()
    assert store.recorder.max_notification_id()


@pytest.mark.parametrize("versions", [[0], [2], [1, 1], [1, 3]])
def test_insert_rejects_a_repeated_or_skipped_version(database_url, versions):
    recorder = open_store(database_url).recorder
    recorder.insert_events([StoredEvent("a", 0, "topic", b"{}")])
    with pytest.raises(IntegrityError):
        recorder.insert_events([StoredEvent(*key, "topic", b"{}") for key in [("b", 1), *(("a", n) for n in versions)]])
    assert recorder.max_notification_id() == 1


def test_append_goes_through_insert_events(database_url, monkeypatch):
    store, positions = open_store(database_url), []
    insert_events = store.recorder.insert_events
    monkeypatch.setattr(store.recorder, "insert_events", lambda *a, **k: positions.extend(insert_events(*a, **k)))
    result = store.append([create_changeset("a"), create_changeset("a"), create_changeset("b")])
    assert (positions, list(result.rejections)) == ([1, 2], [1])
