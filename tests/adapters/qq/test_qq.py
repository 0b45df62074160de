import json

import pytest

from sendledger import File
from sendledger.adapters import PlatformError, WebhookRequest
from sendledger.adapters.markdown import escape
from sendledger.adapters.qq import QQ
from sendledger.domain.relation import Reply
from tests.adapters.qq.fake_server import ADA, APP, ROOM
from tests.support.wait import wait_until

ADDRESS, IMAGE_URL = f"bot:user/{ADA}", "https://files.invalid/a.png"


async def test_retry_reuses_msg_seq(server, bot):
    messages, reply = await bot(), Reply(server.open_reply_window())
    await messages.send(ADDRESS, "one", relation=reply)
    server.tokens.clear()
    await messages.send(ADDRESS, "two", relation=reply)
    first, second, retry = [call.fields["msg_seq"] for call in server.calls("post")]
    assert first != second == retry and server.get_contents() == ["one", "two"]


@pytest.mark.parametrize(("is_window_closed", "status"), [(False, "sent"), (True, "unknown")])
async def test_reply_with_lost_response_is_posted_once(server, bot, is_window_closed, status):
    server.fail(drop=True, posted=True)
    if is_window_closed:
        server.fail(400, {"code": 40034005})
    sent = await (await bot(proactive=False)).send(ADDRESS, "once", relation=Reply(server.open_reply_window()))
    assert (sent.status, server.get_contents(), len(server.calls("post"))) == (status, ["once"], 2)


@pytest.mark.parametrize("proactive", [True, False])
async def test_late_reply_and_non_reply_require_proactive(server, bot, proactive):
    messages = await bot(proactive=proactive)
    sent = [await messages.send(ADDRESS, "late", relation=Reply("expired")), await messages.send(ADDRESS, "proactive")]
    assert [result.status for result in sent] == ["sent" if proactive else "failed"] * 2
    assert server.get_contents() == ["late", "proactive"] * proactive


async def test_message_under_review_is_not_resent(server, bot):
    server.fail(202, {"code": 304023})
    assert (await (await bot()).send(ADDRESS, "hi")).status == "sent" and len(server.calls("post")) == 1


async def test_group_does_not_stream(server, bot):
    async with (await bot()).live(f"bot:group/{ROOM}", relation=Reply(server.open_reply_window())) as live:
        await live.append("one")
    assert server.get_contents() == ["one"] and not server.calls("frame")


async def test_expired_stream_falls_back_to_message(server, bot):
    async with (await bot()).live(ADDRESS, relation=Reply(server.open_reply_window())) as live:
        await live.append("one\n\n")
        await wait_until(server.get_contents)
        server.streams.clear()
        await live.append("two")
    await wait_until(lambda: server.get_contents() == ["one\n\ntwo"])
    assert len(server.calls("post")) == 1


async def test_first_frame_timeout_falls_back_to_message(server, bot):
    server.fail(504, on="frame")
    async with (await bot()).live(ADDRESS, relation=Reply(server.open_reply_window())) as live:
        await live.append("one\n\n")
        await wait_until(lambda: server.calls("frame"))
        await live.append("two")
    assert server.get_contents() == ["one\n\ntwo"] and len(server.calls("post")) == 1


async def test_final_frame_with_lost_response_causes_no_duplicate(server, bot):
    async with (await bot(max_attempts=3)).live(ADDRESS, relation=Reply(server.open_reply_window())) as live:
        await live.append("one\n\n")
        await wait_until(server.get_contents)
        server.fail(on="frame", drop=True, posted=True)
        assert (await live.finish()).status == "unknown"
    assert server.get_contents() == ["one"]


async def test_tag_in_stream_becomes_media(server, bot):
    async with (await bot()).live(ADDRESS, relation=Reply(server.open_reply_window()), attach_images=True) as live:
        await live.append(f"one\n\n<qqimg>{IMAGE_URL}</qqimg>\n\n")
        await wait_until(lambda: server.get_contents() == ["one"])
    await wait_until(lambda: server.get_contents() == ["one", IMAGE_URL])


async def test_media_tag_keeps_position(server, bot):
    await (await bot()).send(ADDRESS, f"before <qqimg>{IMAGE_URL}</qqimg> after", attach_images=True)
    assert server.get_contents() == ["before", IMAGE_URL, "after"]


@pytest.mark.parametrize("kind", ["img", "video", "voice", "file"])
async def test_media_tag_stays_text_without_attach_images(server, bot, kind):
    text = f"before <qq{kind}>{IMAGE_URL}</qq{kind}> after"
    await (await bot()).send(ADDRESS, text)
    assert (server.get_contents(), server.calls("upload")) == ([text], [])


async def test_media_tag_in_a_stream_stays_text_without_attach_images(server, bot):
    text = f"one <qqimg>{IMAGE_URL}</qqimg>"
    async with (await bot()).live(ADDRESS, relation=Reply(server.open_reply_window())) as live:
        await live.append(text)
        await wait_until(server.get_contents)
    await wait_until(lambda: server.get_contents() == [text])
    assert server.calls("upload") == []


async def test_local_paths_code_and_literal_text_never_become_media(server, bot, tmp_path):
    (path := tmp_path / "private.png").write_bytes(b"private")
    messages, tag = await bot(), f"<qqimg>{IMAGE_URL}</qqimg>"
    for text in f"<qqimg>{path}</qqimg>", f"<qqfile>{path.as_uri()}</qqfile>", f"`{tag}`", escape(tag):
        await messages.send(ADDRESS, text, attach_images=True)
    await messages.send(ADDRESS, tag, plain=True, attach_images=True)
    assert not server.calls("upload") and server.get_contents()[2:] == [tag] * 3


async def synthesize_speech(text):
    return b"#!SILK " + text.encode()


async def raise_error(text):
    raise RuntimeError


@pytest.mark.parametrize(
    ("speech", "content"), [(synthesize_speech, b"#!SILK hello"), (raise_error, "hello"), (None, "hello")]
)
async def test_qqsay_uses_speech_callback_or_falls_back_to_text(server, bot, speech, content):
    await (await bot(speech=speech)).send(ADDRESS, "<qqsay>hello</qqsay>")
    assert server.get_contents() == [content]
    assert [message.voice for message in server.messages.values()] == [speech is synthesize_speech]


async def test_rejected_markdown_falls_back_to_text(server, bot):
    server.accepts_markdown = False
    await (await bot(markdown=True)).send(ADDRESS, "**hi**")
    assert server.calls("post")[0].fields["markdown"] == {"content": "**hi**"} and server.get_contents() == ["hi"]


async def test_group_reply_is_passive_and_download_omits_token(server, bot):
    files = [{"url": f"{server.url}/download", "content_type": "image/png"}]
    inbound = await (await bot()).push_and_receive(server.build_message_request(" ping", group=True, attachments=files))
    (posted,) = server.calls("post")
    assert posted.path == f"/v2/groups/{ROOM}/messages" and posted.fields["msg_id"] in server.reply_windows
    assert await inbound.attachments[0].read() == b"picture"
    assert "Authorization" not in server.calls("download")[0].headers


async def test_check_reports_invalid_secret(server):
    adapter = server.adapter(secret="a-wrong-secret")
    with pytest.raises(PlatformError, match=r"auth.*100016"):
        await adapter.check()
    await adapter.close()


def build_validation_request(token):
    body = json.dumps({"op": 13, "d": {"plain_token": token, "event_ts": "1725442341"}})
    return WebhookRequest("POST", {}, {}, body.encode())


async def test_validation_matches_published_vector_and_rejects_json():
    receiver, request = QQ(APP, "DG5g3B4j9X2KOErG").receiver, build_validation_request("Arq0D5A61EgUu4OxUvOp")
    assert await receiver.verify(request)
    assert json.loads((await receiver.parse(request)).body)["signature"] == (
        "87befc99c42c651b3aac0278e71ada338433ae26fcb24307bdc5ad38c1adc2d0"
        "1bcfcadc0842edac85e85205028a1132afe09280305f13aa6909ffc2d652c706"
    )
    with pytest.raises(ValueError, match="plain_token"):
        await receiver.parse(build_validation_request('{"op":0}'))


async def test_published_event_signature_is_accepted():
    signature = (
        "865ad13a61752ca65e26bde6676459cd36cf1be609375b37bd62af366e1dc25a"
        "8dc789ba7f14e017ada3d554c671a911bfdf075ba54835b23391d509579ed002"
    )
    headers = {"x-signature-ed25519": signature, "x-signature-timestamp": "1725442341"}
    body = json.dumps({"op": 0, "d": {}, "t": "GATEWAY_EVENT_NAME"}, indent=2).encode()
    assert await QQ(APP, "naOC0ocQE3shWLAfffVLB1rhYPG7").receiver.verify(WebhookRequest("POST", headers, {}, body))


async def test_reply_to_unknown_message_is_sent_proactively(server, bot):
    await (await bot()).send(ADDRESS, "late", relation=Reply("forgotten"))
    assert server.get_contents() == ["late"]


async def test_rate_limited_token_request_does_not_pause_channel(server, bot):
    server.fail(200, {"code": 100001, "message": "Too many requests"}, on="grant")
    assert (await (await bot()).send(ADDRESS, "hi")).status == "sent"


@pytest.mark.parametrize(("is_you", "kind"), [(True, "command"), (False, "message")])
async def test_group_message_create_translates_mentions(server, is_you, kind):
    mentions = [{"member_openid": "B0T", "is_you": is_you}]
    request = server.build_message_request("<@B0T> /help", group=True, kind="GROUP_MESSAGE_CREATE", mentions=mentions)
    [inbound] = await server.adapter().receiver.parse(request)
    assert (inbound.kind, inbound.target.id, inbound.mentioned) == (kind, ROOM, is_you)


async def test_uploaded_file_keeps_name(server, bot):
    await (await bot()).send(ADDRESS, attachments=[File(b"%PDF", "bill.pdf")])
    assert server.calls("upload")[0].fields["file_name"] == "bill.pdf"
