"""Every projection can be deleted and rebuilt from the log to the same content."""

import asyncio
import time
from collections import Counter
from datetime import timedelta
from itertools import count

import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis.stateful import run_state_machine_as_test

from sendledger import Failure, IncompatibleStore, Messages, Reply
from sendledger.adapters.qa import QA
from sendledger.projections import READ_MODELS
from sendledger.store.changeset import Changeset
from sendledger.store.leases import WorkerRegistry
from sendledger.store.maintenance import rebuild
from sendledger.testkit.machines.outbound import OutboundMachine
from tests.store.helpers import create_changeset, open_async_store, open_store, run_sql
from tests.support.wait import wait_until

pytestmark = pytest.mark.both_databases

TABLES = [projection.table.name for projection in READ_MODELS.projections]
NEWER = READ_MODELS._replace(version=READ_MODELS.version + 1)
DAMAGE = {
    "emptied": "DELETE FROM {}",
    "tampered with": "UPDATE {} SET {column} = {column} || 'x'",
    "dropped": "DROP TABLE {}",
}


def read_projection_rows(url):
    return {table: Counter(run_sql(url, f"SELECT * FROM {table}")) for table in TABLES}


def damage_projections(url, damage_kind):
    for table in TABLES:
        has_ids = not table.endswith(("_counts", "_block_index"))
        statement = DAMAGE[damage_kind if has_ids or damage_kind == "dropped" else "emptied"]
        run_sql(url, statement.format(table, column="platform_id" if table.endswith("_receipt_index") else "id"))


@pytest.fixture
async def messages_with_history(database_url):
    """A ledger with sent, edited, failed, held, cancelled, scheduled and waiting messages."""
    qa = QA(reconcile=False, text_limit=20, backoff=0.001)
    async with Messages(database_url, {"qa": qa}) as messages:
        await messages.send("qa:ann", "long enough to need several parts", tags=["a", "b"])
        await messages.edit(await messages.send("qa:ann", "hi", relation=Reply(inbound="question")), "hello")
        qa.platform.fail(Failure("permission", "blocked", not_posted=True))
        await messages.send("qa:bob", "fails", key="fails")
        qa.platform.lose_answer()
        await messages.send("qa:cy", "held")
        for key in ("later", "never"):
            await messages.enqueue("qa:ann", key, key=key, send_at=timedelta(days=1))
        await messages.state.cancel("never")
        await messages.until_idle()
    await messages.enqueue("qa:ann", "waiting")
    return messages


@pytest.mark.parametrize("damage_kind", DAMAGE)
async def test_damaged_projections_are_rebuilt_to_the_same_content(messages_with_history, database_url, damage_kind):
    before = read_projection_rows(database_url)
    assert all(before[f"sendledger_{name}"] for name in ("jobs", "history", "receipt_index", "tags"))
    damage_projections(database_url, damage_kind)
    await messages_with_history.state.rebuild()
    assert read_projection_rows(database_url) == before


async def test_a_missing_table_is_rebuilt_on_opening(messages_with_history, database_url):
    before = read_projection_rows(database_url)
    damage_projections(database_url, "dropped")
    open_store(database_url)
    assert read_projection_rows(database_url) == before


async def test_interrupted_rebuild_changes_nothing_and_the_next_drops_its_tables(messages_with_history, database_url):
    database, before = open_store(database_url).database, read_projection_rows(database_url)
    tables = database.read(database.backend.list_tables)
    with pytest.raises(ZeroDivisionError):
        await messages_with_history.state.rebuild(lambda done, total: 1 / 0)
    assert read_projection_rows(database_url) == before
    await messages_with_history.state.rebuild()
    assert database.read(database.backend.list_tables) == tables


async def test_rebuild_applies_several_pages_of_concurrent_writes(messages_with_history, database_url):
    store, numbers = open_store(database_url), range(rebuild.PAGE_STREAMS * 5)
    changesets, live = [create_changeset(f" behind the cursor {number}") for number in numbers], []

    def write_concurrently(done, total):
        store.append(changesets)
        live.append(read_projection_rows(database_url))

    await messages_with_history.state.rebuild(write_concurrently)
    assert read_projection_rows(database_url) == live[-1]


def test_incremental_projection_equals_rebuild(database_url):
    store, ids = open_store(database_url), count()

    class PersistentMachine(OutboundMachine):
        def record(self, changeset):
            if changeset.before is None:
                changeset = Changeset.create_stream(f"m{next(ids)}", changeset.events[0])
            assert not store.append([changeset]).rejections
            super().record(changeset)

    base_settings = settings(
        max_examples=60, stateful_step_count=25, derandomize=True, deadline=None, phases=[Phase.generate]
    )
    run_state_machine_as_test(
        PersistentMachine, settings=settings(base_settings, suppress_health_check=list(HealthCheck))
    )
    before = read_projection_rows(database_url)
    assert store.rebuild() == next(ids)
    assert read_projection_rows(database_url) == before


@pytest.mark.parametrize("damage_kind", DAMAGE)
async def test_rebuild_during_sending_preserves_count_and_order(database_url, damage_kind):
    qa, chats, texts = QA(reconcile=False, latency=0.005), "abcde", [str(number) for number in range(60)]
    async with Messages(database_url, {"qa": qa}) as messages:
        drafts = [messages.draft(f"qa:{chat}", text) for text in texts for chat in chats]
        await messages.enqueue_many(drafts[:200])
        await wait_until(lambda: len(qa.platform.calls) > 20)
        damage_projections(database_url, damage_kind)
        await asyncio.sleep(0.02)
        await Messages(database_url).state.rebuild()
        assert len(qa.platform.calls) < 300
        await asyncio.gather(messages.enqueue_many(drafts[200:]), messages.state.rebuild())
        await messages.until_idle()
        assert await messages.state.counts() == {"sent": 300}
    assert {chat: qa.platform.texts(chat) for chat in chats} == dict.fromkeys(chats, texts)
    live = read_projection_rows(database_url)
    await messages.state.rebuild()
    assert read_projection_rows(database_url) == live


async def test_outdated_code_cannot_write_after_an_upgrade(database_url):
    async with open_async_store(database_url) as old:
        await old.append(create_changeset("a"))
        database = open_store(database_url, NEWER).database
        before = read_projection_rows(database_url), database.read(database.backend.list_tables)
        registry = WorkerRegistry("old", database.backend.create_liveness_detector())
        for write in (
            lambda: old.append(create_changeset("b")),
            lambda: old.run_with_open_store(old.sync_store.rebuild),
            lambda: old.run_with_open_store(lambda: old.sync_store.reproject(["a"])),
            lambda: old.write(lambda session: registry.claim(session, ["send:qa"], 0)),
        ):
            with pytest.raises(IncompatibleStore):
                await write()
    assert (read_projection_rows(database_url), database.read(database.backend.list_tables)) == before


@pytest.mark.usefixtures("idle_clock")
async def test_outdated_worker_loses_its_lease_to_a_newer_one(database_url, monkeypatch):
    old, new = QA(), QA()
    async with Messages(database_url, {"qa": old}, lease=0.5):
        open_store(database_url, NEWER)
        await wait_until(lambda: run_sql(database_url, "SELECT expires_at FROM sendledger_workers")[0][0] < time.time())
        monkeypatch.setattr("sendledger.messages.engine.READ_MODELS", NEWER)
        async with Messages(database_url, {"qa": new}) as upgraded:
            await upgraded.send("qa:ann", "hi")
    assert (old.platform.texts(), new.platform.texts()) == ([], ["hi"])
