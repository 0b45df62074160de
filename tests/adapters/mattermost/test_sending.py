"""Sending to Mattermost: pending ids, reconciliation, threads, files and previews."""

import pytest

from sendledger import Button, File, InvalidConfig, InvalidMessage, mention
from sendledger.adapters import PlatformError, gateway_failure
from sendledger.adapters.mattermost import Mattermost
from tests.adapters.mattermost.fake_server import CALLBACKS, CHANNEL_ID, DIRECT, PEER, TOKEN, USER_ID, list_buttons
from tests.support.engines import Clock
from tests.support.wait import wait_for_event, wait_for_status, wait_until

TO = f"mm:{CHANNEL_ID}"


def get_texts(server, channel=CHANNEL_ID):
    return [post["message"] for post in server.shown(channel)]


@pytest.mark.parametrize(
    ("status", "id", "kind", "not_posted"),
    [
        (401, "api.context.session_expired.app_error", "auth", True),
        (400, "api.post.create_post.can_not_post_to_deleted.error", "permission", True),
        (400, "api.post.create_post.root_id.app_error", "not_found", True),
        (400, "model.post.is_valid.message_length.app_error", "invalid_payload", True),
        (501, "api.file.attachments.disabled.app_error", "permission", True),
        (500, "api.post.deduplicate_create_post.pending", "conflict", False),
        (500, "api.post.deduplicate_create_post.cache_error", "transient", False),
    ],
)
async def test_error_is_classified_by_id(server, status, id, kind, not_posted):
    server.fail_with_id(status, id, on="get_me")
    mattermost = Mattermost(TOKEN, server.url)
    with pytest.raises(PlatformError) as raised:
        await mattermost.probe()
    await mattermost.close()
    assert (raised.value.failure.kind, raised.value.failure.not_posted) == (kind, not_posted)


async def test_unknown_chat_fails_and_username_resolves(create_engine, server):
    async with create_engine() as messages:
        results = [await messages.send(f"mm:{to}", "hi") for to in (server.generate_id(), "@nobody", "@Ada")]
    assert [result.status for result in results] == ["failed", "failed", "sent"]
    assert get_texts(server, DIRECT) == ["hi"]


async def test_pending_id_deduplicates_retry_when_history_lags(create_engine, server):
    server.fail(posted=True)
    server.fail(200, {"order": [], "posts": {}}, on="list_posts")
    async with create_engine() as messages:
        await wait_for_status(messages, (await messages.enqueue(TO, "once")).id, "sent")
    assert (get_texts(server), len(server.calls("create_post"))) == (["once"], 2)


async def send_with_lost_response(create_engine, server, before_recovery, offset_seconds, **options):
    server.fail(posted=True)
    async with create_engine(backoff=10, max_backoff=10) as messages:
        id = (await messages.enqueue(TO, "once", **options)).id
        await wait_for_event(messages, id, "outcome_unknown")
    await before_recovery()
    async with create_engine(runtime=Clock(offset_seconds), timeout=5) as messages:
        return await wait_for_status(messages, id, "sent")


async def test_retry_after_server_restart_posts_no_duplicate(create_engine, server):
    async def restart():
        server.pending.clear()

    state = await send_with_lost_response(create_engine, server, restart, offset_seconds=11)
    assert [post["id"] for post in server.shown(CHANNEL_ID)] == [state.receipt.primary_id]


async def test_post_deleted_before_retry_counts_as_sent(create_engine, server):
    async def delete():
        server.shown(CHANNEL_ID)[0]["delete_at"] = 1

    state = await send_with_lost_response(create_engine, server, delete, offset_seconds=11)
    assert (state.receipt.primary_id, server.count()) == (None, 1)


async def test_reconcile_paginates_posts_with_equal_timestamps(create_engine, server):
    async def post_user_messages():
        create_at = server.shown(CHANNEL_ID)[0]["create_at"]
        for number in range(400):
            await server.say(CHANNEL_ID, "noise", create_at=create_at + number // 3)

    await send_with_lost_response(
        create_engine, server, post_user_messages, offset_seconds=60, attachments=[File(b"x", "a.txt")]
    )
    assert [len(server.calls(operation)) for operation in ("upload", "create_post", "list_posts")] == [1, 1, 3]


async def test_reconcile_ignores_marker_from_other_user(create_engine, server):
    async def change_author():
        server.shown(CHANNEL_ID)[0]["user_id"] = PEER
        server.pending.clear()

    state = await send_with_lost_response(create_engine, server, change_author, offset_seconds=60)
    assert state.receipt.primary_id == server.shown(CHANNEL_ID)[1]["id"]


async def test_reply_uses_thread_root_and_failed_lookup_needs_no_reconcile(create_engine, server):
    root = (await server.say(CHANNEL_ID, "root"))["id"]
    reply = (await server.say(CHANNEL_ID, "reply", root_id=root))["id"]
    server.fail(on="get_post")
    async with create_engine() as messages:
        result = await messages.send(TO, "answer", reply_to=reply)
    assert (result.receipt.primary.thread, server.shown(CHANNEL_ID)[0]["root_id"]) == (root, root)
    assert not server.calls("list_posts")


async def test_post_without_its_file_is_replaced_by_its_text(create_engine, server):
    server.attaches_files = False
    async with create_engine() as messages:
        result = await messages.send(TO, "see", attachments=[File(b"x", "a.txt")])
    assert (result.status, get_texts(server)) == ("partial_failed", ["see"])


async def test_edit_keeps_marker_replaces_buttons_and_suppresses_mentions(create_engine, server):
    async with create_engine(**CALLBACKS) as messages:
        row = ["Yes", Button("@all docs", url="https://x.example/")]
        sent = await messages.send(TO, "calm", buttons=[row], origin=gateway_failure())
        (post,) = server.shown(CHANNEL_ID)
        marker = post["props"]["sendledger"]
        assert post["props"]["attachments"][0]["text"] == "[@\u200ball docs](https://x.example/)"
        await messages.edit(sent, "@channel @here")
    assert (post["message"], post["props"]["sendledger"], list_buttons(post)) == (
        "@\u200bchannel @\u200bhere",
        marker,
        [],
    )


@pytest.mark.parametrize("old_text", ["old", ""])
async def test_edit_removes_native_content(create_engine, server, old_text):
    async with create_engine() as messages:
        sent = await messages.send(TO, old_text, native={"props": {"card": "More", "ticket": "7"}})
        await messages.edit(sent, "new")
    (post,) = server.shown(CHANNEL_ID)
    assert (post["message"], post["props"].get("card"), post["props"]["ticket"]) == ("new", None, "7")


async def test_forbidden_delete_fails(create_engine, server):
    server.permissions.remove("delete_post")
    async with create_engine() as messages:
        assert (await messages.delete(await messages.send(TO, "stays"))).status == "failed"


async def test_preview_shows_progress_and_becomes_final(create_engine, server):
    async with create_engine() as messages, messages.live(TO) as live:
        await live.progress("searching")
        await wait_until(lambda: get_texts(server) == ["*searching*"])
        await live.append("found")
        await live.progress("reading")
        await wait_until(lambda: get_texts(server) == ["found\n\n*reading*"])
        await live.append(" it")
    assert (get_texts(server), server.count()) == (["found it"], 1)


@pytest.mark.parametrize("fault", ["too old to edit", "deleted"])
async def test_uneditable_preview_is_replaced_by_new_final(create_engine, server, fault):
    async with create_engine() as messages:
        async with messages.live(TO) as live:
            await live.append("draft")
            await wait_for_event(messages, live.id, "preview_shown")
            if fault == "deleted":
                server.shown(CHANNEL_ID)[0]["delete_at"] = 1
            else:
                server.fail_with_id(
                    400, "api.post.update_post.permissions_time_limit.app_error", on="patch_post", times=9
                )
            await live.append(" and final")
        await messages.until_idle()
    assert (get_texts(server), server.count()) == (["draft and final"], 2)
    assert [request.operation for request in server.requests if request.method in ("POST", "DELETE")][:2] == [
        "create_post"
    ] * 2


async def test_preview_with_lost_response_is_reconciled_and_deleted(create_engine, server):
    server.fail(posted=True)
    async with create_engine() as messages, messages.live(TO) as live:
        await live.append("one")
        await wait_for_event(messages, live.id, "preview_failed")
        await live.append(" two")
    async with create_engine(runtime=Clock(60)):
        await wait_until(lambda: get_texts(server) == ["one two"])


async def test_check_reports_missing_permissions(server):
    mattermost = Mattermost(TOKEN, f"{server.url}/api/v4/")
    assert (await mattermost.check()).startswith("@ledger (id bot")
    server.permissions = ["create_post", "read_channel", "edit_post", "delete_post"]
    with pytest.raises(PlatformError, match="lacks read_channel_content, upload_file"):
        await mattermost.check()
    await mattermost.close()


@pytest.mark.parametrize(
    "settings",
    [{"token": ""}, {"webhook_url": "http://127.0.0.1"}, {"command_tokens": "one"}, {"command_tokens": [""]}],
)
def test_invalid_settings_are_rejected(settings):
    with pytest.raises(InvalidConfig):
        Mattermost(**{"token": TOKEN, "api_url": "http://127.0.0.1"} | settings)


@pytest.mark.parametrize(
    ("to", "options"),
    [("town-square", {}), (CHANNEL_ID, {"buttons": ["Yes"]}), (CHANNEL_ID, {"native": {"channel_id": DIRECT}})],
)
async def test_invalid_message_is_rejected_before_recording(create_engine, to, options):
    with pytest.raises(InvalidMessage, match="Mattermost"):
        await create_engine().enqueue(f"mm:{to}", "hi", **options)


async def test_mention_is_resolved_to_current_username(create_engine, server):
    unknown_id = "9" * 26
    async with create_engine() as messages:
        sent = await messages.send(f"mm:{CHANNEL_ID}", f"{mention(USER_ID, 'all')}, {mention(unknown_id)}")
        assert server.shown(CHANNEL_ID)[0]["message"] == f"@ada, @\u200b{unknown_id}"
        await messages.edit(sent, f"to{mention(USER_ID)}s")
    assert server.shown(CHANNEL_ID)[0]["message"] == "to\u200b@ada\u200bs"


async def test_ephemeral_message_goes_to_direct_channel(create_engine, server):
    async with create_engine() as messages:
        await messages.send(f"mm:{CHANNEL_ID}", "secret", visible_to=USER_ID)
    assert (server.shown(CHANNEL_ID), [post["message"] for post in server.shown(DIRECT)]) == ([], ["secret"])


async def test_reaction_uses_name_that_server_knows(create_engine, server):
    async with create_engine() as messages:
        sent = await messages.send(f"mm:{CHANNEL_ID}", "text")
        statuses = [(await messages.add_reaction(sent, emoji)).status for emoji in ("🤖", "🫨")]
        assert (statuses, list(server.reactions[sent.receipt.primary_id])) == (["sent", "failed"], ["robot_face"])
        await messages.remove_reaction(sent, "🤖")
    assert server.reactions[sent.receipt.primary_id] == {}


async def test_username_is_resolved_again_after_rename(create_engine, server):
    async with create_engine() as messages:
        await messages.send("mm:@ada", "first owner")
        server.user_ids_by_name["ada"] = PEER
        await messages.send("mm:@ada", "second owner")
    assert (get_texts(server, DIRECT), get_texts(server)) == (["first owner"], ["second owner"])
