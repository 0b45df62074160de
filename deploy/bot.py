"""The bot that these files deploy. Replace the handler with your own."""

from sendledger import InboundMessage, Messages, escape

messages = Messages.from_config()


@messages.on_message
async def answer(inbound: InboundMessage) -> None:
    await inbound.reply(f"**You said:** {escape(inbound.text)}")
