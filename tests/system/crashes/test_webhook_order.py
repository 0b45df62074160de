"""Message order when a Telegram webhook delivery fails, as one can while a worker shuts down."""

import pytest

from sendledger import Messages
from sendledger.adapters.telegram import Telegram
from tests.support.engines import FAST_RETRY
from tests.support.ports import allocate_port
from tests.support.telegram_server import TOKEN, TelegramServer
from tests.support.wait import wait_until

TEXTS = ["7", "8", "9", "10"]


@pytest.mark.parametrize("failed_text", ["7", "8"])
async def test_failed_webhook_delivery_preserves_order_and_blocks_only_its_chat(database_url, failed_text):
    address = f"127.0.0.1:{allocate_port()}"
    webhook = {"webhook_url": f"http://{address}/webhooks/tg", "webhook_secret": "secret"}
    async with TelegramServer() as server:
        channel = Telegram(TOKEN, server.url, rate_limit=False, **webhook, **FAST_RETRY)
        messages = Messages(database_url, {"tg": channel}, webhooks=address)
        parse = channel.receiver.parse

        async def fail_until_other_chat_is_answered(request):
            events = await parse(request)
            if events[0].body.text == failed_text and not server.texts(2):
                raise OSError("injected failure, answered with HTTP 503")
            return events

        channel.receiver.parse = fail_until_other_chat_is_answered

        @messages.on_message
        async def echo(inbound):
            await inbound.reply(inbound.text)

        for text in TEXTS:
            server.say(1, text)
        server.say(2, "other chat")
        async with messages:
            await wait_until(lambda: len(server.texts(1)) == len(TEXTS))
        accepted_texts = [
            entry.body.text for entry in await messages.state.transcript("tg:1") if entry.direction == "inbound"
        ]
        assert (accepted_texts, server.texts(1)) == (TEXTS, TEXTS)
