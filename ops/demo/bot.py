"""The demo's bot process. It runs in the demo's directory, and its argument is the `CrashPoint`."""

import asyncio
import os
import signal
import sys
from typing import Any

from ...adapters import Call, Posted
from ...adapters.qa import QA
from ...messages import Messages
from ...messages.config import load_config
from ...messages.inbound.message import InboundMessage
from .scenario import ANSWER, CHANNEL, INTERRUPTED_PART


class CrashingAdapter(QA):
    def __init__(self, crash_point: str, **settings: Any) -> None:
        super().__init__(**settings)
        self._crash_point = crash_point

    async def send(self, call: Call) -> Posted:
        if self._crash_point == "before_send":
            await self.wait_for_ack()
            os.kill(os.getpid(), signal.SIGKILL)
        receipt = await super().send(call)
        if self._crash_point == "before_receipt" and call.unit.text == INTERRUPTED_PART:
            os.kill(os.getpid(), signal.SIGKILL)
        return receipt

    async def wait_for_ack(self) -> None:
        """Wait until the platform has confirmed the update, after which it never delivers it again."""
        while not self.platform.poll(self.account, cursor=0)[0]:
            await asyncio.sleep(0.01)


async def send_answer(inbound: InboundMessage) -> None:
    await inbound.reply("\n\n".join(ANSWER))


async def main(crash_point: str) -> None:
    config = load_config()
    settings = {name: value for name, value in config.channels[CHANNEL].items() if name != "type"}
    adapter = CrashingAdapter(crash_point, **settings)
    messages = Messages(config.database, {CHANNEL: adapter})
    messages.on_message(send_answer)
    async with messages:
        await adapter.wait_for_ack()
        await messages.until_idle()


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1]))
