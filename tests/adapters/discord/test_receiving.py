import asyncio
import json
from types import SimpleNamespace

import pytest

from sendledger.adapters import PlatformError
from sendledger.adapters.discord import backfill, gateway
from sendledger.adapters.support import backfill as shared_backfill
from tests.adapters.discord.fake_server import ADA, BOT, DIRECT, ROLE, THREAD
from tests.support.wait import wait_until

IDENTIFY, RESUME = 2, 6


def get_texts(received):
    return [event.body.text for event in received]


async def test_restart_resumes_session_and_replays_missed_events(create_bot, send_as_user, server, received):
    async with create_bot() as messages:
        await send_as_user("before")
        await messages.until_idle()
    server.say("meanwhile")
    async with create_bot():
        await send_as_user("after")
    assert get_texts(received) == ["before", "meanwhile", "after"]
    assert (
        len(server.gateway.list_payloads(IDENTIFY)),
        len(server.gateway.list_payloads(RESUME)),
        server.calls("list_messages"),
    ) == (1, 1, [])


async def test_expired_session_triggers_backfill(create_bot, send_as_user, server, received):
    server.clock_offset = -60
    server.say("before the bot ever ran")
    server.clock_offset = 0
    direct, thread = server.open_channel(type=DIRECT), server.open_channel(type=THREAD, parent_id="1")
    async with create_bot() as messages:
        await send_as_user("!restart")
        await send_as_user("psst", direct)
        await messages.until_idle()
    server.gateway.sessions.clear()
    for channel_id in "1", "2", direct, thread:
        server.say("missed", channel_id)
    server.fail(503, on="list_messages")
    async with create_bot() as messages:
        await send_as_user("after")
        await messages.until_idle()
    missed = {(event.target.id, event.is_group_chat) for event in received if event.body.text == "missed"}
    assert missed == {("1", True), ("2", True), (direct, False), (thread, True)}
    assert [event.body.text for event in received if event.target.id == "1"] == ["!restart", "missed", "after"]
    assert (len(received), len(server.gateway.list_payloads(IDENTIFY))) == (7, 2)


async def test_backfill_is_bounded_and_logs_warning(create_bot, send_as_user, server, received, monkeypatch, caplog):
    monkeypatch.setattr(backfill, "MAX_PAGES", 1)
    async with create_bot() as messages:
        await send_as_user("before")
        await messages.until_idle()
    server.gateway.sessions.clear()
    for number in range(120):
        server.say(str(number))
    async with create_bot(typing=False):
        await send_as_user("after")
    # The page can include the last message, which then displaces the oldest one.
    assert get_texts(received) in [["before", *map(str, range(first, 120)), "after"] for first in (20, 21)]
    assert "only the newest 100" in caplog.text


@pytest.mark.parametrize(
    ("termination", "session_count"), [({"op": 7}, 1), ({"op": 9, "d": True}, 1), (4000, 1), (4009, 2)]
)
async def test_reconnect_loses_no_messages(create_bot, send_as_user, server, received, termination, session_count):
    async with create_bot():
        await send_as_user("before")
        if isinstance(termination, int):
            await server.close_sockets(termination)
        else:
            server.gateway.broadcast(termination)
        server.say("meanwhile")
        await wait_until(lambda: len(received) == 2)
        await send_as_user("after")
    assert (get_texts(received), len(server.gateway.list_payloads(IDENTIFY))) == (
        ["before", "meanwhile", "after"],
        session_count,
    )


async def test_heartbeat_has_sequence_and_missing_ack_triggers_resume(create_bot, send_as_user, server):
    server.gateway.interval = 50
    async with create_bot():
        await send_as_user("hello")
        await wait_until(lambda: any((sequence or 0) >= 2 for sequence in server.gateway.list_payloads(1)))
        resume_count, server.gateway.acks_heartbeats = len(server.gateway.list_payloads(RESUME)), False
        await wait_until(lambda: len(server.gateway.list_payloads(RESUME)) > resume_count)


async def test_disallowed_intent_is_reported_and_not_retried(create_bot, server, caplog):
    server.has_content_intent = False
    async with create_bot() as messages:
        await wait_until(lambda: "Message Content intent is off" in caplog.text)

        async def is_reported_in_health():
            return "Message Content intent is off" in str((await messages.state.get_health())["dc"].problems)

        await wait_until(is_reported_in_health)
        with pytest.raises(PlatformError, match="Message Content intent is off"):
            await messages.channels["dc"].receiver.listen(SimpleNamespace(cursor=lambda: None))
    assert len(server.gateway.list_payloads(IDENTIFY)) == 1


async def test_mention_is_received_without_content_intent(create_bot, send_as_user, server):
    server.has_content_intent = False
    async with create_bot(message_content=False):
        command = await send_as_user("<@101> !Deploy to staging")
    assert (command.kind, command.value, command.arguments) == ("command", "deploy", "to staging")
    assert command.mentioned


async def test_session_start_is_delayed_below_half_of_daily_limit(create_bot, server, monkeypatch):
    delays = []

    async def record_sleep(seconds):
        if seconds:
            delays.append(seconds)
            await asyncio.Event().wait()

    monkeypatch.setattr(gateway, "asyncio", SimpleNamespace(sleep=record_sleep))
    server.gateway.remaining = 400
    async with create_bot():
        assert await wait_until(lambda: delays) == [3600 / (400 - 50)]
    assert (server.calls("serve_gateway"), len(server.calls("get_gateway_bot"))) == ([], 1)


async def test_session_start_fails_at_reserve_until_limit_resets(create_bot, server):
    server.gateway.remaining = 50
    adapter = create_bot().channels["dc"]
    with pytest.raises(PlatformError, match="only 50 new sessions") as raised:
        await adapter.receiver.listen(SimpleNamespace(cursor=lambda: None))
    await adapter.close()
    assert (raised.value.failure.kind, raised.value.failure.retry_after) == ("rate_limit", 3600)
    assert (server.calls("serve_gateway"), len(server.calls("get_gateway_bot"))) == ([], 1)


async def test_interactions_are_acknowledged_and_tokens_not_stored(create_bot, send_as_user, server, received):
    async with create_bot():
        message = await send_as_user("hello")
        server.interact(3, {"custom_id": "yes"}, message={"id": message.platform_id})
        server.interact(2, {"name": "ship", "options": [{"name": "order", "options": [{"name": "id", "value": 42}]}]})
        await wait_until(
            lambda: len(received) == 3 and [request.status for request in server.calls("callback")] == [204, 204]
        )
    actual = [(event.kind, event.value, event.arguments, event.sender.name) for event in received[1:]]
    assert actual == [("action", "yes", "", "Ada"), ("command", "ship", "order 42", "Ada")]
    assert sorted(request.fields["type"] for request in server.calls("callback")) == [5, 6]
    assert "interaction-secret" not in repr(received)


async def test_edits_and_reactions_are_received_and_other_events_ignored(create_bot, send_as_user, server, received):
    async with create_bot():
        id = (await send_as_user("tpyo")).platform_id
        message = server.chats["1"][id]
        server.dispatch("MESSAGE_UPDATE", message | {"pinned": True})
        server.dispatch("MESSAGE_CREATE", {"channel_id": "1", "id": "unreadable"})
        server.say("a thread's name", type=18)
        server.update_message(message, content="typo")
        reaction = {"channel_id": "1", "message_id": id, "user_id": ADA["id"], "emoji": {"name": "👍"}}
        server.dispatch("MESSAGE_REACTION_ADD", reaction)
        await wait_until(lambda: len(received) >= 3)
    assert [(event.kind, event.value or event.body.text) for event in received[1:]] == [
        ("edit", "typo"),
        ("reaction", "👍"),
    ]


async def test_attachment_download_omits_token(create_bot, send_as_user, server):
    async def reply_with_file(inbound):
        await inbound.typing()
        await inbound.reply((await inbound.attachments[0].read()).decode())

    async with create_bot(reply_with_file):
        message = await send_as_user("", attachments=[server.create_attachment("a.png", b"pixels", "image/png")])
    assert (message.body.attachments[0].kind, server.get_texts()) == ("image", ["pixels"])
    assert "Authorization" not in server.calls("download_file")[0].headers
    assert server.calls("typing")[0].status == 204


async def test_forward_has_text_and_attachment_and_is_not_a_command(create_bot, send_as_user, server):
    async def reply_with_file(inbound):
        await inbound.reply((await inbound.attachments[0].read()).decode())

    forwarded = {
        "content": "!deploy <@101>",
        "attachments": [server.create_attachment("a.png", b"pixels", "image/png")],
    }
    async with create_bot(reply_with_file):
        message = await send_as_user(
            "", message_reference={"type": 1, "message_id": "5"}, message_snapshots=[{"message": forwarded}]
        )
    assert (message.kind, message.body.text, message.reply_to, message.mentioned) == (
        "message",
        "[Forwarded]\n!deploy @101",
        None,
        False,
    )
    assert server.get_texts() == ["pixels"]


async def test_backfill_does_not_block_live_events(create_bot, send_as_user, server, received, monkeypatch):
    monkeypatch.setattr(shared_backfill, "ORDERING_TIMEOUT_SECONDS", 0)
    async with create_bot() as messages:
        await send_as_user("before")
        await messages.until_idle()
    server.gateway.sessions.clear()
    server.say("missed", "2")
    server.fail(429, {"message": "You are being rate limited.", "retry_after": 3600}, on="list_messages")
    async with create_bot() as messages:
        await wait_until(lambda: server.calls("list_messages"))
        await send_as_user("live")
        interaction = server.interact(2, {"name": "status"})
        await wait_until(lambda: interaction.original_id and len(received) == 3)
        await messages.until_idle()
    async with create_bot():
        await wait_until(lambda: len(received) == 4)
    assert get_texts(received) == ["before", "live", "/status", "missed"]


async def test_managed_role_counts_as_mention_and_names_are_decoded(create_bot, send_as_user, server, received):
    server.channels["2"]["name"] = "builds"
    async with create_bot(require_mention=True):
        await wait_until(lambda: server.gateway.is_connected(BOT))
        server.say("<@&5> another role")
        message = await send_as_user(f"<@&{ROLE}> see <#2>")
        command = await send_as_user(f"<@&{ROLE}> !watch <#2>")
    assert (message.body.text, command.value, command.arguments) == ("@ledger see #builds", "watch", "#builds")
    assert (len(received), len(server.calls("get_guild_resource"))) == (2, 2)


async def test_attachment_option_can_be_read(create_bot, server):
    async def reply_with_file(inbound):
        await inbound.reply((await inbound.attachments[0].read()).decode())

    file = server.create_attachment("a.txt", b"report", "text/plain")
    options = [{"name": "file", "type": 11, "value": file["id"]}]
    async with create_bot(reply_with_file):
        await wait_until(lambda: server.gateway.is_connected(BOT))
        server.interact(2, {"name": "read", "options": options, "resolved": {"attachments": {file["id"]: file}}})
        await wait_until(lambda: server.get_texts() == ["report"])


async def test_stored_cursor_keys_are_stable(create_engine):
    messages = create_engine()

    @messages.on_message
    async def reply(inbound):
        await inbound.reply("text")

    async def get_cursor():
        return (await messages.state.channel("dc")).cursor

    async with messages:
        cursor = json.loads((await wait_until(get_cursor)).cursor)
    assert cursor.keys() == {"heard_until", "session", "behind", "direct"}
    assert cursor["session"].keys() == {"id", "url", "sequence"}


async def test_repeated_reaction_with_same_sequence_in_new_session_is_received(create_bot, server, received):
    reaction = {"channel_id": "1", "message_id": "7", "user_id": ADA["id"], "emoji": {"name": "👍"}}
    for expected_count in (1, 2):
        server.gateway.sessions.clear()
        async with create_bot() as messages:
            await wait_until(lambda: server.gateway.sessions)
            server.dispatch("MESSAGE_REACTION_ADD", reaction)
            await wait_until(lambda count=expected_count: len(received) == count)
            await messages.until_idle()
    assert received[0].raw == received[1].raw
