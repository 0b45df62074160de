"""Receiving from Google Chat: threads, token verification and add-ons."""

import json
from base64 import b64encode

import pytest

from tests.adapters.google_chat.fake_server import ADA, CHAT, ENDPOINT, SPACE

PUSH_ACCOUNT = "push@project.iam.gserviceaccount.com"
ADD_ON = "service-42@gcp-sa-gsuiteaddons.iam.gserviceaccount.com"


@pytest.mark.parametrize(
    ("space_type", "in_thread", "address", "is_threaded"),
    [
        ("SPACE", False, SPACE, True),
        ("SPACE", True, f"{SPACE}/threads/t1", True),
        ("DIRECT_MESSAGE", False, SPACE, False),
    ],
)
async def test_reply_uses_thread_if_space_has_threads(bot, server, space_type, in_thread, address, is_threaded):
    messages = await bot()
    await messages.push_and_receive(
        server.sign_request(server.build_event("@Bot ping", space_type, argumentText=" ping", threadReply=in_thread))
    )
    (reply,) = server.messages.values()
    assert (reply["thread"]["name"] == f"{SPACE}/threads/t1") == is_threaded
    assert {summary.to for summary in await messages.state.list()} == {f"bot:{address}"}


async def test_id_token_requires_chat_email_and_audience(bot, server):
    messages, event = await bot(), server.build_event("hello")
    for claims in {"email": "ada@mail.invalid"}, {"email": ADD_ON}, {"email_verified": False}, {"aud": "42"}:
        assert await messages.push(server.sign_request(event, **claims)) in (401, 403)
    assert not await messages.state.list()


async def test_project_number_audience_uses_chat_certificates(bot, server):
    messages, event = await bot(audience=42, keys_url=f"{server.url}/x509"), server.build_event("hello")
    assert await messages.push(server.sign_request(event, aud="42")) in (401, 403)
    assert (await messages.push_and_receive(server.sign_request(event, aud="42", iss=CHAT, email=None))).text == "hello"


async def test_add_on_accepts_only_its_project_and_downloads_files(bot, server):
    messages = await bot(add_on_project=42)
    classic = server.build_event("hello", attachment=[{"attachmentDataRef": {"resourceName": "Ab/c="}}])
    event = {"chat": {"user": ADA, "messagePayload": {"space": classic["space"], "message": classic["message"]}}}
    assert await messages.push(server.sign_request(event, email=ADD_ON.replace("42", "43"))) in (401, 403)
    inbound = await messages.push_and_receive(server.sign_request(event, email=ADD_ON))
    assert (inbound.text, await inbound.attachments[0].read()) == ("hello", b"media of Ab/c=")
    await messages.send(f"bot:{SPACE}", "Go?", buttons=["Yes"])
    assert f"'function': '{ENDPOINT}'" in str(server.messages)


def build_push(data, event_type=None):
    attributes = {"ce-type": f"google.workspace.chat.{event_type}"} if event_type else {}
    message = {"attributes": attributes, "data": b64encode(json.dumps(data).encode()).decode()}
    return {"message": message, "subscription": "projects/p/subscriptions/s"}


async def test_pubsub_push_requires_its_account_and_is_deduplicated_with_interaction_event(bot, server):
    messages, event = await bot(pubsub_email=PUSH_ACCOUNT), server.build_event("hello")
    push = build_push({"message": event["message"]}, "message.v1.created")
    assert await messages.push(server.sign_request(push, email="ada@mail.invalid")) == 401
    assert (await messages.push_and_receive(server.sign_request(push, email=PUSH_ACCOUNT))).text == "hello"
    assert await messages.push(server.sign_request(event)) == 200
    assert len(await messages.state.list()) == 1


MESSAGE = {"name": f"{SPACE}/messages/1", "sender": ADA, "text": "hi"}
REACTION = {"name": f"{SPACE}/messages/1/reactions/2", "user": ADA, "emoji": {"unicode": "👍"}}


@pytest.mark.parametrize(
    ("data", "event_type", "expected"),
    [
        ({"type": "MESSAGE", "space": {"name": SPACE}, "message": MESSAGE}, None, [("message", "hi")]),
        ({"message": MESSAGE}, "message.v1.updated", [("edit", "hi")]),
        ({"messages": [{"message": MESSAGE}] * 2}, "message.v1.batchCreated", [("message", "hi")] * 2),
        ({"reaction": REACTION}, "reaction.v1.created", [("reaction", "👍")]),
        ({"reaction": REACTION}, "reaction.v1.deleted", [("reaction", "")]),
    ],
)
async def test_pubsub_event_is_translated(server, data, event_type, expected):
    events = server.adapter().receiver.translate(build_push(data, event_type))
    assert [(event.kind, event.value or event.body.text) for event in events] == expected
    assert {(event.target.id, event.platform_id, event.sender.id) for event in events} == {
        (SPACE, MESSAGE["name"], ADA["name"])
    }


BOT_MENTION = {"startIndex": 0.0, "length": 4.0, "userMention": {"user": {"name": "users/1", "type": "BOT"}}}
FORWARD = {
    "name": "spaces/B/messages/2",
    "quoteType": "FORWARD",
    "quotedMessageSnapshot": {"sender": "Bo", "text": "Go"},
}


@pytest.mark.parametrize(
    ("text", "fields", "expected_text"),
    [
        ("@Bot hi", {"annotations": [BOT_MENTION]}, "hi"),
        ("", {"attachedGifs": [{"uri": "https://a.invalid/1.gif"}]}, "[GIF: https://a.invalid/1.gif]"),
        ("", {"quotedMessageMetadata": FORWARD}, "[Forwarded: Bo]\nGo"),
        ("Plan", {"annotations": [{"richLinkMetadata": {"uri": "https://a.invalid"}}]}, "Plan\nhttps://a.invalid"),
        ("", {"attachment": [{"driveDataRef": {"driveFileId": "F1"}}]}, "https://drive.google.com/open?id=F1"),
    ],
)
async def test_message_content_is_in_text(server, text, fields, expected_text):
    [event] = server.adapter().receiver.translate(server.build_event(text, **fields))
    assert (event.body.text, event.reply_to) == (expected_text, None)


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"type": "CARD_CLICKED", "common": {"invokedFunction": "approve"}}, ("action", "approve")),
        (
            {"type": "CARD_CLICKED", "common": {"formInputs": {"note": {"stringInputs": {"value": ["hi"]}}}}},
            ("action", '{"note":["hi"]}'),
        ),
        ({"type": "CARD_CLICKED", "dialogEventType": "CANCEL_DIALOG"}, ("other", None)),
        (
            {"type": "APP_COMMAND", "appCommandMetadata": {"appCommandId": 2.0, "appCommandType": "QUICK_COMMAND"}},
            ("command", "2"),
        ),
    ],
)
async def test_interaction_without_message_is_translated(server, fields, expected):
    [event] = server.adapter().receiver.translate(server.build_event() | fields | {"message": None})
    assert (event.kind, event.value) == expected
