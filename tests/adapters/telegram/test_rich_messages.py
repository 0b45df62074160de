"""Tables and headings as rich messages: rendering, the fallback, edits, live replies and reconciliation."""

import pytest

from sendledger import escape, mention
from sendledger.adapters import Body
from sendledger.adapters.telegram import Telegram
from tests.support.telegram_server import TOKEN
from tests.support.wait import wait_until

TABLE = "| a | b |\n|---|--:|\n| 1 | 2 |"
WIDE_TABLE = TABLE.replace("2", "2" * 30)
REPORT = f"# Report\n\n{TABLE}"


def render_blocks(text):
    units = Telegram(TOKEN).render("id", Body(text))
    return units[0].native and units[0].native["rich_message"]["blocks"]


def list_forms(server):
    return ["rich" if "rich_message" in message else "text" for message in server.messages(5)]


def test_every_element_becomes_a_block():
    text = "## A *b*\nOne <x> & [l](https://a.bc/?x&y)\n\n- i\n- j\n\n> q\n\n```py\nf()\n\ng()\n```\n||s||"
    assert render_blocks(text) == [
        {"type": "heading", "text": ["A ", {"type": "italic", "text": "b"}], "size": 2},
        {"type": "paragraph", "text": ["One <x> & ", {"type": "url", "text": "l", "url": "https://a.bc/?x&y"}]},
        {"type": "paragraph", "text": "• i\n• j"},
        {"type": "blockquote", "blocks": [{"type": "paragraph", "text": "q"}]},
        {"type": "pre", "text": "f()\n\ng()", "language": "py"},
        {"type": "paragraph", "text": {"type": "spoiler", "text": "s"}},
    ]


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("-", "-"),
        ("# 1", "# 1"),
        ("", " "),
        ("**é**", {"type": "bold", "text": "é"}),
        ("`a\\|b`", {"type": "code", "text": "a|b"}),
        (escape("*a*|b"), "*a*|b"),
        (escape("||a||"), "||a||"),
        (escape("(yes|no)"), "(yes|no)"),
        ("@ann", "@\u200bann"),
        (escape("@ann"), "@\u200bann"),
    ],
)
def test_cell_keeps_its_content(source, expected):
    before, table, after = render_blocks(f"Before\n\n| a | b |\n|---|--:|\n| {'1' * 30} | {source} |\n\nAfter")
    assert (before["text"], after["text"]) == ("Before", "After")
    assert table["cells"][1][1] == {"text": expected, "align": "right", "valign": "top", "is_header": False}


@pytest.mark.parametrize(
    "text",
    [
        "**Bold**",
        "```\n# comment\n```",
        TABLE,
        f"{WIDE_TABLE} 3 |",
        f"{'|a' * 21}|\n{'|-' * 21}|",
        f"# Hello {mention('7', 'Ann')}",
        f"# Long\n\n{'word ' * 1000}",
        "| [a][1] |\n|---|\n\n[1]: https://a.bc",
    ],
    ids=["style", "code", "narrow table", "extra cell", "columns", "mention", "length", "reference"],
)
def test_text_is_ordinary_where_rich_message_is_no_better(text):
    assert render_blocks(text) is None


@pytest.mark.parametrize("cell", ["2" * 30, "**2**", "二"])
def test_table_is_rich_if_code_block_would_wrap_or_lose_something(cell):
    assert [block["type"] for block in render_blocks(TABLE.replace("2", cell))] == ["table"]


async def test_rich_messages_can_be_turned_off(server, create_messages):
    async with create_messages(rich_messages=False) as messages:
        await messages.send("tg:5", REPORT)
    assert list_forms(server) == ["text"]


async def test_server_without_rich_messages_gets_ordinary_rendering(server, messages):
    server.remove_methods("sendRichMessage")
    assert (await messages.send("tg:5", REPORT, buttons=["OK"])).status == "sent"
    (request,) = server.calls("sendMessage")
    assert request["text"] == "<b>Report</b>\n\n<pre>a | b\n--+--\n1 | 2</pre>"
    assert "reply_markup" in request


async def test_server_without_rich_messages_rejects_only_the_first(server, messages):
    server.remove_methods("sendRichMessage")
    for _ in range(2):
        await messages.send("tg:5", REPORT)
    assert (len(server.calls("sendRichMessage")), list_forms(server)) == (1, ["text", "text"])


async def test_ordinary_rendering_keeps_quote_and_has_its_own_fallback(server, create_messages):
    async def reply_with_quote(inbound):
        await inbound.reply(REPORT, quote="report")

    server.fail(400, "Bad Request: RICH_MESSAGE_EMPTY", method="sendRichMessage")
    server.fail(400, "Bad Request: can't parse entities", method="sendMessage")
    server.say(5, "the report")
    messages = create_messages()
    messages.on_message(reply_with_quote)
    async with messages:
        await wait_until(lambda: len(server.messages(5)) == 1 and len(server.calls("sendMessage")) == 2)
    assert [request["reply_parameters"].get("quote") for request in server.calls("sendMessage")] == ["report", None]


async def test_edit_changes_between_rich_and_ordinary(server, messages):
    result = await messages.send("tg:5", REPORT)
    assert list_forms(server) == ["rich"]
    await messages.edit(result.id, "Plain")
    assert server.texts(5) == ["Plain"]
    await messages.edit(result.id, WIDE_TABLE)
    assert list_forms(server) == ["rich"]


@pytest.mark.parametrize("mode", ["partial", "native"])
async def test_final_of_live_reply_is_rich(server, create_messages, mode):
    async with create_messages(live=mode) as messages:
        async with messages.live("tg:5") as live:
            await live.append(REPORT)
            await wait_until(lambda: server.messages(5) or server.chats.get(5).drafts)
        await wait_until(lambda: list_forms(server) == ["rich"])


@pytest.mark.parametrize("posted", [True, False])
async def test_interrupted_rich_message_appears_once(server, messages, posted):
    await messages.send("tg:5", "Earlier")
    server.fail(502, body="Bad Gateway", posted=posted, method="sendRichMessage")
    result = await messages.send("tg:5", REPORT)
    assert list_forms(server) == ["text", "rich"]
    assert result.receipt.primary_id == str(server.messages(5)[1]["message_id"])


async def test_other_rich_message_is_not_taken_for_the_interrupted_one(server, messages):
    await messages.send("tg:5", "Earlier")
    server.call_as_other_program("sendRichMessage", chat_id=5, rich_message={"blocks": render_blocks(WIDE_TABLE)})
    server.fail(502, body="Bad Gateway", method="sendRichMessage")
    assert (await messages.send("tg:5", REPORT)).status == "unknown"
