import pytest

from sendledger.adapters import Body, Incoming, Sender, Target
from sendledger.adapters.qa import QAPlatform
from sendledger.domain.errors import InvalidMessage
from sendledger.domain.outbound.delivery_reports import Report
from tests.messages.inbound.bots import ignore
from tests.support.wait import wait_until

pytestmark = pytest.mark.both_databases

ROOM = {"chat": "#room", "text": "hello", "sender": "ann"}
FROM_BOT = ROOM | {"sender": "other", "bot": True}


@pytest.mark.parametrize(
    ("settings", "event_fields", "outcome"),
    [
        ({}, ROOM, "handled"),
        ({"allow_bots": True}, ROOM | {"sender": "bot"}, "own_message"),
        ({}, ROOM | {"text": "/start@other"}, "preflight"),
        ({}, ROOM | {"kind": "hologram"}, "unsupported"),
        ({}, ROOM | {"kind": "reaction"}, "no_handler"),
        ({"allow_users": ["bob"]}, ROOM, "not_allowed"),
        ({"allow_users": []}, ROOM, "not_allowed"),
        ({"allow_users": [7]}, ROOM | {"sender": "7"}, "handled"),
        ({"allow_chats": ["#other"]}, ROOM, "not_allowed"),
        ({"allow_chats": ["#room"]}, ROOM | {"chat": "#room/topic"}, "handled"),
        ({"allow_chats": ["#room"], "allow_users": ["bob"]}, ROOM, "not_allowed"),
        ({}, FROM_BOT | {"text": "@bot hello"}, "bot"),
        ({"allow_bots": True}, FROM_BOT, "handled"),
        ({"allow_bots": "mentions"}, FROM_BOT, "bot"),
        ({"allow_bots": "mentions"}, FROM_BOT | {"text": "@bot hello"}, "handled"),
        ({"allow_bots": True, "allow_users": ["ann"]}, FROM_BOT, "not_allowed"),
        ({"require_mention": True}, ROOM, "not_mentioned"),
        ({"require_mention": True}, ROOM | {"text": "@bottle"}, "not_mentioned"),
        ({"require_mention": True}, ROOM | {"text": "hi @bot"}, "handled"),
        ({"require_mention": True}, ROOM | {"text": "/help"}, "handled"),
        ({"require_mention": True}, ROOM | {"chat": "ann"}, "handled"),
    ],
)
async def test_event_is_handled_or_dropped_with_reason(start, settings, event_fields, outcome):
    bot = await start(ack="after_dispatch", **settings)
    update = bot.platform.say(**event_fields)
    assert await bot.wait_for_outcomes(1) == [outcome]
    assert len(bot.received_texts) == len(bot.platform.shown()) == (outcome == "handled")
    await wait_until(lambda: bot.platform.is_confirmed(update))


@pytest.mark.parametrize("has_author", [True, False])
async def test_reply_to_own_message_counts_as_mention(start, monkeypatch, has_author):
    bot = await start(require_mention=True)
    if not has_author:
        monkeypatch.setattr(bot.platform, "get_author", lambda id: None)
    sent = await bot.send("qa:#room", "anyone?")
    first = bot.platform.say("#room", "me", reply_to=sent.receipt.primary_id)
    bot.platform.say("#room", "not you again", reply_to=first.message)
    assert await bot.wait_for_outcomes(2) == ["handled", "not_mentioned"]


@pytest.mark.parametrize(
    ("scope", "sessions"),
    [
        ("conversation", ["qa:#room", "qa:#room", "qa:#room/topic", "qa:ann"]),
        ("sender", ["qa:#room:ann", "qa:#room:bob", "qa:#room/topic:ann", "qa:ann"]),
    ],
)
async def test_session_scope_selects_session_key(start, scope, sessions):
    bot = await start(ignore, session_scope=scope)
    for chat, sender in [("#room", "ann"), ("#room", "bob"), ("#room/topic", "ann"), ("ann", "ann")]:
        bot.platform.say(chat, "hi", sender=sender)
    assert [event.envelope.session for event in await bot.wait_until_finished(4)] == sessions


@pytest.mark.parametrize("is_async", [False, True])
async def test_route_hook_sets_session_and_its_failure_loses_nothing(create_bot, is_async):
    def route(arrival):
        return {"ann": "customer-1", "bob": None}[arrival.conversation]

    async def route_async(arrival):
        return route(arrival)

    bot = create_bot()
    bot.route(route_async if is_async else route)
    async with bot:
        for chat in ("ann", "bob", "eve"):
            bot.platform.say(chat, "hi")
        assert [event.envelope.session for event in await bot.wait_until_finished(3)] == [
            "customer-1",
            "qa:bob",
            "qa:eve",
        ]
    assert sorted(post.chat for post in bot.platform.shown()) == ["ann", "bob", "eve"]


async def test_deduplication_uses_identity_not_position(start):
    bot = await start()
    first = bot.platform.say("ann", "first", id="9")
    bot.platform.redeliver(first)
    bot.platform.say("ann", "lower id", id="1")
    await bot.receive("qa", first.raw | {"chat": "bob", "text": "same id, other chat"})
    await bot.wait_until_finished(3)
    assert sorted(bot.received_texts) == ["first", "lower id", "same id, other chat"]


async def test_restart_skips_redelivery_and_handles_new_events(create_bot):
    platform = QAPlatform()
    async with create_bot(platform=platform) as before:
        restart = platform.say("ann", "/restart")
        await before.wait_until_finished(1)
    platform.redeliver(restart)
    platform.say("ann", "while you were away")
    async with create_bot(platform=platform) as after:
        await after.wait_until_finished(2)
    assert (before.received_texts, after.received_texts) == (["/restart"], ["while you were away"])


async def test_two_accounts_both_handle_group_message(start):
    one = await start(ignore, account="one")
    two = await start(ignore, account="two", name="second", platform=one.platform)
    one.platform.say("#room", "hello")
    assert await one.wait_for_outcomes(1) == await two.wait_for_outcomes(1) == ["handled"]


async def test_new_account_on_same_channel_has_own_cursor(create_bot):
    async with create_bot(account="old") as old:
        update = old.platform.say("ann", "to the old bot")
        await wait_until(lambda: old.platform.is_confirmed(update, "old"))
        await old.wait_until_finished(1)
    async with create_bot(account="new") as new:
        new.platform.say("ann", "to the new bot")
        await new.wait_until_finished(2)
    assert new.received_texts == ["to the new bot"]


async def test_unstorable_event_is_dropped_and_malformed_one_rejected(start):
    bot = await start()
    await bot.receive("qa", Incoming("1", "message", Target("direct", "ann"), Sender("ann"), Body("\ud800")))
    with pytest.raises(InvalidMessage, match="invalid event"):
        await bot.receive("qa", {"text": "no chat"})
    bot.platform.say("ann", "next")
    assert await bot.wait_for_outcomes(2) == ["unsupported", "handled"]


@pytest.mark.parametrize(
    "fields",
    [
        {"target": Target("group", "\ud800")},
        {"reply_to": "\ud800"},
        {"sender": Sender("other", is_bot=True), "platform_id": "\ud800"},
        {"kind": "other", "report": Report("delivered", platform_id="\ud800")},
    ],
)
async def test_event_with_an_unencodable_id_is_dropped_once(start, fields):
    bot = await start(require_mention=True)
    event = Incoming("1", **{"kind": "message", "target": Target("group", "#room"), "sender": Sender("ann")} | fields)
    for _ in range(2):
        await bot.receive("qa", event)
    assert await bot.wait_for_outcomes(1) == ["unsupported"]
