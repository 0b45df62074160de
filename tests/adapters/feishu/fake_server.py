"""A fake Feishu Open Platform server."""

import json
import re
from base64 import b64encode
from hashlib import sha256
from itertools import count

from aiohttp import web
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

from sendledger.adapters import WebhookRequest
from sendledger.adapters.feishu import Feishu
from sendledger.testkit.contract import Seen
from tests.support.fake_server import ErrorResponse, FakeServer
from tests.support.issuer import read_markdown

APP, SECRET, TOKEN, KEY = "cli_a1", "feishu-app-secret", "feishu-verification", "feishu-encrypt-key"
BOT, ADA, CHAT = "ou_bot", "ou_ada", "oc_room"
EMOJI_BY_TYPE = {"THUMBSUP": "👍", "GLANCE": "👀", "HEART": "❤️", "PARTY": "🎉", "DONE": "✅", "LGTM": ":LGTM:"}


def build_success(**data):
    return web.json_response({"code": 0, "msg": "ok", "data": data})


def require(condition, code):
    if not condition:
        raise ErrorResponse(400, {"code": code, "msg": "refused"})


def build_signed_request(event):
    plaintext, iv = json.dumps(event).encode(), bytes(range(16))
    padding = 16 - len(plaintext) % 16
    cipher = Cipher(algorithms.AES(sha256(KEY.encode()).digest()), modes.CBC(iv)).encryptor()
    body = json.dumps(
        {"encrypt": b64encode(iv + cipher.update(plaintext + bytes([padding]) * padding)).decode()}
    ).encode()
    signature = sha256(f"1700000000nonce{KEY}".encode() + body).hexdigest()
    headers = {"x-lark-request-timestamp": "1700000000", "x-lark-request-nonce": "nonce", "x-lark-signature": signature}
    return WebhookRequest("POST", headers, {}, body)


def list_buttons(card):
    rows = [element["columns"] for element in card["body"]["elements"] if element["tag"] == "column_set"]
    return [button for columns in rows for column in columns for button in column["elements"]]


class FeishuServer(FakeServer):
    def __init__(self):
        super().__init__()
        self.secrets = [SECRET, TOKEN, KEY]
        self.messages, self.keys, self.cards, self.files, self.replies = {}, {}, {}, {}, {}
        self.tokens, self.ids = [], count(1)
        self.deleted_codes = {}  # The error code of each recalled or deleted message.
        self.reactions, self.fetched_items = {}, {}

    def adapter(self, **options):
        return Feishu(APP, options.pop("secret", SECRET), TOKEN, KEY, self.url, **options)

    def routes(self):
        replies = "/drive/v1/files/doxA/comments/77/replies"
        return [
            web.post("/auth/v3/tenant_access_token/internal", self.issue_token),
            web.get("/bot/v3/info", self.get_bot_info),
            web.post("/im/v1/messages", self.post),
            web.post("/im/v1/messages/{id}/reply", self.post),
            web.get("/im/v1/messages/{id}", self.get_message),
            web.get("/im/v1/chats/{id}", self.get_chat),
            web.route("*", "/im/v1/messages/{id}/reactions", self.handle_reactions),
            web.delete("/im/v1/messages/{id}/reactions/{reaction}", self.delete_reaction),
            web.route("*", "/im/v1/messages/{id}", self.update_message),
            web.get("/im/v1/messages/{id}/resources/{key}", self.get_resource),
            web.post("/im/v1/{kind:image|file}s", self.upload),
            web.post("/cardkit/v1/cards", self.create_card),
            web.put("/cardkit/v1/cards/{id}", self.change_card),
            web.put("/cardkit/v1/cards/{id}/elements/answer/content", self.change_card),
            web.patch("/cardkit/v1/cards/{id}/settings", self.change_card),
            web.route("*", replies, self.comment),
            web.route("*", replies + "/{id}", self.comment),
        ]

    def authenticate(self, request):
        require(request.headers.get("Authorization", "").removeprefix("Bearer ") in self.tokens, 99991663)

    async def read_fields(self, request):
        self.authenticate(request)
        require(len(await request.read()) <= 30_000, 230025)
        return self.record_fields(request, await request.json() if request.body_exists else {})

    async def issue_token(self, request):
        if await request.json() != {"app_id": APP, "app_secret": SECRET}:
            return web.json_response({"code": 10014, "msg": "app secret invalid"})
        self.tokens.append(f"t-granted-{next(self.ids)}")
        self.secrets.append(self.tokens[-1])
        return web.json_response({"code": 0, "tenant_access_token": self.tokens[-1], "expire": 7200})

    async def get_bot_info(self, request):
        self.authenticate(request)
        return web.json_response({"code": 0, "bot": {"open_id": BOT, "app_name": "Polly"}})

    async def post(self, request):
        fields, parent_id = await self.read_fields(request), request.match_info.get("id")
        recipients = ((CHAT, "chat_id"), (ADA, "open_id"))
        require(parent_id or (fields["receive_id"], request.query["receive_id_type"]) in recipients, 230034)
        require(parent_id not in self.deleted_codes, self.deleted_codes.get(parent_id))
        require(len(fields["uuid"]) <= 50, 230001)
        content, key = json.loads(fields["content"]), (fields["uuid"], bool(parent_id))
        if file := content.get("file_key") or content.get("image_key"):
            expected_type = {"image": "message", "audio": "opus", "media": "mp4", "file": "stream"}[fields["msg_type"]]
            require(self.files[file][0] == expected_type, 230055)
        if "body" in content:
            require(content["body"]["elements"] and fields["content"].count('"tag"') <= 200, 230099)
            require(all(len(button["text"]["content"]) <= 100 for button in list_buttons(content)), 230099)
        if key not in self.keys:
            self.keys[key] = f"om_{next(self.ids)}"
            self.messages[self.keys[key]] = fields | {"content": content, "parent_id": parent_id}
        return build_success(message_id=self.keys[key])

    async def get_message(self, request):
        self.authenticate(request)
        require(request.match_info["id"] in self.fetched_items, 230027)
        return build_success(items=self.fetched_items[request.match_info["id"]])

    async def get_chat(self, request):
        self.authenticate(request)
        return build_success(chat_mode="group" if request.match_info["id"] == CHAT else "p2p")

    async def handle_reactions(self, request):
        """Each page of the list has one reaction."""
        fields, reactions = await self.read_fields(request), self.reactions.setdefault(request.match_info["id"], [])
        if request.method == "POST":
            require((emoji_type := fields["reaction_type"]["emoji_type"]) in EMOJI_BY_TYPE, 231001)
            if (APP, emoji_type) not in reactions:
                reactions.append((APP, emoji_type))
            return build_success(reaction_id=f"{APP}.{emoji_type}")
        emoji_type, index = request.query["reaction_type"], int(request.query.get("page_token", 0))
        operators = [operator for operator, reaction_type in reactions if reaction_type == emoji_type]
        items = [{"reaction_id": f"{id}.{emoji_type}", "operator": {"operator_id": id}} for id in operators]
        return build_success(items=items[index : index + 1], has_more=index + 1 < len(items), page_token=str(index + 1))

    async def delete_reaction(self, request):
        self.authenticate(request)
        operator, emoji_type = request.match_info["reaction"].split(".")
        require(operator == APP, 231007)
        self.reactions[request.match_info["id"]].remove((operator, emoji_type))
        return build_success()

    async def update_message(self, request):
        fields, id = await self.read_fields(request), request.match_info["id"]
        require(id in self.messages, self.deleted_codes.get(id, 230011))
        if request.method == "DELETE":
            del self.messages[id]
        else:
            require(self.messages[id]["msg_type"] == {"PUT": "text", "PATCH": "interactive"}[request.method], 230001)
            self.messages[id]["content"] = json.loads(fields["content"])
        return build_success()

    async def upload(self, request):
        self.authenticate(request)
        form, kind, key = await request.post(), request.match_info["kind"], f"key_{next(self.ids)}"
        with form[kind].file as file:
            self.files[key] = form[f"{kind}_type"], file.read()
        return build_success(**{f"{kind}_key": key})

    async def get_resource(self, request):
        self.authenticate(request)
        kind, content = self.files[request.match_info["key"]]
        require(request.query["type"] == kind, 234001)
        return web.Response(body=content)

    async def create_card(self, request):
        self.cards[id := str(next(self.ids))] = json.loads((await self.read_fields(request))["data"]) | {"sequence": 0}
        return build_success(card_id=id)

    async def change_card(self, request):
        fields, card = await self.read_fields(request), self.cards[request.match_info["id"]]
        require(fields["sequence"] > card["sequence"], 300317)
        card["sequence"] = fields["sequence"]
        if "content" in fields:
            require(card["config"]["streaming_mode"], 300309)
            card["body"]["elements"][0]["content"] = fields["content"]
        elif "card" in fields:
            card["body"] = json.loads(fields["card"]["data"])["body"]
        else:
            card["config"] |= json.loads(fields["settings"])["config"]
        return build_success()

    async def comment(self, request):
        fields, id = await self.read_fields(request), request.match_info.get("id")
        require(request.query["file_type"] == "docx" and id in (None, *self.replies), 1069302)
        if request.method == "GET":
            return build_success(
                items=[{"reply_id": id, "content": content} for id, content in self.replies.items()], has_more=False
            )
        if request.method == "DELETE":
            del self.replies[id]
        else:
            self.replies[id := id or str(next(self.ids))] = fields["content"]
        return build_success(reply_id=id)

    def build_event_request(self, type, event, token=TOKEN):
        header = {"event_id": f"e{next(self.ids)}", "event_type": type, "token": token, "app_id": APP}
        return build_signed_request({"schema": "2.0", "header": header, "event": event})

    def build_message_request(self, text, author=ADA, token=TOKEN, **fields):
        message = {"message_id": f"om_{next(self.ids)}", "chat_id": CHAT, "chat_type": "group", "message_type": "text"}
        message |= {"content": json.dumps({"text": text}), "create_time": "1700000000000"} | fields
        sender = {"sender_id": {"open_id": author}, "sender_type": "user" if author == ADA else "app"}
        return self.build_event_request("im.message.receive_v1", {"sender": sender, "message": message}, token)

    def build_action_request(self, action, message_id="om_card", chat_id=CHAT):
        context = {"open_message_id": message_id, "open_chat_id": chat_id}
        event = {"operator": {"open_id": ADA}, "token": "c-update", "action": action, "context": context}
        return self.build_event_request("card.action.trigger", event)

    def build_click_request(self, message, label, chat_id=CHAT):
        button = next(button for button in list_buttons(message.native) if button["text"]["content"] == label)
        return self.build_action_request(
            {"tag": "button", "value": button["behaviors"][0]["value"]}, message.id, chat_id
        )

    def list_messages(self):
        return [self._build_seen(id, message) for id, message in self.messages.items()]

    def get_texts(self):
        return [message.text for message in self.list_messages()]

    def _build_seen(self, id, message):
        content, card = message["content"], None
        if message["msg_type"] == "interactive":
            card = self.cards[content["data"]["card_id"]] if "data" in content else content
            markup = card["body"]["elements"][0].get("content", "")
            text = read_markdown(markup)
        else:
            markup = content.get("text", "")
            text = re.sub(r"</?[bius]>|\]\(\S*\)", "", markup)
        return Seen(
            text,
            id,
            file=self.files.get(content.get("file_key") or content.get("image_key"), (None, None))[1],
            voice=message["msg_type"] == "audio",
            reply_to=message["parent_id"],
            thread=message["parent_id"] if message.get("reply_in_thread") else None,
            buttons=[button["text"]["content"] for button in list_buttons(card)] if card else [],
            native=card,
            reactions=[EMOJI_BY_TYPE[name] for operator, name in self.reactions.get(id, ()) if operator == APP],
            mentioned_ids=re.findall(r'<at (?:id=|user_id=")(ou_\w+)', markup),
            pings=bool(re.search(r'<at (id=all|user_id="all")', markup)),
        )
