"""Reactions, ephemeral messages, response URLs, albums, native tokens and markdown blocks on Slack."""

import asyncio

import pytest

from sendledger import File, InvalidMessage, escape, mention
from sendledger.adapters import Body
from sendledger.adapters.slack import Slack
from tests.adapters.slack.fake_server import APP_TOKEN, CHANNEL_ID, DIRECT, RESPONSE_PATH, TOKEN, USER_ID
from tests.adapters.slack.test_receiving import create_bot
from tests.adapters.slack.test_sending import get_texts, send_with_lost_response, start_thread
from tests.support.wait import wait_until

ADDRESS = f"slack:{CHANNEL_ID}"
IMAGES = [File(bytes([index]), f"{index}.png") for index in range(3)]
TABLE = "| Path | Size |\n|:--|--:|\n| `a\\|b` **x** | *.py |"


def render_unit(text, **options):
    (unit,) = Slack(TOKEN).render("id", Body(text, **options))
    return unit


@pytest.mark.parametrize(
    ("emoji", "name"), [("👍🏽", "+1::skin-tone-4"), ("🤔", "thinking_face"), ("🤩", "star-struck"), (":eyes:", "eyes")]
)
async def test_reaction_uses_the_name_that_slack_knows(create_engine, server, emoji, name):
    async with create_engine() as messages:
        await messages.add_reaction(await messages.send(ADDRESS, "hi"), emoji)
    assert server.shown(CHANNEL_ID)[0]["reaction_names"] == [name]


async def test_unknown_emoji_fails(create_engine):
    async with create_engine() as messages:
        result = await messages.add_reaction(await messages.send(ADDRESS, "hi"), ":absent:")
    assert (result.status, result.failure.detail) == ("failed", "invalid_name (Slack has no emoji ':absent:')")


async def test_album_takes_a_reaction_and_is_deleted_whole(create_engine, server):
    async with create_engine() as messages:
        sent = await messages.send(ADDRESS, attachments=IMAGES)
        await messages.add_reaction(sent, "👀")
        assert [(len(item["files"]), item["reaction_names"]) for item in server.shown(CHANNEL_ID)] == [(3, ["eyes"])]
        await messages.delete(sent)
    assert not server.shown(CHANNEL_ID)


@pytest.mark.parametrize("posted", [True, False])
async def test_album_with_a_lost_response_is_posted_once(create_engine, server, posted):
    state = await send_with_lost_response(
        create_engine, server, CHANNEL_ID, on="files.completeUploadExternal", posted=posted, attachments=IMAGES
    )
    (message,) = server.shown(CHANNEL_ID)
    assert state.receipt.platform_ids == tuple(file["id"] for file in message["files"])


@pytest.mark.parametrize("is_in_thread", [True, False])
async def test_ephemeral_reply_is_displayed(create_engine, server, is_in_thread):
    thread = {"thread_ts": await start_thread(server)} if is_in_thread else {}
    messages = create_engine(app_token=APP_TOKEN)

    @messages.on_message
    async def answer(inbound):
        await inbound.reply("private", ephemeral=True)

    async with messages:
        await wait_until(lambda: server.sockets)
        await server.say(CHANNEL_ID, "question", **thread)
        (reply,) = await wait_until(lambda: server.shown(CHANNEL_ID))
    assert (reply["visible_to"], reply.get("thread_ts")) == (USER_ID, thread.get("thread_ts"))


@pytest.mark.usefixtures("idle_clock")
async def test_ephemeral_message_with_a_lost_response_is_held(create_engine, server):
    server.fail(drop=True, posted=True, on="chat.postEphemeral")
    async with create_engine(timeout=0.5) as messages:
        assert (await messages.send(ADDRESS, "private", visible_to=USER_ID)).status == "unknown"
        await messages.until_idle()
    assert (get_texts(server), server.calls("conversations.history")) == (["private"], [])


async def test_ephemeral_upload_is_rejected(create_engine):
    with pytest.raises(InvalidMessage, match="visible_to='UADA'"):
        await create_engine().enqueue(ADDRESS, attachments=IMAGES, visible_to=USER_ID)


@pytest.mark.parametrize(("is_ephemeral", "response_type"), [(False, "in_channel"), (True, "ephemeral")])
async def test_command_in_a_foreign_chat_is_answered_five_times(create_engine, server, is_ephemeral, response_type):
    server.foreign_chats.add(CHANNEL_ID)
    messages, statuses = create_engine(app_token=APP_TOKEN), []

    @messages.on_command
    async def answer(inbound):
        for number in range(6):
            statuses.append((await inbound.reply(f"answer {number}", ephemeral=is_ephemeral)).status)

    async with messages:
        await wait_until(lambda: server.sockets)
        await server.run_command(CHANNEL_ID, "/status", "")
        await wait_until(lambda: len(statuses) == 6)
        await messages.until_idle()
    assert [(item["text"], item["response_type"]) for item in server.responses] == [
        (f"answer {number}", response_type) for number in range(5)
    ]
    assert statuses == [*["sent"] * 5, "failed"]


async def test_command_in_a_foreign_chat_is_answered_after_a_restart(create_engine, server):
    server.foreign_chats.add(CHANNEL_ID)
    first, second, events = create_engine(app_token=APP_TOKEN), create_engine(app_token=APP_TOKEN), []

    @first.on_command
    async def block_forever(inbound):
        events.append(inbound.event)
        await asyncio.Event().wait()

    @second.on_command
    async def answer(inbound):
        events.append(await inbound.reply("late"))

    async with first:
        await wait_until(lambda: server.sockets)
        await server.run_command(CHANNEL_ID, "/status", "")
        await wait_until(lambda: events)
    async with second:
        await wait_until(lambda: len(events) == 2)
    assert [item["text"] for item in server.responses] == ["late"]
    assert RESPONSE_PATH not in repr(events)


@pytest.mark.parametrize(
    ("status", "body", "expected"),
    [
        (404, {"ok": False, "error": "expired_url"}, ("not_found", "expired_url")),
        (500, {"ok": False, "error": "Expired url"}, ("not_found", "Expired url")),
        (400, {"ok": False, "path": RESPONSE_PATH}, ("invalid_payload", "[redacted]")),
    ],
)
async def test_rejected_response_url_fails_without_disclosing_it(create_engine, server, status, body, expected):
    server.foreign_chats.add(CHANNEL_ID)
    server.fail(status, body, on="accept_response", times=100)
    messages, results = create_engine(app_token=APP_TOKEN), []

    @messages.on_command
    async def answer(inbound):
        results.append(await inbound.reply("answer", timeout=5))

    async with messages:
        await wait_until(lambda: server.sockets)
        await server.run_command(CHANNEL_ID, "/status", "")
        [result] = await wait_until(lambda: results)
    assert (result.status, result.failure.kind) == ("failed", expected[0])
    assert expected[1] in result.failure.detail


async def test_edit_of_ephemeral_message_without_receipt_is_an_ephemeral_reply(create_engine, server):
    messages, results = create_engine(app_token=APP_TOKEN), []

    @messages.on_action
    async def show_more(inbound):
        results.append(await inbound.edit_message("private"))

    async with messages:
        await wait_until(lambda: server.sockets)
        await server.press_ephemeral(CHANNEL_ID, "more")
        await wait_until(lambda: results)
    assert [(item["text"], item["visible_to"]) for item in server.shown(CHANNEL_ID)] == [("private", USER_ID)]


@pytest.mark.parametrize(("channel", "is_group_chat"), [(DIRECT, False), ("DOTHER", True)])
async def test_command_in_a_direct_chat_of_two_users_is_from_a_group(create_engine, server, channel, is_group_chat):
    received = []
    async with create_bot(create_engine, received):
        await wait_until(lambda: server.sockets)
        await server.run_command(channel, "/status", "")
        [event] = await wait_until(lambda: received)
    assert (event.target.id, event.is_group_chat) == (channel, is_group_chat)


async def test_long_cyrillic_message_can_be_edited(create_engine, server):
    async with create_engine() as messages:
        assert (await messages.edit(await messages.send(ADDRESS, "short"), "ж" * 2530)).status == "sent"
    assert "".join(get_texts(server)) == "ж" * 2530
    assert [call.status for call in server.calls("chat.update")] == [200]


@pytest.mark.parametrize(
    "token", ["<https://a.example/a_b_|the *guide*>", "<#C123|general>", "<@U123>", "<!date^1^{date_short}|Jan 1>"]
)
def test_native_token_passes_through_unless_escaped(token):
    assert render_unit(f"See {token}.").text == f"See {token}."
    assert "<" not in render_unit(escape(token)).text


def test_user_mention_needs_no_permission_and_a_valid_id():
    assert render_unit(mention("U123", "Ada")).text == "<@U123>"
    assert "<" not in render_unit(mention("!channel", "Ada")).text


@pytest.mark.parametrize("is_allowed", [True, False])
def test_group_mention_with_a_label_needs_permission(is_allowed):
    assert ("<!" in render_unit("<!subteam^S1|@ops>", mentions=is_allowed).text) == is_allowed


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("## Title\n\n- *.py", "## Title\n\n- \\*.py"),
        (
            f"Sizes:\n\n{TABLE}\n\nEnd",
            "Sizes:\n\n| Path | Size |\n| :-- | --: |\n| `a\\|b` **x** | \\*.py |\n\nEnd",
        ),
        (f"| {escape('(yes|no)')} |\n|---|", "| (yes\\|no) |\n| --- |"),
        ("```\n# comment\n```", None),
        ("# Title\n\n<@U123>", None),
        (f"# Title\n\n{mention('U123', 'Ada')}", None),
        ("# Title\n\n@here", None),
        ("# Title\n\n<https://a.example|a>", None),
        ("| a |\n|---|\n| 1 | dropped |", None),
    ],
)
def test_markdown_block_is_added_for_a_table_or_heading(text, expected):
    assert (render_unit(text).native or {}).get("markdown_text") == expected


async def test_markdown_block_is_removed_by_an_edit_and_after_a_rejection(create_engine, server):
    async with create_engine() as messages:
        sent = await messages.send(ADDRESS, "# Title")
        assert server.shown(CHANNEL_ID)[0]["blocks"] == [{"type": "markdown", "text": "# Title"}]
        await messages.edit(sent, "plain")
        server.fail_with_code("invalid_blocks")
        await messages.send(ADDRESS, "# Title")
    assert [(item["text"], item.get("blocks")) for item in server.shown(CHANNEL_ID)] == [
        ("plain", []),
        ("*Title*", None),
    ]


async def test_live_reply_ends_with_a_markdown_block(create_engine, server):
    async with create_engine() as messages, messages.live(ADDRESS) as live:
        await live.append("# Title\n\n")
        await wait_until(lambda: server.shown(CHANNEL_ID))
        await live.append("text")
    assert server.shown(CHANNEL_ID)[0]["blocks"] == [{"type": "markdown", "text": "# Title\n\ntext"}]
