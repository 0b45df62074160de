"""Contract tests of receiving."""

from ...adapters import WebhookRequest
from ...domain.content import Button
from .context import CHANNEL, ContractContext, ContractViolation, create_unique_text, require


async def check_arrives_once(context: ContractContext) -> None:
    """A second message with the same text is not a duplicate."""
    text = f"{create_unique_text()} é漢😀"
    incoming = await context.receive_text(text)
    if context.harness.sender is None:
        raise context.harness.create_missing_error("sender")
    sender = incoming.sender
    require(sender and sender.id == context.harness.sender and not sender.is_bot, "the user as its sender", sender)
    await context.receive_text(text)
    await context.require_received_texts(text, text)


async def check_reply_reaches_the_chat(context: ContractContext) -> None:
    question, answer = create_unique_text(), create_unique_text()
    context.replies[question] = answer
    incoming = await context.receive_text(question)
    await context.wait_for_texts(answer)
    address = context.adapter.format_target(incoming.target)
    reformatted = context.adapter.format_target(context.adapter.parse_target(address))
    require(reformatted == address, f"the address {address!r} to round-trip", reformatted)


async def check_redelivery(context: ContractContext) -> None:
    """For a webhook, this replays the identical signed request."""
    request = await context.harness.say(text := create_unique_text())
    incoming = await context.wait_for_text(request, text)
    await context.messages.until_idle()
    await context.restart()
    if request is not None:
        await context.send_request(request)
    elif context.harness.overrides("redeliver") or incoming.raw is None:
        await context.harness.redeliver()
    else:
        await context.messages.receive(CHANNEL, incoming.raw)
    await context.require_received_texts(text)


async def check_own_messages(context: ContractContext) -> None:
    await context.receive_text(first := create_unique_text())
    await context.send(own_text := create_unique_text())
    await context.deliver_webhook(await context.harness.echo((await context.wait_for_texts(own_text))[0]))
    await context.require_received_texts(first)


async def check_button_press(context: ContractContext) -> None:
    await context.receive_text(create_unique_text())
    value = "v" * (context.capabilities.button_value_bytes + 1)
    await context.send(create_unique_text(), buttons=["No", Button("Yes", value)])
    chat = await context.wait_for_chat("the buttons", lambda chat: chat and chat[-1].buttons)
    await context.deliver_webhook(await context.harness.press(chat[-1], "Yes"))
    events = await context.wait_for_events("the button click", lambda events: events[-1].kind == "action")
    require(events[-1].value == value, "the button's value", events[-1].value)


async def check_forged_webhook(context: ContractContext) -> None:
    request = await create_signed_request(context, text := create_unique_text())
    forgeries = list(context.harness.forge(request))
    require(forgeries, "`forge` to give a forgery", forgeries)
    if context.harness.signs_body:
        altered = request.body.replace(text.encode(), create_unique_text().encode())
        forgeries.append(request._replace(body=request.body + b" " if altered == request.body else altered))
    for forged in forgeries:
        status = await context.send_request(forged)
        require(400 <= status < 500, "a forged request to be rejected", (status, forged))
    recorded = await context.messages.state.list(direction="inbound")
    require(not recorded, "a forged request to record nothing", recorded)
    await context.wait_for_text(request, text)


async def create_signed_request(context: ContractContext, text: str) -> WebhookRequest:
    if (request := await context.harness.say(text)) is None:
        raise ContractViolation("expected `say` to return the signed request, since the adapter serves a webhook")
    return request
