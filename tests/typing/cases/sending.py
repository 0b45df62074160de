from collections.abc import AsyncIterator
from datetime import timedelta
from pathlib import Path
from typing import assert_type

from sendledger import (
    Broadcast,
    BroadcastProgress,
    EditOptions,
    InboundMessage,
    LiveMessage,
    Message,
    Messages,
    SendContext,
    SendResult,
    System,
    Turn,
)

DELAY = timedelta(hours=1)


async def check_send(messages: Messages) -> None:
    result = await messages.send("tg:1", "text", key="order-1", attachments=[Path("a")], send_at=DELAY)
    assert_type(await messages.wait(result), SendResult)
    await messages.send("tg:1", "text", keys="order-1")  # type: ignore[call-arg]
    await messages.send("tg:1", "text", silent="yes")  # type: ignore[arg-type]
    await messages.send("tg:1", "text", durability="always")  # type: ignore[arg-type]
    await messages.send("tg:1", "text", ephemeral=True)  # type: ignore[call-arg]
    await messages.enqueue("tg:1", "text", timeout=1)  # type: ignore[call-arg]
    messages.enqueue_sync("tg:1", "text", durability="disabled")  # type: ignore[call-arg]
    if result.status == "delivered":  # type: ignore[comparison-overlap]
        pass


async def check_edit(messages: Messages, context: SendContext, options: EditOptions) -> None:
    await messages.edit("order-1", "text", key="edit-1", buttons=["OK"], send_at=DELAY, relation=Broadcast())
    await messages.enqueue_edit("order-1", "text", **options)
    await messages.edit("order-1", "text", attachments=[Path("a")])  # type: ignore[call-arg]
    await messages.enqueue_edit("order-1", "text", reply_to="7")  # type: ignore[call-arg]
    messages.enqueue_edit_sync("order-1", "text", anchored=True)  # type: ignore[call-arg]
    await context.edit("text", poll=None)  # type: ignore[call-arg]


async def check_broadcast(messages: Messages) -> None:
    progress = await messages.broadcast(["tg:1", ("tg:2", "own")], "text", key="news", relation=Broadcast("sale"))
    assert_type(progress, BroadcastProgress)
    await messages.broadcast(["tg:1"], "text")  # type: ignore[call-arg]
    await messages.broadcast(["tg:1"], "text", key="news", reply_to="7")  # type: ignore[call-arg]
    await messages.broadcast(["tg:1"], "text", key="news", relation=System())  # type: ignore[arg-type]


async def check_live(messages: Messages) -> None:
    async with messages.live("tg:1", mode="block", key="answer") as live:
        assert_type(live, LiveMessage)
        await live.finish("text", buttons=["OK"], reply_to="7")
        await live.finish("text", key="other")  # type: ignore[call-arg]
    messages.live("tg:1", mode="stream")  # type: ignore[arg-type]
    messages.live("tg:1", send_at=DELAY)  # type: ignore[call-arg]


async def check_reply(inbound: InboundMessage, turn: Turn, stream: AsyncIterator[str]) -> None:
    await inbound.reply("text", name="reminder", send_at=DELAY, ephemeral=True)
    await inbound.reply(stream, buttons=["OK"])
    await inbound.edit_message("text", buttons=[])
    await turn.reply("text", final=False, silent=True)
    await inbound.reply("text", key="answer")  # type: ignore[call-overload]
    await inbound.reply("text", relation=System())  # type: ignore[call-overload]
    await inbound.reply(stream, send_at=DELAY)  # type: ignore[call-overload]
    await inbound.edit_message("text", key="edit-1")  # type: ignore[call-arg]
    await turn.reply("text", key="answer")  # type: ignore[call-arg]
    turn.send_context("text", key="answer")  # type: ignore[call-arg]
    inbound.live(key="answer")  # type: ignore[call-arg]


def check_hooks(messages: Messages) -> None:
    def allow_short_text(message: Message) -> bool:
        return len(message.body.text) < 100

    messages.before_send(allow_short_text)
    messages.after_commit(allow_short_text)  # type: ignore[type-var]
