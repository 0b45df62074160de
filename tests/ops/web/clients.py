"""An HTTP client for a console under test, and helpers that create messages in a given status."""

import json
import re
from contextlib import asynccontextmanager
from typing import NamedTuple

from aiohttp import ClientSession, CookieJar

from sendledger import Failure
from sendledger.ops.web.auth import Principal
from tests.support.engines import create_rejection
from tests.support.wait import wait_until

TOKEN, READ_TOKEN = "acting-token-0123456789", "reading-token-0123456789"
TOKENS = {TOKEN: Principal("ops", can_write=True), READ_TOKEN: Principal("audit", can_write=False)}
TENANT_TOKEN = "tenant-token-0123456789"
TOKENS[TENANT_TOKEN] = Principal("acme", can_write=True, channels=frozenset(["acme", "acme-alerts", "unconfigured"]))
MESSAGES_PATH = "/api/v1/messages"
EVENTS_PATH = "/api/v1/events"


class Response(NamedTuple):
    status: int
    text: str
    headers: dict

    def get_field(self, name):
        return re.search(f'name="{name}" value="([^"]*)"', self.text)[1]


class EventStream:
    def __init__(self, content):
        self.content = content

    async def read_block(self):
        """Return the fields of the next event or heartbeat. A comment's name is empty."""
        block = (await self.content.readuntil(b"\n\n")).decode()
        assert block, "the stream has ended"
        return dict(line.split(": ", 1) for line in block.strip().splitlines())

    async def read_until(self, **expected):
        """Return the events up to the first one that has the `expected` fields."""
        events = []
        while not (events and expected.items() <= events[-1].items()):
            if "data" in (block := await self.read_block()):
                events.append(json.loads(block["data"]))
                assert events[-1]["position"] == int(block["id"])
        return events


class Client:
    def __init__(self, url):
        self.url = url
        self.session = ClientSession(url, cookie_jar=CookieJar(unsafe=True))
        self.csrf_token = ""

    async def request(self, method, path, **options):
        async with self.session.request(method, path, allow_redirects=False, **options) as response:
            return Response(response.status, await response.text(), response.headers)

    async def get(self, path, **options):
        return await self.request("GET", path, **options)

    @asynccontextmanager
    async def open_stream(self, token=TOKEN, headers=None, **params):
        headers = build_auth_header(token) | {"Accept": "text/event-stream"} | (headers or {})
        async with self.session.get(EVENTS_PATH, headers=headers, params=params) as response:
            assert (response.status, response.content_type) == (200, "text/event-stream"), await response.text()
            yield EventStream(response.content)

    async def submit(self, path, headers=None, **fields):
        return await self.request("POST", path, data={"csrf_token": self.csrf_token} | fields, headers=headers)

    async def sign_in(self, token=TOKEN):
        assert (await self.submit("/sign-in", token=token)).status == 303
        self.csrf_token = (await self.get("/")).get_field("csrf_token")
        return self


def build_auth_header(token=TOKEN):
    return {"Authorization": f"Bearer {token}"}


async def create_failed_message(messages, text="Rejected", to="qa:ann", **options):
    messages.channels["qa"].platform.fail(create_rejection("permission"))
    result = await messages.send(to, text, **options)
    assert result.status == "failed"
    return result.id


async def create_held_message(messages, text="Unconfirmed", to="qa:ann", **options):
    """Needs a channel that cannot reconcile. The message is not posted."""
    messages.channels["qa"].platform.fail(Failure("transient", "no response"))
    result = await messages.send(to, text, **options)
    assert result.status == "unknown"
    return result.id


async def wait_for_dead_letter(messages):
    return (await wait_until(lambda: messages.state.list(status="dead_letter")))[0].id
