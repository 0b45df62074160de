"""The `retention` setting, and the resets of sessions whose events are removed."""

import asyncio
from datetime import timedelta

import pytest

from sendledger import InvalidConfig, Messages
from sendledger.messages.admin import retention
from sendledger.messages.admin.erasure import Eraser
from sendledger.messages.injection import MessagesWithRuntime
from tests.messages.admin.test_residue import TEXT
from tests.messages.inbound.bots import Bot, answer
from tests.store.helpers import run_sql
from tests.support.engines import Clock, create_qa, create_rejection
from tests.support.wait import wait_until

DAY = 86400


@pytest.fixture(autouse=True)
def shorten_interval(monkeypatch):
    monkeypatch.setattr(retention, "INTERVAL_SECONDS", 0.02)


@pytest.fixture
def considered_ids(monkeypatch):
    """The streams that retention has passed to the eraser."""
    ids, prune_related = [], Eraser.prune_related

    def record_and_prune(eraser, batch, policy):
        prune_related(eraser, batch, policy)
        ids.extend(batch)

    monkeypatch.setattr(Eraser, "prune_related", record_and_prune)
    return ids


def create_worker(database_url, offset_seconds):
    return MessagesWithRuntime(database_url, {"qa": create_qa()}, retention="30d", runtime=Clock(offset_seconds))


async def wait_for_counts(messages, **expected):
    async def has_counts():
        return await messages.state.counts() == expected

    await wait_until(has_counts)


@pytest.mark.both_databases
async def test_worker_prunes_each_message_when_it_expires(database_url):
    clock, channel = Clock(), create_qa()
    async with MessagesWithRuntime(
        database_url, {"qa": channel}, retention=timedelta(days=30), runtime=clock
    ) as messages:
        old = await messages.send("qa:ann", "old")
        channel.platform.fail(create_rejection("permission"))
        failed = await messages.send("qa:ann", "failed")
        checkpoint = await messages.state.checkpoint()
        clock.jump(20 * DAY)
        await messages.send("qa:ann", "recent")
        clock.jump(20 * DAY)
        await wait_for_counts(messages, pruned=1, failed=1, sent=1)
        assert (await messages.state.timeline(old)).steps[0].by == "retention"
        await messages.state.cancel(failed)
        await messages.until_idle()
        clock.jump(31 * DAY)
        await wait_for_counts(messages, pruned=3)
        assert (await messages.state.verify(checkpoints=[checkpoint])).ok


@pytest.mark.both_databases
async def test_reply_is_pruned_once_its_dead_letter_is_dismissed(database_url, considered_ids):
    async def give_up(inbound):
        await inbound.reply("sorry")
        await inbound.give_up("a bug")

    async with Bot(database_url, give_up) as bot:
        bot.platform.say("ann", "hi")
        [event] = await bot.wait_until_finished(1)
    async with create_worker(database_url, 40 * DAY) as worker:
        await wait_until(lambda: event.id in considered_ids)
        counts = await worker.state.counts()
        assert "pruned" not in counts
        await worker.state.cancel(event.id)
    async with create_worker(database_url, 80 * DAY) as worker:
        await wait_for_counts(worker, pruned=sum(counts.values()))


@pytest.mark.both_databases
async def test_workers_share_one_cursor_and_never_rescan(database_url, considered_ids, monkeypatch):
    monkeypatch.setattr(retention, "BATCH_EVENTS", 7)
    async with Messages(database_url, {"qa": (channel := create_qa())}) as messages:
        channel.platform.fail(create_rejection("permission"))
        old_ids = {(await messages.send("qa:ann", str(index))).id for index in range(10)}
    async with create_worker(database_url, 40 * DAY) as first, create_worker(database_url, 40 * DAY):
        await wait_for_counts(first, pruned=9, failed=1)
    considered_ids.clear()
    # The tombstones expire too, and are passed once.
    async with create_worker(database_url, 80 * DAY) as worker:
        recent = await worker.send("qa:ann", "recent")
        await wait_until(lambda: len(old_ids.intersection(considered_ids)) == 9)
    considered_ids.clear()
    async with create_worker(database_url, 120 * DAY) as worker:
        await wait_for_counts(worker, pruned=10, failed=1)
    assert {id for id in considered_ids if not id.startswith("channel:")} == {recent.id}


async def test_pruned_text_is_overwritten_without_a_rewrite_of_the_file(sqlite_url, tmp_path):
    async with Messages(sqlite_url, {"qa": create_qa()}) as messages:
        await asyncio.gather(*(messages.send(f"qa:{index}", f"{TEXT} " * 200) for index in range(20)))
    async with create_worker(sqlite_url, 40 * DAY) as worker:
        await wait_for_counts(worker, pruned=20)
    assert run_sql(sqlite_url, "PRAGMA freelist_count")[0][0] > 0
    assert TEXT.encode() not in (tmp_path / "ledger.db").read_bytes()


@pytest.mark.parametrize("value", [90, "90", "6m", "-1d", "90 days", "", timedelta(0), True])
def test_invalid_retention_is_rejected(value):
    with pytest.raises(InvalidConfig, match="retention must be a duration of at least an hour"):
        Messages(retention=value)


async def test_retention_is_read_from_the_configuration_file(tmp_path):
    (path := tmp_path / "sendledger.toml").write_text('retention = "6m"')
    with pytest.raises(InvalidConfig, match=r"sendledger.toml: retention .* got '6m'"):
        Messages.from_config(path)
    url = f"sqlite:///{tmp_path}/sendledger.db"
    async with MessagesWithRuntime(url, {"qa": create_qa()}, runtime=Clock(-40 * DAY)) as messages:
        await messages.send("qa:ann", "old")
    path.write_text('retention = "30d"')
    async with Messages.from_config(path) as worker:
        await wait_for_counts(worker, pruned=1)


@pytest.mark.both_databases
@pytest.mark.parametrize("removal", ["prune", "erase"])
async def test_reset_outlives_its_event_while_it_hides_messages(database_url, removal):
    async def handler(inbound):
        if inbound.text == "broken":
            await inbound.give_up("a bug")
        elif inbound.text == "reset":
            await inbound.reset_session()
        await answer(inbound)

    async def read_texts():
        return [message.body.text for message in await bot.state.transcript("qa:#team")]

    def count_boundaries():
        return len(run_sql(database_url, "SELECT 1 FROM sendledger_history WHERE channel = '' AND session != ''"))

    async with Bot(database_url, handler, runtime=(clock := Clock())) as bot:
        bot.platform.say("#team", "broken", sender="bob")
        bot.platform.say("#team", "reset", sender="ann")
        await bot.wait_until_finished(2)
        clock.jump(DAY)
        bot.platform.say("#team", "new", sender="bob")
        await bot.wait_until_finished(3)
        assert await read_texts() == ["new", "re: new"]
        await (bot.state.prune(clock.now() - DAY / 2) if removal == "prune" else bot.state.erase(sender="qa:ann"))
        assert (await read_texts(), count_boundaries()) == (["new", "re: new"], 1)
        await bot.state.rebuild()
        assert await read_texts() == ["new", "re: new"]
        await bot.state.prune(clock.now() - DAY / 2, include=["dead_letter"])
        assert (await read_texts(), count_boundaries()) == (["new", "re: new"], 0)
        assert (await bot.state.verify()).ok
