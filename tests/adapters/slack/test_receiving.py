"""Receiving from Slack: signatures, retries, acks, backfill, commands and block actions."""

import asyncio
import json

import pytest

from sendledger import Messages
from sendledger.adapters import Attachment, PlatformError, gateway_failure
from sendledger.adapters.slack import Slack
from sendledger.adapters.slack.events import translate
from sendledger.adapters.slack.payloads import Identity
from tests.adapters.slack.fake_server import (
    APP_TOKEN,
    CHANNEL_ID,
    DIRECT,
    PEER_TOKEN,
    SECRET,
    TOKEN,
    USER_ID,
    list_buttons,
    sign_request,
)
from tests.support.wait import wait_until
from tests.support.webhook_client import push

BOT = Identity("UBOT", "BBOT")


def create_bot(create_engine, received, **settings):
    messages = create_engine(**settings or {"app_token": APP_TOKEN})

    async def record_event(inbound):
        received.append(inbound.event)

    messages.on_message(record_event)
    messages.on_command(record_event)
    return messages


def translate_event(**fields):
    message = {"type": "message", "channel": CHANNEL_ID, "user": USER_ID, "ts": "5.000001"}
    return translate({"event_id": "Ev1", "event": message | fields}, BOT)


async def test_url_verification_succeeds_and_stale_signature_is_rejected(create_engine):
    handshake = {"type": "url_verification", "challenge": "abc"}
    async with create_bot(create_engine, [], signing_secret=SECRET) as messages:
        assert await push(messages, sign_request(handshake), "slack") == (200, b"abc")
        assert (await push(messages, sign_request(handshake, age=310), "slack"))[0] == 401


async def test_slow_handler_replies_once_despite_redelivery(create_engine, server):
    messages, proceed = create_engine(signing_secret=SECRET), asyncio.Event()

    @messages.on_message
    async def reply(inbound):
        await proceed.wait()
        await inbound.reply("done")

    async with messages:
        payload = await server.say(CHANNEL_ID, "<@UBOT> go")
        mention = server.build_event(CHANNEL_ID, payload["event"] | {"type": "app_mention"})
        # The original delivery was lost in a restart, so every request has a retry header.
        for number, delivery in enumerate([payload, payload, mention], 1):
            assert await push(messages, sign_request(delivery, **{"x-slack-retry-num": str(number)}), "slack") == (
                200,
                b"",
            )
        proceed.set()
        await messages.until_idle()
    assert [(message["text"], message["thread_ts"]) for message in server.shown(CHANNEL_ID)] == [
        ("done", payload["event"]["ts"])
    ]


async def test_delayed_ack_does_not_block_other_chats(create_engine, server):
    messages, proceed = create_engine(app_token=APP_TOKEN, ack="after_dispatch"), asyncio.Event()

    @messages.on_message
    async def work(inbound):
        if inbound.text == "slow":
            await proceed.wait()

    async with messages:
        await wait_until(lambda: server.sockets)
        await server.say(CHANNEL_ID, "slow")
        await server.say(DIRECT, "quick")
        await wait_until(lambda: server.acks)
        assert server.acks == ["envelope4"]
        proceed.set()
        await wait_until(lambda: server.acks == ["envelope4", "envelope2"])


async def test_backfill_delivers_missed_messages_once(create_engine, server):
    received = []
    old = (await server.say(CHANNEL_ID, "before the first start"))["event"]["ts"]
    async with create_bot(create_engine, received) as messages:
        await wait_until(lambda: server.sockets)
        await server.say(DIRECT, "live")
        await wait_until(lambda: received)
        await messages.until_idle()
    missed = [f"missed {number}" for number in range(20)]
    for text in missed:
        await server.say(DIRECT, text)
    await server.say(CHANNEL_ID, "in a thread", thread_ts=old)
    server.fail(429, {}, headers={"Retry-After": "0"}, on="conversations.history")
    async with create_bot(create_engine, received) as messages:
        await wait_until(lambda: len(received) >= 22)
        await messages.until_idle()
    assert [event.body.text for event in received if event.target.id == DIRECT] == ["live", *missed]
    assert [(event.body.text, event.target.thread) for event in received if event.target.id == CHANNEL_ID] == [
        ("in a thread", old)
    ]


async def test_disconnect_frame_reconnects_without_backfill_scopes(create_engine, server):
    received = []
    server.scopes.discard("channels:read")
    async with create_bot(create_engine, received):
        (first,) = await wait_until(lambda: server.sockets)
        await first.send_json({"type": "disconnect", "reason": "refresh_requested"})
        await wait_until(lambda: server.sockets and first not in server.sockets)
        await server.say(DIRECT, "still there")
        await wait_until(lambda: received)


async def test_rejected_app_token_is_logged(create_engine, caplog):
    async with create_bot(create_engine, [], app_token="xapp-wrong"):
        await wait_until(lambda: "not receiving: auth: invalid_auth" in caplog.text)


async def test_two_bots_both_handle_channel_message(server, database_url):
    channels = {
        name: Slack(token, server.url, app_token=APP_TOKEN) for name, token in [("a", TOKEN), ("b", PEER_TOKEN)]
    }
    messages = Messages(database_url, channels)

    @messages.on_message
    async def reply(inbound):
        await inbound.reply("here")

    async with messages:
        await wait_until(lambda: len(server.sockets) == 2)
        await server.say(CHANNEL_ID, "anyone?")
        await wait_until(lambda: len(server.shown(CHANNEL_ID)) == 2)
    assert {message["bot_id"] for message in server.shown(CHANNEL_ID)} == {"BBOT", "BPEER"}


async def test_slash_command_omits_credentials(create_engine, server):
    received = []
    async with create_bot(create_engine, received, signing_secret=SECRET) as messages:
        await push(messages, sign_request(await server.run_command(CHANNEL_ID, "/Deploy", "a &amp; b")), "slack")
        (command,) = await wait_until(lambda: received)
    assert (command.kind, command.value, command.arguments) == ("command", "deploy", "a & b")
    assert not {"token", "response_url"} & command.raw.keys()


async def test_button_click_resolves_question_in_thread(create_engine, server):
    messages = create_engine(app_token=APP_TOKEN)

    @messages.on_message
    async def confirm(inbound):
        await inbound.reply(f"approved: {await inbound.ask('Sure?')}")

    async with messages:
        await wait_until(lambda: server.sockets)
        await server.say(CHANNEL_ID, "deploy")
        (question,) = await wait_until(lambda: server.shown(CHANNEL_ID))
        await server.press(CHANNEL_ID, question["ts"], list_buttons(question)[0]["text"]["text"])
        await wait_until(lambda: server.shown(CHANNEL_ID)[-1]["text"] == "approved: True")


async def test_download_sends_token_only_to_slack(server):
    server.files["F1"] = {"content": b"bytes"}
    (file,) = translate_event(
        files=[{"id": "F1", "mimetype": "image/png", "url_private": f"{server.url}/file/F1"}]
    ).body.attachments
    slack = Slack(TOKEN, server.url, signing_secret=SECRET)
    assert (file.kind, await slack.receiver.download(file)) == ("image", b"bytes")
    async with type(server)() as other:
        with pytest.raises(PlatformError, match="not a Slack host"):
            await slack.receiver.download(Attachment("file", "a", reference={"url": f"{other.url}/file/F1"}))
    await slack.close()
    assert not other.requests


def test_origin_tag_requires_bot_sender():
    tag = {"source": "gateway", "schema_version": 1, "kind": "gateway_failure", "echo_policy": "drop_bot_room_echo"}
    payload = {"origin": json.dumps(tag | {"code": "missing_api_key"})}
    metadata = {"event_type": "sendledger_message", "event_payload": payload}
    assert translate_event(metadata=metadata).origin is None
    assert translate_event(metadata=metadata, bot_id="BPEER").origin == gateway_failure("missing_api_key")


def test_event_kinds_are_translated():
    edited = {"ts": "4.000001", "user": USER_ID, "text": "new", "edited": {"ts": "5.000000"}}
    edit = translate_event(subtype="message_changed", message=edited, previous_message={"text": "old"})
    assert (edit.kind, edit.platform_id, edit.body.text) == ("edit", "4.000001", "new")
    assert translate_event(subtype="message_changed", message=edited, previous_message={"text": "new"}).kind == "other"
    assert translate_event(subtype="channel_join").kind == "other"
    reaction = translate_event(type="reaction_added", reaction="tada", item={"channel": CHANNEL_ID, "ts": "4.000001"})
    assert (reaction.kind, reaction.value, reaction.platform_id) == ("reaction", "tada", "4.000001")
    assert reaction.body.text == "🎉"
    command = translate_event(text="<@UBOT> !status now")
    assert (command.kind, command.value, command.arguments, command.mentioned) == ("command", "status", "now", True)


@pytest.mark.parametrize("code", ["channel_is_limited_access", "method_not_supported_for_channel_type"])
async def test_backfill_skips_channel_on_permission_error(create_engine, server, code):
    received = []
    server.fail_with_code(code, on="conversations.history", times=10_000)
    async with create_bot(create_engine, received):
        await wait_until(lambda: server.sockets)
        await server.say(DIRECT, "hello")
        await wait_until(lambda: received)


async def test_modal_submission_belongs_to_the_direct_chat(create_engine, server):
    messages = create_engine(app_token=APP_TOKEN)

    @messages.on_action
    async def confirm(inbound):
        await inbound.reply(inbound.event.target.id)

    async with messages:
        await wait_until(lambda: server.sockets)
        await server.emit({"type": "view_submission", "user": {"id": USER_ID}, "view": {"callback_id": "report"}})
        (reply,) = await wait_until(lambda: server.shown(DIRECT))
    assert reply["text"] == DIRECT
