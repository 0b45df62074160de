"""Searches SQLite's files and a PostgreSQL dump for what `erase` and `prune` must remove."""

import asyncio
import json

import pytest

from sendledger import Failure, InvalidInput, Messages
from sendledger.adapters import Incoming, PlatformError
from sendledger.domain.capabilities import Rate
from sendledger.domain.target import Target
from sendledger.store.maintenance import rebuild
from tests.messages.inbound.bots import Bot
from tests.store.helpers import run_sql
from tests.support.engines import NO_RECONCILE, BlockingAdapter, Clock, create_qa, create_rejection
from tests.support.wait import wait_until

pytestmark = pytest.mark.both_databases

CHAT_ID, NEW_CHAT_ID, TEXT = "5550001234", "5550009876", "PRIVATETEXT"
ADDRESS = f"qa:{CHAT_ID}"
ECHO = Failure("transient", f"cannot store {TEXT} for {CHAT_ID}", not_posted=True, outage=True)


@pytest.fixture
def find_residue(read_stored_bytes):
    def find_markers():
        data = read_stored_bytes()
        return [secret for secret in (CHAT_ID, NEW_CHAT_ID, TEXT) if secret.encode() in data]

    return find_markers


async def test_erase_clears_pauses_and_rate_limiter_state_under_a_running_worker(database_url, find_residue):
    channel = create_qa(rate_limit=True)
    channel.get_chat_rates = lambda target: [Rate(10, 3600, burst=10)]
    async with Messages(database_url, {"qa": channel}) as messages:
        channel.platform.fail(ECHO)
        channel.platform.fail(ECHO, method="probe")
        assert (await messages.send(ADDRESS, TEXT)).status == "sent"
        assert find_residue() == [CHAT_ID, TEXT]
        await messages.state.erase(ADDRESS)
        assert find_residue() == []
        assert (await messages.send("qa:bob", "later")).status == "sent"
    assert find_residue() == []
    assert (await messages.state.verify()).ok


async def test_call_that_fails_after_erase_stores_no_text(database_url, find_residue):
    channel = BlockingAdapter(TEXT)
    async with Messages(database_url, {"qa": channel}) as messages:
        await messages.enqueue(ADDRESS, TEXT)
        await channel.blocked.wait()
        await messages.state.erase(ADDRESS)
        channel.platform.fail(ECHO)
        channel.platform.fail(ECHO, method="probe")
        channel.proceed.set()
        await wait_until(
            lambda: run_sql(database_url, "SELECT 1 FROM sendledger_events WHERE topic = 'channel.paused'")
        )
    assert find_residue() == []


async def test_erase_clears_format_1_leases_and_rebuild_tables(database_url, find_residue):
    messages = Messages(database_url, {"qa": create_qa()})
    await messages.run(until_idle=True)
    note = json.dumps({"at": 0, "booked": {"": [5], CHAT_ID: [1]}, "cooldowns": {CHAT_ID: 9}})
    run_sql(database_url, f"UPDATE sendledger_leases SET handover = '{note}'")
    run_sql(database_url, f"""INSERT INTO sendledger_leases VALUES ('listen:qa', NULL, 1, '{{"problem": "{TEXT}"}}')""")
    run_sql(database_url, f"CREATE TABLE sendledger_history__0a1b AS SELECT '{NEW_CHAT_ID}' AS conversation")
    assert find_residue() == [CHAT_ID, NEW_CHAT_ID, TEXT]
    await messages.state.erase(ADDRESS)
    assert find_residue() == []


@pytest.mark.parametrize("erased_id", [CHAT_ID, NEW_CHAT_ID])
async def test_erase_covers_both_ids_of_a_moved_chat(database_url, find_residue, erased_id):
    async with Messages(database_url, {"qa": (channel := create_qa())}) as messages:
        channel.platform.fail(create_rejection("not_found", new_target=Target("direct", NEW_CHAT_ID)))
        for address in (ADDRESS, f"qa:{NEW_CHAT_ID}"):
            await messages.send(address, TEXT)
        await messages.send("qa:bob", "unrelated")
    operator = Messages(database_url)  # Stays open, since closing deletes the files that `find_residue` lists.
    assert await operator.state.erase(f"qa:{erased_id}") == 2
    assert find_residue() == []


async def test_erase_covers_events_that_name_the_chat_only_in_their_raw_payload(database_url, find_residue):
    payloads = [
        {"event": {"subtype": "message_changed", "channel": CHAT_ID, "message": {"text": TEXT}}},
        {"business_message": {"chat": {"id": int(CHAT_ID)}, "text": TEXT}},
        {"event": {"channel": "another", "text": "unrelated"}},
    ]
    async with Bot(database_url) as bot:
        for index, raw in enumerate(payloads):
            await bot.receive("qa", Incoming(str(index), raw=raw))
        assert await bot.state.erase(ADDRESS, dry_run=True) == await bot.state.erase(ADDRESS) == 2
    assert find_residue() == []


async def test_running_listener_does_not_write_back_a_cursor_or_an_error_with_the_chat_id(
    database_url, find_residue, monkeypatch
):
    cursors_at_start, failure_due = [], asyncio.Event()

    async def listen(self, inbox):
        """Keeps its cursor in memory, as the Discord and Matrix receivers do."""
        cursor = json.loads(inbox.cursor() or json.dumps({"sequence": 0, "direct": [CHAT_ID, "bob"]}))
        cursors_at_start.append(cursor["direct"])
        while not failure_due.is_set():
            cursor["sequence"] += 1
            await inbox.deliver([], json.dumps(cursor))
            await asyncio.sleep(0.05)
        raise PlatformError(ECHO)

    async def get_cursor():
        return (await bot.state.channel("qa")).cursor

    monkeypatch.setattr("sendledger.adapters.qa.receiver.QAReceiver.listen", listen)
    async with Bot(database_url) as bot:
        await wait_until(get_cursor)
        await bot.state.erase(ADDRESS)
        await wait_until(lambda: len(cursors_at_start) == 2)
        failure_due.set()
        await wait_until(lambda: len(cursors_at_start) >= 3)
    assert cursors_at_start[:2] == [[CHAT_ID, "bob"], ["bob"]]
    assert (await bot.state.hearing("qa")).problem.startswith("transient")
    assert find_residue() == []


async def test_prune_reports_unresolved_messages_and_removes_them_on_request(database_url, find_residue):
    async def give_up(inbound):
        await inbound.reply(TEXT)
        await inbound.give_up("a bug")

    async with Bot(database_url, give_up, **NO_RECONCILE) as bot:
        bot.platform.fail(ECHO)
        await bot.send(ADDRESS, TEXT)
        bot.platform.fail(create_rejection("permission"))
        await bot.send(ADDRESS, TEXT)
        bot.platform.lose_answer()
        await bot.send(ADDRESS, TEXT)
        bot.platform.say(CHAT_ID, TEXT)
        await bot.wait_until_finished(1)
    cutoff, statuses = Clock(offset_seconds=60).now(), ["failed", "unknown_after_send", "dead_letter"]
    assert (await bot.state.prune(0)).kept == {}
    pruned = await bot.state.prune(cutoff)
    assert (pruned, pruned.kept) == (1, dict.fromkeys(statuses, 1))
    with pytest.raises(InvalidInput, match=r"include .* got \['pending'\]"):
        await bot.state.prune(cutoff, include=["pending"])
    assert (await bot.state.prune(cutoff, include=statuses)).kept == {}
    assert find_residue() == []
    assert (await bot.state.verify()).ok


async def test_interrupted_rebuild_keeps_nothing_that_was_erased_while_it_ran(database_url, find_residue, monkeypatch):
    messages, loop, read_pages = (
        Messages(database_url, {"qa": create_qa()}),
        asyncio.get_running_loop(),
        rebuild.iter_stream_pages,
    )
    await messages.enqueue(ADDRESS, TEXT)

    def erase_between_read_and_copy(database):
        page = next(read_pages(database))
        asyncio.run_coroutine_threadsafe(messages.state.erase(ADDRESS), loop).result()
        yield page
        raise InterruptedError

    monkeypatch.setattr(rebuild, "iter_stream_pages", erase_between_read_and_copy)
    with pytest.raises(InterruptedError):
        await messages.state.rebuild()
    assert find_residue() == []
