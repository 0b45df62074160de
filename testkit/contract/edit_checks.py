"""Contract tests of edits, deletes, previews and native streams."""

from ...domain.options import LiveMode
from ...domain.relation import Reply
from .context import ContractContext, create_unique_text, list_chat_words, require
from .thread_checks import open_thread


async def check_edit(context: ContractContext) -> None:
    sent = await context.send(first := create_unique_text())
    await context.send(other := create_unique_text())
    before = await context.wait_for_texts(first, other)
    context.require_sent(await context.messages.edit(sent, second := create_unique_text()))
    await context.wait_for_texts(second, other)

    third = create_unique_text()
    id = await context.crash("edit", lambda: context.messages.edit(sent, third, timeout=0))
    await _require_retry_succeeds(context, id, "edit")
    after = await context.require_final_texts(third, other)
    require(after[0].id == before[0].id, "the same message to be edited", after[0])


async def check_delete(context: ContractContext) -> None:
    sent = await context.send(deleted_text := create_unique_text())
    await context.send(other := create_unique_text())
    await context.wait_for_texts(deleted_text, other)
    id = await context.crash("delete", lambda: context.messages.delete(sent, timeout=0))
    await context.wait_for_texts(other)
    await _require_retry_succeeds(context, id, "delete")
    await context.require_final_texts(other)


async def check_live_preview(context: ContractContext) -> None:
    await _check_streaming(context, "partial", None)


async def check_native_stream(context: ContractContext) -> None:
    await _check_streaming(context, "native", await _get_stream_relation(context))


async def check_progress(context: ContractContext) -> None:
    relation = await _get_stream_relation(context)
    async with context.messages.live(context.address, mode="native", relation=relation) as live:
        await live.progress(status := create_unique_text())
        await context.wait_for_chat("the status line", lambda chat: chat and status in (chat[-1].progress or ""))
        await live.append(final := create_unique_text())
        context.require_sent(await live.finish())
    await context.wait_for_chat(
        "the final", lambda chat: list_chat_words(chat[-1:]) == [final] and status not in list_chat_words(chat)
    )


async def _require_retry_succeeds(context: ContractContext, id: str, action: str) -> None:
    await context.restart(clock_advance=context.late_arrival_seconds)
    state = await context.wait_for_outcome(id)
    require(state.status == "sent", f"a repeated {action} to succeed", (state.status, state.failure))


async def _get_stream_relation(context: ContractContext) -> Reply | None:
    stream = context.adapter.stream
    require(stream, "the adapter to have a `stream`", stream)
    target = context.adapter.parse_target(context.harness.address)
    return None if stream and stream.supports(target, target.thread) else Reply(thread=await open_thread(context))


async def _check_streaming(context: ContractContext, mode: LiveMode, relation: Reply | None) -> None:
    earlier = [message.text for message in await context.read_chat()]
    first, second, third = create_unique_text(), create_unique_text(), create_unique_text()
    async with context.messages.live(context.address, mode=mode, relation=relation) as live:
        # Each chunk ends a paragraph, because an append-only stream withholds text that may still change.
        await live.append(f"{first}\n\n")
        await context.wait_for_texts(*earlier, first)
        await live.append(f"{second}\n\n")
        await context.wait_for_texts(*earlier, f"{first} {second}")
        if mode == "native":
            state = await context.messages.state.get(live.id)
            previews = state.live.previews if state.live else ()
            require(any(preview.is_native for preview in previews), "a stream, not ordinary edits", previews)
        await live.append(third)
        context.require_sent(await live.finish())
    await context.require_final_texts(*earlier, f"{first} {second} {third}")
