import asyncio
import time

import pytest

from sendledger.adapters import Incoming, PlatformError
from sendledger.adapters.support import backfill as backfill_module
from sendledger.adapters.support.backfill import CursorBackfill
from sendledger.domain.failure import Failure
from sendledger.domain.target import Target

STOPPED_AT = time.time() - 3600


def create_event(chat_id, event_id):
    return Incoming(event_id, "message", Target("channel", chat_id))


async def wait_until(predicate):
    while not predicate():
        await asyncio.sleep(0.001)


class RecordingInbox:
    def __init__(self):
        self.stored_cursor, self.event_ids, self.problem = f"0:{STOPPED_AT}", [], None

    def cursor(self):
        return self.stored_cursor

    async def deliver(self, events, cursor=None):
        self.event_ids += [event.event_id for event in events]
        self.stored_cursor = cursor or self.stored_cursor

    def report_problem(self, source, problem):
        self.problem = problem

    @property
    def received_until(self):
        return float(self.stored_cursor.split(":")[1])


class History:
    """Three chats with one missed message each."""

    def __init__(self):
        self.requests, self.blocked_ids, self.failures = [], set(), {}
        self.backfill = CursorBackfill("Test", self.list_chats, self.fetch_missed)

    async def list_chats(self, since):
        return ["a", "b", "c"]

    async def fetch_missed(self, chat_id, since):
        self.requests.append((chat_id, since < STOPPED_AT))
        await wait_until(lambda: chat_id not in self.blocked_ids)
        if chat_id in self.failures:
            raise PlatformError(self.failures[chat_id])
        return [create_event(chat_id, f"missed {chat_id}")]


@pytest.fixture
def history(monkeypatch):
    monkeypatch.setattr(backfill_module, "MIN_RETRY_SECONDS", 0.001)
    return History()


@pytest.fixture
def inbox():
    return RecordingInbox()


async def test_live_event_is_delivered_while_its_chat_is_blocked_and_the_cursor_waits(history, inbox):
    history.blocked_ids.add("a")
    async with history.backfill.run(inbox):
        history.backfill.mark_connected()
        await history.backfill.deliver([create_event("a", "live")])
        assert (inbox.event_ids, inbox.received_until) == (["live"], STOPPED_AT)
        history.blocked_ids.clear()
        await wait_until(lambda: inbox.received_until > STOPPED_AT)
    assert inbox.event_ids == ["live", "missed a", "missed b", "missed c"]


async def test_chat_with_a_live_event_is_backfilled_first(history, inbox, monkeypatch):
    monkeypatch.setattr(backfill_module, "ORDERING_TIMEOUT_SECONDS", 60)
    history.blocked_ids.add("a")
    async with history.backfill.run(inbox):
        history.backfill.mark_connected()
        await history.backfill.deliver([create_event("c", "live")])
    assert inbox.event_ids == ["missed c", "live"]


async def test_reconnect_resumes_and_reads_finished_chats_only_for_the_new_gap(history, inbox):
    history.blocked_ids.add("b")
    with pytest.raises(PlatformError):
        async with history.backfill.run(inbox):
            history.backfill.mark_connected()
            await wait_until(lambda: len(history.requests) == 2)
            raise PlatformError(Failure("transient", "disconnected"))
    history.blocked_ids.clear()
    async with history.backfill.run(inbox):
        history.backfill.mark_connected()
        await wait_until(lambda: history.backfill.pending_since is None)
    assert history.requests[2:] == [("b", True), ("c", True), ("a", False)]


async def test_failing_chat_is_reported_and_does_not_block_the_others(history, inbox):
    history.failures = {"a": Failure("transient", "HTTP 500"), "b": Failure("permission", "not a member")}
    async with history.backfill.run(inbox):
        history.backfill.mark_connected()
        await wait_until(lambda: inbox.event_ids == ["missed c"])
        assert "delayed (transient)" in inbox.problem
        assert inbox.received_until == STOPPED_AT
        history.failures.clear()
        await wait_until(lambda: inbox.problem is None)
    assert inbox.event_ids == ["missed c", "missed a"]


async def test_unexpected_error_ends_the_listener(history, inbox):
    history.blocked_ids = None
    with pytest.raises(TypeError):
        async with history.backfill.run(inbox):
            history.backfill.mark_connected()
            await asyncio.Event().wait()
