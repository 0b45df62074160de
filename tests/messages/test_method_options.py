"""Each sending method rejects the options of `send` that are not its own, before it records anything."""

import pytest

from sendledger import Body, Incoming, InvalidMessage, Messages, Sender, Target
from tests.messages.inbound.bots import Bot
from tests.support.engines import create_qa

NOT_FOR_EDITS = ("anchored", "attach_images", "attachments", "poll", "reply_to", "visible_to")


async def assert_rejects(call, *names):
    for name in names:
        with pytest.raises(InvalidMessage, match=f"does not accept the option '{name}': its options are .*buttons"):
            await call(**{name: None})
    with pytest.raises(InvalidMessage, match=r"unknown option 'buton'.*buttons"):
        await call(buton=[])


async def generate_text():
    yield "text"


async def test_methods_of_messages_reject_other_options(sqlite_url):
    async with Messages(sqlite_url, {"qa": create_qa()}) as messages:
        sent = await messages.send("qa:ann", "old")
        for edit in (messages.edit, messages.enqueue_edit, messages.enqueue_edit_sync):
            await assert_rejects(lambda edit=edit, **options: edit(sent, "new", **options), *NOT_FOR_EDITS)
        await assert_rejects(lambda **options: messages.live("qa:ann", **options).__aenter__(), "send_at")
        await assert_rejects(
            lambda **options: messages.broadcast(["qa:ann"], "news", key="news", **options), "reply_to", "visible_to"
        )
        assert await messages.state.counts() == {"sent": 1}
        async with messages.live("qa:ann") as live:
            await assert_rejects(lambda **options: live.finish("text", **options), "key", "send_at", "visible_to")
            assert (await live.finish("text")).status == "sent"
        async with messages.send_context("qa:ann", "text") as context:
            await assert_rejects(lambda **options: context.edit("new", **options), *NOT_FOR_EDITS)
            assert context.attempt == 0


async def test_methods_of_a_handler_reject_other_options(sqlite_url):
    async def handle(inbound):
        await assert_rejects(lambda **options: inbound.reply("text", **options), "key", "relation")
        await assert_rejects(lambda **options: inbound.reply(generate_text(), **options), "key", "relation", "send_at")
        await assert_rejects(lambda **options: inbound.live(**options).__aenter__(), "key", "relation", "send_at")
        await assert_rejects(
            lambda **options: inbound.edit_message("text", **options), "key", "origin", "relation", *NOT_FOR_EDITS
        )
        with pytest.raises(InvalidMessage, match="ephemeral=True or visible_to, not both: got 'bob'"):
            await inbound.reply("text", ephemeral=True, visible_to="bob")
        await inbound.reply("done")

    async with Bot(sqlite_url, handle, handler_attempts=1) as bot:
        bot.platform.say("ann", "hello")
        assert await bot.wait_for_outcomes(1) == ["handled"]
    assert bot.platform.texts("ann") == ["done"]


async def test_methods_of_a_turn_reject_other_options(sqlite_url):
    async def handle(turn):
        await assert_rejects(lambda **options: turn.reply("text", final=False, **options), "key", "relation")
        await assert_rejects(lambda **options: turn.send_context("text", **options).__aenter__(), "key", "relation")

    messages = Messages(sqlite_url, {"qa": create_qa()}, webhooks=None)
    bridge = messages.bridge("qa", handle, durable=True)
    async with messages:
        result = await bridge.run_inbound(Incoming("1", "message", Target("direct", "ann"), Sender("ann"), Body("hi")))
    assert (result.ran, result.deliveries) == (True, ())
