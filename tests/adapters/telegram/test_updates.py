"""Translation of Telegram updates into inbound events."""

import pytest

from sendledger.adapters import Sender
from sendledger.adapters.telegram import Telegram
from sendledger.adapters.telegram.payloads import UserOrChat
from sendledger.adapters.telegram.updates import translate
from tests.support.telegram_server import TOKEN

BOT = UserOrChat(123456, username="Test_Bot")
ME = {"id": 123456, "is_bot": True, "first_name": "Bot"}
ANN = {"id": 7, "is_bot": False, "first_name": "Ann", "last_name": "Lee", "username": "ann"}
PRIVATE = {"id": 7, "type": "private"}
GROUP = {"id": -1005, "type": "supergroup", "title": "Room"}
CHANNEL = {"id": -1009, "type": "channel", "title": "News"}


def build_message(text="hi", chat=GROUP, **fields):
    return {"message_id": 3, "date": 100, "chat": chat, "from": ANN, "text": text, **fields}


def translate_update(**update):
    return translate({"update_id": 40, **update}, BOT)


def build_entities(kind, offset, length, **fields):
    return [{"type": kind, "offset": offset, "length": length, **fields}]


def test_message_keeps_literal_text_sender_and_raw_update():
    event = translate_update(message=build_message("*hi*", PRIVATE))
    assert (event.kind, event.body.text, event.body.plain, event.platform_id) == ("message", "*hi*", True, "3")
    assert (event.sender, event.timestamp, event.cursor) == (Sender("7", "Ann Lee", "ann"), 100, "41")
    assert event.raw == {"update_id": 40, "message": build_message("*hi*", PRIVATE)}


def test_reused_update_id_is_not_redelivery():
    assert (
        translate_update(message=build_message()).event_id
        != translate_update(message=build_message(message_id=900)).event_id
    )


@pytest.mark.parametrize(
    ("chat", "thread", "is_topic", "address", "shared"),
    [
        (GROUP, 9, True, "-1005/9", True),
        (GROUP, 1, True, "-1005/1", True),
        (GROUP, 9, False, "-1005", True),
        (PRIVATE, 9, True, "7/9", False),
    ],
)
def test_inbound_target_matches_outbound_address(chat, thread, is_topic, address, shared):
    adapter = Telegram(TOKEN, "http://127.0.0.1:1")
    event = translate_update(message=build_message(chat=chat, message_thread_id=thread, is_topic_message=is_topic))
    assert adapter.format_target(event.target) == adapter.format_target(adapter.parse_target(address))
    assert event.is_group_chat == shared


@pytest.mark.parametrize(
    ("command", "is_rejected"), [("/Start", False), ("/start@test_BOT", False), ("/start@other_bot", True)]
)
def test_command_is_lowercased_and_rejected_if_for_another_bot(command, is_rejected):
    event = translate_update(
        message=build_message(f"{command} a B", entities=build_entities("bot_command", 0, len(command)))
    )
    assert (event.kind, event.value, event.arguments, bool(event.rejection_reason)) == (
        "command",
        "start",
        "a B",
        is_rejected,
    )


def test_command_after_other_text_is_message():
    assert (
        translate_update(message=build_message("try /start", entities=build_entities("bot_command", 4, 6))).kind
        == "message"
    )


@pytest.mark.parametrize(
    ("fields", "mentioned"),
    [
        ({"text": "😀😀 @test_bot", "entities": build_entities("mention", 5, 9)}, True),
        ({"text": "@test_bot2", "entities": build_entities("mention", 0, 10)}, False),
        ({"text": "@test_bot", "entities": build_entities("code", 0, 9)}, False),
        ({"entities": build_entities("text_mention", 0, 2, user=ME)}, True),
        ({"reply_to_message": {"message_id": 2, "from": ME}}, True),
        ({"reply_to_message": {"message_id": 2, "from": ANN}}, False),
        ({"reply_to_message": {"message_id": 2, "from": ME}, "is_topic_message": True, "message_thread_id": 2}, False),
    ],
)
def test_bot_is_mentioned_by_username_or_reply(fields, mentioned):
    assert translate_update(message=build_message(**fields)).mentioned == mentioned


def test_album_photo_references_largest_size():
    sizes = [{"file_id": "big", "width": 900, "file_size": 5}, {"file_id": "small", "width": 90}]
    event = translate_update(message=build_message("", photo=sizes, caption="look", media_group_id="a1"))
    (photo,) = event.body.attachments
    assert (event.body.text, event.album) == ("look", "a1")
    assert (photo.kind, photo.size, photo.reference) == ("image", 5, {"file_id": "big"})


@pytest.mark.parametrize(
    ("fields", "kind"),
    [
        ("voice", "voice"),
        ("audio", "audio"),
        ("document", "file"),
        ("sticker", "image"),
        ("animation document", "video"),
    ],
)
def test_each_kind_of_media_is_one_attachment(fields, kind):
    event = translate_update(message=build_message("", **{field: {"file_id": "f"} for field in fields.split()}))
    assert (event.kind, [item.kind for item in event.body.attachments]) == ("message", [kind])


def test_edit_has_message_id_and_is_never_command():
    event = translate_update(
        edited_message=build_message("/go", edit_date=200, entities=build_entities("bot_command", 0, 3))
    )
    assert (event.kind, event.platform_id, event.timestamp) == ("edit", "3", 200)


@pytest.mark.parametrize(("old", "new", "value"), [("👍", "👍🔥", "🔥"), ("👍", "", None)])
def test_reaction_value_is_added_emoji(old, new, value):
    old, new = ([{"type": "emoji", "emoji": item} for item in emoji] for emoji in (old, new))
    change = {"chat": GROUP, "message_id": 3, "date": 1, "user": ANN, "old_reaction": old, "new_reaction": new}
    event = translate_update(message_reaction=change)
    assert (event.kind, event.value, event.platform_id, event.sender.id) == ("reaction", value, "3", "7")


def test_anonymous_admin_and_channel_have_chat_as_sender():
    placeholder = {"id": 1087968824, "is_bot": True, "first_name": "Group"}
    admin = translate_update(message=build_message(sender_chat=GROUP) | {"from": placeholder})
    post = translate_update(
        channel_post={"message_id": 1, "date": 1, "chat": CHANNEL, "sender_chat": CHANNEL, "text": "hi"}
    )
    assert (admin.sender, post.sender) == (Sender("-1005", "Room"), Sender("-1009", "News"))
    assert (post.kind, post.target.kind) == ("message", "channel")


@pytest.mark.parametrize(
    "update",
    [
        {"hologram": {}},
        {"message": "text"},
        {"message": build_message(5)},
        {"message": build_message("", new_chat_members=[ANN])},
        {"message": build_message("\ud83d @x", entities=build_entities("mention", 2, 2))},
        {"callback_query": {"id": "1", "from": ANN, "inline_message_id": "x", "data": "y"}},
    ],
)
def test_unsupported_or_malformed_update_is_other_with_cursor(update):
    event = translate_update(**update)
    assert (event.kind, event.cursor) == ("other", "41")


FILE = {"file_id": "f"}
POINT = {"latitude": 52.5, "longitude": 0}
FORWARD = {"forward_origin": {"type": "user", "sender_user": ANN}}
RICH_BLOCKS = [
    {"type": "heading", "text": "Plan", "size": 1},
    {
        "type": "paragraph",
        "text": ["See ", {"type": "url", "text": {"type": "bold", "text": "it"}, "url": "https://a.b"}],
    },
    {"type": "list", "items": [{"label": "1.", "has_checkbox": True, "blocks": [{"type": "paragraph", "text": "Do"}]}]},
    {"type": "table", "cells": [[{"text": "a"}, {"text": "b"}], [{}, {"text": "2"}]]},
    {"type": "details", "summary": "More", "blocks": [{"type": "mathematical_expression", "expression": "x^2"}]},
    {"type": "collage", "blocks": [{"type": "photo", "photo": [FILE], "caption": {"text": "Cat", "credit": "Ann"}}]},
]


@pytest.mark.parametrize(
    ("fields", "text", "attachment_kinds"),
    [
        ({"location": POINT}, "[Location: 52.5, 0]", []),
        (
            {"location": POINT, "venue": {"location": POINT, "title": "Inn", "address": "Main St"}},
            "[Location: Inn, Main St, 52.5, 0]",
            [],
        ),
        ({"contact": {"first_name": "Bo", "phone_number": "+1555"}}, "[Contact: Bo, +1555]", []),
        ({"sticker": FILE | {"emoji": "😀"}}, "[Sticker: 😀]", ["image"]),
        ({"dice": {"emoji": "🎲", "value": 4}}, "[Dice: 🎲, 4]", []),
        ({"story": {"chat": CHANNEL, "id": 1}}, "[Story: News]", []),
        (
            {"poll": {"question": "Q", "options": [{"text": "a", "media": {"photo": [FILE]}}]}},
            "[Poll: Q, a]",
            ["image"],
        ),
        (
            {"checklist": {"title": "T", "tasks": [{"text": "a", "completion_date": 5}, {"text": "b"}]}},
            "[Checklist: T, a (done), b]",
            [],
        ),
        ({"web_app_data": {"button_text": "Order", "data": "{}"}}, "[Web app data: Order, {}]", []),
        ({"users_shared": {"users": [{"user_id": 8, "first_name": "Bo"}]}}, "[Shared user: Bo, 8]", []),
        (
            {"paid_media": {"paid_media": [{"type": "preview"}, {"type": "video", "video": FILE}]}, "caption": "c"},
            "[Paid media]\nc",
            ["video"],
        ),
        ({"live_photo": FILE | {"photo": [FILE]}}, "", ["image", "video"]),
        (
            {"text": "😀 docs!", "entities": build_entities("text_link", 3, 4, url="https://a.b/c")},
            "😀 docs (https://a.b/c)!",
            [],
        ),
        ({"text": "hi", "link_preview_options": {"url": "https://a.b"}}, "hi\n[Link: https://a.b]", []),
        ({"text": "a.b", "link_preview_options": {"url": "https://a.b/"}}, "a.b", []),
        (
            {"text": "hi", "reply_markup": {"inline_keyboard": [[{"text": "Go", "url": "https://a.b"}]]}},
            "hi\n[Link: Go, https://a.b]",
            [],
        ),
        (FORWARD | {"text": "/go", "entities": build_entities("bot_command", 0, 3)}, "[Forwarded: Ann Lee]\n/go", []),
        (FORWARD | {"photo": [FILE], "media_group_id": "1"}, "", ["image"]),
        (
            {"text": "why?", "quote": {"text": "no"}, "external_reply": {"photo": [FILE]}},
            "[Quote: no]\nwhy?",
            ["image"],
        ),
        (
            {"rich_message": {"blocks": RICH_BLOCKS}},
            "Plan\nSee it (https://a.b)\n1. [ ] Do\na | b\n | 2\nMore\nx^2\nCat\nAnn",
            ["image"],
        ),
    ],
)
def test_content_arrives_as_text_and_attachments(fields, text, attachment_kinds):
    event = translate_update(message=build_message("") | fields)
    assert (event.kind, event.body.text) == ("message", text)
    assert [attachment.kind for attachment in event.body.attachments] == attachment_kinds


@pytest.mark.parametrize(("username", "mentioned"), [("test_bot", True), ("other_bot", False)])
def test_rich_message_mentions_bot(username, mentioned):
    paragraph = {"type": "paragraph", "text": [{"type": "mention", "text": f"@{username}", "username": username}]}
    assert translate_update(message=build_message("", rich_message={"blocks": [paragraph]})).mentioned == mentioned


def test_command_with_quote_keeps_its_arguments():
    message = build_message("/go far", entities=build_entities("bot_command", 0, 3), quote={"text": "there"})
    event = translate_update(message=message)
    assert (event.kind, event.value, event.arguments) == ("command", "go", "far")


def test_automatic_forward_is_rejected():
    event = translate_update(message=build_message(sender_chat=CHANNEL, is_automatic_forward=True))
    assert "automatic copy" in event.rejection_reason


@pytest.mark.parametrize(("author", "is_own"), [(ANN, False), ({"id": 99}, True)])
def test_business_message_from_account_is_own(author, is_own):
    message = build_message(chat=PRIVATE, business_connection_id="c1") | {"from": author}
    assert translate_update(business_message=message).own == is_own


@pytest.mark.parametrize("text", ["hi", 5])
@pytest.mark.parametrize(
    ("kind", "fields", "address"),
    [
        ("business_message", {"chat": PRIVATE, "business_connection_id": "Ab-1"}, "7@Ab-1"),
        ("edited_business_message", {"chat": PRIVATE, "business_connection_id": "Ab-1"}, "7@Ab-1"),
        ("message", {"direct_messages_topic": {"topic_id": 7}}, "-1005/direct:7"),
    ],
)
def test_business_chat_and_direct_topic_are_separate_direct_chats(kind, fields, address, text):
    event = translate_update(**{kind: build_message(text, **fields)})
    assert event.target == Telegram(TOKEN).parse_target(address)
    assert not event.is_group_chat
