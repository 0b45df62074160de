import asyncio
import signal
from collections import Counter
from datetime import timedelta

import pytest

from sendledger import File, InvalidInput, Messages
from sendledger.adapters.qa import QAPlatform
from sendledger.domain.actions import FINAL
from sendledger.replay.queue import dispatcher
from tests.support.engines import IDEMPOTENT, create_qa, create_rejection
from tests.support.processes import KILLED, Worker, kill_current_process, run_worker, signal_worker_when
from tests.support.wait import wait_until

pytestmark = pytest.mark.both_databases

RECIPIENT_COUNT = 2500


def generate_addresses(count):
    return (f"qa:p{number}" for number in range(count))


async def run_broadcast(url, path, die_after=None):
    async with Messages(url, {"qa": create_qa(path, **IDEMPOTENT)}) as messages:
        await messages.broadcast(
            generate_addresses(RECIPIENT_COUNT),
            "news",
            key="k",
            progress=lambda done: done == die_after and kill_current_process(),
        )
        await messages.until_idle()


@pytest.mark.sqlite_only
async def test_broadcast_reaches_everyone_once_across_kills(database_url, tmp_path):
    path, state = tmp_path / "chat.jsonl", Messages(database_url).state
    platform = QAPlatform(path)
    assert await run_worker(run_broadcast, database_url, path, 1000) == KILLED
    progress = await state.broadcast("k")
    assert (progress.total, progress.all_recorded) == (1000, False)
    exit_code, _ = await signal_worker_when(
        Worker(run_broadcast, database_url, path), signal.SIGKILL, when=lambda: len(platform.shown()) > 1100
    )
    assert exit_code == KILLED and (await state.broadcast("k")).counts.get("sent", 0) < RECIPIENT_COUNT
    assert await run_worker(run_broadcast, database_url, path) == 0
    assert Counter(f"qa:{post.chat}" for post in platform.shown()) == Counter(generate_addresses(RECIPIENT_COUNT))
    assert await state.broadcast("k") == ("k", {"sent": RECIPIENT_COUNT}, True, None)


class SteppedAdapter(type(create_qa())):
    """Each send waits for one release of `permits`."""

    def __init__(self):
        super().__init__(concurrency=1)
        self.permits, self.call_count = asyncio.Semaphore(0), 0

    async def send(self, call):
        self.call_count += 1
        await self.permits.acquire()
        return await super().send(call)


@pytest.mark.parametrize(
    ("chat", "options", "expected"),
    [
        ("ann", {}, ["urgent"]),
        ("ann", {"send_at": timedelta(milliseconds=50)}, ["urgent"]),
        ("p15", {}, ["news", "urgent"]),
        ("p90", {}, ["news", "urgent"]),
    ],
    ids=["another chat", "scheduled", "a recipient with a partition", "a recipient without one"],
)
async def test_normal_send_precedes_broadcast_and_keeps_chat_order(
    start, database_url, monkeypatch, chat, options, expected
):
    monkeypatch.setattr(dispatcher, "MAX_BROADCAST_PARTITIONS", 20)
    monkeypatch.setattr(dispatcher, "MAX_PARTITIONS", 30)
    messages = await start(channel := SteppedAdapter())
    await messages.broadcast(generate_addresses(100), "news", key="k")
    await wait_until(lambda: channel.call_count)
    await Messages(database_url, {"qa": create_qa()}).enqueue(f"qa:{chat}", "urgent", **options)
    admission = messages._engine.running._workers["qa"].channel.admission
    for number in range(len(expected)):
        await wait_until(
            lambda: any(waiter.target.id == chat and waiter.priority == FINAL for waiter in admission._waiters)
        )
        channel.permits.release()
        channel.permits.release()
        await wait_until(lambda shown=2 * number + 2: len(channel.platform.shown()) == shown)
    for _ in range(101):
        channel.permits.release()
    await messages.until_idle()
    chats = [post.chat for post in channel.platform.shown()]
    assert channel.platform.texts(chat) == expected
    # While one message of a chat is being recorded as sent, the free slot goes to another chat.
    assert chats[1] == chat and chat not in chats[2 * len(expected) :]
    assert len(chats) == 101


async def test_cancelled_broadcast_sends_and_records_no_more(database_url):
    messages = Messages(database_url, {"qa": (channel := create_qa())})
    await messages.broadcast(generate_addresses(3), "news", key="k")
    await messages.enqueue("qa:p0", "other")
    assert await messages.state.cancel_broadcast("k", by="ann") == ("k", {"cancelled": 3}, True, "ann")
    assert (await messages.broadcast(generate_addresses(9), "news", key="k")).total == 3
    await messages.run(until_idle=True)
    assert channel.platform.texts() == ["other"]


async def test_bulk_retry_sends_only_failed_matches(start):
    messages = await start(channel := create_qa())
    channel.platform.fail(create_rejection("not_found"), times=3)
    await messages.send("qa:ann", "apart")
    await messages.broadcast(
        [*generate_addresses(3), "qa:p0"], "news", key="k", attachments=iter([File(b"x")]), tags=iter("t")
    )
    await messages.until_idle()
    assert (await messages.state.retry_all(tag="t", dry_run=True)).messages == 2
    assert (await messages.state.broadcast("k")).counts == {"failed": 2, "sent": 1}
    retried = await messages.state.retry_all(tag="t", by="ann")
    await messages.until_idle()
    assert sorted((post.chat, post.data) for post in channel.platform.shown()) == [(f"p{n}", b"x") for n in range(3)]
    assert [step.by for step in (await messages.state.timeline(retried.sample[0].id)).steps if step.by] == ["ann"]


@pytest.mark.parametrize("recipients", ["qa:ann", [*generate_addresses(600), "nowhere:1"], ["qa:ann", 7]], ids=range(3))
async def test_invalid_recipients_record_nothing(sqlite_url, recipients):
    messages = Messages(sqlite_url, {"qa": create_qa()})
    with pytest.raises(InvalidInput):
        await messages.broadcast(recipients, "news", key="k")
    assert await messages.state.position() == 0


@pytest.mark.parametrize(("name", "value"), [("by", "a\0"), ("progress", True), ("send_at", timedelta.max)])
async def test_invalid_argument_records_nothing(sqlite_url, name, value):
    messages = Messages(sqlite_url, {"qa": create_qa()})
    with pytest.raises(InvalidInput, match=name):
        await messages.broadcast(["qa:ann"], "news", key="k", **{name: value})
    assert await messages.state.position() == 0


async def test_deleting_scheduled_message_cancels_it(start):
    messages = await start(channel := create_qa())
    later = await messages.enqueue("qa:ann", "later", send_at=timedelta(days=1))
    assert (await messages.delete(later)).status == "suppressed"
    assert ((await messages.state.get(later)).status, channel.platform.calls) == ("cancelled", [])


async def test_cancelling_broadcast_cancels_failed_messages(start):
    messages = await start(channel := create_qa())
    channel.platform.fail(create_rejection("permission"))
    await messages.broadcast({"qa:ann": "wrong price"}, key="k")
    await messages.until_idle()
    assert (await messages.state.cancel_broadcast("k")).counts == {"cancelled": 1}


async def test_address_with_two_texts_is_rejected_before_recording(database_url):
    messages = Messages(database_url, {"qa": create_qa()})
    with pytest.raises(InvalidInput, match="'qa:p0' is there twice"):
        await messages.broadcast([*generate_addresses(600), ("qa:p0", "other")], "news", key="k")
    assert await messages.state.counts() == {}


async def test_bulk_cancel_without_filters_is_rejected(database_url):
    with pytest.raises(InvalidInput, match="everything"):
        await Messages(database_url).state.cancel_all(key=None)


async def test_message_with_the_key_of_a_broadcast_is_not_part_of_it(database_url):
    messages = Messages(database_url, {"qa": create_qa()})
    other = await messages.enqueue("qa:ann", "other", key="broadcast:k")
    assert (await messages.broadcast(generate_addresses(2), "news", key="k")).counts == {"pending": 2}
    assert (await messages.state.cancel_broadcast("k")).counts == {"cancelled": 2}
    assert (await messages.state.get(other)).status == "pending"
