"""A strict fake of Mattermost's API v4 and WebSocket."""

import json
import re
import time
from collections import defaultdict
from itertools import count
from urllib.parse import urlencode

from aiohttp import web

from sendledger.adapters import WebhookRequest
from tests.support.fake_server import ErrorResponse, FakeServer

TOKEN, PEER_TOKEN, SECRET, COMMAND_TOKEN = "own-token", "peer-token", "only-the-server-knows", "command-token"
BOT, PEER, USER_ID, CHANNEL_ID, DIRECT = (name.ljust(26, "0") for name in ("bot", "peer", "ada", "room", "direct"))
USERS = {TOKEN: {"id": BOT, "username": "ledger"}, PEER_TOKEN: {"id": PEER, "username": "peer"}}
CALLBACKS = {"webhook_url": "http://127.0.0.1/webhooks/mm", "webhook_secret": SECRET, "command_tokens": [COMMAND_TOKEN]}
POST_FIELDS = {"channel_id", "message", "root_id", "file_ids", "props", "pending_post_id"}
SYSTEM_EMOJI = {"+1": "👍", "eyes": "👀", "robot_face": "🤖"}
REPLAYED_EVENTS = 128


def create_error(status, id):
    return ErrorResponse(status, {"id": id, "message": "translated", "status_code": status})


def list_buttons(post):
    return [action for attachment in post["props"].get("attachments", ()) for action in attachment.get("actions", ())]


def remove_integrations(post):
    """Clients do not receive a button's `integration`."""
    if list_buttons(post):
        post = json.loads(json.dumps(post))
        for action in list_buttons(post):
            del action["integration"]
    return post


class FakeMattermost(FakeServer):
    posting = "create_post"
    attaches_files = True

    def __init__(self, **options):
        super().__init__(**options)
        self.channels, self.posts, self.files = {CHANNEL_ID: "O", DIRECT: "D"}, {}, {}
        self.pending, self.silent, self.reactions = {}, set(), defaultdict(dict)
        self.user_ids_by_name = {"ada": USER_ID}
        self.permissions = ["create_post", "edit_post", "delete_post", "upload_file"]
        self.permissions += ["read_channel", "read_channel_content"]
        self.connections = {}
        """By connection id: all frames emitted to it, and its socket."""
        self._by_channel, self._ids = defaultdict(list), count(1)

    def routes(self):
        table = [
            ("GET", "users/me", self.get_me),
            ("GET", "users/me/teams/members", self.list_members),
            ("GET", "users/me/channel_members", self.list_members),
            ("GET", "users/username/{name}", self.get_user_by_name),
            ("GET", "users/{id}/channels", self.list_channels),
            ("POST", "users/{id}/typing", self.typing),
            ("GET", "users/{id}", self.get_user),
            ("POST", "reactions", self.add_reaction),
            ("DELETE", "users/me/posts/{id}/reactions/{name:[A-Za-z0-9_+-]+}", self.remove_reaction),
            ("POST", "roles/names", self.list_roles),
            ("POST", "channels/direct", self.create_direct_channel),
            ("GET", "channels/{id}", self.get_channel),
            ("GET", "channels/{id}/posts", self.list_posts),
            ("POST", "posts", self.create_post),
            ("GET", "posts/{id}", self.get_post),
            ("PUT", "posts/{id}/patch", self.patch_post),
            ("DELETE", "posts/{id}", self.delete_post),
            ("POST", "files", self.upload),
            ("GET", "files/{id}", self.download),
            ("GET", "websocket", self.serve_websocket),
        ]
        return [web.route(method, f"/api/v4/{path}", self._require_token(handler)) for method, path, handler in table]

    def count(self):
        return len(self.posts)

    def shown(self, channel):
        return [post for post in self._list_posts(channel) if post["user_id"] != USER_ID]

    def fail_with_id(self, status, id, **options):
        self.fail(status, create_error(status, id).body, **options)

    def generate_id(self):
        return f"{next(self._ids):026}"

    # User actions

    async def say(self, channel, text, **fields):
        return await self._store_post({"channel_id": channel, "user_id": USER_ID, "message": text, **fields})

    def build_click_request(self, post_id, label, **client_context):
        post = self.posts[post_id]
        context = next(button["integration"]["context"] for button in list_buttons(post) if button["name"] == label)
        click = {
            "user_id": USER_ID,
            "channel_id": post["channel_id"],
            "post_id": post_id,
            "trigger_id": self.generate_id(),
        }
        body = json.dumps(click | {"context": context | client_context}).encode()
        return WebhookRequest("POST", {"content-type": "application/json"}, {}, body)

    def build_command_request(self, channel, name, text, token=COMMAND_TOKEN):
        form = {
            "channel_id": channel,
            "user_id": USER_ID,
            "command": name,
            "text": text,
            "trigger_id": self.generate_id(),
        }
        body = urlencode(form | {"token": token, "response_url": f"{self.url}/respond"}).encode()
        return WebhookRequest("POST", {"content-type": "application/x-www-form-urlencoded"}, {}, body)

    async def emit(self, event, channel, **data):
        for frames, socket in list(self.connections.values()):
            frames.append({"event": event, "data": data, "broadcast": {"channel_id": channel}, "seq": len(frames)})
            if not socket.closed:
                await socket.send_json(frames[-1])

    # The routes

    def _require_token(self, handler):
        async def handle(request):
            if (user := USERS.get(request.headers.get("Authorization", "").removeprefix("Bearer "))) is None:
                raise create_error(401, "api.context.session_expired.app_error")
            body = (
                self.record_fields(request, await request.json())
                if request.content_type == "application/json"
                else None
            )
            result = await handler(request, user, body)
            status = 201 if handler in (self.create_post, self.upload, self.create_direct_channel) else 200
            return result if isinstance(result, web.StreamResponse) else web.json_response(result, status=status)

        handle.__name__ = handler.__name__
        return handle

    async def get_me(self, request, user, body):
        return user | {"roles": "system_user"}

    async def list_members(self, request, user, body):
        return [{"roles": "channel_user" if "channel" in request.path else "team_user"}]

    async def list_roles(self, request, user, body):
        return [{"name": name, "permissions": self.permissions if name == "channel_user" else []} for name in body]

    async def get_user_by_name(self, request, user, body):
        if (name := request.match_info["name"]) not in self.user_ids_by_name:
            raise create_error(404, "app.user.get_by_username.app_error")
        return {"id": self.user_ids_by_name[name], "username": name}

    async def get_user(self, request, user, body):
        if request.match_info["id"] != USER_ID:
            raise create_error(404, "app.user.missing_account.const")
        return {"id": USER_ID, "username": "ada"}

    async def add_reaction(self, request, user, body):
        if body["user_id"] != user["id"]:
            raise create_error(403, "api.reaction.save_reaction.user_id.app_error")
        if body["emoji_name"] not in SYSTEM_EMOJI:
            raise create_error(404, "app.emoji.get_by_name.no_result")
        self.reactions[body["post_id"]][body["emoji_name"]] = SYSTEM_EMOJI[body["emoji_name"]]
        return body

    async def remove_reaction(self, request, user, body):
        self.reactions[request.match_info["id"]].pop(request.match_info["name"], None)
        return {"status": "OK"}

    async def create_direct_channel(self, request, user, body):
        if sorted(body) == sorted([user["id"], PEER]):
            return self._build_channel(CHANNEL_ID)
        if sorted(body) != sorted([user["id"], USER_ID]):
            raise create_error(400, "api.context.invalid_body_param.app_error")
        return self._build_channel(DIRECT)

    async def typing(self, request, user, body):
        self._require_permission("create_post", body["channel_id"])
        return {"status": "OK"}

    async def list_channels(self, request, user, body):
        return [self._build_channel(id) for id in self.channels]

    async def get_channel(self, request, user, body):
        return self._build_channel(self._require_permission("read_channel", request.match_info["id"]))

    async def list_posts(self, request, user, body):
        posts = self._list_posts(self._require_permission("read_channel_content", request.match_info["id"]))[::-1]
        if before := request.query.get("before"):
            posts = [post for post in posts if post["create_at"] < self.posts[before]["create_at"]]
        page = posts[: min(int(request.query.get("per_page", 60)), 200)]
        return {
            "order": [post["id"] for post in page],
            "posts": {post["id"]: remove_integrations(post) for post in page},
        }

    async def create_post(self, request, user, body):
        self._require_permission("create_post", body["channel_id"])
        self._validate(body, POST_FIELDS)
        first, saved_at = self.pending.get(key := body.pop("pending_post_id", ""), (None, 0))
        if key and time.time() - saved_at < 30:
            if first["delete_at"]:
                raise create_error(500, "api.post.deduplicate_create_post.failed_to_get")
            return remove_integrations(first)
        if root_id := body.get("root_id"):
            root = self.posts.get(root_id)
            if root is None or root["delete_at"] or root["root_id"]:
                raise create_error(400, "api.post.create_post.root_id.app_error")
            if root["channel_id"] != body["channel_id"]:
                raise create_error(400, "api.post.create_post.channel_root_id.app_error")
        attachable_ids = [
            id for id in body.get("file_ids", ()) if self.files[id].pop("channel", None) == body["channel_id"]
        ]
        props = body.get("props", {}) | {"from_bot": "true"}
        post = await self._store_post(
            body | {"user_id": user["id"], "props": props, "file_ids": attachable_ids * self.attaches_files}
        )
        self.pending[key] = post, time.time()
        if request.query.get("silent") == "true":
            self.silent.add(post["id"])
        return remove_integrations(post)

    async def get_post(self, request, user, body):
        if (post := self.posts.get(request.match_info["id"])) is None or post["delete_at"]:
            raise create_error(404, "app.post.get.app_error")
        return remove_integrations(post)

    async def patch_post(self, request, user, body):
        post = self._get_own_post(request, user, "edit_post")
        self._validate(body, {"message", "props"})
        post |= body | {"edit_at": _get_time_ms()}
        await self.emit("post_edited", post["channel_id"], post=json.dumps(remove_integrations(post)))
        return remove_integrations(post)

    async def delete_post(self, request, user, body):
        self._get_own_post(request, user, "delete_post")["delete_at"] = _get_time_ms()
        return {"status": "OK"}

    async def upload(self, request, user, body):
        form = await request.post()
        with form["files"].file as file:
            channel = self._require_permission("upload_file", form["channel_id"])
            self.files[id := self.generate_id()] = {"channel": channel, "content": file.read()}
        return {"file_infos": [{"id": id, "name": form["files"].filename}]}

    async def download(self, request, user, body):
        return web.Response(body=self.files[request.match_info["id"]]["content"])

    async def serve_websocket(self, request, user, body):
        id, sequence = request.query.get("connection_id"), int(request.query.get("sequence_number", 0))
        async with self.websocket(request) as socket:
            if id not in self.connections or len(self.connections[id][0]) - sequence > REPLAYED_EVENTS:
                id, sequence = self.generate_id(), 0
                self.connections[id] = [{"event": "hello", "data": {"connection_id": id}, "seq": 0}], socket
            self.connections[id] = (frames := self.connections[id][0]), socket
            for frame in frames[sequence:]:
                await socket.send_json(frame)
            async for frame in socket:
                await socket.send_json({"status": "OK", "seq_reply": frame.json()["seq"], "data": {"text": "pong"}})
        return socket

    def _validate(self, body, allowed_fields):
        if not body.keys() <= allowed_fields or not re.fullmatch(r"([a-z0-9]{26})?", body.get("root_id", "")):
            raise create_error(400, "api.context.invalid_body_param.app_error")
        if len(body["message"]) > 16383:
            raise create_error(400, "model.post.is_valid.message_length.app_error")

    def _require_permission(self, permission, channel):
        if channel not in self.channels or permission not in self.permissions:
            raise create_error(403, "api.context.permissions.app_error")
        return channel

    def _get_own_post(self, request, user, permission):
        post = self.posts.get(request.match_info["id"])
        is_own = post is not None and not post["delete_at"] and post["user_id"] == user["id"]
        self._require_permission(permission, post["channel_id"] if is_own else None)
        return post

    def _list_posts(self, channel):
        return [post for post in self._by_channel[channel] if not post["delete_at"]]

    def _build_channel(self, id):
        last = max((post["create_at"] for post in self._by_channel[id]), default=0)
        return {"id": id, "type": self.channels[id], "last_post_at": last}

    async def _store_post(self, fields):
        post = {
            "id": self.generate_id(),
            "create_at": _get_time_ms(),
            "edit_at": 0,
            "delete_at": 0,
            "root_id": "",
            "props": {},
        }
        post |= fields
        self.posts[post["id"]] = post
        self._by_channel[channel := post["channel_id"]].append(post)
        if self.connections:
            await self.emit(
                "posted", channel, post=json.dumps(remove_integrations(post)), channel_type=self.channels[channel]
            )
        return post


def _get_time_ms():
    return time.time_ns() // 10**6 + 1
