"""Receiving from Synapse."""

import asyncio

from sendledger.adapters import gateway_failure
from sendledger.adapters.matrix import api, receiver
from tests.adapters.matrix.bots import Listener, create_engine
from tests.adapters.matrix.proxy import FaultProxy
from tests.support.synapse import SYNAPSE_XDIST_GROUP, User
from tests.support.wait import wait_until

pytestmark = SYNAPSE_XDIST_GROUP


def build_edit(event_id, text):
    return {
        "m.new_content": {"msgtype": "m.text", "body": text},
        "m.relates_to": {"rel_type": "m.replace", "event_id": event_id},
    }


async def test_history_is_skipped_and_gap_is_backfilled(database_url, ada, bot, room, monkeypatch):
    monkeypatch.setattr(receiver, "TIMELINE_LIMIT", 3)
    monkeypatch.setattr(api, "PAGE_SIZE", 4)
    await ada.say(room, "history")
    async with Listener(database_url, bot) as first:
        await ada.say(room, "live")
        assert await first.wait_for_text("live") == ["live"]
    missed = [f"missed {number}" for number in range(14)]
    for text in missed:
        await ada.say(room, text)
    # A display name change is also a member event, but not a join.
    renamed = {"membership": "join", "displayname": "Renamed"}
    await bot.call("PUT", "rooms", room, "state", "m.room.member", bot.id, body=renamed)
    async with Listener(database_url, bot) as second:
        assert await second.wait_for_text(missed[-1]) == missed


async def test_gap_is_filled_although_every_second_page_is_rate_limited(database_url, ada, bot, room, monkeypatch):
    monkeypatch.setattr(receiver, "TIMELINE_LIMIT", 1)
    monkeypatch.setattr(api, "PAGE_SIZE", 2)
    async with Listener(database_url, bot):
        pass
    missed = [f"missed {number}" for number in range(7)]
    for text in missed:
        await ada.say(room, text)
    async with FaultProxy(bot.url) as proxy:
        bot.url, proxy.throttles_paging = proxy.url, True
        async with Listener(database_url, bot) as listener:
            assert await listener.wait_for_text(missed[-1]) == missed
    assert proxy.page_tokens[1::2] == proxy.page_tokens[2::2] != []


async def test_poll_is_received(database_url, ada, bot, room):
    question, *answers = ({"org.matrix.msc1767.text": text} for text in ("Lunch?", "Yes", "No"))
    poll_type = "org.matrix.msc3381.poll.start"
    async with Listener(database_url, bot) as listener:
        await ada.post(room, {poll_type: {"question": question, "answers": answers}}, poll_type)
        assert await listener.wait_for_text("[Poll: Lunch?, Yes, No]") == ["[Poll: Lunch?, Yes, No]"]


async def test_new_ledger_ignores_cached_initial_sync(tmp_path, ada, bot, room):
    for name in "one", "two":
        async with Listener(f"sqlite:///{tmp_path / name}", bot) as listener:
            await ada.say(room, name)
            assert await listener.wait_for_text(name) == [name]


async def test_restart_command_is_not_redelivered(database_url, ada, bot, room):
    # With manual acks, the cursor still precedes the command when the bot stops.
    async with Listener(database_url, bot, ack="manual") as first:
        await ada.say(room, "!Restart now")
        await first.wait_for_text("!Restart now")
    assert [(event.kind, event.value, event.arguments) for event in first.received] == [("command", "restart", "now")]
    await ada.say(room, "meanwhile")
    async with Listener(database_url, bot) as second:
        assert await second.wait_for_text("meanwhile") == ["meanwhile"]


async def test_only_tagged_failure_notice_is_dropped(database_url, tmp_path, synapse, ada, bot):
    other = await User.register(synapse, "other")
    room = await ada.open_room(bot, other)
    other_engine = create_engine(f"sqlite:///{tmp_path / 'other.db'}", other)
    async with Listener(database_url, bot, allow_bots=True) as listener, other_engine:
        tagged = await other_engine.send(f"mx:{room}", "Something went wrong", origin=gateway_failure())
        untagged = await other_engine.send(f"mx:{room}", "Something went wrong")
        await listener.wait_for_text("Something went wrong")
        dropped = [(event.envelope.incoming.event_id, event.dropped) for event in await listener.list_dropped()]
    assert dropped == [(tagged.receipt.primary_id, "failure_echo")]
    assert [(event.event_id, event.from_bot) for event in listener.received] == [(untagged.receipt.primary_id, True)]
    assert await ada.texts(room, other) == ["Something went wrong"] * 2


async def test_edits_reactions_and_mentions_in_group_room(database_url, synapse, ada, bot):
    eve = await User.register(synapse, "eve")
    room = await ada.open_room(bot, eve)
    bot_event_id = await bot.say(room, "Question")
    async with Listener(database_url, bot) as listener:
        event_id = await ada.say(room, "helo")
        await eve.say(room, "* forged", build_edit(event_id, "forged"))
        await ada.say(room, "* hello", build_edit(event_id, "hello"))
        await eve.post(
            room, {"m.relates_to": {"rel_type": "m.annotation", "event_id": event_id, "key": "👍"}}, "m.reaction"
        )
        await eve.say(room, "named", {"m.mentions": {"user_ids": [bot.id]}})
        await eve.say(
            room, f"> <{bot.id}> Question\n\nanswer", {"m.relates_to": {"m.in_reply_to": {"event_id": bot_event_id}}}
        )
        await listener.wait_for_text("answer")
        assert [event.envelope.incoming.body.text for event in await listener.list_dropped()] == ["forged"]
    assert [(event.kind, event.value or event.body.text, event.mentioned) for event in listener.received] == [
        ("message", "helo", False),
        ("edit", "hello", False),
        ("reaction", "👍", False),
        ("message", "named", True),
        ("message", "answer", True),
    ]
    assert [event.platform_id for event in listener.received[:3]] == [event_id] * 3
    assert {event.target.kind for event in listener.received} == {"group"}


async def test_only_listed_inviter_is_accepted_from_invitation_on(database_url, synapse, ada, bot):
    eve = await User.register(synapse, "eve")
    rejected_room, accepted_room = await eve.open_room(), await ada.open_room(preset="private_chat")
    async with Listener(database_url, bot):
        await ada.say(accepted_room, "before the invitation")
    await eve.invite(rejected_room, bot)
    await ada.invite(accepted_room, bot)
    await ada.say(accepted_room, "before it joined")
    async with Listener(database_url, bot, accept_invites_from=[ada.id]) as listener:
        await listener.wait_for_text("before it joined")
        await ada.say(accepted_room, "after")
        assert await listener.wait_for_text("after") == ["before it joined", "after"]
    assert (await bot.call("GET", "joined_rooms"))["joined_rooms"] == [accepted_room]
    assert {event.target.kind for event in listener.received} == {"direct"}


async def test_thread_attachment_reply_and_typing(database_url, ada, bot, room):
    root, seen_typing = await ada.say(room, "Topic"), asyncio.Event()

    async def reply_with_file(inbound):
        await seen_typing.wait()
        await inbound.reply((await inbound.attachments[0].read()).decode())

    async def is_typing():
        nonlocal since
        sync = await ada.call("GET", "sync", since=since, timeout=1000)
        since, update = sync["next_batch"], sync.get("rooms", {}).get("join", {}).get(room, {})
        return any(
            bot.id in event["content"].get("user_ids", ()) for event in update.get("ephemeral", {}).get("events", ())
        )

    since = (await ada.call("GET", "sync"))["next_batch"]
    file = {"msgtype": "m.file", "filename": "a.txt", "url": await ada.upload(b"contents")}
    async with Listener(database_url, bot, reply_with_file, typing=True) as listener:
        await ada.say(room, "caption", file | {"m.relates_to": {"rel_type": "m.thread", "event_id": root}})
        await wait_until(is_typing)
        seen_typing.set()
        await listener.wait_for_text("caption")
    (reply,) = (await ada.shown(room, bot)).values()
    assert (reply["body"], reply["m.relates_to"]["event_id"]) == ("contents", root)
