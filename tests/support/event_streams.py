"""Serves server-sent events from a fake server."""

import json

from aiohttp import web


async def serve_events(request, queue):
    """Write each `(id, data)` from `queue` as an event, until it yields None."""
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    await response.prepare(request)
    await response.write(b":\n")
    while (event := await queue.get()) is not None:
        id, data = event
        await response.write((("" if id is None else f"id: {id}\n") + f"data: {json.dumps(data)}\n\n").encode())
    return response
