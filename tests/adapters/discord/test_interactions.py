"""Replies to slash commands and clicks."""

import asyncio
import dataclasses

import pytest
from msgspec.structs import replace

from sendledger import File, Reply, mention
from sendledger.adapters import Command
from sendledger.adapters.discord import Discord, interactions
from sendledger.adapters.discord.receiver import DiscordReceiver
from tests.adapters.discord.fake_server import BOT, EPHEMERAL, TOKEN
from tests.support.wait import wait_until

FAST_RECOVERY = {"timeout": 1, "settle": 0.1}


@pytest.fixture
def invoke_command(server):
    async def invoke_command():
        await wait_until(lambda: server.gateway.is_connected(BOT))
        interaction = server.interact(2, {"name": "status"})
        await wait_until(lambda: interaction.original_id)
        return interaction

    return invoke_command


@pytest.fixture
def engines():
    return []


@pytest.fixture
def run_command(create_bot, invoke_command, received, engines):
    """Return a function that runs `handler` for one slash command, and returns the interaction."""

    async def run_command(handler, **settings):
        async with create_bot(handler, **settings) as messages:
            engines.append(messages)
            interaction = await invoke_command()
            await wait_until(lambda: received)
            await messages.until_idle()
        return interaction

    return run_command


async def reply_twice(inbound):
    await inbound.reply("first")
    await inbound.reply("second")


def expire_tokens(server):
    for interaction in server.interactions.values():
        interaction.is_valid = False


async def test_replies_edits_and_deletes_need_no_channel_access(run_command, server, engines):
    server.inaccessible_ids.add("1")

    async def handle_command(inbound):
        first = await inbound.reply("first", attachments=[File(b"x", "a.txt")])
        second, third = await inbound.reply("second"), await inbound.reply("third")
        await engines[0].edit(first, "first, edited")
        await engines[0].edit(second, "b" * 2001)
        await engines[0].delete(third)

    interaction = await run_command(handle_command)
    assert server.get_texts() == ["first, edited", "b" * 2000, "b"]
    response = server.list_bot_messages()[0]
    assert (response["id"], len(response["attachments"])) == (interaction.original_id, 1)


async def test_stream_is_shown_in_response(run_command, server):
    async def stream_reply(inbound):
        async with inbound.live() as live:
            await live.append("draft")
            await wait_until(lambda: "draft" in server.get_texts()[0])
            await live.finish("final")

    interaction = await run_command(stream_reply)
    assert [(post["id"], post["content"]) for post in server.list_bot_messages()] == [
        (interaction.original_id, "final")
    ]


@pytest.mark.parametrize("posted", [True, False])
@pytest.mark.parametrize("operation", ["edit_webhook_message", "create_followup"])
async def test_reply_with_lost_response_is_posted_once(run_command, server, operation, posted):
    server.fail(on=operation, posted=posted, drop=True)
    results = []

    async def handle_command(inbound):
        results.extend([await inbound.reply("same"), await inbound.reply("same")])

    await run_command(handle_command, **FAST_RECOVERY)
    assert server.get_texts() == ["same", "same"]
    assert [result.receipt.primary_id for result in results] == [post["id"] for post in server.list_bot_messages()]


async def test_response_is_reconciled_without_channel_access(run_command, server):
    server.inaccessible_ids.add("1")
    server.fail(on="edit_webhook_message", posted=True, drop=True)
    await run_command(reply_twice)
    assert server.get_texts() == ["first", "second"]


@pytest.mark.parametrize("text", ["late", None])
async def test_restarted_engine_resolves_response(create_bot, invoke_command, server, text):
    started = asyncio.Event()

    async def block_forever(inbound):
        started.set()
        await asyncio.Event().wait()

    async def handle_command(inbound):
        if text:
            await inbound.reply(text)

    async with create_bot(block_forever):
        await invoke_command()
        await started.wait()
    async with create_bot(handle_command):
        await wait_until(lambda: server.get_texts() == ([text] if text else []))
    assert server.calls("post") == []


@pytest.mark.parametrize("settings", [{}, {"allow_users": ["8"]}], ids=["no reply", "dropped"])
async def test_pending_response_is_deleted(create_bot, invoke_command, server, settings):
    async with create_bot(**settings):
        await invoke_command()
        await wait_until(lambda: server.get_texts() == [])


async def test_pending_response_is_deleted_before_token_expires(create_bot, invoke_command, server, monkeypatch):
    monkeypatch.setattr(DiscordReceiver, "max_deferral_seconds", 0.05)
    async with create_bot(lambda inbound: asyncio.Event().wait()):
        await invoke_command()
        await wait_until(lambda: server.get_texts() == [])


async def test_pending_response_is_kept_for_reply_that_is_retried(create_bot, invoke_command, server):
    server.fail(429, {"message": "You are being rate limited.", "retry_after": 0.2}, on="edit_webhook_message")
    async with create_bot(lambda inbound: inbound.reply("answer", timeout=0)):
        interaction = await invoke_command()
        await wait_until(lambda: server.get_texts() == ["answer"])
    assert server.list_bot_messages()[0]["id"] == interaction.original_id


@pytest.mark.parametrize("detected_by", ["Discord", "clock"])
async def test_expired_token_falls_back_to_ordinary_messages(run_command, server, engines, monkeypatch, detected_by):
    async def handle_command(inbound):
        first = await inbound.reply("first")
        expire_tokens(server)
        if detected_by == "clock":
            monkeypatch.setattr(interactions, "REPLY_WINDOW_SECONDS", -60)
        await inbound.reply("second")
        await engines[0].edit(first, "edited")

    await run_command(handle_command)
    assert server.get_texts() == ["edited", "second"]
    assert (len(server.calls("post")), len(server.calls("edit"))) == (1, 1)


async def test_token_is_absent_from_logs_errors_events_and_receipts(run_command, server, caplog):
    results = []

    async def handle_command(inbound):
        [token] = server.interactions
        server.fail(403, {"code": 0, "message": f"Forbidden: /webhooks/101/{token}"}, on="edit_webhook_message")
        results.extend([await inbound.reply("first"), await inbound.reply("second"), inbound.event])

    await run_command(handle_command)
    assert "Forbidden" in results[0].failure.detail
    assert "interaction-secret" not in caplog.text + repr(results)


def list_audiences(server, channel="1"):
    return [(post["content"], post.get("visible_to")) for post in server.list_bot_messages(channel)]


async def test_ephemeral_reply_replaces_public_pending_response(run_command, server):
    async def handle_command(inbound):
        await inbound.reply("secret", ephemeral=True)
        await inbound.reply("public")

    await run_command(handle_command)
    assert list_audiences(server) == [("secret", "7"), ("public", None)]


async def test_ephemeral_reply_survives_failed_deletion_of_response(run_command, server):
    server.fail(on="delete_webhook_message", drop=True)
    await run_command(lambda inbound: inbound.reply("secret", ephemeral=True))
    assert list_audiences(server) == [("secret", "7")]


async def test_ephemeral_reply_with_lost_response_is_not_retried(run_command, server):
    server.fail(on="create_followup", posted=True, drop=True)
    await run_command(lambda inbound: inbound.reply("secret", ephemeral=True), on_unknown="hold", **FAST_RECOVERY)
    assert list_audiences(server) == [("secret", "7")]


@pytest.mark.parametrize("user_id", ["7", "8"], ids=["expired token", "another user"])
async def test_ephemeral_reply_without_interaction_is_a_direct_message(run_command, server, user_id):
    async def handle_command(inbound):
        await inbound.reply("public")
        if user_id == "7":
            expire_tokens(server)
        await inbound.reply("secret", visible_to=user_id)

    await run_command(handle_command)
    assert (server.get_texts(), server.get_texts(f"55{user_id}")) == (["public"], ["secret"])


@pytest.mark.parametrize("has_access", [True, False])
async def test_click_is_answered_without_changing_its_message_by_accident(create_bot, server, received, has_access):
    async def handle_click(inbound):
        await inbound.show_toast("saved")
        await inbound.reply("public")
        assert server.get_texts()[0] == "menu"
        await inbound.edit_message("done")

    message = server.say("menu", author=BOT)
    server.inaccessible_ids = set() if has_access else {"1"}
    async with create_bot(handle_click):
        await wait_until(lambda: server.gateway.is_connected(BOT))
        server.interact(3, {"custom_id": "save"}, message=message)
        await wait_until(lambda: received)
    assert list_audiences(server) == [("done", None), ("saved", "7"), ("public", None)]
    assert [request.status for request in server.calls("callback")] == [204]


async def test_registration_keeps_other_commands_and_existing_options(create_engine, server):
    options = [{"type": 3, "name": "environment", "description": "Where"}]
    server.commands = {
        name: {"id": id, "type": 1, "name": name, "description": "Old", "options": options}
        for id, name in [("1", "deploy"), ("2", "other")]
    }
    adapter = create_engine().channels["dc"]
    for _ in range(2):
        await adapter.receiver.register_commands([Command("deploy", "New"), Command("status", "x" * 256)])
    await adapter.close()
    actual = [(command["description"], command["options"][0]["name"]) for command in server.commands.values()]
    assert actual == [("New", "environment"), ("Old", "environment"), ("x" * 100, "arguments")]
    assert (len(server.calls("create_command")), len(server.calls("edit_command"))) == (1, 1)


@pytest.mark.parametrize(
    ("text", "options", "notifies"),
    [
        (mention("8", "Bob"), {}, True),
        ("@everyone", {"mentions": True}, True),
        ("<@&901>", {"mentions": True}, True),
        ("@everyone", {}, False),
        ("<@8>", {"plain": True}, False),
        ("<@8>", {"silent": True}, False),
    ],
)
async def test_first_reply_that_notifies_is_a_new_message(run_command, server, text, options, notifies):
    interaction = await run_command(lambda inbound: inbound.reply(text, **options))
    [post] = server.list_bot_messages()
    assert (post["id"] != interaction.original_id) == notifies
    assert bool(post["notified_ids"] or post["mention_everyone"]) == notifies


@pytest.mark.parametrize("posted", [True, False])
async def test_first_reply_with_mention_and_lost_response_is_posted_once(run_command, server, posted):
    server.fail(on="create_followup", posted=posted, drop=True)
    await run_command(lambda inbound: inbound.reply("done, <@8>"), **FAST_RECOVERY)
    assert server.get_texts() == ["done, <@8>"]


async def test_concurrent_preview_and_reply_do_not_overwrite_each_other(run_command, server):
    async def handle_command(inbound):
        async with inbound.live() as live:
            await asyncio.gather(live.append("draft"), inbound.reply("other"))
            await wait_until(lambda: len(server.get_texts()) == 2)
            await live.finish("final")

    await run_command(handle_command)
    assert sorted(server.get_texts()) == ["final", "other"]


async def test_only_one_of_two_simultaneous_calls_replaces_response(run_command, server, monkeypatch):
    send = Discord.send

    async def send_with_concurrent_call(adapter, call):
        await asyncio.gather(adapter.probe(), adapter.probe())  # Opens two connections, so that the requests overlap.
        concurrent_call = dataclasses.replace(call, unit=replace(call.unit, text="second"), write_tracker=None)
        receipt, _ = await asyncio.gather(send(adapter, call), send(adapter, concurrent_call))
        return receipt

    monkeypatch.setattr(Discord, "send", send_with_concurrent_call)
    await run_command(lambda inbound: inbound.reply("first"))
    assert server.get_texts() == ["first", "second"]


async def test_reply_after_bot_token_reset_is_an_ordinary_message(create_bot, invoke_command, server, monkeypatch):
    started, new_token = asyncio.Event(), "MTAx.fake.new-secret"

    async def block_forever(inbound):
        started.set()
        await asyncio.Event().wait()

    async with create_bot(block_forever):
        await invoke_command()
        await started.wait()
    monkeypatch.setitem(server.bots, new_token, server.bots[TOKEN])
    async with create_bot(lambda inbound: inbound.reply("late"), token=new_token):
        await wait_until(lambda: "late" in server.get_texts())
    assert server.calls("get_webhook_message") + server.calls("create_followup") == []


async def test_edit_of_ephemeral_message_without_receipt_stays_private(create_bot, server, received):
    message = server.say("menu", author=BOT, flags=EPHEMERAL, visible_to="7")
    async with create_bot(lambda inbound: inbound.edit_message("s" * 2001)):
        await wait_until(lambda: server.gateway.is_connected(BOT))
        server.interact(3, {"custom_id": "more"}, message=message)
        await wait_until(lambda: received)
    assert list_audiences(server) == [("menu", "7"), ("s" * 2000, "7"), ("s", "7")]


async def stream_first_reply(inbound, is_released):
    async with inbound.live() as live:
        await live.append("first")
        await is_released.wait()


@pytest.mark.parametrize(
    ("handler", "expected"),
    [
        (lambda inbound, _: inbound.reply("first"), ["first", "second"]),
        (lambda inbound, _: inbound.reply("first", ephemeral=True), ["first", "second"]),
        (stream_first_reply, ["first", "second"]),
        (lambda *_: asyncio.sleep(0), ["second"]),
    ],
    ids=["reply", "ephemeral reply", "preview", "no reply"],
)
async def test_reply_of_another_engine_is_not_overwritten(
    create_bot, create_engine, invoke_command, server, monkeypatch, handler, expected
):
    is_blocked, is_released, events, read_form = asyncio.Event(), asyncio.Event(), [], server._read_form

    async def block_first_request(request):
        if not is_blocked.is_set():
            is_blocked.set()
            await is_released.wait()
        return await read_form(request)

    async def handle_command(inbound):
        events.append(inbound.event)
        await handler(inbound, is_released)

    monkeypatch.setattr(server, "_read_form", block_first_request)
    async with create_bot(handle_command, max_attempts=10_000) as bot:
        await invoke_command()
        await is_blocked.wait()
        async with create_engine(max_attempts=10_000) as other:
            # A direct send runs in `other`, whichever engine has the lease.
            relation = Reply(context=events[0].context)
            send = asyncio.create_task(other.send("dc:1", "second", relation=relation, durability="disabled"))
            await wait_until(lambda: send.done() or len(server.calls("get_webhook_message")) > 2)
            is_released.set()
            assert (await send).status == "sent"
            edits = server.calls("edit_webhook_message")
            await wait_until(lambda: all(request.status is not None for request in edits))
            await bot.until_idle()
            await wait_until(lambda: sorted(server.get_texts()) == expected)


@pytest.mark.usefixtures("idle_clock")
async def test_reply_is_sent_after_claim_of_lost_preview_expires(run_command, server):
    """If the claim expired between the final's two requests for it, the final would be a follow-up."""
    server.fail(on="edit_webhook_message", drop=True)

    async def handle_command(inbound):
        async with inbound.live() as live:
            await live.append("draft")
            await wait_until(lambda: server.calls("edit_webhook_message"))
            await live.finish("final")

    interaction = await run_command(handle_command, max_attempts=10_000, **FAST_RECOVERY)
    assert [(post["id"], post["content"]) for post in server.list_bot_messages()] == [
        (interaction.original_id, "final")
    ]


async def test_rejected_reply_releases_response(run_command, server):
    server.fail(403, {"code": 0, "message": "Forbidden"}, on="edit_webhook_message")
    interaction = await run_command(reply_twice, max_attempts=1)
    assert [(post["id"], post["content"]) for post in server.list_bot_messages()] == [
        (interaction.original_id, "second")
    ]
