import time
from contextlib import asynccontextmanager

import pytest
from aiohttp import web

from sendledger.adapters import Body, Call, Intent, PlatformError, Target, Unit

SECRET = "s3cret-token"


def create_call(seconds=30):
    target = Target("direct", "1")
    intent = Intent("c", "1", target, Body("hi"), 60)
    return Call("m", intent, target, Unit(), (), 0, False, None, time.monotonic, time.monotonic() + seconds)


async def get_failure(request):
    with pytest.raises(PlatformError) as caught:
        await request
    assert caught.value.__context__ is None and caught.value.__cause__ is None
    assert SECRET not in repr(caught.value)
    return caught.value.failure


@asynccontextmanager
async def run_server(respond):
    requests = []

    async def handle(request):
        await (request.post() if "form" in request.content_type else request.read())
        requests.append(request)
        return respond(request)

    runner = web.ServerRunner(web.Server(handle))
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    try:
        yield f"http://127.0.0.1:{runner.addresses[0][1]}/{SECRET}", requests
    finally:
        await runner.cleanup()


def respond_ok(request):
    return web.Response(text="{}")
