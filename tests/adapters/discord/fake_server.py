"""A fake Discord REST API with one guild."""

import json
import re
import time
from datetime import UTC, datetime
from email.utils import formatdate
from types import SimpleNamespace

from aiohttp import web

from tests.support.fake_server import ErrorResponse, FakeServer

from .fake_gateway import FakeGateway

TOKEN, PEER_TOKEN = "MTAx.fake.own-secret", "MTAy.fake.peer-secret"
BOT = {"id": "101", "username": "ledger", "bot": True}
PEER = {"id": "102", "username": "peer", "bot": True}
ADA = {"id": "7", "username": "ada", "global_name": "Ada"}
GUILD, ROLE, CHANNEL_ID = "900", "901", "1"
VIEW, HISTORY = 1 << 10, 1 << 16
DIRECT, THREAD = 1, 11
EPHEMERAL, LOADING = 1 << 6, 1 << 7


EDIT_FIELDS = {"content", "allowed_mentions", "components", "embeds", "attachments", "flags"}
CREATE_FIELDS = EDIT_FIELDS | {"nonce", "enforce_nonce", "message_reference"}

_MARKUP = re.compile(r"\\([^\w\s]|_)|```\w*|\*+|__|~~|\|\||`|\[([^\]]*)\]\([^)]*\)|(?<!\w)_|_(?!\w)")


def create_error(status, code, message):
    return ErrorResponse(status, {"code": code, "message": message})


def require(condition, field):
    if not condition:
        raise ErrorResponse(400, {"code": 50035, "message": "Invalid Form Body", "errors": {field: "invalid"}})


def validate_form(form, allowed):
    require(form.keys() <= allowed, "unknown field")
    require(len(form.get("content", "")) <= 2000, "content")
    require(len(str(form.get("nonce", ""))) <= 25, "nonce")
    require(set(form.get("allowed_mentions", {}).get("parse", ())) <= {"everyone", "roles", "users"}, "mentions")
    require(len(form.get("embeds", ())) <= 10, "embeds")
    rows = form.get("components", ())
    require(len(rows) <= 5 and all(row["type"] == 1 and 1 <= len(row["components"]) <= 5 for row in rows), "rows")
    for button in list_buttons(form):
        is_link = button["style"] == 5
        require(button["type"] == 2 and 1 <= len(button["label"]) <= 80, "label")
        require(("url" in button, "custom_id" in button) == (is_link, not is_link), "style")
    ids = [button["custom_id"] for button in list_buttons(form) if "custom_id" in button]
    require(len(set(ids)) == len(ids) and all(1 <= len(id) <= 100 for id in ids), "custom_id")


def list_buttons(message):
    return [button for row in message.get("components", ()) for button in row["components"]]


def has_mass_mention(form):
    """Without `allowed_mentions`, Discord parses every mention."""
    allowed = form.get("allowed_mentions", {"parse": ["everyone", "roles"]}).get("parse", ())
    patterns = {"everyone": r"@everyone|@here", "roles": r"<@&\d+>"}
    return any(re.search(pattern, form.get("content", "")) for kind, pattern in patterns.items() if kind in allowed)


def list_notified_ids(form):
    is_allowed = "users" in form.get("allowed_mentions", {"parse": ["users"]})["parse"]
    return re.findall(r"(?<!\\)<@!?(\d+)>", form.get("content", "")) if is_allowed else []


def strip_markup(content):
    return _MARKUP.sub(lambda match: match[1] or match[2] or "", content)


class FakeDiscord(FakeServer):
    """Channels 1 to 100 exist from the start."""

    def __init__(self, **options):
        super().__init__(**options)
        self.bots = {TOKEN: BOT, PEER_TOKEN: PEER}
        self.gateway = FakeGateway(self)
        self.channels, self.chats, self.nonces, self.files, self.interactions = {}, {}, {}, {}, {}
        self.has_content_intent, self.clock_offset, self.rate_limit_headers = True, 0.0, {}
        self.commands, self.inaccessible_ids = {}, set()
        self._last_id, self._unreadable = 0, set()
        for id in range(1, 101):
            self.open_channel(str(id))

    def routes(self):
        message = "/channels/{channel}/messages/{message}"
        webhook = f"/webhooks/{BOT['id']}/{{token}}"
        return [
            web.post("/channels/{channel}/messages", self.post),
            web.get("/channels/{channel}/messages", self.list_messages),
            web.get(message, self.get_message),
            web.patch(message, self.edit),
            web.delete(message, self.delete),
            web.post("/channels/{channel}/typing", self.typing),
            web.get("/channels/{channel}", self.get_channel),
            web.get("/users/@me", self.get_current_user),
            web.post("/users/@me/channels", self.create_dm),
            web.get("/users/@me/guilds", self.list_guilds),
            web.get("/applications/@me", self.get_application),
            web.get(f"/guilds/{GUILD}/{{part:.+}}", self.get_guild_resource),
            web.post("/interactions/{id}/{token}/callback", self.callback),
            web.post(webhook, self.create_followup),
            web.get(webhook + "/messages/{message}", self.get_webhook_message),
            web.patch(webhook + "/messages/{message}", self.edit_webhook_message),
            web.delete(webhook + "/messages/{message}", self.delete_webhook_message),
            web.put(message + "/reactions/{emoji}/@me", self.add_reaction),
            web.delete(message + "/reactions/{emoji}/@me", self.remove_reaction),
            web.get(f"/applications/{BOT['id']}/commands", self.list_commands),
            web.post(f"/applications/{BOT['id']}/commands", self.create_command),
            web.patch(f"/applications/{BOT['id']}/commands/{{id}}", self.edit_command),
            web.get("/files/{id}", self.download_file),
            web.get("/gateway/bot", self.get_gateway_bot),
            web.get("/{endpoint:gateway|resume}", self.serve_gateway),
        ]

    # Test controls

    def count(self):
        return sum(map(len, self.chats.values()))

    def get_texts(self, channel=CHANNEL_ID):
        return [message["content"] for message in self.list_bot_messages(channel)]

    def list_bot_messages(self, channel=CHANNEL_ID):
        return [message for message in self.chats[channel].values() if message["author"] is BOT]

    def generate_id(self):
        self._last_id = max(self._last_id + 1, int((time.time() + self.clock_offset) * 1000 - 1_420_070_400_000) << 22)
        return str(self._last_id)

    def open_channel(self, id=None, type=0, **fields):
        id = id or self.generate_id()
        self.channels[id] = {"id": id, "type": type, **fields} | ({} if type == DIRECT else {"guild_id": GUILD})
        self.chats[id] = {}
        return id

    def set_overwrites(self, channel, *layers, readable):
        """A layer is an id, allowed permissions and denied permissions. `readable` is their expected effect."""
        overwrites = [{"id": id, "allow": str(allow), "deny": str(deny)} for id, allow, deny in layers]
        self.channels[channel]["permission_overwrites"] = overwrites
        (self._unreadable.discard if readable else self._unreadable.add)(channel)

    def say(self, content, channel=CHANNEL_ID, author=ADA, **fields):
        mentions = [bot for bot in self.bots.values() if not author.get("bot") and f"<@{bot['id']}>" in content]
        message = {
            "id": self.generate_id(),
            "channel_id": channel,
            "type": 0,
            "author": author,
            "content": content.strip(),
        }
        message |= {"mentions": mentions, "attachments": [], "edited_timestamp": None, **fields}
        self.chats[channel][message["id"]] = message
        self.channels[channel]["last_message_id"] = message["id"]
        self.dispatch("MESSAGE_CREATE", message)
        return message

    def create_attachment(self, name, content, content_type):
        self.files[id := self.generate_id()] = content
        url = f"{self.url}/files/{id}"
        return {"id": id, "filename": name, "size": len(content), "content_type": content_type, "url": url}

    def update_message(self, message, **fields):
        message |= fields | {"edited_timestamp": datetime.now(UTC).isoformat()}
        self.dispatch("MESSAGE_UPDATE", message)

    def interact(self, type, data, **fields):
        id = self.generate_id()
        event = {"id": id, "application_id": BOT["id"], "token": f"interaction-secret-{id}", "type": type, "data": data}
        event |= {"channel_id": CHANNEL_ID, "member": {"user": ADA}} | fields
        self.interactions[event["token"]] = interaction = SimpleNamespace(event=event, original_id=None, is_valid=True)
        self.dispatch("INTERACTION_CREATE", event)
        return interaction

    def dispatch(self, kind, data):
        guild = self.channels[data["channel_id"]].get("guild_id")
        self.gateway.dispatch(kind, data | ({"guild_id": guild} if guild else {}))

    # Messages

    async def post(self, request):
        bot, channel = self._authenticate(request), self._get_channel_id(request)
        form, files = await self._read_form(request)
        validate_form(form, CREATE_FIELDS)
        if form.get("enforce_nonce") and (first := self.nonces.get((bot["id"], form.get("nonce")))):
            if first["id"] not in self.chats[first["channel_id"]]:
                raise create_error(404, 10008, "Unknown Message")
            return self._respond(first)
        if not (form.get("content", "").strip() or files or form.get("embeds") or form.get("components")):
            raise create_error(400, 50006, "Cannot send an empty message")
        fields = {name: form[name] for name in ("components", "embeds", "flags") if name in form}
        fields |= self._build_reply_fields(channel, form.get("message_reference"))
        fields["notified_ids"] = list_notified_ids(form)
        mentions_everyone = has_mass_mention(form)
        message = self.say(
            form.get("content", ""), channel, bot, attachments=files, mention_everyone=mentions_everyone, **fields
        )
        self.nonces[bot["id"], form.get("nonce")] = message
        return self._respond(message, self.rate_limit_headers)

    async def edit(self, request):
        message, (form, _) = self._get_message(request), await self._read_form(request)
        if message["author"] is not self._authenticate(request):
            raise create_error(403, 50005, "Cannot edit a message authored by another user")
        validate_form(form, EDIT_FIELDS)
        fields = {name: value for name, value in form.items() if name != "allowed_mentions"}
        self.update_message(message, **fields, mention_everyone=has_mass_mention(form))
        return self._respond(message)

    async def delete(self, request):
        message = self._get_message(request)
        del self.chats[message["channel_id"]][message["id"]]
        return web.Response(status=204)

    async def get_message(self, request):
        return self._respond(self._get_message(request))

    async def list_messages(self, request):
        channel, limit = self._get_channel_id(request), int(request.query.get("limit", 50))
        require(request.query.keys() <= {"limit", "before"} and 1 <= limit <= 100, "query")
        if {channel, self.channels[channel].get("parent_id")} & self._unreadable:
            return self._respond([])
        before = int(request.query.get("before", 1 << 64))
        public = [message for message in reversed(self.chats[channel].values()) if "visible_to" not in message]
        return self._respond([message for message in public if int(message["id"]) < before][:limit])

    async def typing(self, request):
        self._get_channel_id(request)
        return web.Response(status=204)

    async def add_reaction(self, request):
        reactions = self._get_message(request).setdefault("own_reactions", [])
        emoji = request.match_info["emoji"]
        if emoji.isascii() and not re.fullmatch(r"\w+:\d+", emoji):
            raise create_error(400, 10014, "Unknown Emoji")
        reactions += [emoji] * (emoji not in reactions)
        return web.Response(status=204)

    async def remove_reaction(self, request):
        message, emoji = self._get_message(request), request.match_info["emoji"]
        message["own_reactions"] = [other for other in message.get("own_reactions", ()) if other != emoji]
        return web.Response(status=204)

    async def download_file(self, request):
        return web.Response(body=self.files[request.match_info["id"]])

    # Interactions

    async def callback(self, request):
        interaction = self.interactions.get(request.match_info["token"])
        if interaction is None or not interaction.is_valid or interaction.event["id"] != request.match_info["id"]:
            raise create_error(404, 10062, "Unknown interaction")
        if interaction.original_id is not None:
            raise create_error(400, 40060, "Interaction has already been acknowledged.")
        type = self.record_fields(request, await request.json())["type"]
        require(type == 5 or (type == 6 and "message" in interaction.event), "type")
        original = self._say_in_webhook(interaction, {"flags": LOADING}) if type == 5 else interaction.event["message"]
        interaction.original_id = original["id"]
        return web.Response(status=204)

    async def create_followup(self, request):
        interaction, (form, files) = self._get_interaction(request), await self._read_form(request)
        validate_form(form, EDIT_FIELDS)
        original = self.chats[interaction.event["channel_id"]].get(interaction.original_id, {})
        if original.get("flags", 0) & LOADING:  # It becomes the response, whose visibility is fixed.
            return self._respond(self._resolve_response(original, form, files))
        return self._respond(self._say_in_webhook(interaction, form | {"attachments": files}))

    async def get_webhook_message(self, request):
        return self._respond(self._get_webhook_message(request))

    async def edit_webhook_message(self, request):
        message, (form, files) = self._get_webhook_message(request), await self._read_form(request)
        validate_form(form, EDIT_FIELDS - {"flags"})
        return self._respond(self._resolve_response(message, form, files))

    async def delete_webhook_message(self, request):
        message = self._get_webhook_message(request)
        del self.chats[message["channel_id"]][message["id"]]
        return web.Response(status=204)

    async def list_commands(self, request):
        self._authenticate(request)
        return self._respond(list(self.commands.values()))

    async def create_command(self, request):
        command = self.record_fields(request, await request.json())
        require(re.fullmatch(r"[-\w]{1,32}", command["name"]) and 1 <= len(command["description"]) <= 100, "command")
        self.commands[command["name"]] = command = command | {"id": self.generate_id(), "type": 1}
        return self._respond(command)

    async def edit_command(self, request):
        command = next(command for command in self.commands.values() if command["id"] == request.match_info["id"])
        command |= self.record_fields(request, await request.json())
        return self._respond(command)

    def _say_in_webhook(self, interaction, form):
        event = interaction.event
        fields = {"type": 20, "webhook_id": BOT["id"], "interaction_metadata": {"id": event["id"]}, **form}
        fields |= {"mention_everyone": has_mass_mention(form), "notified_ids": list_notified_ids(form)}
        if form.get("flags", 0) & EPHEMERAL:
            fields["visible_to"] = event["member"]["user"]["id"]
        return self.say(fields.pop("content", ""), event["channel_id"], BOT, **fields)

    def _resolve_response(self, message, form, files):
        fields = form | {"flags": message.get("flags", 0) & ~LOADING, "attachments": files or message["attachments"]}
        self.update_message(message, **fields)
        return message

    def _get_interaction(self, request):
        interaction = self.interactions.get(request.match_info["token"])
        if interaction is None or interaction.original_id is None:
            raise create_error(404, 10015, "Unknown Webhook")
        if not interaction.is_valid:
            raise create_error(401, 50027, "Invalid Webhook Token")
        return interaction

    def _get_webhook_message(self, request):
        interaction, id = self._get_interaction(request), request.match_info["message"]
        message = self.chats[interaction.event["channel_id"]].get(interaction.original_id if id == "@original" else id)
        if message is None or (
            id != "@original" and message.get("interaction_metadata", {}).get("id") != interaction.event["id"]
        ):
            raise create_error(404, 10008, "Unknown Message")
        return message

    # Other routes

    async def get_current_user(self, request):
        return self._respond(self._authenticate(request))

    async def get_application(self, request):
        return self._respond({"id": self._authenticate(request)["id"], "flags": self.has_content_intent << 19})

    async def get_channel(self, request):
        return self._respond(self.channels[self._get_channel_id(request)])

    async def create_dm(self, request):
        self._authenticate(request)
        user = self.record_fields(request, await request.json())["recipient_id"]
        if (id := f"55{user}") not in self.channels:
            self.open_channel(id, DIRECT)
        return self._respond(self.channels[id])

    async def list_guilds(self, request):
        self._authenticate(request)
        return self._respond([{"id": GUILD}] * (int(request.query.get("after", 0)) < int(GUILD)))

    async def get_guild_resource(self, request):
        parts = {
            "channels": [channel for channel in self.channels.values() if channel["type"] not in (DIRECT, THREAD)],
            "threads/active": {"threads": [channel for channel in self.channels.values() if channel["type"] == THREAD]},
            "roles": [
                {"id": GUILD, "permissions": str(VIEW)},
                {"id": ROLE, "name": "ledger", "permissions": str(HISTORY), "tags": {"bot_id": BOT["id"]}},
            ],
            f"members/{self._authenticate(request)['id']}": {"roles": [ROLE]},
        }
        return self._respond(parts[request.match_info["part"]])

    async def get_gateway_bot(self, request):
        self._authenticate(request)
        limit = {"total": 1000, "remaining": self.gateway.remaining, "reset_after": 3_600_000, "max_concurrency": 1}
        return self._respond({"url": f"ws://127.0.0.1:{self.port}/gateway", "shards": 1, "session_start_limit": limit})

    async def serve_gateway(self, request):
        async with self.websocket(request) as socket:
            await self.gateway.serve(socket, request.query, is_resume_url=request.match_info["endpoint"] == "resume")
        return socket

    def _respond(self, body, headers=()):
        date = formatdate(time.time() + self.clock_offset, usegmt=True)
        return web.json_response(body, headers={"Date": date, **dict(headers)})

    def _authenticate(self, request):
        if not request.headers.get("User-Agent", "").startswith("DiscordBot ("):
            raise create_error(403, 40333, "internal network error")
        scheme, _, token = request.headers.get("Authorization", "").partition(" ")
        if scheme != "Bot" or token not in self.bots:
            raise create_error(401, 0, "401: Unauthorized")
        return self.bots[token]

    def _get_channel_id(self, request):
        self._authenticate(request)
        if (id := request.match_info["channel"]) not in self.channels:
            raise create_error(404, 10003, "Unknown Channel")
        if id in self.inaccessible_ids:
            raise create_error(403, 50001, "Missing Access")
        return id

    def _get_message(self, request):
        message = self.chats[self._get_channel_id(request)].get(request.match_info["message"])
        if message is None or "visible_to" in message:
            raise create_error(404, 10008, "Unknown Message")
        return message

    def _build_reply_fields(self, channel, reference):
        if reference is None:
            return {}
        if channel in self._unreadable:
            raise create_error(400, 160002, "Cannot reply without permission to read message history")
        if (parent := self.chats[channel].get(reference["message_id"])) is None:
            require(reference.get("fail_if_not_exists") is False, "message_reference")
            return {}
        return {"type": 19, "message_reference": {"message_id": parent["id"]}, "referenced_message": dict(parent)}

    async def _read_form(self, request):
        if request.content_type == "application/json":
            return self.record_fields(request, await request.json()), []
        parts, files = dict(await request.post()), []
        form = self.record_fields(request, json.loads(parts.pop("payload_json")))
        require(parts.keys() == {f"files[{file['id']}]" for file in form.get("attachments", ())}, "attachments")
        for part in parts.values():
            with part.file:
                files.append(self.create_attachment(part.filename, part.file.read(), part.content_type))
        if any(file["size"] > 10 << 20 for file in files):
            raise create_error(413, 40005, "Request entity too large")
        return form, files
