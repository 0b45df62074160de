"""A support agent on pydantic-ai. It streams its answer, calls tools, and asks a manager before it refunds.

Every model call and tool call is a recorded step, so the process can be killed at any point: no completed call is made
again, and a refund is paid at most once, for the amount that the manager saw.
"""

import asyncio
import json
import os
from pathlib import Path

from pydantic_ai import Agent, ModelRetry, RunContext
from pydantic_ai.tools import ToolAnnotations

from sendledger import NOT_RUN, InboundMessage, Messages
from sendledger.adapters.telegram import Telegram
from sendledger.messages.pydantic_ai import SendledgerDurability

ORDERS: dict[str, dict[str, str | int]] = {"A1": {"item": "lamp", "dollars": 40, "status": "arrived damaged"}}
REFUNDS = Path("refunds.jsonl")

agent = Agent(
    os.environ["MODEL"],
    name="support",
    deps_type=InboundMessage,
    instructions="You answer a shop's customers. Look up the order first, and refund a fair amount for damage.",
    capabilities=[SendledgerDurability()],
)


@agent.tool_plain(annotations=ToolAnnotations(read_only=True))
async def find_order(order_id: str) -> dict[str, str | int] | None:
    """Return the order's item, price and status."""
    return ORDERS.get(order_id)


# With `durable=False` a tool is part of the handler, so it can wait for an answer. It makes its effect a step itself.
@agent.tool(durable=False)
async def refund(ctx: RunContext[InboundMessage], order_id: str, dollars: int) -> str:
    """Refund part or all of an order, if a manager approves."""
    if order_id not in ORDERS or not 0 < dollars <= int(ORDERS[order_id]["dollars"]):
        raise ModelRetry("The order must exist, and the amount must be within its price.")
    inbound = ctx.deps
    if not await inbound.ask(f"Refund ${dollars} for order {order_id}?", to=os.environ["MANAGER_CHAT"]):
        return "The manager did not approve it."
    # After a crash, a refund that `find_refund` does not find is repeated only once `timeout` has passed.
    return await inbound.run_step(
        "pay", pay_refund, order_id, dollars, idempotent=False, timeout=10, reconcile=find_refund
    )


def pay_refund(order_id: str, dollars: int, idempotency_key: str) -> str:
    """Replace this with your payment provider's call. Like many, it pays again if it is called again."""
    with REFUNDS.open("a") as file:
        file.write(json.dumps({"reference": idempotency_key, "order_id": order_id, "dollars": dollars}) + "\n")
    return f"Refunded ${dollars}."


def find_refund(order_id: str, dollars: int, idempotency_key: str) -> object:
    """Return the result of an interrupted `pay_refund`, or `NOT_RUN` if the provider has no record of it."""
    is_paid = REFUNDS.exists() and idempotency_key in REFUNDS.read_text()
    return f"Refunded ${dollars}." if is_paid else NOT_RUN


async def handle_message(inbound: InboundMessage) -> None:
    await inbound.reply(agent.run_stream_events(inbound.text, deps=inbound))


if __name__ == "__main__":
    telegram = Telegram(os.environ["TELEGRAM_TOKEN"], os.environ.get("TELEGRAM_API_URL", "https://api.telegram.org"))
    messages = Messages(channels={"tg": telegram})
    messages.on_message(handle_message)
    asyncio.run(messages.run())
