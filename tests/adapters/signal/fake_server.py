"""A fake `signal-cli daemon --http` in multi-account mode."""

import asyncio
import re
from base64 import b64decode, b64encode
from itertools import count

from aiohttp import web

from tests.support.event_streams import serve_events
from tests.support.fake_server import ErrorResponse, FakeServer

ACCOUNT, NUMBER = "+15550100100", "+15550100101"
PERSON = "0a1b2c3d-0000-4000-8000-00000000ada0"
GROUP = b64encode(b"\xfb\xff" * 16).decode()


def build_error(code, message="Failed to send message", *results):
    data = {"response": {"timestamp": 1, "results": results}} if results else None
    return {"jsonrpc": "2.0", "id": 1, "error": {"code": code, "message": message, "data": data}}


class SignalDaemon(FakeServer):
    posting = "rpc"

    def __init__(self):
        super().__init__()
        self.sent, self.listeners, self.clock = {}, set(), count(1_700_000_000_000)
        self.buffer, self.reactions = [], {}

    def routes(self):
        return [web.post("/api/v1/rpc", self.rpc), web.get("/api/v1/events", self.events)]

    async def close_sockets(self, code):
        for queue in self.listeners:
            queue.put_nowait(None)

    def push(self, **envelope):
        """Publish an event. A listener that sends `Last-Event-ID` receives it later too."""
        envelope = {"sourceUuid": PERSON, "sourceNumber": None, "timestamp": next(self.clock)} | envelope
        self.buffer.append((f"17-{len(self.buffer) + 1}", {"account": ACCOUNT, "envelope": envelope}))
        for queue in self.listeners:
            queue.put_nowait(self.buffer[-1])
        return envelope["timestamp"]

    async def events(self, request):
        if request.query.get("account") != ACCOUNT:
            raise ErrorResponse(400)
        self.listeners.add(queue := asyncio.Queue())
        if (last_id := request.headers.get("Last-Event-ID")) is not None:
            for event in self.buffer[int(last_id[3:]) if last_id.startswith("17-") else 0 :]:
                queue.put_nowait(event)
        return await serve_events(request, queue)

    async def rpc(self, request):
        if request.content_type != "application/json":
            raise ErrorResponse(415)
        frame = await request.json()
        if frame["params"].pop("account", None) != ACCOUNT:
            raise ErrorResponse(200, build_error(-32602, "Specified account does not exist"))
        result = getattr(self, f"do_{frame['method']}")(**frame["params"])
        return web.json_response({"jsonrpc": "2.0", "id": frame["id"], "result": result})

    def do_send(self, message, recipient=None, groupId=None, attachments=(), textStyle=(), mention=(), **quote):
        if groupId not in (None, GROUP):
            raise ErrorResponse(200, build_error(-1, "Group not found"))
        if not groupId and recipient not in ([PERSON], [NUMBER]):
            raise ErrorResponse(200, build_error(-1, "Failed to send message", {"type": "UNREGISTERED_FAILURE"}))
        assert not quote or set(quote) == {"quoteTimestamp", "quoteAuthor", "quoteMessage"}
        files = [re.fullmatch(r"data:[\w.+-]+/[\w.+-]+;filename=[^;,]+;base64,(.+)", uri) for uri in attachments]
        if not all(files):
            raise ErrorResponse(200, build_error(-32603, "AttachmentInvalidException"))
        self.sent[timestamp := next(self.clock)] = {
            "text": message.encode()[:2000].decode(errors="ignore"),
            "file": b64decode(files[0][1]) if files else None,
            "files": [b64decode(file[1]) for file in files],
            "mentions": list(mention),
            "styles": list(textStyle),
            "to": groupId or recipient[0],
            **quote,
        }
        results = [{"type": "SUCCESS"}, *[{"type": "NETWORK_FAILURE"}] * bool(groupId)]
        return {"timestamp": timestamp, "results": results}

    def do_remoteDelete(self, targetTimestamp, recipient=None, groupId=None):
        self.sent.pop(targetTimestamp, None)
        return {"timestamp": next(self.clock)}

    def do_sendReaction(self, emoji, targetAuthor, targetTimestamp, remove=False, recipient=None, groupId=None):
        """A user has one reaction per message, and a removal clears it whatever its emoji."""
        assert targetAuthor == (ACCOUNT if targetTimestamp in self.sent else PERSON)
        self.reactions[targetTimestamp] = [] if remove else [emoji]
        return {"timestamp": next(self.clock)}

    def do_getAttachment(self, id, recipient=None, groupId=None):
        return {"data": b64encode(f"bytes of {id}".encode()).decode()}

    def do_listDevices(self):
        return [{"id": 1}]

    def do_version(self):
        return {"version": "0.14.9"}
