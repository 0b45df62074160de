"""The translation of each type of message content."""

import pytest

from sendledger.adapters.matrix.events import RoomContext, translate

BOT, ADA = "@bot:example.org", "@ada:example.org"
BOT_URL = f"https://matrix.to/#/{BOT}"


def translate_content(content, event_type="m.room.message"):
    event = {"event_id": "$1", "room_id": "!r", "sender": ADA, "type": event_type, "origin_server_ts": 1}
    return translate(event | {"content": content}, BOT, RoomContext({BOT: "Ledger", ADA: "Ada"}))


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ({"msgtype": "m.emote", "body": "waves"}, "* Ada waves"),
        ({"msgtype": "m.location", "body": "Office", "geo_uri": "geo:51.5,-0.1;u=9"}, "[Location: Office, 51.5, -0.1]"),
        ({"msgtype": "m.location", "body": "Location geo:1,2 at noon", "geo_uri": "geo:1,2"}, "[Location: 1, 2]"),
        ({"body": "docs", "formatted_body": '<a href="https://x.org/?a&amp;b">docs</a>'}, "docs\nhttps://x.org/?a&b"),
        ({"body": "[a](https://x.org)", "formatted_body": '<a href="https://x.org">a</a>'}, "[a](https://x.org)"),
        ({"body": "yes", "formatted_body": '<mx-reply><a href="https://x.org">In reply to</a></mx-reply>yes'}, "yes"),
    ],
)
def test_message_text(content, expected):
    event = translate_content({"msgtype": "m.text"} | content)
    assert (event.kind, event.body.text) == ("message", expected)


def test_sticker_has_text_and_image():
    body = translate_content({"body": "Cat", "url": "mxc://x/y"}, "m.sticker").body
    assert (body.text, body.attachments[0].kind) == ("[Sticker: Cat]", "image")


def test_stable_poll_has_text():
    poll = {"question": {"m.text": [{"body": "Lunch?"}]}, "answers": [{"m.id": "1", "m.text": [{"body": "Yes"}]}]}
    assert translate_content({"m.poll": poll}, "m.poll.start").body.text == "[Poll: Lunch?, Yes]"


def test_gallery_has_caption_and_every_file():
    items = [{"itemtype": f"m.{kind}", "body": kind, "url": "mxc://x/y"} for kind in ("image", "video")]
    body = translate_content({"msgtype": "dm.filament.gallery", "body": "Trip", "itemtypes": items}).body
    assert (body.text, [file.kind for file in body.attachments]) == ("Trip", ["image", "video"])


@pytest.mark.parametrize("prefix", ["Ledger:", BOT, f"[{BOT}]({BOT_URL})"])
def test_command_after_mention(prefix):
    markup = f'<a href="{BOT_URL}">Ledger</a> !deploy now'
    event = translate_content({"msgtype": "m.text", "body": f"{prefix} !deploy now", "formatted_body": markup})
    assert (event.kind, event.value, event.arguments, event.mentioned) == ("command", "deploy", "now", True)


def test_system_messages_are_not_from_a_person():
    assert translate_content({"msgtype": "m.server_notice", "body": "Over quota"}).from_bot
    assert translate_content({"msgtype": "m.key.verification.request", "body": "Unsupported"}).kind == "other"
