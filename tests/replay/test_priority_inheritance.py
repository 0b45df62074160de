"""A broadcast inherits the priority of an ordinary message behind it, and only then."""

import asyncio

from sendledger import Broadcast


def test_partition_that_has_its_permit_raises_no_other_waiter(sendledger_sandbox):
    sandbox = sendledger_sandbox

    async def send(messages):
        for address in ("qa:ann", "qa:#room/1", "qa:bob", "qa:#room/2"):
            await messages.enqueue(address, address, relation=Broadcast())
        while not sandbox.platform.texts("#room"):
            await asyncio.sleep(0.1)
        await messages.enqueue("qa:#room/1", "ordinary")

    sandbox.start(concurrency=1)
    sandbox.platform.latency = 2
    sandbox.run(send)
    sandbox.settle()

    texts = sandbox.platform.texts()
    assert texts.index("qa:bob") < texts.index("qa:#room/2")
