"""A real crash between the two commits of a call, on a channel that cannot reconcile or deduplicate."""

import asyncio

import pytest

from sendledger import Failure, Messages
from sendledger.adapters import PlatformError
from sendledger.adapters.qa import QA
from sendledger.adapters.telegram import Telegram
from sendledger.domain.failure import CRASHED_BEFORE_WRITE
from sendledger.domain.outbound.unknown_outcome_policy import CRASHES_PER_ATTEMPT
from sendledger.store.database import Database
from sendledger.store.event_store import EventStore
from tests.support.engines import FAST_RETRY, NO_RECONCILE, get_event_types
from tests.support.processes import KILLED, kill_current_process, run_worker
from tests.support.telegram_server import TOKEN, TelegramServer
from tests.support.wait import wait_until

pytestmark = pytest.mark.both_databases

SECRET = "the-channel-secret"


def crash_at_commit(timing, event_type):
    """Kill this process `timing` ("before" or "after") the first commit that has an event of `event_type`."""
    append = EventStore.append

    def append_and_crash(event_store, changesets):
        if all(event.get_type_name() != event_type for changeset in changesets for event in changeset.events):
            return append(event_store, changesets)
        if timing == "after":
            append(event_store, changesets)
        return kill_current_process()

    EventStore.append = append_and_crash


class ScriptedAdapter(QA):
    """`script` is what `send` does before it posts."""

    def __init__(self, directory, script=()):
        settings = FAST_RETRY | NO_RECONCILE | {"max_attempts": 1, "secrets": [SECRET], "preview_interval": 0.01}
        super().__init__(directory / "chats.jsonl", **settings)
        self._script = script

    async def send(self, call):
        for step in self._script:
            if step == "crash":
                kill_current_process()
            elif step == "reject":
                raise PlatformError(Failure("permission", f"{call.unit.text} is refused", not_posted=True))
            elif step == "raise":
                raise ValueError(f"cannot use {SECRET}")
            else:
                getattr(call, step)()
        return await super().send(call)


def create_engine(database_url, directory, script=()):
    return Messages(database_url, {"qa": ScriptedAdapter(directory, script)})


async def send_until_crash(database_url, directory, script=(), commit=None, key="key"):
    if commit:
        crash_at_commit(*commit)
    async with create_engine(database_url, directory, script) as messages:
        await messages.send("qa:ann", "private text", key=key)


async def recover(database_url, directory):
    """Return the message's state and event types, and the chat's texts."""
    async with create_engine(database_url, directory) as messages:
        await messages.until_idle()
        state, event_types = await messages.state.get("key"), await get_event_types(messages, "key")
    return state, event_types, ScriptedAdapter(directory).platform.texts()


def read_journals(database_url):
    database = Database(database_url)
    database.read(lambda session: None)
    directory, prefix = database.backend.get_journal_location()
    database.close()
    return b"".join(path.read_bytes() for path in directory.glob(f"{prefix}*.calls"))


@pytest.mark.parametrize(
    "crash", [{"commit": ("after", "attempt_started")}, {"script": ["mark_not_written", "crash"]}], ids=str
)
async def test_unwritten_attempt_is_sent_and_does_not_count(database_url, tmp_path, crash):
    assert await run_worker(send_until_crash, database_url, tmp_path, **crash) == KILLED
    state, event_types, texts = await recover(database_url, tmp_path)
    assert (state.status, texts) == ("sent", ["private text"])
    assert event_types[2:6] == ["attempt_started", "attempt_recovered", "retry_scheduled", "attempt_started"]
    assert read_journals(database_url) == b""


@pytest.mark.parametrize("script", [["crash"], ["mark_not_written", "mark_written", "crash"]], ids=str)
async def test_possibly_written_attempt_is_unknown(database_url, tmp_path, script):
    assert await run_worker(send_until_crash, database_url, tmp_path, script) == KILLED
    state, _, texts = await recover(database_url, tmp_path)
    assert (state.status, state.failure.code, texts) == ("unknown_after_send", "worker_crashed", [])


async def test_uncommitted_rejection_is_recovered(database_url, tmp_path):
    assert await run_worker(send_until_crash, database_url, tmp_path, ["reject"], ("before", "failed")) == KILLED
    state, _, texts = await recover(database_url, tmp_path)
    assert (state.status, state.failure.kind, texts) == ("failed", "permission", [])


async def test_journal_has_no_secret(database_url, tmp_path):
    commit = ("before", "outcome_unknown")
    assert await run_worker(send_until_crash, database_url, tmp_path, ["raise"], commit) == KILLED
    data = read_journals(database_url)
    assert b"cannot use" in data and SECRET.encode() not in data
    state, _, _ = await recover(database_url, tmp_path)
    assert (state.status, "cannot use" in state.failure.detail) == ("unknown_after_send", True)


async def test_erase_removes_an_uncommitted_result(database_url, tmp_path):
    assert await run_worker(send_until_crash, database_url, tmp_path, ["reject"], ("before", "failed")) == KILLED
    state = Messages(database_url).state
    await state.erase("qa:bob")
    assert b"private text" in read_journals(database_url)
    await state.erase("qa:ann")
    assert read_journals(database_url) == b""


@pytest.mark.sqlite_only
async def test_restored_ledger_ignores_the_journal(database_url, tmp_path):
    assert await run_worker(send_until_crash, database_url, tmp_path, ["mark_not_written", "crash"]) == KILLED
    await Messages(database_url).state.mark_restored()
    state, _, texts = await recover(database_url, tmp_path)
    assert (state.status, texts) == ("unknown_after_send", [])


@pytest.mark.sqlite_only
async def test_message_that_crashes_every_worker_before_the_write_fails(database_url, tmp_path):
    for _ in range(CRASHES_PER_ATTEMPT):
        assert await run_worker(send_until_crash, database_url, tmp_path, ["mark_not_written", "crash"]) == KILLED
    state, _, texts = await recover(database_url, tmp_path)
    assert (state.status, texts) == ("failed", [])
    assert CRASHED_BEFORE_WRITE.detail in state.failure.detail


def create_telegram_engine(database_url, api_url):
    return Messages(database_url, {"tg": Telegram(TOKEN, api_url)})


async def send_to_telegram_until_crash(database_url, api_url):
    crash_at_commit("before", "part_recorded")
    async with create_telegram_engine(database_url, api_url) as messages:
        await messages.send("tg:1", "Hello", key="key")


async def test_uncommitted_receipt_is_recovered_without_a_request(database_url):
    async with TelegramServer() as server:
        assert await run_worker(send_to_telegram_until_crash, database_url, server.url) == KILLED
        request_count = len(server.requests)
        async with create_telegram_engine(database_url, server.url) as messages:
            await messages.until_idle()
            assert "attempt_recovered" in await get_event_types(messages, "key")
            assert len(server.requests) == request_count
            await wait_until(lambda: b'"platform_id"' not in read_journals(database_url))
            assert (await messages.edit((await messages.state.get("key")).id, "Goodbye")).status == "sent"
        assert server.texts(1) == ["Goodbye"]


async def preview_until_crash(database_url, directory, commit):
    crash_at_commit(*commit)
    async with create_engine(database_url, directory) as messages, messages.live("qa:ann", key="key") as live:
        await live.progress("Thinking")
        await asyncio.Event().wait()


@pytest.mark.parametrize(
    ("commit", "expected_event"),
    [(("after", "preview_started"), "preview_failed"), (("before", "preview_shown"), "preview_removed")],
)
async def test_interrupted_preview_post_leaves_nothing_in_the_chat(database_url, tmp_path, commit, expected_event):
    assert await run_worker(preview_until_crash, database_url, tmp_path, commit) == KILLED
    _, event_types, texts = await recover(database_url, tmp_path)
    assert (texts, expected_event in event_types, "preview_sought" in event_types) == ([], True, False)
