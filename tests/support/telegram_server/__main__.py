"""Runs the fake server until it is stopped. The first line of output is its URL."""

import argparse
import asyncio
from contextlib import suppress

from .server import TOKEN, TelegramServer


async def serve(token, port, latency):
    async with TelegramServer(token, port=port, latency=latency) as server:
        print(server.url, flush=True)
        await asyncio.Event().wait()


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--token", default=TOKEN)
parser.add_argument("--port", type=int, default=0)
parser.add_argument("--latency", type=float, default=0.0, help="seconds before each response")
with suppress(KeyboardInterrupt):
    asyncio.run(serve(**vars(parser.parse_args())))
