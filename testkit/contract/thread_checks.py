"""Contract tests of replies, quotes and threads."""

from ...domain.relation import Reply
from .content_checks import create_long_text
from .context import ContractContext, ContractViolation, create_unique_text, list_chat_words, require
from .harness import Seen


async def check_reply(context: ContractContext) -> None:
    await _send_reply(context, create_unique_text(), None)


async def check_native_quote(context: ContractContext) -> None:
    quoted = create_unique_text()
    seen = await _send_reply(context, f"before {quoted} after", quoted)
    require(seen.quote is not None and quoted in seen.quote, f"the quote {quoted!r}", seen)


async def check_thread(context: ContractContext) -> None:
    id = await open_thread(context)
    start = len(await context.read_chat())
    text = create_long_text(context) if context.capabilities.chunking else create_unique_text()
    await context.send(text, relation=Reply(thread=id))
    threads = {message.thread for message in await context.wait_for_words("every word", text.split(), start)}
    require(threads == {id}, f"every part in the thread {id!r}", threads)


async def open_thread(context: ContractContext) -> str:
    if context.capabilities.native_thread and not context.harness.overrides("open_thread"):
        return await _post_parent_message(context, create_unique_text())
    return await context.harness.open_thread()


async def _send_reply(context: ContractContext, text: str, quote: str | None) -> Seen:
    """Reply to a user if the harness has one, because some platforms let a bot reply to nobody else."""
    if context.harness.overrides("say"):
        incoming = await context.receive_text(text)
        relation = Reply(incoming.platform_id, None, incoming.thread, quote, incoming.context)
    else:
        relation = Reply(await _post_parent_message(context, text), quote=quote)
    await context.send(reply_text := create_unique_text(), relation=relation)
    seen = (await context.wait_for_chat("the reply", lambda chat: reply_text in list_chat_words(chat[-1:])))[-1]
    require(seen.reply_to and seen.reply_to == relation.reply_to, f"a reply to {relation.reply_to!r}", seen)
    return seen


async def _post_parent_message(context: ContractContext, text: str) -> str:
    await context.send(text)
    if (id := (await context.wait_for_texts(text))[0].id) is None:
        raise ContractViolation("expected a parent message, but the harness shows no id")
    return id
