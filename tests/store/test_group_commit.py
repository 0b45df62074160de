import asyncio

import pytest

from sendledger.domain.channel import SNAPSHOT_INTERVAL, ChannelState, CooldownStarted, Paused
from sendledger.domain.errors import InvalidMessage, NotRunning, StoreUnavailable, WriteUncertain
from sendledger.domain.failure import Failure
from sendledger.domain.outbound import events as e
from sendledger.store import async_event_store, blobs, leases
from sendledger.store.append import LeaseLost, VersionConflict
from sendledger.store.changeset import Changeset
from sendledger.store.subscriptions import Subscription
from tests.store.helpers import break_commits, create_changeset, open_async_store, open_store, run_sql

pytestmark = pytest.mark.both_databases


@pytest.fixture
async def store(database_url):
    async with open_async_store(database_url) as store:
        yield store


def list_streams(store):
    return [event.originator_id for event in store.sync_store.recorder.select_notifications(None, 10_000)]


async def append_all(store, *changesets):
    results = await asyncio.gather(*map(store.append, changesets), return_exceptions=True)
    return [result and type(result) for result in results]


async def test_concurrent_appends_share_one_commit_in_order(store):
    commits, names = [], [f"m{number}" for number in range(300)]
    store.listeners.append(commits.append)
    await asyncio.gather(*(store.append(create_changeset(name)) for name in names))
    assert (len(commits), list_streams(store)) == (1, names)


async def test_version_conflict_rejects_only_its_own_changeset(store):
    await store.append(create_changeset("existing"))
    group = [
        create_changeset("a"),
        create_changeset("existing"),
        create_changeset("b", "first"),
        create_changeset("b", "second"),
        create_changeset("c"),
    ]
    assert await append_all(store, *group) == [None, VersionConflict, None, VersionConflict, None]
    assert list_streams(store) == ["existing", "a", "b", "c"]
    assert store.sync_store.read_state("b").intent.body.text == "first"


async def test_corrupt_parent_tombstone_does_not_fail_the_group(store, database_url):
    await store.append(create_changeset("parent"))
    run_sql(database_url, "UPDATE sendledger_events SET topic = 'tombstone.erased', state = 'torn'")
    (reply := create_changeset("reply")).parent_stream = "parent"
    assert await append_all(store, create_changeset("a"), reply) == [None, None]


async def test_unencodable_event_rejects_only_its_own_changeset(store):
    store.append(create_changeset("cancelled", "\ud800")).cancel()
    group = [create_changeset("a"), create_changeset("invalid", "\ud800"), create_changeset("b")]
    assert await append_all(store, *group) == [None, InvalidMessage, None]
    assert list_streams(store) == ["a", "b"]


async def test_group_of_only_unencodable_events_does_not_block_later_appends(store):
    assert await append_all(store, create_changeset("invalid", "\ud800")) == [InvalidMessage]
    assert await append_all(store, create_changeset("a")) == [None]


@pytest.mark.parametrize(("limit", "value"), [("MAX_GROUP_CHANGESETS", 2), ("MAX_GROUP_BYTES", 15_000)])
async def test_group_ends_at_its_limit(store, monkeypatch, limit, value):
    monkeypatch.setattr(async_event_store, limit, value)
    group_sizes = []
    store.listeners.append(lambda commit: group_sizes.append(len(commit.changesets)))
    await append_all(store, *(create_changeset(name, "x" * 10_000) for name in "abcde"))
    assert (group_sizes, list_streams(store)) == ([2, 2, 1], list("abcde"))


async def test_append_many_shares_a_commit_and_returns_the_conflicts(store):
    await store.append(create_changeset("existing"))
    store.listeners.append((commits := []).append)
    store.append(create_changeset("earlier"))
    assert await store.append_many([create_changeset(name) for name in ("a", "existing", "b")]) == {"existing"}
    assert await store.append_many([]) == set()
    assert (len(commits), list_streams(store)) == (1, ["existing", "earlier", "a", "b"])


async def test_failed_commit_ends_its_batch_but_not_later_writes(store, monkeypatch):
    def fail_second_commit(changesets):
        if changesets[0].after.id == "c":
            raise StoreUnavailable("database is locked")
        return append(changesets)

    append = store.sync_store.append
    monkeypatch.setattr(store.sync_store, "append", fail_second_commit)
    monkeypatch.setattr(async_event_store, "MAX_GROUP_CHANGESETS", 2)
    batches = (store.append_many([create_changeset(name) for name in names]) for names in ("abcdefg", "xyz"))
    error, conflicts = await asyncio.gather(*batches, return_exceptions=True)
    assert (type(error), conflicts, list_streams(store)) == (StoreUnavailable, set(), list("abxyz"))


async def test_append_rejects_a_version_gap(store):
    await store.append(first := create_changeset("a"))
    unwritten = first.after.apply(e.Queued(2))
    assert await append_all(store, Changeset(unwritten, [e.Cancelled(3, "ann")])) == [VersionConflict]


async def test_append_with_a_stale_lease_is_rejected(store):
    old, new = (
        leases.WorkerRegistry(name, store.sync_store.database.backend.create_liveness_detector())
        for name in ("old", "new")
    )
    await store.write(lambda session: old.renew(session, until=10))
    [stale_lease] = await store.write(lambda session: old.claim(session, ["queue"], now=0))
    assert await store.write(lambda session: new.claim(session, ["queue"], now=9)) == []
    [current_lease] = await store.write(lambda session: new.claim(session, ["queue"], now=11))
    old.release_liveness_lock()
    await store.append(first := create_changeset("a"))
    stale, current = (Changeset(first.after, [e.Queued(2)], lease) for lease in (stale_lease, current_lease))
    assert await append_all(store, stale, current, create_changeset("b")) == [LeaseLost, None, None]


@pytest.mark.parametrize("outcome", ["committed", "rolled back"])
async def test_uncertain_commit_is_written_exactly_once(store, monkeypatch, outcome):
    await store.append(create_changeset("existing"))
    remaining = break_commits(monkeypatch, outcome)
    assert await append_all(store, create_changeset("a"), create_changeset("existing"), create_changeset("b")) == [
        None,
        VersionConflict,
        None,
    ]
    assert (remaining, list_streams(store)) == ([], ["existing", "a", "b"])


async def test_concurrent_write_is_not_mistaken_for_a_lost_commit(store, database_url, monkeypatch):
    break_commits(monkeypatch, "rolled back")
    write, concurrent = store.sync_store.database.write, [create_changeset("a", "theirs")]

    def write_then_append_concurrently(work):
        try:
            return write(work)
        finally:
            if concurrent:
                open_store(database_url).append([concurrent.pop()])

    monkeypatch.setattr(store.sync_store.database, "write", write_then_append_concurrently)
    assert await append_all(store, create_changeset("a", "ours")) == [VersionConflict]
    assert store.sync_store.read_state("a").intent.body.text == "theirs"


async def test_unresolved_commit_raises_write_uncertain_with_the_id(store, monkeypatch):
    break_commits(monkeypatch, "committed", "rolled back")
    with pytest.raises(WriteUncertain) as raised:
        await store.append(create_changeset("a"))
    assert raised.value.id == "a"
    assert await append_all(store, create_changeset("a"), create_changeset("b")) == [VersionConflict, None]


async def test_cancelling_the_future_does_not_prevent_the_write(store):
    store.append(create_changeset("a")).cancel()
    await store.append(create_changeset("b"))
    assert list_streams(store) == ["a", "b"]


async def test_empty_changeset_does_not_block_its_group(store):
    await store.append(first := create_changeset("a"))
    assert await asyncio.wait_for(append_all(store, Changeset(first.after), create_changeset("b")), 5) == [None, None]
    assert list_streams(store) == ["a", "b"]


async def test_close_commits_pending_writes_and_rejects_later_ones(store):
    store.append(create_changeset("a"))
    await store.close()
    with pytest.raises(NotRunning):
        await asyncio.wait_for(store.append(create_changeset("b")), 5)
    assert list_streams(store) == ["a"]


async def test_a_blob_is_stored_once_and_only_with_its_message(store, database_url):
    data = bytes(range(256)) * 100
    group = [
        create_changeset("a", blobs={"x": data}),
        create_changeset("b", blobs={"x": data}),
        create_changeset("a", blobs={"y": b"rejected"}),
    ]
    assert await append_all(store, *group) == [None, None, VersionConflict]
    assert await store.read(lambda session: blobs.get(session, "x")) == data
    assert run_sql(database_url, "SELECT digest FROM sendledger_blobs") == [("x",)]


async def test_special_characters_are_stored_unchanged(store):
    text = '\0 "quotes" \\u0000 \'); -- 👩‍👩‍👧 \u2028'
    await store.append(create_changeset("a", text))
    assert store.sync_store.read_state("a").intent.body.text == text


async def test_channel_snapshot_bounds_the_stream_and_keeps_the_state(store):
    state = ChannelState("channel:qa")
    for event in [Paused(0, "auth", Failure("auth", "no")), *(CooldownStarted(at, 1) for at in range(450))]:
        state = await store.append_or_reload(Changeset(state, state.record(event)))
    assert len(list_streams(store)) <= SNAPSHOT_INTERVAL
    assert await store.reload(state) == store.sync_store.read_state(state.id) == state
    assert (state.pause.reason, state.cooldown.at) == ("auth", 449)


async def test_subscription_receives_an_external_commit(store, database_url):
    await store.append(first := create_changeset("a"))
    watcher = asyncio.create_task(store.watch_external_commits())
    async with open_async_store(database_url) as other:
        await other.append(Changeset(first.after, [e.Cancelled(2, "ann")]))
    assert (await store.wait(Subscription(first.after, None), 20)).status == "cancelled"
    watcher.cancel()
