"""The command line, with each QA send blocked after its post until the engine's shutdown starts."""

import asyncio

from sendledger.adapters.qa import QA
from sendledger.ops.cli import main
from sendledger.replay.outbound.consumer import OutboundConsumer

if __name__ == "__main__":
    shutdown_started, send, on_release = asyncio.Event(), QA.send, OutboundConsumer.on_release

    async def send_and_block(self, call):
        receipt = await send(self, call)
        await shutdown_started.wait()
        return receipt

    async def unblock_and_release(self, lease_names):
        shutdown_started.set()
        await on_release(self, lease_names)

    QA.send, OutboundConsumer.on_release = send_and_block, unblock_and_release
    main()
