"""A fake ship that runs Tlon: Eyre's login, channels and scries, and the `chat` and `channels` agents."""

import asyncio
import json
import re
import time
from itertools import count

from aiohttp import web

from tests.support.event_streams import serve_events
from tests.support.fake_server import ErrorResponse, FakeServer

BOT, PERSON, CODE = "~sampel-palnet", "~zod", "lidlut-tabwed-pillex-ridrup"
LOCAL_CHANNEL, REMOTE_CHANNEL = f"chat/{BOT}/home", f"chat/{PERSON}/away"

ERROR_PAGE = "<html><body><p>There was an error while handling the request for /~.</p></body></html>"


def encode_da(milliseconds):
    return f"{170141184475152167957503069145530368000 + (milliseconds << 64) // 1000:_}".replace("_", ".")


class Nack(Exception):
    pass


class EyreChannel:
    def __init__(self):
        self.queue, self.ids, self.subscriptions = asyncio.Queue(), count(), {}

    def emit(self, **event):
        self.queue.put_nowait((next(self.ids), event))


class ShipServer(FakeServer):
    posting = "put"

    def __init__(self):
        super().__init__()
        self.chats = {PERSON: {}, LOCAL_CHANNEL: {}, REMOTE_CHANNEL: {}}
        self.channels, self.cookies, self.acks, self.posted = {}, set(), [], []
        self.secrets, self.invited, self.reactions = [CODE], [], {}
        self.last_time, self.nack_next_poke, self.drop_next_stream, self.host_backlog = 0, False, False, None

    def routes(self):
        return [
            web.post("/~/login", self.login),
            web.put("/~/channel/{uid}", self.put),
            web.get("/~/channel/{uid}", self.stream),
            web.get("/~/scry/{path:.+}.json", self.scry),
        ]

    async def close_sockets(self, code):
        for channel in self.channels.values():
            channel.queue.put_nowait(None)

    @property
    def listeners(self):
        return [channel for channel in self.channels.values() if "chat" in channel.subscriptions]

    def next_timestamp(self):
        self.last_time = max(self.last_time + 1, int(time.time() * 1000) + 1)
        return self.last_time

    def say(self, chat, content, parent=None, author=PERSON, blob=None):
        content = [{"inline": [content]}] if isinstance(content, str) else content
        essay = {"content": content, "author": author, "sent": self.next_timestamp(), "blob": blob}
        return self.add(chat, essay, parent, f"{PERSON}/{encode_da(essay['sent'])}")

    def add(self, chat, essay, parent, id):
        is_direct = chat[0] == "~"
        if parent and parent not in self.chats[chat]:
            return None
        id = id if is_direct else encode_da(self.next_timestamp())
        siblings = self.chats[chat][parent]["seal"]["replies"] if parent else self.chats[chat]
        duplicates = [post for post in siblings.values() if post.get("essay", {}).get("sent") == essay["sent"]]
        if id in siblings or (not is_direct and duplicates):
            return None
        # A seal has a channel's ids without dots.
        seal = {"id": id if is_direct else id.replace(".", ""), "replies": {}}
        siblings[id] = post = {"seal": seal, "reply-essay" if parent else "essay": essay, "revision": "0"}
        if essay["author"] == BOT:
            self.posted.append((chat, id, parent, essay))
        if is_direct:
            reply = {"reply": {"id": id, "delta": {"add": {"reply-essay": essay}}}}
            self.publish_update(
                "chat", {"whom": chat, "id": parent or id, "response": reply if parent else {"add": post}}
            )
        else:
            change = {"reply": {"id": id, "r-reply": {"set": post}}} if parent else {"set": post}
            self.publish_update(
                "channels", {"nest": chat, "response": {"post": {"id": parent or id, "r-post": change}}}
            )
        return id

    def publish_update(self, app, update):
        for channel in self.channels.values():
            if app in channel.subscriptions:
                channel.emit(id=channel.subscriptions[app], response="diff", json=update)

    def authenticate(self, request):
        if request.headers.get("Cookie") not in self.cookies:
            raise ErrorResponse(403, ERROR_PAGE)

    async def login(self, request):
        if (await request.post()).get("password") != CODE:
            raise web.HTTPBadRequest(text='<html><form action="/~/login"></form></html>', content_type="text/html")
        self.cookies.add(cookie := f"urbauth-{BOT}=0v{self.next_timestamp()}.session")
        self.secrets.append(cookie.partition("=")[2])
        return web.Response(status=204, headers={"Set-Cookie": f"{cookie}; Path=/; Max-Age=604800"})

    async def put(self, request):
        self.authenticate(request)
        channel = self.channels.setdefault(uid := request.match_info["uid"], EyreChannel())
        for action in await request.json():
            match action:
                case {"action": "ack", "event-id": int(id)}:
                    self.acks.append(id)
                case {"action": "delete"}:
                    self.channels.pop(uid).queue.put_nowait(None)
                case {"id": id, "action": "subscribe", "ship": "sampel-palnet", "app": app, "path": "/v4"}:
                    channel.subscriptions[app] = id
                    channel.emit(id=id, response="subscribe", ok="ok")
                case {"id": id, "action": "poke", "ship": "sampel-palnet", "app": app, "mark": mark, "json": body}:
                    self.handle_poke(channel, id, app, mark, body)
                case _:
                    raise ErrorResponse(400, ERROR_PAGE)
        return web.Response(status=204)

    def handle_poke(self, channel, id, app, mark, body):
        if self.drop_next_stream:
            self.drop_next_stream = False
            channel.queue.put_nowait(None)
        if self.apply_reaction(app, mark, body):
            return channel.emit(id=id, response="poke", ok="ok")
        try:
            chat, *_ = post = self.read_poke(app, mark, body)
        except Nack:
            return channel.emit(id=id, response="poke", err="bail: exit")
        channel.emit(id=id, response="poke", ok="ok")
        return (
            self.host_backlog.append(post)
            if chat == REMOTE_CHANNEL and self.host_backlog is not None
            else self.add(*post)
        )

    def apply_reaction(self, app, mark, body):
        """Return whether the poke is a valid reaction. A ship has one reaction per message."""
        match app, mark, body:
            case "chat", "chat-dm-action-2", {"ship": chat, "diff": {"id": id, "delta": change}}:
                siblings = self.chats[chat]
                if "reply" in change and id in siblings:
                    siblings, id, change = (
                        siblings[id]["seal"]["replies"],
                        change["reply"]["id"],
                        change["reply"]["delta"],
                    )
                emoji = change.get("add-react", {}).get("react")
                expected = {"add-react": {"react": emoji, "author": BOT}} if emoji else {"del-react": BOT}
            case "channels", "channel-action-2", {"channel": {"nest": chat, "action": {"post": change}}}:
                siblings = self.chats[chat]
                if (reply := change.get("reply")) and reply["id"] in siblings:
                    siblings, change = siblings[reply["id"]]["seal"]["replies"], reply["action"]
                (fields,) = change.values()
                id, emoji = fields.get("id"), fields.get("react")
                own = {"id": id, "ship": BOT}
                expected = {"add-react": own | {"react": emoji}} if emoji else {"del-react": own}
        if is_valid := change == expected and id in siblings:
            self.reactions[id] = [emoji] if emoji else []
        return is_valid

    def read_poke(self, app, mark, body):
        own_id = parent = None
        match app, mark, body:
            case "chat", "chat-dm-action-2", {"ship": chat, "diff": {"id": own_id, "delta": {"add": {"essay": essay}}}}:
                pass
            case "chat", "chat-dm-action-2", {"ship": chat, "diff": {"id": parent, "delta": {"reply": reply}}}:
                own_id, essay = reply["id"], reply["delta"]["add"]["reply-essay"]
            case "channels", "channel-action-2", {"channel": {"nest": chat, "action": {"post": post}}}:
                parent = post.get("reply", {}).get("id")
                essay = post["reply"]["action"]["add"] if parent else post["add"]
            case _:
                raise Nack
        fields = {"content", "author", "sent", "blob", *(() if parent else ("kind", "meta"))}
        is_known = chat in self.chats and (app == "chat" or parent in (None, *self.chats[chat]))
        should_nack, self.nack_next_poke = self.nack_next_poke, False
        if (
            should_nack
            or not is_known
            or set(essay) != fields
            or own_id not in (None, f"{BOT}/{encode_da(essay['sent'])}")
        ):
            raise Nack
        codes = [verse["block"]["code"] for verse in essay["content"] if "code" in verse.get("block", ())]
        if not all(re.fullmatch("[a-z][a-z0-9-]*", code["lang"]) for code in codes):
            raise Nack
        if len(json.dumps(essay, ensure_ascii=False).encode()) > 256_000:
            raise Nack
        return chat, essay, parent, own_id

    async def stream(self, request):
        self.authenticate(request)
        return await serve_events(request, self.channels[request.match_info["uid"]].queue)

    async def scry(self, request):
        self.authenticate(request)
        path = request.match_info["path"]
        if path == "chat/dm/invited":
            return web.json_response(self.invited)
        if path in ("chat/dm", "channels/v4/channels"):
            return web.json_response([PERSON] if path == "chat/dm" else {LOCAL_CHANNEL: {}, REMOTE_CHANNEL: {}})
        pattern = r"chat/v4/dm/(.+)/(writs)/(.+)" if path.startswith("chat/") else r"channels/v5/(.+)/(posts)/(.+)"
        match = re.fullmatch(pattern, path)
        posts = self.chats.get(match[1], {})
        if page := re.fullmatch(r"(?:newest|older/(.+))/(\d+)/(?:post|heavy)", match[3]):
            older = [item for item in posts.items() if not page[1] or item[0] < page[1]]
            return web.json_response({match[2]: dict(older[-int(page[2]) :])})
        if (id := re.sub("^(writ/id|post)/", "", match[3])) not in posts:
            raise ErrorResponse(500 if match[2] == "writs" else 404, ERROR_PAGE)
        return web.json_response(posts[id])
