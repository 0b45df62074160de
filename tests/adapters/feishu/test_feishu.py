import json

import pytest

from sendledger import File, escape, mention
from sendledger.adapters import InvalidConfig, PlatformError
from sendledger.adapters.feishu import Feishu
from tests.adapters.feishu.fake_server import ADA, APP, BOT, CHAT, SECRET, TOKEN, build_signed_request
from tests.support.wait import wait_until

ADDRESS, COMMENT_ADDRESS = f"bot:{CHAT}", "bot:doc/docx/doxA/77"


@pytest.mark.parametrize(
    ("mode", "kind", "text"),
    [("card", "interactive", "**hi all**"), ("text", "text", '"hi all"'), ("raw", "text", "__hi all__")],
)
async def test_render_as_selects_message_type(server, bot, mode, kind, text):
    await (await bot(render_as=mode)).send(ADDRESS, "__hi all__")
    (posted,) = server.calls("post")
    assert posted.fields["msg_type"] == kind and text in posted.fields["content"]


async def test_rejected_card_falls_back_to_text(server, bot):
    server.fail(400, {"code": 230099})
    await (await bot()).send(ADDRESS, "**a** \\*")
    assert [message["content"] for message in server.messages.values()] == [{"text": "a *"}]


@pytest.mark.parametrize("is_stream_closed", [False, True])
async def test_streamed_card_becomes_final_message(server, bot, is_stream_closed):
    messages = await bot()
    async with messages.live(ADDRESS) as live:
        await live.append("one")
        await wait_until(lambda: server.get_texts() == ["one"])
        (card,) = server.cards.values()
        card["config"]["streaming_mode"] = not is_stream_closed
        await live.append(" two")
        await wait_until(lambda: server.get_texts() == ["one two"])
        await live.append(" three")
        sent = await live.finish()
    assert server.get_texts() == ["one two three"] and not card["config"]["streaming_mode"]
    await messages.edit(sent, "amended")
    assert server.get_texts() == ["amended"] and len(server.calls("post")) == 1


async def test_comment_is_received_and_replied_to(server, bot):
    server.replies["5"] = {"elements": [{"type": "person"}, {"type": "text_run", "text_run": {"text": " ping"}}]}
    notice = {"file_type": "docx", "file_token": "doxA", "from_user_id": {"open_id": ADA}}
    event = {"notice_meta": notice, "comment_id": "77", "reply_id": "5", "is_mentioned": True}
    await (await bot()).push_and_receive(server.build_event_request("drive.notice.comment_add_v1", event))
    assert [reply["elements"][-1]["text_run"]["text"] for reply in server.replies.values()] == [" ping", "pong"]


async def test_comment_edit_and_delete(server, bot):
    messages = await bot()
    await messages.edit(sent := await messages.send(COMMENT_ADDRESS, "one"), "two")
    assert server.replies[sent.receipt.primary_id]["elements"][0]["text_run"]["text"] == "two"
    await messages.delete(sent)
    assert not server.replies


async def test_comment_with_lost_response_is_not_retried(server, bot):
    server.fail(on="comment", drop=True, posted=True)
    assert (await (await bot()).send(COMMENT_ADDRESS, "once")).status == "unknown"
    assert len(server.replies) == 1


async def test_each_topic_has_own_session(server, bot):
    messages = await bot()
    first = await messages.push_and_receive(server.build_message_request("a", message_id="om_a", thread_id="omt_a"))
    other = await messages.push_and_receive(server.build_message_request("b", thread_id="omt_b"))
    again = await messages.push_and_receive(
        server.build_message_request("ping", message_id="om_c", root_id="om_a", thread_id="omt_a")
    )
    assert first.session == again.session != other.session
    assert [(message["parent_id"], message["reply_in_thread"]) for message in server.messages.values()] == [
        ("om_c", True)
    ]


@pytest.mark.parametrize("code", [230011, 231003, 230050, 230054, 230111])
async def test_reply_to_unusable_message_is_sent_to_chat(server, bot, code):
    server.deleted_codes["om_gone"] = code
    await (await bot()).push_and_receive(server.build_message_request("ping", message_id="om_gone"))
    assert server.get_texts() == ["pong"]


@pytest.mark.parametrize(
    ("audio", "twin", "kinds"),
    [(b"OggS", False, ["audio"]), (b"OggS", True, ["interactive", "audio"]), (b"ID3", False, ["text", "file"])],
)
async def test_voice_note_omits_text_unless_rejected(server, bot, audio, twin, kinds):
    await (await bot(voice_twin=twin)).send(ADDRESS, "hello", attachments=[File(audio, "note.ogg", "voice")])
    assert [message["msg_type"] for message in server.messages.values()] == kinds
    assert ("hello" in server.get_texts()) == (len(kinds) == 2)


async def test_rich_post_yields_text_mentions_and_images(server, bot):
    server.files["img_1"] = "image", b"picture"
    line = [
        {"tag": "at", "user_id": "@_user_1"},
        {"tag": "text", "text": " look"},
        {"tag": "img", "image_key": "img_1"},
    ]
    mentions = [{"key": "@_user_1", "id": {"open_id": BOT}}]
    request = server.build_message_request(
        "", message_type="post", content=json.dumps({"content": [line]}), mentions=mentions
    )
    inbound = await (await bot(require_mention=True)).push_and_receive(request)
    assert (inbound.text, await inbound.attachments[0].read()) == ("look", b"picture")


async def test_challenge_and_events_require_verification_token(server):
    receiver = server.adapter().receiver
    handshake = build_signed_request({"type": "url_verification", "challenge": "c", "token": TOKEN})._replace(
        headers={}
    )
    assert await receiver.verify(handshake) and (await receiver.parse(handshake)).body == b'{"challenge":"c"}'
    assert not await receiver.verify(
        build_signed_request({"type": "url_verification", "challenge": "c", "token": "other"})
    )
    assert not await receiver.verify(server.build_message_request("hi", token="other"))


def test_webhook_requires_encrypt_key():
    with pytest.raises(InvalidConfig, match="encrypt_key"):
        Feishu(APP, SECRET, TOKEN)


async def test_revoked_token_and_send_in_progress_are_retried(server, bot):
    messages = await bot()
    await messages.send(ADDRESS, "one")
    server.tokens.clear()
    await messages.send(ADDRESS, "two")
    server.fail(400, {"code": 230049}, posted=True)
    assert (await messages.send(ADDRESS, "three")).status == "sent"
    assert server.get_texts() == ["one", "two", "three"]


async def test_missing_chat_fails_without_retry(server, bot):
    assert (await (await bot()).send("bot:oc_none", "hi")).failure.kind == "not_found"
    assert len(server.calls("post")) == 1


async def test_check_reports_invalid_secret(server):
    adapter = server.adapter(secret="a-wrong-secret")
    with pytest.raises(PlatformError, match=r"auth.*secret invalid"):
        await adapter.check()
    await adapter.close()


async def test_rich_post_yields_links_and_videos(server, bot):
    server.files["file_1"] = "file", b"video"
    links = [
        {"tag": "a", "text": "this", "href": "https://a.invalid/"},
        {"tag": "text", "text": " or "},
        {"tag": "a", "text": "https://b.invalid/", "href": "https://b.invalid/"},
    ]
    video = [{"tag": "media", "file_key": "file_1", "image_key": "img_cover"}]
    request = server.build_message_request("", message_type="post", content=json.dumps({"content": [links, video]}))
    inbound = await (await bot()).push_and_receive(request)
    assert inbound.text == "this (https://a.invalid/) or https://b.invalid/"
    assert [await attachment.read() for attachment in inbound.attachments] == [b"video"]


@pytest.mark.parametrize(("code", "kind"), [(99991662, "auth"), (99991673, "auth"), (11232, "rate_limit")])
async def test_error_is_classified_by_code(server, bot, code, kind):
    server.fail(400, {"code": code}, times=100)
    messages = await bot()
    id = (await messages.enqueue(ADDRESS, "hello")).id

    async def get_failure():
        failure = (await messages.state.get(id)).failure
        return failure if failure and failure.kind == kind else None

    assert (await wait_until(get_failure)).not_posted


@pytest.mark.parametrize("mode", ["card", "text", "raw"])
async def test_mention_notifies_one_user_unless_escaped(server, bot, mode):
    messages = await bot(render_as=mode)
    for text in mention(ADA, "Ada"), escape(mention(ADA, "Ada")), mention("all", "All"):
        await messages.send(ADDRESS, text)
    assert [(seen.mentioned_ids, seen.pings) for seen in server.list_messages()] == [([ADA], False), *[([], False)] * 2]


@pytest.mark.parametrize(("mode", "tag"), [("card", f"<at id={ADA}></at>"), ("text", f'<at user_id="{ADA}">Ada</at>')])
async def test_native_mention_notifies_unless_literal(server, bot, mode, tag):
    messages = await bot(render_as=mode)
    for text, is_plain in (tag, False), (escape(tag), False), (tag, True):
        await messages.send(ADDRESS, text, plain=is_plain)
    assert [seen.mentioned_ids for seen in server.list_messages()] == [[ADA], [], []]
