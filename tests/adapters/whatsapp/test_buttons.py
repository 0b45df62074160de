"""Buttons on WhatsApp: their layout as interactive messages, clicks and questions."""

import re

import pytest

from sendledger import Button, File, InvalidMessage
from tests.adapters.whatsapp.fake_server import PHONE, build_message_webhook, create_error
from tests.support.engines import get_event_types
from tests.support.wait import wait_until
from tests.support.webhook_bot import Bot

TO, URL = f"bot:+{PHONE}", "https://a.invalid/docs"
LONG_LABEL = "word " * 20 + "end"


def get_layout(seen):
    return seen.native.get("interactive", seen.native)["type"], len(seen.buttons)


@pytest.mark.parametrize(
    ("text", "buttons", "expected_layout"),
    [
        ("Pick", ["a", "b", "c"], [("button", 3)]),
        ("Pick", ["a", "b", "c", "d"], [("list", 4)]),
        ("Pick", ["a" * 21], [("list", 1)]),
        ("Pick", ["a" * 72], [("list", 1)]),
        ("Pick", ["same", "same"], [("list", 2)]),
        ("Pick", [LONG_LABEL, "b"], [("list", 2)]),
        ("Pick", [f"n{number}" for number in range(23)], [("list", 10), ("list", 10), ("button", 3)]),
        ("Pick", [Button("Docs", url=URL)], [("cta_url", 1)]),
        ("Pick", [Button("Docs", url=URL), "a"], [("button", 1)]),
        ("Pick", [Button("Docs", url=URL), Button("Mail", url="mailto:a@a.invalid")], [("text", 0)]),
        ("x" * 1024, ["a"], [("button", 1)]),
        ("x" * 1025, ["a"], [("text", 0), ("button", 1)]),
    ],
    ids=lambda value: str(len(value)),
)
async def test_layout_keeps_text_labels_and_urls(harness, sqlite_url, text, buttons, expected_layout):
    async with harness.engine(sqlite_url) as messages:
        result = await messages.send(TO, text, buttons=buttons)
        assert "unit_replaced" not in await get_event_types(messages, result.id)
    assert list(map(get_layout, harness.server.posted)) == expected_layout
    requests = re.sub(r"'id': '[^']*'", "", str([seen.native for seen in harness.server.posted]))
    expected_texts = [text, *(button if isinstance(button, str) else button.url for button in buttons)]
    assert [expected for expected in expected_texts if expected not in requests] == []


async def test_buttons_follow_attachment(harness, sqlite_url):
    async with harness.engine(sqlite_url) as messages:
        await messages.send(TO, "Sign?", attachments=[File(b"%PDF", "a.pdf")], buttons=["Yes"])
    assert [(seen.text, seen.buttons) for seen in harness.server.posted] == [("Sign?", []), ("Options", ["Yes"])]


async def test_rejected_buttons_keep_text(harness, sqlite_url):
    harness.server.fail(400, create_error(131009))
    async with harness.engine(sqlite_url) as messages:
        await messages.send(TO, "Pick", buttons=["a", "b"])
    assert harness.server.posted[0].text == "Pick"


@pytest.mark.parametrize(
    ("to", "buttons", "limit"),
    [(TO, ["a"] * 101, "100 buttons"), (TO, ["a" * 1001], "1000 characters"), ("bot:group:G1", ["a"], "no buttons")],
)
async def test_buttons_beyond_limit_are_rejected_at_once(harness, sqlite_url, to, buttons, limit):
    async with harness.engine(sqlite_url) as messages:
        with pytest.raises(InvalidMessage, match=limit):
            await messages.send(to, "Pick", buttons=buttons)


async def test_click_reports_duplicate_value(harness, sqlite_url):
    async with Bot(sqlite_url, harness.adapter()) as messages:
        await messages.send(TO, "Pick", buttons=[Button("a", "same"), Button("b", "same")])
        click = await messages.push_and_receive(await harness.press(harness.server.posted[0], "b"))
    assert click.value == "same"


@pytest.mark.parametrize("typed_answer", [None, "25", "choice 24"])
async def test_choice_is_answered_by_click_or_text(harness, sqlite_url, typed_answer):
    answers = []

    async def ask_choice(inbound):
        answers.append(await inbound.ask_choice("Which?", [f"choice {index}" for index in range(25)]))

    async with harness.engine(sqlite_url, ask_choice):
        await harness.push(await harness.say("start"))
        [last_list] = await wait_until(lambda: harness.server.posted[2:])
        await harness.push(await (harness.say(typed_answer) if typed_answer else harness.press(last_list, "choice 24")))
        assert await wait_until(lambda: answers) == ["choice 24"]


async def test_question_in_group_asks_for_typed_answer(harness, sqlite_url):
    answers = []

    async def ask_approval(inbound):
        answers.append(await inbound.ask("Deploy?"))

    async with harness.engine(sqlite_url, ask_approval):
        await harness.push(build_message_webhook("wamid.a", group_id="G1", text={"body": "start"}))
        [question] = await wait_until(lambda: harness.server.posted)
        coded_answer = re.search(r"yes \w{6}", question.text)[0]
        await harness.push(build_message_webhook("wamid.b", group_id="G1", text={"body": coded_answer}))
        assert await wait_until(lambda: answers) == [True]
