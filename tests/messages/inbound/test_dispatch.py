import asyncio

import pytest

from sendledger import StoreUnavailable
from sendledger.adapters import gateway_failure
from sendledger.adapters.qa import QAPlatform
from sendledger.domain.errors import IllegalMove
from sendledger.replay.inbound import debounce
from tests.messages.inbound.bots import NOTICE, Bot, answer, fail, hang
from tests.support.engines import get_event_types
from tests.support.processes import KILLED, kill_current_process, run_worker
from tests.support.wait import wait_until

pytestmark = pytest.mark.both_databases


def fail_on_text(text, faulty_handler=hang):
    return lambda inbound: (faulty_handler if inbound.text == text else answer)(inbound)


async def test_serial_order_survives_restart_and_blocks_no_other_chat(create_bot):
    platform = QAPlatform()
    async with create_bot(fail_on_text("1"), platform=platform) as before:
        for chat, text in [("ann", "1"), ("ann", "2"), ("ann", "3"), ("bob", "4")]:
            platform.say(chat, text)
        await before.wait_for_posts(1)
    assert sorted(before.received_texts) == ["1", "4"]
    async with create_bot(platform=platform) as after:
        await after.wait_until_finished(4)
    assert platform.texts("ann") == ["re: 1", "re: 2", "re: 3"]


async def test_concurrent_handlers_overlap_and_rerun_after_restart(create_bot):
    platform = QAPlatform()
    async with create_bot(hang, platform=platform, dispatch="concurrent") as before:
        for text in "123":
            platform.say("ann", text)
        await wait_until(lambda: len(before.received_texts) == 3)
    async with create_bot(platform=platform, dispatch="concurrent") as after:
        await after.wait_until_finished(3)
    assert sorted(platform.texts()) == ["re: 1", "re: 2", "re: 3"]


@pytest.mark.usefixtures("idle_clock")
async def test_collect_merges_one_senders_messages(start):
    files = []

    async def handler(inbound):
        files.append([await file.read() for file in inbound.attachments])

    bot = await start(handler, dispatch="collect", collect_window=0.05)
    for text, data in [("look", b"1"), ("", b"2"), ("nice?", b"3")]:
        bot.platform.say("#room", text, sender="ann", album="a", attachments=[bot.platform.upload(data, "p.png")])
    bot.platform.say("#room", "yes", sender="bob")
    assert await bot.wait_for_outcomes(4) == ["handled"] * 4
    assert (bot.received_texts, files) == (["look\nnice?", "yes"], [[b"1", b"2", b"3"], []])


@pytest.mark.usefixtures("idle_clock")
async def test_collected_batch_is_same_on_rerun(create_bot):
    settings = {"platform": (platform := QAPlatform()), "dispatch": "collect", "collect_window": 0.05}
    async with create_bot(hang, **settings) as before:
        platform.say("ann", "1")
        platform.say("ann", "2")
        await wait_until(lambda: before.received_texts)
    platform.say("ann", "3")
    async with create_bot(**settings) as after:
        await after.wait_until_finished(3)
    assert after.received_texts == ["1\n2", "3"]


async def test_newer_message_interrupts_handler(start):
    bot = await start(fail_on_text("old"), dispatch="interrupt")
    bot.platform.say("ann", "old")
    await wait_until(lambda: bot.received_texts)
    bot.platform.say("ann", "new")
    old, _ = await bot.wait_until_finished(2)
    assert (await get_event_types(bot, old.id))[-1] == "interrupted"
    assert bot.platform.texts() == ["re: new"]


async def test_newer_message_interrupts_handler_after_a_database_error(start, monkeypatch):
    async def fail_once_during_handler(*arguments):
        if bot.received_texts and errors:
            raise errors.pop()
        return await find_newer_message_id(*arguments)

    find_newer_message_id, errors = debounce.find_newer_message_id, [StoreUnavailable("connection reset")]
    monkeypatch.setattr(debounce, "find_newer_message_id", fail_once_during_handler)
    bot = await start(fail_on_text("old"), dispatch="interrupt")
    bot.platform.say("ann", "old")
    await wait_until(lambda: not errors)
    bot.platform.say("ann", "new")
    await bot.wait_for_posts(1)
    assert bot.platform.texts() == ["re: new"]


async def test_interrupt_mode_skips_outdated_message_after_restart(create_bot):
    async with create_bot(hang) as before:
        before.platform.say("ann", "old")
        before.platform.say("ann", "new")
        await wait_until(lambda: before.received_texts)
    async with create_bot(platform=before.platform, dispatch="interrupt") as after:
        await after.wait_until_finished(2)
    assert after.received_texts == ["new"]


async def test_other_session_does_not_interrupt(start):
    async def handler(inbound):
        await bot.wait_for_events(2)
        await answer(inbound)

    bot = await start(handler, dispatch="interrupt", session_scope="sender")
    for sender in ("ann", "bob"):
        bot.platform.say("#room", sender, sender=sender)
    await bot.wait_until_finished(2)
    assert bot.platform.texts() == ["re: ann", "re: bob"]


async def cancel_itself(inbound):
    raise asyncio.CancelledError


async def call_exit(inbound):
    raise SystemExit(2)


@pytest.mark.parametrize(
    ("faulty_handler", "error"),
    [(fail, "internal"), (hang, "timed out"), (cancel_itself, "cancelled"), (call_exit, "sys.exit(2)")],
)
@pytest.mark.usefixtures("idle_clock")
async def test_failing_event_becomes_dead_letter_with_one_notice(start, faulty_handler, error):
    bot = await start(fail_on_text("bad", faulty_handler), handler_timeout=0.05 if faulty_handler is hang else 60)
    bot.platform.say("ann", "bad")
    bot.platform.say("ann", "good")
    dead, _ = await bot.wait_until_finished(2)
    assert (dead.status, bot.received_texts[:6]) == ("dead_letter", ["bad"] * 5 + ["good"])
    assert error in dead.error
    assert [(post.text, post.origin) for post in bot.platform.shown()] == [
        (NOTICE, gateway_failure()),
        ("re: good", None),
    ]


async def die_on_poison(database_url, path):
    async def kill(inbound):
        kill_current_process()

    async with Bot(database_url, fail_on_text("poison", kill), path=path, handler_attempts=3) as bot:
        await bot.wait_until_finished(2)


async def test_event_that_kills_process_becomes_dead_letter(database_url, tmp_path):
    platform = QAPlatform(path := tmp_path / "chats.jsonl")
    platform.say("ann", "poison")
    platform.say("ann", "good")
    assert [await run_worker(die_on_poison, database_url, path) for _ in range(4)] == [KILLED] * 3 + [0]
    assert platform.texts() == [NOTICE, "re: good"]


async def test_retried_dead_letter_sends_no_second_notice(start):
    bot = await start(lambda inbound: (fail if inbound.attempt <= 4 else answer)(inbound), handler_attempts=2)
    bot.platform.say("ann", "hi")
    [event] = await bot.wait_until_finished(1)
    for outcome in ("dead_letter", "handled"):
        await bot.state.retry(event.id)
        assert await bot.wait_for_outcomes(1) == [outcome]
    assert bot.platform.texts() == [NOTICE, "re: hi"]
    with pytest.raises(IllegalMove, match="only a dead letter"):
        await bot.state.retry(event.id)


@pytest.mark.usefixtures("idle_clock")
async def test_handler_error_is_redacted(start, caplog):
    async def raise_with_secret(inbound):
        try:
            await (hang(inbound) if inbound.attempt == 1 else asyncio.sleep(0))
        finally:
            raise RuntimeError("token hush-hush")

    bot = await start(raise_with_secret, secrets=["hush-hush"], handler_attempts=2, handler_timeout=0.05)
    bot.platform.say("ann", "hi")
    [event] = await bot.wait_until_finished(1)
    assert caplog.text.count("its handler raised") == 2
    assert "hush-hush" not in caplog.text + repr(await bot.state.history(event.id))


async def test_shutdown_hands_over_without_counting_failure(create_bot):
    platform = QAPlatform()
    platform.say("ann", "hi")
    for _ in range(2):
        async with create_bot(hang, platform=platform, handler_attempts=1) as bot:
            await wait_until(lambda: bot.received_texts)
    async with create_bot(platform=platform, handler_attempts=1) as bot:
        [event] = await bot.wait_until_finished(1)
    assert (event.attempts, event.counted_failures, platform.texts()) == (3, 0, ["re: hi"])


async def test_handler_can_reply_within_grace_period(create_bot):
    async def reply_slowly(inbound):
        await asyncio.sleep(0.1)
        await answer(inbound)

    async with create_bot(reply_slowly, grace=30) as bot:
        bot.platform.say("ann", "hi")
        await wait_until(lambda: bot.received_texts)
    assert ([event.status for event in await bot.list_events()], bot.platform.texts()) == (["handled"], ["re: hi"])
