"""Every kind of message and interaction reaches a handler in neutral form."""

import pytest

from sendledger.adapters.discord.events import translate
from sendledger.adapters.discord.guilds import Guild
from tests.adapters.discord.fake_server import ADA, BOT, GUILD, PEER

FILE = {"id": "3", "filename": "a.ogg", "url": "https://cdn.example/a.ogg", "content_type": "audio/ogg"}
MESSAGE = {"id": "50", "channel_id": "1", "guild_id": GUILD, "author": ADA}
EMBED = {
    "author": {"name": "CI"},
    "title": "Down",
    "url": "https://ci.example/1",
    "description": "Since <t:1800000000:R>",
    "fields": [{"name": "Host", "value": "db1"}],
    "image": {"url": "https://ci.example/a.png"},
    "footer": {"text": "v2"},
}
CONTAINER = {
    "type": 17,
    "components": [
        {
            "type": 9,
            "components": [{"type": 10, "content": "Release"}],
            "accessory": {"type": 2, "label": "Notes", "url": "https://a.example"},
        },
        {"type": 12, "items": [{"media": {"url": "https://a.example/b.png"}, "description": "Chart"}]},
        {"type": 13, "file": {"url": "https://cdn.example/c.zip?ex=1", "attachment_id": "4"}},
    ],
}


def translate_message(dispatch_type="MESSAGE_CREATE", **fields):
    return translate({"t": dispatch_type, "d": MESSAGE | fields}, BOT["id"], Guild())


def translate_interaction(type, data, **fields):
    interaction = {"id": "60", "type": type, "channel_id": "1", "user": ADA, "data": data, **fields}
    return translate({"t": "INTERACTION_CREATE", "d": interaction}, BOT["id"], Guild())


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"content": "<@!7> <@8> <#2> <@&3>", "mentions": [ADA]}, "@Ada @8 #2 @3"),
        ({"content": "<a:spin:1> </ship it:2> <https://a.example>"}, ":spin: /ship it https://a.example"),
        ({"content": "`<@7>` ```\n<#2>\n``` \\<@7>"}, "`<@7>` ```\n<#2>\n``` \\<@7>"),
        ({"sticker_items": [{"id": "5", "name": "wave"}]}, "[Sticker: wave]"),
        (
            {"poll": {"question": {"text": "Tea?"}, "answers": [{"poll_media": {"text": "Yes"}}]}},
            "[Poll: Tea?, Yes]",
        ),
        (
            {"author": PEER, "embeds": [EMBED]},
            "CI\nDown\nhttps://ci.example/1\nSince 2027-01-15 08:00:00 UTC\nHost: db1\n"
            "[Image: https://ci.example/a.png]\nv2",
        ),
        ({"content": "see https://short.example", "embeds": [EMBED]}, "see https://short.example"),
        (
            {"author": PEER, "components": [CONTAINER]},
            "Release\n[Link: Notes, https://a.example]\nChart\n[Media: https://a.example/b.png]",
        ),
        ({"message_snapshots": [{"message": {"embeds": [{"title": "Down"}]}}]}, "[Forwarded]\nDown"),
        ({"activity": {"type": 3}}, "[Activity invite]"),
    ],
)
def test_message_text(fields, expected):
    event = translate_message(**fields)
    assert (event.kind, event.body.text) == ("message", expected)


@pytest.mark.parametrize(
    ("fields", "expected"),
    [({"attachments": [FILE], "flags": 1 << 13}, ("voice", "a.ogg")), ({"components": [CONTAINER]}, ("file", "c.zip"))],
)
def test_message_attachment(fields, expected):
    assert [(file.kind, file.name) for file in translate_message(**fields).body.attachments] == [expected]


def test_crosspost_is_a_forward_by_a_bot():
    reference = {"message_id": "9", "channel_id": "8"}
    event = translate_message(content="!deploy <@101>", flags=2, webhook_id="4", message_reference=reference)
    assert (event.kind, event.from_bot, event.mentioned, event.reply_to) == ("message", True, False, None)
    assert event.body.text == "[Forwarded: Ada]\n!deploy @101"


def test_system_sender_is_a_bot_and_system_message_is_ignored():
    assert translate_message(content="Notice", author={"id": "2", "system": True}).from_bot
    assert translate_message(type=46, embeds=[EMBED]).kind == "other"


def test_deferred_response_of_another_bot_arrives_once():
    fields = {"author": PEER, "type": 20, "interaction_metadata": {"id": "60"}}
    loading = translate_message(flags=1 << 7, **fields)
    resolved = translate_message("MESSAGE_UPDATE", content="done", **fields)
    assert (loading.kind, resolved.kind) == ("other", "message")
    assert loading.event_id != resolved.event_id == translate_message(content="done", **fields).event_id


def test_context_menu_commands_have_their_target():
    resolved = {"messages": {"50": MESSAGE | {"content": "hola", "attachments": [FILE]}}}
    event = translate_interaction(2, {"type": 3, "name": "Translate", "target_id": "50", "resolved": resolved})
    assert (event.value, event.arguments, event.reply_to) == ("translate", "hola", "50")
    assert (event.body.text, len(event.body.attachments)) == ("/Translate\n[Forwarded: Ada]\nhola", 1)
    assert translate_interaction(2, {"type": 2, "name": "High Five", "target_id": "8"}).arguments == "8"


def test_modal_submission_has_its_inputs():
    components = [
        {"type": 1, "components": [{"type": 4, "custom_id": "title", "value": "Crash"}]},
        {"type": 18, "component": {"type": 3, "custom_id": "areas", "values": ["ui", "api"]}},
        {"type": 18, "component": {"type": 23, "custom_id": "urgent", "value": False}},
        {"type": 18, "component": {"type": 21, "custom_id": "unanswered", "value": None}},
        {"type": 18, "component": {"type": 19, "custom_id": "log", "values": ["3"]}},
    ]
    data = {"custom_id": "report", "components": components, "resolved": {"attachments": {"3": FILE}}}
    event = translate_interaction(5, data)
    assert (event.kind, event.value, len(event.body.attachments)) == ("action", "report", 1)
    assert event.body.text == "title: Crash\nareas: ui, api\nurgent: False\nlog: a.ogg"


def test_select_menu_has_its_values():
    event = translate_interaction(3, {"custom_id": "size", "values": ["s", "m"]}, message={"id": "50"})
    assert (event.kind, event.value, event.platform_id) == ("action", "s,m", "50")


def test_chat_between_other_users_is_a_group():
    assert [translate_interaction(2, {"name": "a"}, context=context).is_group_chat for context in (1, 2)] == [
        False,
        True,
    ]
