"""Contract tests of reactions, ephemeral messages, button handlers and command registration."""

from collections.abc import Awaitable, Callable

from ...domain.outbound.result import SendResult
from ...messages.inbound.message import InboundMessage
from .context import ContractContext, create_unique_text, list_chat_words, require, split_words

THUMBS_UP, EYES = "👍", "👀"


async def check_reactions(context: ContractContext) -> None:
    """Adding a reaction twice, or removing an absent one, succeeds."""
    sent = await context.send(text := create_unique_text())
    await context.wait_for_texts(text)
    messages = context.messages
    for _ in range(2):
        context.require_sent(await messages.add_reaction(sent, THUMBS_UP))
        await _wait_for_reactions(context, THUMBS_UP)
    context.require_sent(await messages.add_reaction(sent, EYES))
    context.require_sent(await messages.remove_reaction(sent, THUMBS_UP))
    await _wait_for_reactions(context, EYES)
    id = await context.crash("remove_reaction", lambda: messages.remove_reaction(sent, EYES, timeout=0))
    await _wait_for_reactions(context)
    await context.restart(clock_advance=context.late_arrival_seconds)
    state = await context.wait_for_outcome(id)
    require(state.status == "sent", "a repeated removal to succeed", (state.status, state.failure))
    context.require_sent(await context.messages.remove_reaction(sent, EYES))
    await context.require_final_texts(text)


async def check_reaction_to_user(context: ContractContext) -> None:
    async def react(inbound: InboundMessage) -> list[SendResult]:
        return [await inbound.add_reaction(EYES), await inbound.remove_reaction(EYES)]

    for result in await context.run_in_handler(react, lambda: context.harness.say(create_unique_text())):
        context.require_sent(result)
    await context.require_final_texts()


async def check_ephemeral(context: ContractContext) -> None:
    """Needs a harness whose chat is a group. In a direct chat, the reply is an ordinary message."""
    text = create_unique_text()

    async def reply(inbound: InboundMessage) -> tuple[SendResult, bool]:
        return await inbound.reply(text, ephemeral=True), inbound.event.is_group_chat

    result, is_group_chat = await context.run_in_handler(reply, lambda: context.harness.say(create_unique_text()))
    context.require_sent(result)
    [seen] = await context.require_final_texts(text)
    expected = context.harness.sender if is_group_chat else None
    require(seen.visible_to == expected, f"a message with visible_to={expected!r}", seen)


async def check_click_edits_its_message(context: ContractContext) -> None:
    text = create_unique_text()
    context.require_sent(await _click_button(context, lambda inbound: inbound.edit_message(text)))
    await context.wait_for_chat(
        "the clicked message with the new text and no buttons",
        lambda chat: len(chat) == 1 and split_words(chat[0].text) == [text] and not chat[0].buttons,
    )


async def check_toast(context: ContractContext) -> None:
    text = create_unique_text()
    await _click_button(context, lambda inbound: inbound.show_toast(text))
    await context.wait_for_platform(context.harness.list_toasts, "the toast", lambda toasts: text in toasts)
    chat = await context.read_chat()
    require(text not in list_chat_words(chat), "a toast, and no reply", chat)


async def check_commands(context: ContractContext) -> None:
    """A second registration updates the description."""
    for description in (create_unique_text(), create_unique_text()):
        context.commands = expected = {"deploy": description, "roll_back": "Undo the last deployment"}
        await context.restart()
        await context.wait_for_platform(
            context.harness.list_commands,
            f"the commands {expected}",
            lambda commands, expected=expected: expected.items() <= commands.items(),  # type: ignore[misc]
        )


async def _wait_for_reactions(context: ContractContext, *emoji: str) -> None:
    await context.wait_for_chat(f"the reactions {emoji}", lambda chat: tuple(chat[0].reactions) == emoji)


async def _click_button[T](context: ContractContext, handler: Callable[[InboundMessage], Awaitable[T]]) -> T:
    await context.receive_text(create_unique_text())
    await context.send(create_unique_text(), buttons=["Yes"])
    chat = await context.wait_for_chat("the button", lambda chat: chat and chat[-1].buttons)
    return await context.run_in_handler(handler, lambda: context.harness.press(chat[-1], "Yes"))
