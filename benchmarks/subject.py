"""sendledger's side, with default settings."""

import asyncio
from collections.abc import Sequence
from pathlib import Path

from sendledger import Messages
from sendledger.adapters import Adapter, Call, Capabilities, ReceiptPart

from .scenario import Metrics
from .workload import compute_rate, run_conversations

CHANNEL = "bench"


class NoOpAdapter(Adapter):
    """A platform that only counts what reaches it."""

    type = "no-op"
    capabilities = Capabilities(text_limit=4096)
    received = 0

    async def send(self, call: Call) -> ReceiptPart:
        self.received += 1
        return ReceiptPart(str(self.received))


def create_messages(directory: Path, adapter: Adapter) -> Messages:
    return Messages(f"sqlite:///{directory / 'ledger.db'}", {CHANNEL: adapter})


async def time_sends(messages: Messages, count: int, conversations: int, chats: Sequence[str] = ()) -> float:
    """A `send` returns once its receipt is on disk, so the seconds cover accepting and completing."""
    addresses = [f"{CHANNEL}:{chat}" for chat in chats or range(1, conversations + 1)]
    async with messages:
        seconds = await run_conversations(
            lambda chat, text: messages.send(addresses[chat - 1], text), count, conversations
        )
        await require_all_sent(messages, count)
    return seconds


async def require_all_sent(messages: Messages, count: int) -> None:
    counts = await messages.state.counts()
    if counts.get("sent") != count:
        raise RuntimeError(f"{count:,} messages should be recorded as sent, and the ledger has {counts}")


def measure_no_op_sends(count: int, directory: Path, *, conversations: int) -> Metrics:
    adapter = NoOpAdapter()
    seconds = asyncio.run(time_sends(create_messages(directory, adapter), count, conversations))
    return compute_rate(count, adapter.received, seconds)
