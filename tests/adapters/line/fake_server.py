"""A fake LINE Messaging API server, and its contract harness."""

import hmac
import json
import re
import time
from base64 import b64encode
from uuid import UUID

from aiohttp import web

from sendledger.adapters import WebhookRequest
from sendledger.adapters.line import Line
from sendledger.testkit.contract import Seen
from tests.support.fake_server import ErrorResponse, FakeServer
from tests.support.webhook_client import PUBLIC_URL, FakeServerMixin

TOKEN, SECRET = "only+line/knows=", "the-channel-secret"
USER, GROUP = "U" + "a" * 32, "C" + "b" * 32


def require(condition, message="The request body has 1 error(s)", status=400):
    if not condition:
        raise ErrorResponse(status, {"message": message})


def list_actions(message):
    rows = message["contents"]["body"]["contents"] if message["type"] == "flex" else []
    return [button["action"] for row in rows for button in row["contents"]]


def render_substitutions(message):
    def render_match(match):
        return match[0][0] if match[1] is None else "@" + message["substitution"][match[1]]["mentionee"]["userId"]

    return re.sub(r"{{|}}|{(\w+)}", render_match, message["text"])


class LineServer(FakeServer):
    posting = "push"

    def __init__(self, **options):
        super().__init__(**options)
        self.posted, self.accepted, self.quotes = [], {}, {}
        self.tokens, self.reply_tokens, self.transcoding = {TOKEN}, set(), set()
        self.quota_usage = 0

    def routes(self):
        return [
            web.post("/oauth2/v3/token", self.issue),
            web.get("/v2/bot/info", self.get_bot_info),
            web.get("/v2/bot/message/quota", self.get_quota),
            web.get("/v2/bot/message/quota/consumption", self.get_consumption),
            web.post("/v2/bot/message/push", self.push),
            web.post("/v2/bot/message/reply", self.reply),
            web.post("/v2/bot/chat/loading/start", self.loading),
            web.get("/v2/bot/message/{id}/content", self.get_content),
        ]

    def authorize(self, request):
        require(request.headers.get("Authorization", "").removeprefix("Bearer ") in self.tokens, "No token", 401)

    async def issue(self, request):
        expected = {"grant_type": "client_credentials", "client_id": "7", "client_secret": SECRET}
        require(dict(await request.post()) == expected)
        self.tokens.add(token := f"issued-{len(self.requests)}")
        return web.json_response({"access_token": token, "expires_in": 900, "token_type": "Bearer"})

    async def get_bot_info(self, request):
        self.authorize(request)
        return web.json_response({"displayName": "Shop", "basicId": "@shop"})

    async def get_quota(self, request):
        self.authorize(request)
        return web.json_response({"type": "limited", "value": 200})

    async def get_consumption(self, request):
        self.authorize(request)
        return web.json_response({"totalUsage": self.quota_usage})

    async def get_content(self, request):
        self.authorize(request)
        if request.match_info["id"] in self.transcoding:
            return web.Response(status=202)
        return web.Response(body=b"file " + request.match_info["id"].encode())

    async def loading(self, request):
        self.authorize(request)
        fields = self.record_fields(request, await request.json())
        require(fields["chatId"].startswith("U") and fields["loadingSeconds"] in range(5, 61, 5))
        return web.json_response({}, status=202)

    async def push(self, request):
        self.authorize(request)
        fields, key = self.record_fields(request, await request.json()), request.headers["X-Line-Retry-Key"]
        require(str(UUID(key)) == key)
        require(fields["to"] in (USER, GROUP), "Failed to send messages")
        if key in self.accepted:
            body = {"message": "The retry key is already accepted"} | self.accepted[key]
            raise ErrorResponse(409, body, {"x-line-accepted-request-id": "r1"})
        self.accepted[key] = await self.post_message(fields)
        return web.json_response(self.accepted[key])

    async def reply(self, request):
        self.authorize(request)
        fields = self.record_fields(request, await request.json())
        require("X-Line-Retry-Key" not in request.headers)
        require(fields["replyToken"] in self.reply_tokens, "Invalid reply token")
        body = await self.post_message(fields)
        self.reply_tokens.remove(fields["replyToken"])
        return web.json_response(body)

    async def post_message(self, fields):
        messages = fields["messages"]
        require(1 <= len(messages) <= 5)
        album = [await self.fetch(message["originalContentUrl"]) for message in messages if message["type"] == "image"]
        posted = [await self.build_seen(fields, message, index, album) for index, message in enumerate(messages)]
        self.posted += posted
        return {"sentMessages": [{"id": seen.id} for seen in posted]}

    async def build_seen(self, fields, message, index, album):
        actions, substitutions = list_actions(message), message.get("substitution", {}).values()
        require(not actions or (len(json.dumps(message, ensure_ascii=False, separators=",:").encode()) <= 30_000))
        require(all(len(action["label"]) <= 40 and len(action.get("data", "")) <= 300 for action in actions))
        require(len(substitutions) <= 20 and not (substitutions and fields.get("to") == USER))
        text, url = message.get("text", ""), message.get("originalContentUrl")
        require(message["type"] != "text" or 0 < len(text.encode("utf-16-le")) <= 10_000)
        require(message["type"] != "image" or (url.startswith("https://") and message["previewImageUrl"]))
        require("quoteToken" not in message or message["quoteToken"] in self.quotes)
        return Seen(
            render_substitutions(message) if message["type"] == "textV2" else text,
            str(5000 + len(self.posted) + index),
            album=album,
            buttons=[action["label"] for action in actions],
            mentioned_ids=[substitution["mentionee"]["userId"] for substitution in substitutions],
            file=url and await self.fetch(url),
            reply_to=self.quotes.get(message.get("quoteToken")),
            silent=fields.get("notificationDisabled", False),
            native=message,
        )

    def build_event(self, text, *, age=0, group=False, **message):
        id = str(len(self.quotes) + 1)
        self.quotes[f"quote-{id}"] = id
        self.reply_tokens.add(f"reply-{id}")
        return {
            "type": "message",
            "webhookEventId": f"01H{id}",
            "deliveryContext": {"isRedelivery": False},
            "timestamp": int((time.time() - age) * 1000),
            "mode": "active",
            "replyToken": f"reply-{id}",
            "source": {"type": "user", "userId": USER} | ({"type": "group", "groupId": GROUP} if group else {}),
            "message": {"id": id, "type": "text", "text": text, "quoteToken": f"quote-{id}"} | message,
        }

    def build_postback(self, **postback):
        event = self.build_event("")
        del event["message"]
        return event | {"type": "postback", "postback": postback}


def build_signed_request(*events):
    body = json.dumps({"destination": "U" + "0" * 32, "events": events}).encode()
    signature = b64encode(hmac.digest(SECRET.encode(), body, "sha256")).decode()
    return WebhookRequest("POST", {"x-line-signature": signature}, {}, body)


class LineHarness(FakeServerMixin):
    server_class = LineServer
    sample = Line(TOKEN, "http://127.0.0.1", channel_secret=SECRET)
    address = sender = USER
    mention_address = GROUP
    secrets = (TOKEN, SECRET)
    native = {"type": "sticker", "packageId": "446", "stickerId": "1988"}

    def adapter(self, token=TOKEN, **options):
        url = self.server.url
        return Line(token, url, channel_secret=SECRET, data_url=url, public_url=PUBLIC_URL, **options)

    async def refuse(self):
        self.server.quota_usage = 200
        self.server.fail(429, {"message": "You have reached your monthly limit."})

    async def say(self, text):
        return build_signed_request(self.server.build_event(text))

    async def press(self, message, label):
        data = next(action["data"] for action in list_actions(message.native) if action["label"] == label)
        return build_signed_request(self.server.build_postback(data=data))
