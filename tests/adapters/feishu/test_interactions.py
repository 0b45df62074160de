"""Feishu's message types, buttons, card actions and reactions."""

import json
from itertools import batched

import pytest

from sendledger import Button, File, InvalidMessage
from sendledger.adapters import Target
from sendledger.adapters.feishu.buttons import build_elements, separate_buttons
from sendledger.domain.batch import Unit
from tests.adapters.feishu.fake_server import ADA, BOT, CHAT, list_buttons
from tests.support.engines import get_event_types
from tests.support.wait import wait_until
from tests.support.webhook_bot import Bot

ADDRESS = f"bot:{CHAT}"
CARD = {
    "title": "Alert",
    "elements": [[{"tag": "text", "text": "Disk full"}, {"tag": "a", "href": "https://a.invalid"}]],
}


def build_item(id, parent_id, message_type, content):
    body = {"content": content if isinstance(content, str) else json.dumps(content)}
    return {
        "message_id": id,
        "upper_message_id": parent_id,
        "msg_type": message_type,
        "body": body,
        "sender": {"id": ADA},
    }


@pytest.mark.parametrize(
    ("message_type", "content", "expected_text"),
    [
        ("interactive", CARD, "Alert\nDisk full\nhttps://a.invalid"),
        ("location", {"name": "Pier", "latitude": "1.5", "longitude": "2.5"}, "[Location: Pier, 1.5, 2.5]"),
        ("sticker", {"file_key": "k1"}, "[Sticker]"),
        ("share_user", {"user_id": "ou_bo"}, "[Contact: ou_bo]"),
        ("vote", {"topic": "Lunch", "options": ["Rice", "Soup"]}, "[Poll: Lunch, Rice, Soup]"),
        ("todo", {"summary": {"title": "", "content": [[{"tag": "text", "text": "Ship"}]]}}, "[Task: Ship]"),
        ("calendar", {"summary": "Review"}, "[Event: Review]"),
        ("post", {"content": [[{"tag": "emotion", "emoji_type": "SMILE"}]]}, "🙂"),
        ("text", {"text": "@_all hi"}, "@all hi"),
        ("merge_forward", {}, "[Forwarded]"),
    ],
)
async def test_message_type_is_translated_to_text(server, bot, message_type, content, expected_text):
    request = server.build_message_request("", message_type=message_type, content=json.dumps(content))
    inbound = await (await bot()).push_and_receive(request)
    assert (inbound.text, list(inbound.attachments)) == (expected_text, [])


async def test_message_with_only_a_mention_is_not_empty(server, bot):
    request = server.build_message_request(
        "@_user_1", mentions=[{"key": "@_user_1", "id": {"open_id": BOT}, "name": "Polly"}]
    )
    assert (await (await bot()).push_and_receive(request)).text == "@Polly"


async def test_nested_forwarded_bundle_is_fetched(server, bot):
    server.fetched_items["om_top"] = [
        build_item("om_top", None, "merge_forward", "Merged and Forwarded Message"),
        build_item("om_a", "om_top", "merge_forward", "Merged and Forwarded Message"),
        build_item("om_b", "om_top", "file", {"file_key": "k1", "file_name": "a.pdf"}),
        build_item("om_c", "om_a", "text", {"text": "first"}),
    ]
    fields = {"message_id": "om_top", "message_type": "merge_forward", "content": "Merged and Forwarded Message"}
    inbound = await (await bot()).push_and_receive(server.build_message_request("", **fields))
    assert inbound.text == f"[Forwarded: {ADA}]\nfirst\n[Forwarded: {ADA}]\n[File: a.pdf]"


@pytest.mark.parametrize("mode", ["card", "text"])
@pytest.mark.parametrize(
    ("text", "labels"),
    [
        ("Pick", ["a"]),
        ('"' * 7000, list("abcdefghij")),
        ("Pick", list(map(str, range(99)))),
        ("Pick", ["長" * 900] * 9),
    ],
    ids=["short", "long text", "many buttons", "long labels"],
)
async def test_layout_keeps_text_and_buttons(server, bot, mode, text, labels):
    messages = await bot(render_as=mode)
    result = await messages.send(ADDRESS, text, buttons=[*labels, Button("Docs", url="https://a.invalid")])
    assert "unit_replaced" not in await get_event_types(messages, result.id)
    cards = [seen.native for seen in server.list_messages() if seen.buttons]
    *others, link = [button for card in cards for button in list_buttons(card)]
    assert ("".join(server.get_texts()), len(others)) == (text, len(labels))
    assert link["behaviors"] == [{"type": "open_url", "default_url": "https://a.invalid"}]
    assert all(label in str(cards) for label in labels)


async def test_buttons_follow_attachment(server, bot):
    await (await bot()).send(ADDRESS, attachments=[File(b"%PDF", "a.pdf")], buttons=["Sign"])
    assert [(seen.file, seen.buttons) for seen in server.list_messages()] == [(b"%PDF", []), (None, ["Sign"])]


async def test_comment_rejects_buttons(server, bot):
    with pytest.raises(InvalidMessage, match="no buttons"):
        await (await bot()).send("bot:doc/docx/doxA/77", "Pick", buttons=["a"])


@pytest.mark.parametrize("mode", ["card", "text"])
async def test_question_in_topic_is_answered_and_its_buttons_are_removed(server, sqlite_url, mode):
    answers = []
    messages = Bot(sqlite_url, server.adapter(render_as=mode, rate_limit=False))

    @messages.on_command("deploy")
    async def ask_approval(inbound):
        answers.append(await inbound.ask("Deploy?"))

    async with messages:
        await messages.push(server.build_message_request("/deploy", message_id="om_root", thread_id="omt_1"))
        [question] = await wait_until(lambda: [seen for seen in server.list_messages() if seen.buttons])
        await messages.push(server.build_click_request(question, "Yes"))
        assert await wait_until(lambda: answers) == [True]
        await wait_until(lambda: [(seen.text, seen.buttons) for seen in server.list_messages()] == [("Deploy?", [])])


async def test_long_value_is_resolved_in_chat_addressed_by_open_id(server, bot):
    messages = await bot()
    await messages.send(f"bot:{ADA}", "Pick", buttons=[Button("a", "v" * 500)])
    click = await messages.push_and_receive(server.build_click_request(server.list_messages()[0], "a", "oc_direct"))
    assert click.value == "v" * 500


async def test_form_submission_has_inputs_as_text(server, bot):
    request = server.build_action_request({"tag": "button", "name": "submit", "form_value": {"age": "30"}})
    inbound = await (await bot()).push_and_receive(request)
    assert (inbound.value, json.loads(inbound.text)) == ("submit", {"form_value": {"age": "30"}})


@pytest.mark.parametrize(("event_name", "expected_value"), [("created", "👍"), ("deleted", None)])
async def test_reaction_is_received_in_topic_of_its_message(server, bot, event_name, expected_value):
    server.fetched_items["om_1"] = [{"chat_id": CHAT, "root_id": "om_root", "thread_id": "omt_1"}]
    event = {"message_id": "om_1", "reaction_type": {"emoji_type": "THUMBSUP"}, "user_id": {"open_id": ADA}}
    request = server.build_event_request(f"im.message.reaction.{event_name}_v1", event)
    inbound = await (await bot()).push_and_receive(request)
    assert (inbound.value, inbound.session) == (expected_value, f"{ADDRESS}/om_root")


@pytest.mark.parametrize(("emoji", "emoji_type"), [("👍🏽", "THUMBSUP"), ("❤", "HEART"), (":LGTM:", "LGTM")])
async def test_removal_deletes_only_own_reaction(server, bot, emoji, emoji_type):
    server.reactions["om_1"] = reactions = [(ADA, emoji_type)]
    messages = await bot()
    await messages.add_reaction(ADDRESS, emoji, platform_id="om_1")
    assert len(reactions) == 2
    await messages.remove_reaction(ADDRESS, emoji, platform_id="om_1")
    assert reactions == [(ADA, emoji_type)]


@pytest.mark.parametrize("row_width", [1, 3])
@pytest.mark.parametrize("count", [50, 63, 100])
def test_card_has_at_most_200_elements(count, row_width):
    buttons = [Button(str(number), url="https://a.example") for number in range(count)]
    unit = Unit("text", "Choose", buttons=tuple(batched(buttons, row_width, strict=False)))
    cards = separate_buttons([unit], is_card_format=True)
    assert [button for card in cards for row in card.buttons for button in row] == buttons
    for card in cards:
        elements = json.dumps(build_elements(card.buttons, Target("group", "oc_1")))
        assert elements.count('"tag":') + bool(card.text) <= 200


async def test_reaction_to_comment_is_suppressed(server, bot):
    messages = await bot()
    result = await messages.add_reaction(await messages.send("bot:doc/docx/doxA/77", "Note"), "👍")
    assert (result.status, server.reactions) == ("suppressed", {})
