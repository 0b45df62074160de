"""Runs a contract harness's fake server until it is terminated. See `fake_server.start_harness_server`."""

import asyncio
import pickle
import sys
from pkgutil import resolve_name


async def serve(name: str, chats: int) -> None:
    harness = resolve_name(name)()
    async with harness.platform():
        harness.server.record = False
        print(
            pickle.dumps((harness.server.url, harness.get_adapter_factory(), await harness.create_chats(chats))).hex(),
            flush=True,
        )
        await asyncio.Event().wait()


if __name__ == "__main__":
    asyncio.run(serve(sys.argv[1], int(sys.argv[2])))
