"""A strict fake of Twitch's OAuth, chat and EventSub APIs."""

import time
from uuid import uuid4

from aiohttp import web

from sendledger.adapters.twitch import Twitch
from tests.support.fake_server import ErrorResponse, FakeServer
from tests.support.wait import wait_until

CLIENT, SECRET, REFRESH = "client-id", "twitch-client-secret", "twitch-refresh-token"
BOT, PERSON, ROOM = "1001", "2002", "3003"


def require(condition, status, message):
    if not condition:
        raise ErrorResponse(status, {"status": status, "message": message})


def build_frame(type, **payload):
    return {"metadata": {"message_id": str(uuid4()), "message_type": type}, "payload": payload}


class TwitchServer(FakeServer):
    def __init__(self):
        super().__init__()
        self.messages, self.ids, self.tokens, self.sessions, self.subscribed = [], set(), set(), {}, set()
        self.scopes = ["user:write:chat", "user:read:chat"]
        self.channels, self.joined, self.join_times = {ROOM}, set(), []

    def routes(self):
        return [
            web.post("/oauth2/token", self.token),
            web.get("/oauth2/validate", self.validate),
            web.post("/helix/chat/messages", self.post),
            web.post("/helix/eventsub/subscriptions", self.subscribe),
            web.get("/ws", self.events),
        ]

    def adapter(self, **settings):
        urls = {"api_url": f"{self.url}/helix", "auth_url": f"{self.url}/oauth2", "eventsub_url": self.socket_url}
        return Twitch(CLIENT, SECRET, **{"refresh_token": REFRESH, "channels": [ROOM]} | urls | settings)

    @property
    def socket_url(self):
        return f"ws://127.0.0.1:{self.port}/ws"

    def drop(self, code):
        self.fail(200, {"data": [{"message_id": "", "is_sent": False, "drop_reason": {"code": code, "message": "no"}}]})

    def throttle(self, seconds, remaining=0):
        reset = str(int(time.time() + seconds))
        self.fail(429, {"status": 429}, headers={"Ratelimit-Remaining": str(remaining), "Ratelimit-Reset": reset})

    async def token(self, request):
        form = await request.post()
        require((form.get("client_id"), form.get("client_secret")) == (CLIENT, SECRET), 403, "invalid client secret")
        is_valid = (form.get("grant_type"), form.get("refresh_token")) == ("refresh_token", REFRESH)
        require(is_valid, 400, "Invalid refresh token")
        self.tokens.add(token := f"twitch-access-{uuid4().hex}")
        return web.json_response({"access_token": token, "refresh_token": REFRESH, "token_type": "bearer"})

    async def validate(self, request):
        token = request.headers.get("Authorization", "").removeprefix("OAuth ")
        require(token in self.tokens, 401, "invalid access token")
        return web.json_response({"login": "ledger", "user_id": BOT, "scopes": self.scopes, "expires_in": 14000})

    async def _read_authorized_body(self, request, scope):
        token = request.headers.get("Authorization", "").removeprefix("Bearer ")
        is_authorized = token in self.tokens and request.headers.get("Client-Id") == CLIENT and scope in self.scopes
        require(is_authorized, 401, "Invalid OAuth token")
        return await request.json()

    async def post(self, request):
        body = await self._read_authorized_body(request, "user:write:chat")
        require(body.get("sender_id") == BOT, 401, "The ID in sender_id must match the user ID in the token")
        require(body.get("broadcaster_id") == ROOM, 400, "The ID in the broadcaster_id field is not valid")
        parent, text = body.get("reply_parent_message_id"), body.get("message")
        require(parent is None or parent in self.ids, 400, "Message cannot be replied to.")
        require(text and "\n" not in text, 400, "The message field is not valid")
        require(len(text.encode("utf-16-le")) <= 1000, 422, "The message is too large")
        self.messages.append(body | {"id": (id := await self.publish_message(BOT, text))})
        return web.json_response({"data": [{"message_id": id, "is_sent": True, "drop_reason": None}]})

    async def subscribe(self, request):
        body = await self._read_authorized_body(request, "user:read:chat")
        require((body["type"], body["version"]) == ("channel.chat.message", "1"), 400, "unknown type")
        self.join_times.append(time.monotonic())
        channel, user = body["condition"]["broadcaster_user_id"], body["condition"]["user_id"]
        require(channel in self.channels and user == BOT, 403, "missing authorization")
        session = body["transport"]["session_id"]
        require(body["transport"]["method"] == "websocket" and session in self.sessions, 400, "no such session")
        require((session, channel) not in self.joined, 409, "subscription already exists")
        self.joined.add((session, channel))
        self.subscribed.add(session)
        return web.json_response({"data": [body | {"status": "enabled"}]}, status=202)

    async def events(self, request):
        async with self.websocket(request) as socket:
            id = request.query.get("session") or uuid4().hex
            if id in self.sessions:
                await self.publish_message(PERSON, "during the reconnect")
            self.sessions[id] = socket
            await socket.send_json(build_frame("session_welcome", session={"id": id, "keepalive_timeout_seconds": 10}))
            async for _ in socket:
                await socket.close(code=4001)
            if self.sessions[id] is socket:
                self.subscribed.discard(id)
        return socket

    async def push(self, frame):
        for id in list(self.subscribed):
            if not self.sessions[id].closed:
                await self.sessions[id].send_json(frame)

    async def revoke(self, channel):
        self.channels.discard(channel)
        self.joined = {pair for pair in self.joined if pair[1] != channel}
        subscription = {"status": "authorization_revoked", "condition": {"broadcaster_user_id": channel}}
        await self.push(build_frame("revocation", subscription=subscription))

    async def publish_message(self, author, text, **fields):
        self.ids.add(id := str(uuid4()))
        chatter = {"chatter_user_id": author, "chatter_user_login": f"u{author}", "chatter_user_name": f"U{author}"}
        event = {"broadcaster_user_id": ROOM, "message_id": id, "message": {"text": text}, "badges": [], "reply": None}
        self.last_frame = build_frame("notification", event=event | chatter | fields)
        await self.push(self.last_frame)
        return id

    async def wait_for_subscription(self):
        await wait_until(lambda: any(not self.sessions[id].closed for id in self.subscribed))

    async def say(self, text, **fields):
        await self.wait_for_subscription()
        await self.publish_message(PERSON, text, **fields)
