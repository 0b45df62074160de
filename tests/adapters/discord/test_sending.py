import pytest

from sendledger import File, escape, mention
from sendledger.adapters import Button, InvalidConfig, InvalidMessage, PlatformError
from sendledger.adapters.discord import Discord
from sendledger.adapters.discord.errors import create_error
from sendledger.adapters.http import Response
from sendledger.adapters.markdown import split
from sendledger.adapters.support.redaction import Secrets
from sendledger.domain.relation import Reply
from tests.adapters.discord.fake_server import BOT, GUILD, HISTORY, ROLE, THREAD, TOKEN
from tests.support.engines import Clock, defer_reconciliation
from tests.support.wait import wait_for_status, wait_until

MASS_MENTIONS = "@everyone @here <@&901>"


@pytest.mark.parametrize(
    ("markdown", "expected"),
    [
        ("**bold** and a__b, ||hidden||", "**bold** and a\\_\\_b, ||hidden||"),
        ("##### deep", "### deep"),
        ("-# not small", "\\-# not small"),
        ("````\na ``` b\n````", "```\na `\u200b`\u200b` b\n```"),
        ("[a](https://a.example/?b=1&amp;copy;=2)", "[a](https://a.example/?b=1&copy;=2)"),
        ("<t:1:R> <a:_a_:1> </a b:1> <id:guide>", "<t:1:R> <a:_a_:1> </a b:1> <id:guide>"),
        (escape("<t:1:R> <:a:1>"), "\\<t:1:R> \\<:a:1>"),
        ("@all <@7> <#1>", "@all <@7> <#1>"),
    ],
)
def test_markdown_rendering(markdown, expected):
    assert [part.text for part in split(markdown, Discord.dialect, 2000, "code_points")] == [expected]


@pytest.mark.parametrize(
    ("status", "body", "expected"),
    [
        (429, '"retry_after": 1.5, "global": false', ("rate_limit", True, 1.5, True)),
        (429, '"retry_after": 1.5, "global": true', ("rate_limit", True, 1.5, False)),
        (400, '"code": 20028', ("rate_limit", True, None, True)),
        (401, '"code": 0', ("auth", True, None, False)),
        (400, '"code": 50083', ("permission", True, None, False)),
        (401, '"code": 50027', ("not_found", True, None, False)),
        (403, '"code": 400001', ("invalid_payload", True, None, False)),
        (400, '"code": 200000', ("permission", True, None, False)),
        (403, '"code": 40333', ("transient", True, None, False)),
        (404, '"code": 10003', ("not_found", True, None, False)),
        (413, '"code": 40005', ("invalid_payload", True, None, False)),
        (400, '"code": 130000', ("transient", False, None, False)),
        (500, '"code": 50013', ("transient", False, None, False)),
        (502, "<html>", ("transient", False, None, False)),
    ],
)
def test_error_code_overrides_http_status(status, body, expected):
    failure = create_error(Response(status, {}, f'{{"message": "no", {body}}}'.encode(), Secrets())).failure
    assert (failure.kind, failure.not_posted, failure.retry_after, failure.is_chat_scoped) == expected


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"buttons": [list("abcdef")]}, "5 rows of 5"),
        ({"buttons": ["x" * 81]}, "80 characters"),
        ({"buttons": [Button("a", "same"), Button("b", "same")]}, "must be unique"),
        ({"native": {"allowed_mentions": {"parse": ["everyone"]}}}, "not allowed_mentions"),
    ],
)
async def test_invalid_body_is_rejected_before_recording(create_engine, options, cause):
    with pytest.raises(InvalidMessage, match=cause):
        create_engine().draft("dc:1", "text", **options)


@pytest.mark.parametrize("settings", [{"token": f"Bot {TOKEN}"}, {"token": TOKEN, "nonce_window": 3600}])
def test_config_error_omits_token(settings):
    with pytest.raises(InvalidConfig) as raised:
        Discord(**settings)
    assert TOKEN not in str(raised.value)


async def test_check_reports_bot_and_missing_intent(server):
    discord = Discord(TOKEN, server.url)
    assert await discord.check() == "@ledger (id 101)"
    server.has_content_intent = False
    with pytest.raises(PlatformError, match="Message Content"):
        await discord.check()
    await discord.close()


async def test_mass_mentions_are_suppressed_in_send_edit_and_preview(start_engine, server):
    messages = await start_engine()
    await messages.edit(await messages.send("dc:1", MASS_MENTIONS), f"again {MASS_MENTIONS}")
    async with messages.live("dc:1") as live:
        await live.append(MASS_MENTIONS)
        await wait_until(lambda: len(server.get_texts()) == 2)
        await live.finish(f"{MASS_MENTIONS} done")
    forms = [request.fields for request in server.calls("post") + server.calls("edit")]
    assert len(forms) >= 4
    assert all(
        set(form["allowed_mentions"]["parse"]) <= {"users"} and "@everyone" not in form["content"] for form in forms
    )


async def test_user_mention_notifies_unless_literal(start_engine, server):
    messages = await start_engine()
    await messages.send("dc:1", f"<@7> {mention('8', 'Bo')} {escape('<@9>')} {MASS_MENTIONS}")
    await messages.send("dc:1", "<@7>", plain=True)
    actual = [(post["notified_ids"], post["mention_everyone"]) for post in server.list_bot_messages()]
    assert actual == [(["7", "8"], False), ([], False)]


async def test_text_is_posted_without_attach_files_permission(start_engine, server):
    server.fail(403, {"code": 50013, "message": "Missing Permissions"})
    await (await start_engine()).send("dc:1", "summary", attachments=[File(b"x", "a.txt")])
    assert server.get_texts()[0] == "summary"


async def test_exhausted_bucket_delays_only_its_channel(start_engine, server):
    messages = await start_engine()
    server.rate_limit_headers = {"X-RateLimit-Remaining": "0", "X-RateLimit-Reset-After": "30.5"}
    await messages.send("dc:1", "last one")
    delayed = await messages.enqueue("dc:1", "too soon")

    async def get_failure():
        return (await messages.state.get(delayed.id)).failure

    assert (await wait_until(get_failure)).retry_after > 15
    assert (await messages.send("dc:2", "elsewhere")).status == "sent"
    assert len(server.calls("post")) == 2


async def test_dm_channel_is_created_once(start_engine, server):
    messages = await start_engine()
    server.fail(on="create_dm", drop=True)
    sent = await messages.send("dc:@7", "hello")
    await messages.edit(sent, "hello again")
    await messages.send("dc:@7", "bye")
    assert server.get_texts("557") == ["hello again", "bye"]
    assert [request.status for request in server.calls("create_dm")] == [0, 200]


async def test_edit_and_delete_in_thread(start_engine, server):
    messages, thread = await start_engine(), server.open_channel(type=THREAD, parent_id="1")
    sent = await messages.send("dc:1", "one", relation=Reply(thread=thread))
    await messages.edit(sent, "two")
    assert server.get_texts(thread) == ["two"]
    await messages.delete(sent)
    assert server.get_texts(thread) == []


async def test_edit_keeps_attachment_and_clears_buttons(start_engine, server):
    messages = await start_engine()
    await messages.edit(await messages.send("dc:1", "one", attachments=[File(b"x", "a.txt")], buttons=["Go"]), "two")
    [post] = server.list_bot_messages()
    assert (post["content"], len(post["attachments"]), post["components"]) == ("two", 1, [])


async def test_unknown_channel_fails_and_revoked_token_pauses(start_engine, server):
    messages = await start_engine()
    assert (await messages.send("dc:404", "lost")).failure.kind == "not_found"
    assert (await messages.send("dc:1", "fine")).status == "sent"
    server.bots.clear()
    queued = await messages.enqueue("dc:1", "waits")
    await wait_until(lambda: server.calls("post")[-1].status == 401)
    await wait_for_status(messages, queued.id, "pending")
    assert [request.status for request in server.calls("post")] == [404, 200, 401]


async def show_preview(server, live, text="draft"):
    await live.append(text)
    return dict((await wait_until(server.list_bot_messages))[0])


async def test_live_message_edits_one_reply(start_engine, server):
    messages, question = await start_engine(), server.say("question")
    async with messages.live("dc:1", relation=Reply(question["id"])) as live:
        await live.progress("searching")
        await wait_until(lambda: "searching" in "".join(server.get_texts()))
        await live.append("draft")
        await wait_until(lambda: "draft" in "".join(server.get_texts()))
        result = await live.finish("final")
    [post] = server.list_bot_messages()
    assert (post["content"], post["message_reference"]["message_id"]) == ("final", question["id"])
    assert (len(server.calls("post")), result.receipt.primary.reply_to) == (1, question["id"])


@pytest.mark.parametrize("cause", ["media", "explicit reply"])
async def test_incompatible_preview_is_deleted_after_final(start_engine, server, cause):
    messages, question, other = await start_engine(), server.say("question"), server.say("another")
    options = {"attachments": [File(b"x", "a.txt")]} if cause == "media" else {"relation": Reply(other["id"])}
    async with messages.live("dc:1", relation=Reply(question["id"])) as live:
        preview = await show_preview(server, live)
        await live.finish("final", **options)
    await wait_until(lambda: server.get_texts() == ["final"])
    [post] = server.list_bot_messages()
    assert post["id"] != preview["id"]
    assert post["message_reference"]["message_id"] == (question if cause == "media" else other)["id"]
    assert [request.operation for request in server.requests if request.method != "GET"] == ["post", "post", "delete"]


async def test_error_interrupts_preview_and_uses_new_nonce(start_engine, server):
    messages = await start_engine()
    async with messages.live("dc:1") as live:
        await show_preview(server, live)
        await live.finish("the tool failed", error=True)
    await wait_until(lambda: server.get_texts() == ["draft\n(interrupted)", "the tool failed"])
    assert len({request.fields["nonce"] for request in server.calls("post")}) == 2


async def test_final_is_new_message_if_preview_was_deleted(start_engine, server):
    messages = await start_engine()
    async with messages.live("dc:1") as live:
        del server.chats["1"][(await show_preview(server, live))["id"]]
        assert (await live.finish("final")).status == "sent"
    assert server.get_texts() == ["final"]


@pytest.fixture
def send_with_lost_response(create_engine, server):
    """Return a function that sends until the outcome is unknown, and stops the engine before recovery."""

    async def send_with_lost_response(text, *, posted, to="dc:1", **options):
        server.fail(posted=posted, drop=True)
        async with defer_reconciliation(create_engine(nonce_window=0, timeout=5, settle=1)) as messages:
            queued = await messages.enqueue(to, text, **options)
            await wait_for_status(messages, queued.id, "unknown_after_send")
        return queued.id

    return send_with_lost_response


@pytest.fixture
def run_recovery(create_engine, server):
    async def run_recovery(id):
        server.nonces.clear()
        async with create_engine(runtime=Clock(offset_seconds=600), max_checks=1) as messages:
            await messages.until_idle()
            return await messages.state.get(id)

    return run_recovery


async def test_lost_response_is_retried_with_same_nonce(start_engine, server):
    server.fail(posted=True, drop=True)
    sent = await (await start_engine()).send("dc:1", "once")
    first, second = (request.fields["nonce"] for request in server.calls("post"))
    assert first == second
    assert [message["id"] for message in server.list_bot_messages()] == [sent.receipt.primary_id]


async def test_retried_nonce_of_deleted_message_counts_as_sent(send_with_lost_response, start_engine, server):
    id = await send_with_lost_response("once", posted=True)
    server.chats["1"].clear()
    await wait_for_status(await start_engine(), id, "sent")
    assert (server.get_texts(), server.calls("post")[-1].status) == ([], 404)


@pytest.mark.parametrize("posted", [True, False])
async def test_reconcile_skips_message_with_receipt(
    create_engine, send_with_lost_response, run_recovery, server, posted
):
    async with create_engine() as messages:
        await messages.send("dc:1", "ok")
    state = await run_recovery(await send_with_lost_response("ok", posted=posted))
    assert server.get_texts() == ["ok", "ok"]
    assert (state.receipt.primary_id, state.attempts) == (server.list_bot_messages()[1]["id"], 1 if posted else 2)


async def test_reconcile_is_unresolved_for_identical_concurrent_sends(send_with_lost_response, run_recovery, server):
    thread = server.open_channel(type=THREAD, parent_id="1")
    ids = [
        await send_with_lost_response("ok", posted=True, to=f"dc:{thread}"),
        await send_with_lost_response("ok", posted=False, relation=Reply(thread=thread)),
    ]
    assert [(await run_recovery(id)).status for id in ids] == ["unknown_after_send"] * 2
    assert server.get_texts(thread) == ["ok"]


@pytest.mark.parametrize("offset", [-3600, 3600])
async def test_reconcile_paginates_and_tolerates_clock_offset(send_with_lost_response, run_recovery, server, offset):
    server.clock_offset = offset
    id = await send_with_lost_response("once", posted=True)
    for _ in range(150):
        server.say("once")
    assert (await run_recovery(id)).receipt.primary_id == server.list_bot_messages()[0]["id"]
    assert server.get_texts() == ["once"]


async def test_reconcile_skips_message_older_than_attempt(send_with_lost_response, run_recovery, server):
    server.clock_offset = -7200
    server.say("daily report", author=BOT)
    server.clock_offset = 0
    await run_recovery(await send_with_lost_response("daily report", posted=False))
    assert server.get_texts() == ["daily report"] * 2


async def test_reconcile_is_unresolved_for_altered_text(send_with_lost_response, run_recovery, server):
    id = await send_with_lost_response("a \u202e b", posted=True)
    server.list_bot_messages()[0]["content"] = "a b"
    assert ((await run_recovery(id)).status, server.get_texts()) == ("unknown_after_send", ["a b"])


@pytest.mark.parametrize("in_thread", [False, True])
async def test_empty_history_is_unresolved_without_read_permission(
    send_with_lost_response, run_recovery, server, in_thread
):
    chat = server.open_channel(type=THREAD, parent_id="1") if in_thread else "1"
    server.set_overwrites("1", (ROLE, HISTORY, 0), (BOT["id"], 0, HISTORY), readable=False)
    state = await run_recovery(await send_with_lost_response("once", posted=True, to=f"dc:{chat}"))
    assert (state.status, server.get_texts(chat)) == ("unknown_after_send", ["once"])


async def test_empty_history_proves_not_sent_with_role_overwrite(send_with_lost_response, run_recovery, server):
    server.set_overwrites("1", (GUILD, 0, HISTORY), (ROLE, HISTORY, 0), readable=True)
    state = await run_recovery(await send_with_lost_response("once", posted=False))
    assert (state.status, server.get_texts()) == ("sent", ["once"])


@pytest.mark.parametrize("old_text", ["old", "a" * 2001, ""], ids=["caption", "separate text", "no text"])
@pytest.mark.parametrize("file_count", [0, 1, 2])
async def test_edit_removes_embeds_and_keeps_files(start_engine, server, old_text, file_count):
    messages, files = await start_engine(), [File(b"x", "a.txt")] * file_count
    sent = await messages.send("dc:1", old_text, attachments=files, native={"embeds": [{"title": "old"}]})
    assert (await messages.edit(sent, "new")).status == "sent"
    posts = server.list_bot_messages()
    assert [(post["content"], post["embeds"]) for post in posts if post["content"] or post.get("embeds")] == [
        ("new", [])
    ]
    assert sum(len(post["attachments"]) for post in posts) == file_count
