"""An example bot that sells tickets, into which a test can plant one of three bugs."""

import asyncio

from sendledger import Messages
from sendledger.adapters.telegram import Telegram

TICKET_COUNT = 2
STAFF_CHAT = "tg:-1001"
BUGS = ("unkeyed_send", "effect_outside_step", "race_between_chats")


class Shop:
    def __init__(self, bug=None):
        self.bug = bug
        self.tickets, self.charges = set(), []
        self.messages = Messages("sqlite:///shop.db", {"tg": Telegram(token="1:token")})
        self.messages.on_message(self.handle_message)

    def reset(self):
        self.tickets.clear()
        self.charges.clear()

    def check(self, sandbox):
        confirmation_count = sandbox.platform.texts().count("The ticket is yours")
        assert len(self.tickets) <= TICKET_COUNT, "more tickets are sold than exist"
        assert len(self.charges) == confirmation_count, "a customer is charged twice"

    async def reserve(self, order_id) -> bool:
        is_available = len(self.tickets) < TICKET_COUNT
        if self.bug == "race_between_chats":
            await asyncio.sleep(0.05)
        if is_available:
            self.tickets.add(order_id)
        return order_id in self.tickets

    async def charge(self, idempotency_key=None) -> None:
        if idempotency_key is None or idempotency_key not in self.charges:
            self.charges.append(idempotency_key)
        await asyncio.sleep(0.2)

    async def handle_message(self, inbound):
        if inbound.text != "buy":
            await inbound.reply("Say buy")
        elif not await inbound.run_step("reserve", self.reserve, inbound.id, idempotent=True):
            await inbound.reply("Sold out")
        else:
            if self.bug == "effect_outside_step":
                await self.charge()
            else:
                await inbound.run_step("charge", self.charge, idempotent=True)
            key = None if self.bug == "unkeyed_send" else f"sale-{inbound.id}"
            await self.messages.send(STAFF_CHAT, "A ticket is sold", key=key)
            await inbound.reply("The ticket is yours")
