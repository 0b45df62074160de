"""Receiving from WhatsApp: senders, mentions, buttons, downloads and the webhook handshake."""

import json

import pytest

from sendledger import InvalidConfig
from sendledger.adapters import PlatformError, WebhookRequest
from sendledger.adapters.whatsapp.adapter import WhatsApp
from tests.adapters.whatsapp.fake_server import (
    BOT_PHONE,
    PHONE,
    VERIFY_TOKEN,
    FakeCloudApi,
    WhatsAppHarness,
    build_message_webhook,
    sign_notification,
)


def translate_request(request):
    return WhatsAppHarness.sample.receiver.translate(json.loads(request.body))


def test_sender_id_is_phone_number_or_user_id():
    [known] = translate_request(build_message_webhook(text={"body": "hi"}))
    [hidden] = translate_request(
        build_message_webhook(contact={"user_id": "US.9", "profile": {"username": "bo"}}, text={"body": "hi"})
    )
    assert (known.sender.id, known.sender.name) == (PHONE, "Ada")
    assert (hidden.sender.id, hidden.sender.username, hidden.target.id) == ("US.9", "bo", "US.9")


def test_mention_requires_whole_number_or_reply():
    def translate_text(text, **extra_fields):
        return translate_request(build_message_webhook(group_id="G1", text={"body": text}, **extra_fields))[0]

    assert translate_text(f"hi @{BOT_PHONE}").mentioned
    assert translate_text("yes", context={"id": "wamid.0", "from": BOT_PHONE}).mentioned
    assert not translate_text(f"hi @{BOT_PHONE}9").mentioned
    command = translate_text(f"@{BOT_PHONE} /start now")
    assert (command.target.id, command.sender.id, command.value) == ("G1", PHONE, "start")


def test_template_button_is_action_and_other_numbers_are_ignored():
    [click] = translate_request(
        build_message_webhook(type="button", button={"payload": "stop", "text": "Stop"}, context={"id": "wamid.0"})
    )
    assert (click.kind, click.value, click.platform_id) == ("action", "stop", "wamid.0")
    assert translate_request(build_message_webhook(number_id="2", text={"body": "hi"})) == []


async def test_download_sends_token_only_to_configured_host(harness):
    harness.server.files["7"] = b"picture"
    [file] = translate_request(build_message_webhook(type="image", image={"id": "7"}))[0].body.attachments
    adapter = harness.adapter()
    assert await adapter.receiver.download(file) == b"picture"
    async with FakeCloudApi() as other_server:
        harness.server.media_host = other_server.url
        with pytest.raises(PlatformError, match="media_url"):
            await adapter.receiver.download(file)
    await adapter.close()
    assert not other_server.requests


async def test_handshake_requires_verify_token(harness, sqlite_url):
    def build_handshake(token):
        return WebhookRequest(
            "GET", {}, {"hub.mode": "subscribe", "hub.verify_token": token, "hub.challenge": "42"}, b""
        )

    async with harness.engine(sqlite_url):
        assert await harness.push(build_handshake(VERIFY_TOKEN)) == b"42"
        await harness.push(build_handshake("wrong"), 401)


def test_webhook_requires_app_secret():
    with pytest.raises(InvalidConfig, match="app_secret"):
        WhatsApp("t", 1, verify_token="v")


CARD = {"name": {"formatted_name": "Bo"}, "phones": [{"phone": "+1 555"}], "emails": [{"email": "bo@a.invalid"}]}
ITEM = {"product_retailer_id": "tea", "quantity": 2, "item_price": 3.5, "currency": "EUR"}
EDIT = {"original_message_id": "wamid.0", "message": {"type": "text", "text": {"body": "new"}}}
FORM = '{"flow_token":"signup","age":"30"}'


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        (
            {"location": {"latitude": 0, "longitude": 2.5, "name": "Pier"}},
            ("message", None, "[Location: Pier, 0.0, 2.5]"),
        ),
        ({"contacts": [CARD]}, ("message", None, "[Contact: Bo, +1 555, bo@a.invalid]")),
        ({"order": {"text": "Soon", "product_items": [ITEM]}}, ("message", None, "Soon\n[Order: 2 x tea at 3.5 EUR]")),
        (
            {"text": {"body": "Price?"}, "context": {"referred_product": ITEM}},
            ("message", None, "Price?\n[Product: tea]"),
        ),
        ({"sticker": {"id": "7"}}, ("message", None, "[Sticker]")),
        ({"edit": EDIT}, ("edit", None, "new")),
        ({"interactive": {"type": "nfm_reply", "nfm_reply": {"response_json": FORM}}}, ("action", "signup", FORM)),
        ({"interactive": {"type": "new_reply", "new_reply": {"a": 1}}}, ("action", "new_reply", '{"a":1}')),
        ({"system": {"type": "user_changed_number", "body": "changed"}}, ("other", None, "")),
    ],
)
def test_content_is_translated_to_neutral_form(fields, expected):
    [event] = translate_request(build_message_webhook(**fields))
    assert (event.kind, event.value, event.body.text) == expected


def test_edit_refers_to_original_message():
    [event] = translate_request(build_message_webhook("wamid.1", edit=EDIT))
    assert (event.event_id, event.platform_id) == ("wamid.1", "wamid.0")


def test_malformed_event_does_not_reject_its_batch():
    valid = {"id": "wamid.valid", "from": PHONE, "timestamp": "1750000000", "text": {"body": "hi"}}
    malformed = valid | {"id": "wamid.malformed", "location": {"name": "no coordinates"}}
    events = translate_request(sign_notification(messages=[malformed, valid], statuses=[{"id": "wamid.0"}]))
    assert [(event.body.text, bool(event.rejection_reason)) for event in events] == [
        ("", True),
        ("hi", False),
        ("", True),
    ]
