"""Sending to Slack: markup, errors, files, reconciliation and streams."""

import pytest

from sendledger import File, InvalidConfig, InvalidMessage, Reply
from sendledger.adapters import PlatformError
from sendledger.adapters.markdown import split
from sendledger.adapters.slack import Slack
from sendledger.adapters.slack.dialect import MRKDWN, to_markdown
from tests.adapters.slack.fake_server import (
    APP_TOKEN,
    BOTS,
    CHANNEL_ID,
    DIRECT,
    PEER_TOKEN,
    TOKEN,
    USER_ID,
    list_buttons,
)
from tests.support.engines import Clock, defer_reconciliation
from tests.support.wait import wait_for_event, wait_for_status, wait_until

RECIPIENT = {"user": USER_ID, "team": "T1"}


def get_texts(server, channel=CHANNEL_ID):
    return [message["text"] for message in server.shown(channel)]


async def start_thread(server, channel=CHANNEL_ID):
    return (await server.say(channel, "question"))["event"]["ts"]


@pytest.mark.parametrize(
    ("markdown", "mrkdwn", "streamed"),
    [
        ("**b** *i* ~~s~~ `a<b`", "*b* _i_ ~s~ `a&lt;b`", "**b** _i_ ~~s~~ `a<b`"),
        ("# Title", "*Title*", "**Title**"),
        (
            "[a|b](https://x.example/?a=1&b=|)",
            "<https://x.example/?a=1&amp;b=%7C|a|b>",
            "[a|b](https://x.example/?a=1&b=%7C)",
        ),
        ("> quote", "&gt; quote", "> quote"),
        ("```py\na * b\n```", "```\na * b\n```", "```\na * b\n```"),
        (r"\*x\* snake_case [1]", "\xad*\xadx\xad*\xad snake_case [1]", r"\*x\* snake_case \[1\]"),
        ("un**sur**e", "un\u200b*sur*\u200be", "un\u200b**sur**\u200be"),
        ("<@U123> <!here>", "<@U123> &lt;\u200b!here&gt;", "<@U123> &lt;\u200b!here&gt;"),
    ],
)
def test_markdown_converts_to_mrkdwn_and_back(markdown, mrkdwn, streamed):
    assert [part.text for part in split(markdown, MRKDWN, 4000, "utf16")] == [mrkdwn]
    assert to_markdown(mrkdwn) == streamed


async def test_mass_mentions_are_suppressed_in_edit_and_fallback(create_engine, server):
    mass_mentions = "*all* <!channel> <!subteam^S1> @here @everyone"
    async with create_engine() as messages:
        await messages.edit(await messages.send(f"slack:{CHANNEL_ID}", "calm"), mass_mentions)
        server.fail_with_code("invalid_blocks")
        await messages.send(f"slack:{CHANNEL_ID}", mass_mentions)
    assert [("channel" in text, "<!" in text) for text in get_texts(server)] == [(True, False)] * 2


@pytest.mark.parametrize(
    ("code", "kind", "not_posted"),
    [
        ("ratelimited", "rate_limit", True),
        ("token_revoked", "auth", True),
        ("restricted_action_thread_locked", "permission", True),
        ("channel_not_found", "not_found", True),
        ("invalid_metadata_format", "invalid_payload", True),
        ("attachment_payload_limit_exceeded", "invalid_payload", True),
        ("app_access_restricted", "permission", True),
        ("accesslimited", "auth", True),
        ("request_timeout", "transient", True),
        ("fatal_error", "transient", False),
        ("something_new", "unknown", False),
    ],
)
async def test_error_with_http_200_is_classified_by_code(server, code, kind, not_posted):
    server.fail_with_code(code, on="auth.test")
    slack = Slack(TOKEN, server.url)
    with pytest.raises(PlatformError) as raised:
        await slack.probe()
    await slack.close()
    assert (raised.value.failure.kind, raised.value.failure.not_posted) == (kind, not_posted)


async def test_unknown_channel_fails_without_blocking_others(create_engine, server):
    async with create_engine() as messages:
        lost, sent = await messages.send("slack:CNONE", "a"), await messages.send(f"slack:{CHANNEL_ID}", "b")
    assert (lost.status, lost.failure.detail, sent.status) == ("failed", "channel_not_found", "sent")
    assert len(server.calls("chat.postMessage")) == 2


async def test_all_reply_parts_go_to_thread(create_engine, server):
    root = await start_thread(server)
    async with create_engine() as messages:
        result = await messages.send(f"slack:{CHANNEL_ID}", "word " * 1000, reply_to=root)
    assert [(part.platform_id, part.thread) for part in result.receipt.parts] == [
        (message["ts"], root) for message in server.shown(CHANNEL_ID)
    ]
    assert [message["thread_ts"] for message in server.shown(CHANNEL_ID)] == [root, root]


async def test_send_and_edit_by_user_id(create_engine, server):
    async with create_engine() as messages:
        await messages.edit(await messages.send(f"slack:{USER_ID}", "one", buttons=["Yes"]), "two")
    assert [(message["text"], list_buttons(message)) for message in server.shown(DIRECT)] == [("two", [])]


async def test_buttons_go_with_text_and_delete_removes_file(create_engine, server):
    async with create_engine() as messages:
        sent = await messages.send(f"slack:{CHANNEL_ID}", "see", buttons=["Yes"], attachments=[File(b"x", "a.txt")])
        assert [(len(list_buttons(message)), "files" in message) for message in server.shown(CHANNEL_ID)] == [
            (1, False),
            (0, True),
        ]
        await messages.delete(sent)
    assert not server.shown(CHANNEL_ID)


async def send_with_lost_response(
    create_engine, server, to, *text, on="chat.postMessage", posted=True, before_recovery=None, **options
):
    server.fail(drop=True, posted=posted, on=on)
    async with defer_reconciliation(create_engine()) as messages:
        id = (await messages.enqueue(f"slack:{to}", *text, **options)).id
        await wait_for_status(messages, id, "unknown_after_send")
    server.faults.clear()
    if before_recovery:
        await before_recovery()
    async with create_engine(runtime=Clock(60)) as messages:
        return await wait_for_status(messages, id, "sent")


@pytest.mark.parametrize("posted", [True, False])
async def test_lost_file_response_uploads_and_posts_once(create_engine, server, posted):
    files = [File(b"bytes", "a.txt")]
    await send_with_lost_response(
        create_engine, server, CHANNEL_ID, on="files.completeUploadExternal", posted=posted, attachments=files
    )
    assert (len(server.shown(CHANNEL_ID)), len(server.files)) == (1, 1)


@pytest.mark.parametrize("parent", ["nothing", "a root", "a reply", "a missing message"])
async def test_reconcile_paginates_history(create_engine, server, parent):
    root = await start_thread(server)
    reply = (await server.say(CHANNEL_ID, "more", thread_ts=root))["event"]["ts"]
    for _ in range(20):
        await server.say(CHANNEL_ID, "earlier", thread_ts=root)

    async def post_user_messages():
        for _ in range(40):
            await server.say(CHANNEL_ID, "later")

    reply_to = {"a root": root, "a reply": reply, "a missing message": "1.000001"}.get(parent)
    state = await send_with_lost_response(
        create_engine, server, CHANNEL_ID, "once", before_recovery=post_user_messages, reply_to=reply_to
    )
    assert [message["ts"] for message in server.shown(CHANNEL_ID)] == [state.receipt.primary_id]


async def test_reconcile_ignores_marker_from_other_bot(create_engine, server):
    async def change_author():
        server.shown(CHANNEL_ID)[0].update(BOTS[PEER_TOKEN])

    await send_with_lost_response(create_engine, server, CHANNEL_ID, "once", before_recovery=change_author)
    assert [message["bot_id"] for message in server.shown(CHANNEL_ID)] == ["BPEER", "BBOT"]


@pytest.mark.parametrize("cause", ["no history scope", "no metadata"])
@pytest.mark.usefixtures("idle_clock")
async def test_unreconcilable_message_is_not_resent(create_engine, server, cause):
    server.keeps_metadata = cause != "no metadata"
    server.scopes -= {"channels:history"} if server.keeps_metadata else set()
    async with create_engine(timeout=0.5, max_checks=1) as messages:
        await messages.send(f"slack:{CHANNEL_ID}", "first")
        server.fail_with_code("fatal_error", posted=True)
        assert (await messages.send(f"slack:{CHANNEL_ID}", "second")).status == "unknown"
        await messages.until_idle()
    assert get_texts(server) == ["first", "second"]


async def test_thread_reply_streams_by_default_and_ends_with_marker(create_engine, server):
    relation = Reply(thread=await start_thread(server), context=RECIPIENT)
    async with create_engine() as messages, messages.live(f"slack:{CHANNEL_ID}", relation=relation) as live:
        for chunk in "**one** ", "two ":
            await live.append(chunk + "\n\n")
            await wait_until(lambda chunk=chunk: any(chunk.strip() in message for message in server.streams.values()))
        await live.append("three")
    assert (get_texts(server), server.streams) == (["*one*\n\ntwo\n\nthree"], {})
    assert "metadata" in server.shown(CHANNEL_ID)[0]
    assert not server.calls("chat.postMessage")


@pytest.mark.parametrize("scenario", ["top-level direct message", "thread without recipient", "rejected stream"])
async def test_preview_falls_back_to_edits(create_engine, server, scenario):
    channel = CHANNEL_ID if "without recipient" in scenario else DIRECT
    to = channel if "top-level" in scenario else f"{channel}/{await start_thread(server, channel)}"
    server.fail_with_code("channel_type_not_supported", on="chat.startStream")
    async with create_engine() as messages, messages.live(f"slack:{to}") as live:
        await live.append("one\n\n")
        await wait_until(lambda: get_texts(server, channel) == ["one"])
        await live.append("two")
    assert get_texts(server, channel) == ["one\n\ntwo"]
    assert (len(server.calls("chat.postMessage")), len(server.calls("chat.startStream"))) == (1, "rejected" in scenario)


@pytest.mark.parametrize("fault", ["expires", "lost response"])
async def test_failed_stream_ends_without_duplicate_text(create_engine, server, fault):
    async with (
        create_engine() as messages,
        messages.live(f"slack:{DIRECT}/{await start_thread(server, DIRECT)}") as live,
    ):
        await live.append("one\n\n")
        await wait_until(lambda: server.streams)
        server.streams.clear() if fault == "expires" else server.fail(on="chat.appendStream", posted=True)
        await live.append("two\n\n")
        await wait_until(lambda: get_texts(server, DIRECT) == ["one\n\ntwo"])
        await live.append("three")
    assert get_texts(server, DIRECT) == ["one\n\ntwo\n\nthree"]


@pytest.mark.parametrize("start_method", ["chat.startStream", "chat.postMessage"])
async def test_preview_with_lost_response_is_reconciled_and_deleted(create_engine, server, start_method):
    to = f"slack:{DIRECT}/{await start_thread(server, DIRECT)}"
    server.fail(on=start_method, posted=True)
    async with (
        create_engine() as messages,
        messages.live(to, mode="native" if "Stream" in start_method else "partial") as live,
    ):
        await live.append("**one**\n\n")
        await wait_for_event(messages, live.id, "preview_failed")
        await live.append("two")
    async with create_engine(runtime=Clock(60)):
        await wait_until(lambda: get_texts(server, DIRECT) == ["*one*\n\ntwo"])
    assert not server.streams


async def test_error_stops_stream_and_is_separate_message(create_engine, server):
    async with (
        create_engine() as messages,
        messages.live(f"slack:{DIRECT}/{await start_thread(server, DIRECT)}") as live,
    ):
        await live.append("so far\n\n")
        await wait_until(lambda: server.streams)
        await live.finish("the tool failed", error=True)
        await messages.until_idle()
    assert [text.split("\n")[0] for text in get_texts(server, DIRECT)] == ["so far", "the tool failed"]
    assert not server.streams


async def test_rate_limited_stream_stops_appending_and_completes(create_engine, server):
    server.fail(429, {}, headers={"Retry-After": "30"}, on="chat.appendStream")
    async with (
        create_engine() as messages,
        messages.live(f"slack:{DIRECT}/{await start_thread(server, DIRECT)}") as live,
    ):
        await live.append("one\n\n")
        await wait_until(lambda: server.streams)
        await live.append("two\n\n")
        await wait_for_event(messages, live.id, "preview_failed")
        await live.append("three\n\n")
        assert (await live.finish(timeout=20)).status == "sent"
    assert (len(server.calls("chat.appendStream")), get_texts(server, DIRECT)) == (1, ["one\n\ntwo\n\nthree"])


@pytest.mark.parametrize("method", ["chat.postMessage", "chat.update"])
async def test_rate_limit_of_one_method_does_not_delay_a_post_to_another_chat(create_engine, server, method):
    async with create_engine() as messages:
        sent = await messages.send(f"slack:{DIRECT}", "old")
        server.fail(429, {}, headers={"Retry-After": "600"}, on=method)
        if method == "chat.update":
            limited = await messages.edit(sent, "new", timeout=0.1)
        else:
            limited = await messages.enqueue(f"slack:{DIRECT}", "new")
        await wait_for_event(messages, limited.id, "retry_scheduled")
        assert (await messages.send(f"slack:{CHANNEL_ID}", "elsewhere", timeout=20)).status == "sent"


async def test_check_reports_missing_scopes(server):
    slack = Slack(TOKEN, server.url, app_token=APP_TOKEN)
    assert await slack.check() == "@ledger (id UBOT) in Acme"
    server.scopes -= {"files:write", "im:read"}
    assert (await slack.check()).endswith("lacks files:write, for sending files; lacks im:read, for backfill")
    server.scopes -= {"chat:write", "im:history"}
    with pytest.raises(PlatformError, match="lacks the scopes chat:write, im:history"):
        await slack.check()
    await slack.close()


@pytest.mark.parametrize(
    "settings",
    [{"token": ""}, {"app_token": TOKEN}, {"signing_secret": ""}, {"app_token": APP_TOKEN, "signing_secret": "s"}],
)
def test_invalid_credentials_are_rejected(settings):
    with pytest.raises(InvalidConfig):
        Slack(**{"token": TOKEN} | settings)


@pytest.mark.parametrize(
    ("to", "options"),
    [("#general", {}), (CHANNEL_ID, {"buttons": ["x" * 76]}), (CHANNEL_ID, {"native": {"channel": "CELSE"}})],
)
async def test_invalid_message_is_rejected_before_recording(create_engine, to, options):
    with pytest.raises(InvalidMessage, match="Slack"):
        await create_engine().enqueue(f"slack:{to}", "hi", **options)


async def test_file_reply_is_shared_under_thread_root(create_engine, server):
    root = await start_thread(server)
    reply = (await server.say(CHANNEL_ID, "more", thread_ts=root))["event"]["ts"]
    async with create_engine() as messages:
        await messages.send(f"slack:{CHANNEL_ID}", attachments=[File(b"x", "a.txt")], reply_to=reply)
    assert [message["thread_ts"] for message in server.shown(CHANNEL_ID)] == [root]
