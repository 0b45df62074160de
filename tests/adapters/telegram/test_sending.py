import time

import pytest
from msgspec.structs import replace

from sendledger.adapters import (
    Attachment,
    Body,
    Button,
    Call,
    Intent,
    InvalidConfig,
    InvalidMessage,
    PlatformError,
    Poll,
    Unit,
)
from sendledger.adapters.telegram import Telegram
from sendledger.domain.relation import Reply
from tests.support.telegram_server import TOKEN

PNG = b"\x89PNG picture"
BLOBS = {"png": PNG, "text": b"no picture", "huge": PNG + bytes(10 << 20)}
URL = "https://files.invalid/a.png"


@pytest.fixture
async def adapter(server):
    adapter = Telegram(server.token, server.url)
    yield adapter
    await adapter.close()


def create_call(adapter, unit, to="5", body=None, relation=None):
    async def read(attachment):
        return BLOBS[attachment.digest]

    target = adapter.parse_target(to)
    intent = Intent("tg", to, target, body or Body(), 60, relation=relation)
    return Call("m", intent, target, unit, (), 0, False, read, time.monotonic, time.monotonic() + 30)


async def send(adapter, body, to="5", relation=None):
    """Send each unit, and its fallback if the payload is rejected."""
    adapter.validate(body)
    parts = []
    for index, unit in enumerate(adapter.render("0" * 24, body)):
        unit = replace(unit, index=index)
        try:
            parts.append(await adapter.send(create_call(adapter, unit, to, body, relation)))
        except PlatformError as error:
            if error.failure.kind != "invalid_payload" or error.failure.is_ambiguous:
                raise
            for offset, fallback in enumerate(adapter.render_fallback(unit)):
                fallback = replace(fallback, index=index + offset, fallback=True)
                parts.append(await adapter.send(create_call(adapter, fallback, to, body, relation)))
    return parts


async def get_failure(attempt):
    with pytest.raises(PlatformError) as caught:
        await attempt
    assert TOKEN not in repr(caught.value)
    return caught.value.failure


@pytest.mark.parametrize(
    ("address", "canonical", "kind"),
    [
        ("12345", "12345", "direct"),
        ("-100123", "-100123", "group"),
        ("@News_Room", "@news_room", "channel"),
        ("-100123/7", "-100123/7", "thread"),
        ("-100123/1", "-100123", "group"),
    ],
)
def test_target_has_canonical_form(address, canonical, kind):
    adapter = Telegram(TOKEN)
    target = adapter.parse_target(address)
    assert (adapter.format_target(target), target.kind, adapter.parse_target(canonical)) == (canonical, kind, target)


@pytest.mark.parametrize("target", ["", "name", "0", "007", "1/", "1/x", "1/2/3", "@", "1\n", "١٢", "9" * 30])
def test_malformed_target_is_rejected(target):
    with pytest.raises(InvalidMessage, match="not a Telegram chat"):
        Telegram(TOKEN).parse_target(target)


@pytest.mark.parametrize("token", ["", None, 12, "hunter2", "1:hunter2\n", "1:hunter2/x", "bot1:hunter2"])
def test_malformed_token_error_omits_the_token(token):
    with pytest.raises(InvalidConfig, match="token") as caught:
        Telegram(token)
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (Body("x", buttons=((Button("a"),) * 9,)), "8 buttons"),
        (Body("x", buttons=((Button("a"),),) * 101), "100 buttons"),
        (Body("x", buttons=((Button(" "),),)), "label"),
        (Body("x", buttons=((Button("a", url="mailto:a@b"),),)), "URL"),
        (Body(poll=Poll("q" * 301, ("a",))), "question"),
        (Body(poll=Poll("q", ("a",) * 13)), "12 options"),
        (Body(poll=Poll("q", ("a" * 101,))), "100 characters"),
        (Body("x", native={"chat_id": 6}), "chat_id"),
        (Body("x", buttons=((Button("a"),),), native={"reply_markup": {}}), "one keyboard"),
        (Body(native={"protect_content": True}), "needs some text"),
    ],
)
def test_content_over_telegram_limits_is_rejected(body, cause):
    with pytest.raises(InvalidMessage, match=cause):
        Telegram(TOKEN).validate(body)


def test_burst_plus_steady_rate_is_within_limits():
    adapter = Telegram(TOKEN)
    [account], [group] = adapter.rates, adapter.get_chat_rates(adapter.parse_target("-100123/7"))
    assert account.burst + account.count / account.seconds <= 30
    assert group.burst > 1 and group.burst + 60 * group.count / group.seconds <= 20


async def test_markdown_is_formatted_and_angle_brackets_are_escaped(adapter, server):
    [part] = await send(adapter, Body("**Shipped** a < b & <c>", silent=True), "-100123/7")
    [message] = server.messages(-100123)
    assert message["text"] == "Shipped a < b & <c>"
    assert message["entities"] == [{"type": "bold", "offset": 0, "length": 7}]
    assert (part.platform_id, part.thread, part.raw) == (str(message["message_id"]), "7", None)
    assert server.calls("sendMessage")[0]["disable_notification"] is True


async def test_long_text_is_split_without_rejections(adapter, server):
    text = "😀&<" * 3000
    await send(adapter, Body(text, plain=True))
    assert "".join(server.texts(5)) == text
    assert {request.status for request in server.requests} == {200}


@pytest.mark.parametrize("source", [{"digest": "png"}, {"url": URL}])
@pytest.mark.parametrize(
    ("kind", "field"),
    [("image", "photo"), ("video", "video"), ("audio", "audio"), ("voice", "voice"), ("file", "document")],
)
async def test_each_media_kind_is_sent_with_caption(adapter, server, kind, field, source):
    server.chats.web[URL] = PNG
    body = Body("*look*", attachments=(Attachment(kind, "a.png", **source),), buttons=((Button("ok"),),))
    await send(adapter, body)
    [message] = server.messages(5)
    assert field in message and "reply_markup" in message and message["caption"] == "look"
    assert list(server.chats.files.values()) == [("a.png", PNG)]


@pytest.mark.parametrize("digest", ["text", "huge"])
async def test_rejected_photo_falls_back_to_file(adapter, server, digest):
    await send(adapter, Body("look", attachments=(Attachment("image", "a.png", digest=digest),)))
    [message] = server.messages(5)
    assert (message["document"]["file_size"], message["caption"]) == (len(BLOBS[digest]), "look")


async def test_unfetchable_url_falls_back_to_link(adapter, server):
    await send(adapter, Body(attachments=(Attachment("image", "a.png", url=URL),)))
    assert server.texts(5) == [URL]


@pytest.mark.parametrize("body", [Body("yes"), Body("**yes**"), Body(poll=Poll("q", ("a", "b")))])
@pytest.mark.parametrize(("quote", "expected_quote"), [("ready", "ready"), ("never said", None), ("x" * 1025, None)])
async def test_reply_is_sent_even_if_quote_is_rejected(adapter, server, body, quote, expected_quote):
    server.say(5, "Are you ready?")
    [part] = await send(adapter, body, relation=Reply("1", quote=quote))
    [message] = server.messages(5)
    assert (part.reply_to, message.get("quote", {}).get("text")) == ("1", expected_quote)


async def test_reply_to_deleted_message_is_sent(adapter, server):
    [part] = await send(adapter, Body("yes"), relation=Reply("99"))
    assert (server.texts(5), part.reply_to) == (["yes"], None)


async def test_buttons_and_polls_are_sent(adapter, server):
    row = (Button("Open", url=URL), Button("Yes"), Button("Long", "é" * 40))
    await send(adapter, Body(poll=Poll("Lunch?", ("a", "<b>"), multiple=True, anonymous=False), buttons=(row,)))
    [message] = server.messages(5)
    poll, [buttons] = message["poll"], message["reply_markup"]["inline_keyboard"]
    assert [option["text"] for option in poll["options"]] == ["a", "<b>"]
    assert (poll["allows_multiple_answers"], poll["is_anonymous"]) == (True, False)
    assert [button.get("callback_data") for button in buttons] == [None, "Yes", f"sl:{'0' * 24}:2"]


async def test_native_payload_cannot_set_routing_fields(adapter, server):
    native = {"chat_id": 6, "message_thread_id": 3, "business_connection_id": "b", "protect_content": True}
    await adapter.send(create_call(adapter, Unit(text="hi", native=native)))
    assert server.calls("sendMessage") == [
        {"chat_id": "5", "text": "hi", "parse_mode": "HTML", "protect_content": True}
    ]


@pytest.mark.parametrize("attachments", [(), (Attachment("image", "a.png", digest="png"),)])
async def test_edit_and_delete_are_idempotent(adapter, server, attachments):
    [part] = await send(adapter, Body("old", attachments=attachments))
    part = replace(part, kind="media" if attachments else "text")
    for _ in range(2):
        await adapter.edit(create_call(adapter, Unit(text="<b>new</b>", action="edit")), part)
    assert server.texts(5) == ["new"]
    for _ in range(2):
        await adapter.delete(create_call(adapter, Unit(action="delete")), part)
    assert server.texts(5) == []
    assert (await get_failure(adapter.edit(create_call(adapter, Unit(text="x")), part))).kind == "not_found"


async def test_postponed_video_has_receipt_without_id(adapter, server):
    server.configure(5, postpones_video=True)
    [part] = await send(adapter, Body(attachments=(Attachment("video", "a.mp4", digest="png"),)))
    assert part.platform_id is None
    assert (await get_failure(adapter.delete(create_call(adapter, Unit()), part))).kind == "not_found"


async def test_migrated_group_reroutes_send_but_not_old_message_ids(adapter, server):
    [old] = await send(adapter, Body("old"), "-7")
    server.configure(-7, migrated_to=-1007)
    server.say(-1007, "another message with the same id")
    call = create_call(adapter, Unit(text="hi"), "-7", relation=Reply(old.platform_id))
    failure = await get_failure(adapter.send(call))
    assert (failure.kind, failure.not_posted, failure.new_target.id) == ("not_found", True, "-1007")
    call.target = failure.new_target
    new = await adapter.send(call)
    await adapter.edit(create_call(adapter, Unit(text="edited"), "-7"), new)
    assert (new.reply_to, server.texts(-1007)) == (None, ["edited"])
    assert (await get_failure(adapter.delete(create_call(adapter, Unit(), "-7"), old))).new_target is None


@pytest.mark.parametrize(("to", "is_scope_uncertain"), [("5", True), ("-100123", False), ("@news", False)])
async def test_rate_limit_applies_to_the_chat(adapter, server, to, is_scope_uncertain):
    server.fail(429, retry_after=7)
    failure = await get_failure(send(adapter, Body("hi"), to))
    assert (failure.kind, failure.retry_after, failure.is_chat_scoped) == ("rate_limit", 7, True)
    assert (failure.not_posted, failure.is_scope_uncertain) == (True, is_scope_uncertain)


@pytest.mark.parametrize(
    ("to", "settings", "kind"),
    [
        ("5", {"missing": True}, "not_found"),
        ("5", {"blocked": True}, "permission"),
        ("5/3", {"topics": []}, "not_found"),
    ],
)
async def test_inaccessible_chat_is_not_posted(adapter, server, to, settings, kind):
    server.configure(5, **settings)
    failure = await get_failure(send(adapter, Body("hi"), to))
    assert (failure.kind, failure.not_posted, server.texts(5)) == (kind, True, [])


@pytest.mark.parametrize(
    "fault",
    [
        {"drop": True},
        {"status": 500, "description": "Internal Server Error: restart"},
        {"status": 502, "body": f"<h1>No upstream for /bot{TOKEN}</h1>"},
        {"status": 200, "body": "<h1>Welcome</h1>"},
        {"status": 400, "description": "Logged out"},
    ],
)
async def test_response_that_can_follow_a_post_is_ambiguous(adapter, server, fault):
    server.fail(posted=True, **fault)
    assert (await get_failure(send(adapter, Body("hi")))).is_ambiguous
    assert server.texts(5) == ["hi"]


async def test_check_returns_bot_name_until_token_is_revoked(adapter, server):
    assert await adapter.check() == "@test_bot (id 123456)"
    server.revoke()
    assert (await get_failure(adapter.probe())).kind == "auth"
    failure = await get_failure(send(adapter, Body("hi")))
    assert (failure.kind, failure.not_posted) == ("auth", True)
