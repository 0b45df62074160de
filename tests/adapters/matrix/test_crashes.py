"""Workers are killed while sending, and the rooms' history is checked for duplicates."""

import pytest

from sendledger.adapters.matrix import Matrix
from tests.adapters.matrix.bots import create_engine
from tests.support.engines import Clock
from tests.support.processes import KILLED, CrashAt, run_worker
from tests.support.synapse import SYNAPSE_XDIST_GROUP
from tests.support.wait import wait_until

pytestmark = SYNAPSE_XDIST_GROUP

KILL_COUNT = 10
DAY = 86400


async def run_until_crash(database_url, user, step, offset_seconds=0):
    """Odd steps precede a send, and even steps follow it."""
    crash = CrashAt(step)

    class CrashingMatrix(Matrix):
        async def send(self, call):
            crash.step()
            receipt = await super().send(call)
            crash.step()
            return receipt

    await create_engine(database_url, user, adapter_class=CrashingMatrix, runtime=Clock(offset_seconds)).run(
        until_idle=True
    )


async def enqueue_messages(messages, rooms, count):
    texts = [f"message {number}" for number in range(count)]
    drafts = [messages.draft(f"mx:{room}", text, expire_after=100 * DAY) for text in texts for room in rooms]
    await messages.enqueue_many(drafts)
    return texts


async def test_killed_workers_deliver_once_and_in_order(database_url, ada, bot):
    rooms, messages = [await ada.open_room(bot) for _ in range(3)], create_engine(database_url, bot)
    texts = await enqueue_messages(messages, rooms, 100)
    for run in range(KILL_COUNT):
        assert await run_worker(run_until_crash, database_url, bot, 40 + run) == KILLED
        assert (await messages.state.counts())["sending"]
    assert await run_worker(run_until_crash, database_url, bot, None) == 0

    assert [await ada.texts(room, bot) for room in rooms] == [texts] * 3
    assert await messages.state.counts() == {"sent": 300}


async def test_marker_prevents_duplicates_after_window(database_url, ada, bot, room):
    messages = create_engine(database_url, bot)
    texts = await enqueue_messages(messages, [room], 30)
    # Each run uses a new device, so the server cannot deduplicate by transaction id.
    for run in range(KILL_COUNT):
        assert (
            await run_worker(run_until_crash, database_url, await bot.on_new_device(), 3 + run % 2, 2 * DAY * run)
            == KILLED
        )
    assert await run_worker(run_until_crash, database_url, await bot.on_new_device(), None, 2 * DAY * KILL_COUNT) == 0

    assert await ada.texts(room, bot) == texts
    assert await messages.state.counts() == {"sent": 30}
    histories = [await messages.state.history(summary.id) for summary in await messages.state.list(limit=30)]
    event_types = [type(entry.event).__name__ for history in histories for entry in history]
    assert (event_types.count("Found"), event_types.count("ProvedNotSent"), event_types.count("RepeatAllowed")) == (
        5,
        5,
        0,
    )


@pytest.mark.parametrize("step", [1, 2], ids=["killed before posting", "killed after posting"])
async def test_other_device_reconciles_inside_window(database_url, ada, bot, room, step):
    messages = create_engine(database_url, await bot.on_new_device(), timeout=2)
    texts = await enqueue_messages(messages, [room], 1)
    assert await run_worker(run_until_crash, database_url, bot, step) == KILLED
    async with messages:
        await messages.until_idle()
    assert (await ada.texts(room, bot), await messages.state.counts()) == (texts, {"sent": 1})


@pytest.mark.parametrize("same_device", [True, False], ids=["found by its device", "held by another"])
async def test_redacted_message_with_unknown_outcome_is_not_resent(database_url, ada, bot, room, same_device):
    messages = create_engine(database_url, bot if same_device else await bot.on_new_device(), runtime=Clock(2 * DAY))
    await enqueue_messages(messages, [room], 1)
    assert await run_worker(run_until_crash, database_url, bot, 2) == KILLED
    await ada.redact(room, *await ada.shown(room, bot))
    async with messages:
        await messages.until_idle()
    assert len(await ada.history(room, bot)) == 1
    assert await messages.state.counts() == {"sent" if same_device else "unknown_after_send": 1}


async def stream_until_crash(database_url, user, room):
    crash = CrashAt(1)

    class CrashingMatrix(Matrix):
        async def send(self, call):
            await super().send(call)
            crash.step()

    async with (
        create_engine(database_url, user, adapter_class=CrashingMatrix) as messages,
        messages.live(f"mx:{room}") as live,
    ):
        await live.append("Half an answ")
        await wait_until(lambda: False)


async def test_preview_with_lost_receipt_is_cleaned_up(database_url, ada, bot, room):
    assert await run_worker(stream_until_crash, database_url, bot, room) == KILLED
    assert await ada.texts(room, bot) == ["Half an answ"]

    async def is_cleaned_up():
        return "Half an answ" not in await ada.texts(room, bot)

    async with create_engine(database_url, bot, runtime=Clock(60)):
        await wait_until(is_cleaned_up)
    assert await ada.texts(room, bot) in ([], ["Half an answ\n(interrupted)"])
