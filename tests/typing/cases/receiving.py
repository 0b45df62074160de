from typing import assert_type

from sendledger import InboundEnvelope, InboundMessage, IncomingFile, Messages, Sender, UserHandler, mention

messages = Messages()
Messages(runtime=None)  # type: ignore[call-arg]
Messages(durability="always")  # type: ignore[arg-type]
InboundMessage(None, None, None, None)  # type: ignore[call-arg]


@messages.on_message
async def greet(inbound: InboundMessage) -> None:
    assert_type(inbound.sender, Sender)
    assert_type(inbound.event.sender, Sender | None)
    assert_type(inbound.attachments, list[IncomingFile])
    await inbound.reply(f"{mention(inbound.sender)} has the id {inbound.sender.id}")
    if inbound.kind == "click":  # type: ignore[comparison-overlap]
        pass


@messages.middleware
async def reject_banned_users(inbound: InboundMessage, call_next: UserHandler) -> None:
    if inbound.sender.id != "mallory":
        await call_next(inbound)


@messages.route
def get_session_key(envelope: InboundEnvelope) -> str:
    return envelope.channel


def check_route(envelope: InboundEnvelope) -> None:
    assert_type(get_session_key(envelope), str)


@messages.on_edit  # type: ignore[type-var]
def handle_without_async(inbound: InboundMessage) -> None: ...
