"""A fake QQ bot API server."""

import json
from base64 import b64decode
from itertools import count

from aiohttp import web
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from sendledger.adapters import WebhookRequest
from sendledger.adapters.qq import QQ
from sendledger.testkit.contract import Seen
from tests.support.fake_server import ErrorResponse, FakeServer

APP, SECRET, ADA, ROOM = "102000001", "sixteen-byte-key", "ADA0", "ROOM0"


def require(condition, code, status=400, field="err_code"):
    if not condition:
        raise ErrorResponse(status, {field: code, "message": "refused"})


class QQServer(FakeServer):
    accepts_markdown = True

    def __init__(self):
        super().__init__()
        self.secrets = [SECRET]
        self.messages, self.files, self.streams, self.tokens, self.ids = {}, {}, {}, [], count(1)
        self.reply_windows = {}  # The used `msg_seq` values of each message that still accepts replies.

    def adapter(self, **options):
        return QQ(APP, options.pop("secret", SECRET), self.url, token_url=f"{self.url}/token", **options)

    def routes(self):
        chat = "/v2/{chat:users/ADA0|groups/ROOM0}"
        return [
            web.post("/token", self.grant),
            web.post(chat + "/messages", self.post),
            web.delete(chat + "/messages/{id}", self.recall),
            web.post(chat + "/files", self.upload),
            web.post("/v2/users/ADA0/stream_messages", self.frame),
            web.put("/interactions/{id}", self.acknowledge),
            web.get("/download", self.download),
        ]

    async def read_fields(self, request):
        fields = self.record_fields(request, await request.json() if request.body_exists else {})
        require(request.headers.get("Authorization") in [f"QQBot {token}" for token in self.tokens], 11244, 401)
        return fields

    async def grant(self, request):
        require(await request.json() == {"appId": APP, "clientSecret": SECRET}, 100016, 200, "code")
        self.tokens.append(f"granted-{next(self.ids)}")
        self.secrets.append(self.tokens[-1])
        return web.json_response({"access_token": self.tokens[-1], "expires_in": "7200"})

    def add_message(self, fields, text, file_type=None, file=None):
        if "msg_id" in fields:
            require(fields["msg_id"] in self.reply_windows, 40034005 if fields["msg_id"] == "expired" else 40034024)
            used_sequences = self.reply_windows[fields["msg_id"]]
            require(fields["msg_seq"] not in used_sequences, 40054005)
            require(len(used_sequences) < 4, 40034128)
            used_sequences.add(fields["msg_seq"])
        id = f"out{next(self.ids)}"
        self.messages[id] = Seen(text, id, file, file_type == 3, pings="<qqbot-at-everyone" in text)
        return id

    async def post(self, request):
        fields = await self.read_fields(request)
        if fields["msg_type"] == 7:
            file = self.files[request.match_info["chat"], fields["media"]["file_info"]]
            return web.json_response({"id": self.add_message(fields, "", *file)})
        text = fields["markdown"]["content"] if fields["msg_type"] == 2 else fields["content"]
        require(text, 50006)
        require(fields["msg_type"] != 2 or self.accepts_markdown, 40034011)
        require(len(text) <= 2000, 40054007)
        return web.json_response({"id": self.add_message(fields, text), "timestamp": 1700000000})

    async def recall(self, request):
        await self.read_fields(request)
        require(self.messages.pop(request.match_info["id"], None), 306001)
        return web.Response()

    async def upload(self, request):
        fields, info = await self.read_fields(request), f"info{next(self.ids)}"
        assert fields["srv_send_msg"] is False
        file = fields.get("url") or b64decode(fields["file_data"])
        self.files[request.match_info["chat"], info] = fields["file_type"], file
        return web.json_response({"file_info": info, "ttl": 0})

    async def acknowledge(self, request):
        require(await self.read_fields(request) == {"code": 0}, 630001)
        return web.Response()

    async def download(self, request):
        return web.Response(body=b"picture")

    async def frame(self, request):
        fields = await self.read_fields(request)
        text, id = fields["content_raw"], fields.get("stream_msg_id")
        require("msg_id" in fields, 40034005)
        if id is None:
            require(fields["index"] == 0, 40007)
            id = self.add_message(fields, text)
        else:
            require(id in self.streams, 40034128)
            last = self.streams[id]
            require((fields["index"], fields["msg_seq"]) == (last["index"] + 1, last["msg_seq"]), 40007)
            require(text.startswith(last["content_raw"]), 40007)
        self.streams[id], self.messages[id] = fields, Seen(text, id)
        if fields["input_state"] == 10:
            del self.streams[id]
        return web.json_response({"id": id})

    def open_reply_window(self):
        """Return the id of a new user message that accepts replies."""
        self.reply_windows[id := f"in{next(self.ids)}"] = set()
        return id

    def build_message_request(self, text, group=False, kind=None, **fields):
        author = {"author": {"member_openid": ADA}, "group_openid": ROOM} if group else {"author": {"user_openid": ADA}}
        message = (
            {"id": self.open_reply_window(), "content": text, "timestamp": "2026-01-01T08:00:00+08:00"}
            | author
            | fields
        )
        kind = kind or ("GROUP_AT_MESSAGE_CREATE" if group else "C2C_MESSAGE_CREATE")
        body = json.dumps({"op": 0, "id": f"e{next(self.ids)}", "t": kind, "d": message}).encode()
        signature = Ed25519PrivateKey.from_private_bytes(2 * SECRET.encode()).sign(b"1700000000" + body).hex()
        headers = {"x-signature-ed25519": signature, "x-signature-timestamp": "1700000000"}
        return WebhookRequest("POST", headers, {}, body)

    def get_contents(self):
        return [message.file or message.text.strip() for message in self.messages.values()]
