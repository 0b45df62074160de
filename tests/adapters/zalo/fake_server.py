"""A fake Zalo Bot API server."""

import json

from aiohttp import web

from sendledger.adapters import WebhookRequest
from sendledger.testkit.contract import Seen
from tests.support.fake_server import ErrorResponse, FakeServer

TOKEN, SECRET, CHAT = "4711:only-zalo-knows", "the-webhook-secret", "6ede9afa66b88fe6d6a9"


def build_error(code):
    return {"ok": False, "error_code": code, "description": "refused"}


def require(condition, code=400):
    if not condition:
        raise ErrorResponse(200, build_error(code))


class ZaloServer(FakeServer):
    def __init__(self, **options):
        super().__init__(**options)
        self.posted, self.message_count = [], 0

    def routes(self):
        return [
            web.post("/bot{token}/{method:sendMessage|sendPhoto}", self.post),
            web.post("/bot{token}/getMe", self.get_me),
            web.post("/bot{token}/setWebhook", self.set_webhook),
        ]

    async def fields(self, request):
        require(request.match_info["token"] == TOKEN, 401)
        return self.record_fields(request, await request.json())

    async def get_me(self, request):
        await self.fields(request)
        return web.json_response({"ok": True, "result": {"id": "4711", "account_name": "bot.shop"}})

    async def set_webhook(self, request):
        fields = await self.fields(request)
        require(fields["url"].startswith("https://") and 8 <= len(fields["secret_token"]) <= 256)
        return web.json_response({"ok": True, "result": {"url": fields["url"]}})

    async def post(self, request):
        fields, id = await self.fields(request), f"m{len(self.posted)}"
        require(fields["chat_id"] == CHAT, 404)
        if request.match_info["method"] == "sendPhoto":
            self.posted.append(Seen("", id, file=await self.fetch(fields["photo"])))
        else:
            require(0 < len(fields["text"].encode("utf-16-le")) <= 4000)
            self.posted.append(Seen(fields["text"], id))
        return web.json_response({"ok": True, "result": {"message_id": id, "date": 1750000000000}})


def build_update(id, author, **content):
    chat = {"id": CHAT, "chat_type": "PRIVATE"}
    message = {"message_id": id, "date": 1750000000000, "from": author, "chat": chat, **content}
    return {"event_name": "message.text.received", "message": message}


def build_webhook_request(body):
    return WebhookRequest("POST", {"x-bot-api-secret-token": SECRET}, {}, json.dumps(body).encode())
