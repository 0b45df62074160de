"""Edits on a channel where a card is either a poll or a native payload."""

import pytest

from sendledger import File, Messages, Poll
from sendledger.adapters.qa import QA


@pytest.mark.parametrize(
    ("old_text", "options", "expected_texts"),
    [
        ("old", {}, ["new"]),
        ("", {}, ["new"]),
        ("old", {"attachments": [File(b"x", "a.txt")] * 2, "buttons": ["Yes"]}, ["new", ""]),
    ],
    ids=["text", "card", "last file"],
)
async def test_edit_removes_native_payload_and_buttons(database_url, old_text, options, expected_texts):
    async with Messages(database_url, {"qa": (qa := QA())}) as messages:
        await messages.edit(await messages.send("qa:ann", old_text, native={"card": "old"}, **options), "new")
    actual = [(post.text, post.native, post.buttons) for post in qa.platform.shown()]
    assert actual == [(text, None, ()) for text in expected_texts]


async def test_edit_keeps_poll(database_url):
    poll = Poll("Tea?", ("yes", "no"))
    async with Messages(database_url, {"qa": (qa := QA())}) as messages:
        await messages.edit(await messages.send("qa:ann", "old", poll=poll, native={"is_anonymous": False}), "new")
    assert [(post.text, post.poll) for post in qa.platform.shown()] == [("new", None), ("", poll)]
