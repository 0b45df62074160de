"""A strict fake of Slack's Web API, Events API and Socket Mode."""

import hmac
import json
import re
import time
from collections import defaultdict
from itertools import count
from urllib.parse import urlencode

from aiohttp import web

from sendledger.adapters import WebhookRequest
from tests.support.fake_server import ErrorResponse, FakeServer

TOKEN, PEER_TOKEN, APP_TOKEN, SECRET = "xoxb-1-own", "xoxb-2-peer", "xapp-1-own", "only-slack-knows"
BOTS = {TOKEN: {"user": "UBOT", "bot_id": "BBOT"}, PEER_TOKEN: {"user": "UPEER", "bot_id": "BPEER"}}
USER_ID, CHANNEL_ID, DIRECT = "UADA", "CROOM", "DADA"
READ_SCOPES = {f"{kind}:{access}" for kind in ("channels", "groups", "im", "mpim") for access in ("history", "read")}

# For each method: its scope, its required arguments and its optional arguments.
METHODS = {
    "auth.test": (None, "", ""),
    "apps.connections.open": (None, "", ""),
    "chat.postMessage": ("chat:write", "channel", "text blocks attachments thread_ts metadata unfurl_links"),
    "chat.postEphemeral": ("chat:write", "channel user", "text blocks attachments thread_ts"),
    "reactions.add": ("reactions:write", "channel timestamp name", ""),
    "reactions.remove": ("reactions:write", "channel timestamp name", ""),
    "files.info": ("files:read", "file", ""),
    "chat.update": ("chat:write", "channel ts", "text blocks attachments metadata parse"),
    "chat.delete": ("chat:write", "channel ts", ""),
    "chat.startStream": ("chat:write", "channel thread_ts chunks", "recipient_user_id recipient_team_id"),
    "chat.appendStream": ("chat:write", "channel ts chunks", ""),
    "chat.stopStream": ("chat:write", "channel ts", "metadata"),
    "conversations.open": ("im:write", "users", ""),
    "conversations.history": ("channels:history", "channel", "oldest limit cursor include_all_metadata"),
    "conversations.replies": ("channels:history", "channel ts", "oldest limit cursor include_all_metadata"),
    "users.conversations": ("channels:read", "", "types limit cursor"),
    "files.getUploadURLExternal": ("files:write", "filename length", ""),
    "files.completeUploadExternal": ("files:write", "files", "channel_id thread_ts"),
    "files.delete": ("files:write", "file", ""),
}
FORM_ONLY = ("conversations.history", "conversations.replies", "users.conversations", "files.getUploadURLExternal")
EMOJI = {"+1": "👍", "+1::skin-tone-4": "👍🏽", "eyes": "👀", "thinking_face": "🤔", "star-struck": "🤩"}
_STYLE = re.compile(r"(?<![^\s\u200b(])([*_~`])(.+?)\1(?![^\s\u200b).,])")
RESPONSE_PATH = "/commands/T1/k9Qz7Lm2Xw4Vb8Nc"


def create_error(code, **extra_fields):
    return ErrorResponse(200, {"ok": False, "error": code, **extra_fields})


def strip_mrkdwn(text):
    """Return the text that a client displays."""
    text = re.sub(r"<([^|>]*)(?:\|([^>]*))?>", lambda token: token[2] or token[1], _STYLE.sub(r"\2", text))
    return text.replace("\xad", "").replace("&lt;", "<").replace("&gt;", ">").replace("&amp;", "&")


def list_buttons(message):
    blocks = [block for attachment in message.get("attachments", ()) for block in attachment.get("blocks", ())]
    return [button for block in blocks for button in block["elements"]]


def sign_request(payload, *, age=0, **headers):
    """Build the signed Events API request for an event, a block action or a slash command."""
    if "command" in payload or payload.get("type") == "block_actions":
        body = urlencode(payload if "command" in payload else {"payload": json.dumps(payload)})
        headers["content-type"] = "application/x-www-form-urlencoded"
    else:
        body, headers["content-type"] = json.dumps(payload), "application/json"
    timestamp = str(int(time.time() - age))
    digest = hmac.new(SECRET.encode(), f"v0:{timestamp}:{body}".encode(), "sha256").hexdigest()
    headers |= {"x-slack-request-timestamp": timestamp, "x-slack-signature": f"v0={digest}"}
    return WebhookRequest("POST", headers, {}, body.encode())


class FakeSlack(FakeServer):
    posting = "chat.postMessage"
    page_size = 15
    keeps_metadata = True

    def __init__(self, **options):
        super().__init__(**options)
        self.chats, self.files, self.streams = defaultdict(dict, {CHANNEL_ID: {}, DIRECT: {}}), {}, {}
        self.scopes = {"chat:write", "files:write", "files:read", "im:write", "reactions:write", *READ_SCOPES}
        self.acks, self.responses, self.foreign_chats = [], [], set()
        self.before_history_page = None
        """An async function that is awaited before each page of history. It may raise `ErrorResponse`."""
        self._ids, self._last_microseconds, self._post_count = count(1), 0, 0

    def routes(self):
        methods = [web.post(f"/{name}", self._create_handler(name)) for name in METHODS]
        return [
            *methods,
            web.get("/link", self.serve_socket),
            web.post(RESPONSE_PATH, self.accept_response),
            web.post("/up/{id}", self.upload_file),
            web.get("/file/{id}", self.download_file),
        ]

    def count(self):
        return self._post_count

    def shown(self, channel):
        return [message for message in self.chats[channel].values() if "bot_id" in message]

    def fail_with_code(self, code, **options):
        self.fail(200, {"ok": False, "error": code}, **options)

    # User actions. Each returns its payload, and sends it to every open socket.

    async def say(self, channel, text, **extra_fields):
        return await self.emit(
            self.build_event(channel, self._store_message(channel, {"user": USER_ID, "text": text, **extra_fields}))
        )

    async def press(self, channel, ts, label):
        message = self.chats[channel][ts]
        button = next(button for button in list_buttons(message) if button["text"]["text"] == label)
        press = {"type": "block_actions", "user": {"id": USER_ID, "team_id": "T1"}, "channel": {"id": channel}}
        return await self.emit(press | self._build_trigger_fields() | {"message": message, "actions": [button]})

    async def run_command(self, channel, name, text):
        return await self.emit(
            {"command": name, "text": text, "channel_id": channel, "user_id": USER_ID} | self._build_trigger_fields()
        )

    async def press_ephemeral(self, channel, value):
        """The payload has no `message`."""
        container = {"channel_id": channel, "message_ts": "5.000001", "is_ephemeral": True}
        press = {"type": "block_actions", "user": {"id": USER_ID}, "container": container}
        return await self.emit(press | self._build_trigger_fields() | {"actions": [{"value": value}]})

    def build_event(self, channel, event):
        event = event | {"channel": channel}
        return {"type": "event_callback", "team_id": "T1", "event_id": f"Ev{next(self._ids)}", "event": event}

    async def emit(self, payload):
        for socket in list(self.sockets):
            await socket.send_json({"envelope_id": f"envelope{next(self._ids)}", "payload": payload})
        return payload

    def _build_trigger_fields(self):
        return {"trigger_id": f"t{next(self._ids)}", "token": "verification", "response_url": self.url + RESPONSE_PATH}

    # The transport

    def _create_handler(self, name):
        scope, required, optional = METHODS[name]

        async def handle(request):
            token = request.headers.get("Authorization", "").removeprefix("Bearer ")
            if token not in ([APP_TOKEN] if name == "apps.connections.open" else BOTS):
                raise create_error("invalid_auth")
            if scope and scope not in self.scopes:
                raise create_error("missing_scope", needed=scope)
            is_json = request.content_type == "application/json" and name not in FORM_ONLY
            fields = self.record_fields(request, await request.json() if is_json else dict(await request.post()))
            if not set(required.split()) <= fields.keys() <= {*required.split(), *optional.split()}:
                raise create_error("invalid_arguments")
            if fields.get("channel", fields.get("channel_id", CHANNEL_ID)) not in self.chats:
                raise create_error("channel_not_found")
            if fields.get("channel") in self.foreign_chats:
                raise create_error("not_in_channel")
            if self.before_history_page and name in ("conversations.history", "conversations.replies"):
                await self.before_history_page()
            result = await getattr(self, name.replace(".", "_"))(BOTS.get(token), **fields)
            return web.json_response({"ok": True, **(result or {})}, headers={"X-OAuth-Scopes": ",".join(self.scopes)})

        handle.__name__ = name
        return handle

    async def serve_socket(self, request):
        async with self.websocket(request) as socket:
            await socket.send_json({"type": "hello"})
            async for frame in socket:
                self.acks.append(frame.json()["envelope_id"])
        return socket

    async def accept_response(self, request):
        if len(self.responses) == 5:
            return web.Response(status=404, text="used_url")
        self.responses.append(await request.json())
        return web.Response(text="ok")

    async def upload_file(self, request):
        file, content = self.files[request.match_info["id"]], await request.read()
        if len(content) != file["size"]:
            raise ErrorResponse(500)
        file["content"] = content
        return web.Response(text="OK")

    async def download_file(self, request):
        if request.headers.get("Authorization") != f"Bearer {TOKEN}":
            raise ErrorResponse(403)
        return web.Response(body=self.files[request.match_info["id"]]["content"])

    # The methods

    async def auth_test(self, bot):
        return {"user_id": bot["user"], "bot_id": bot["bot_id"], "user": "ledger", "team": "Acme"}

    async def apps_connections_open(self, bot):
        return {"url": f"ws://127.0.0.1:{self.port}/link?ticket=1"}

    async def conversations_open(self, bot, users):
        if users != USER_ID:
            raise create_error("user_not_found")
        return {"channel": {"id": DIRECT}}

    async def users_conversations(self, bot, **paging):
        return self._build_page("channels", [{"id": id} for id in self.chats], **paging)

    async def chat_postMessage(self, bot, channel, **fields):
        return await self._post(channel, bot | self._validate_content(fields))

    async def chat_postEphemeral(self, bot, channel, user, **fields):
        thread = fields.get("thread_ts")
        if thread and "latest_reply" not in self.chats[channel][thread]:
            return {"message_ts": "1.000001"}  # It is accepted, and never displayed.
        message = self._store_message(channel, bot | self._validate_content(fields) | {"visible_to": user})
        return {"message_ts": message["ts"]}

    async def reactions_add(self, bot, channel, timestamp, name):
        if name in (names := self._get_reaction_names(channel, timestamp, name)):
            raise create_error("already_reacted")
        names.append(name)

    async def reactions_remove(self, bot, channel, timestamp, name):
        if name not in (names := self._get_reaction_names(channel, timestamp, name)):
            raise create_error("no_reaction")
        names.remove(name)

    def _get_reaction_names(self, channel, ts, name):
        if name not in EMOJI:
            raise create_error("invalid_name")
        if ts not in self.chats[channel]:
            raise create_error("message_not_found")
        return self.chats[channel][ts].setdefault("reaction_names", [])

    async def chat_update(self, bot, channel, ts, parse="client", **fields):
        message = self._get_own_message(bot, channel, ts)
        if len(fields.get("text", "").encode()) > 4000:
            raise create_error("msg_too_long")
        if ts in self.streams:
            raise create_error("streaming_state_conflict")
        if parse != "none":
            fields["text"] = re.sub(r"@(here|channel|everyone)\b", r"<!\1>", fields["text"])
        message |= self._validate_content(fields) | {"progress": None}

    async def chat_delete(self, bot, channel, ts):
        del self.chats[channel][self._get_own_message(bot, channel, ts)["ts"]]

    async def chat_startStream(self, bot, channel, thread_ts, chunks, **recipient):
        if channel[0] != "D" and len(recipient) < 2:
            raise create_error("missing_recipient_user_id")
        posted = await self._post(channel, bot | {"thread_ts": thread_ts, "text": ""})
        self.streams[posted["ts"]] = ""
        await self.chat_appendStream(bot, channel, posted["ts"], chunks)
        return {"channel": channel, "ts": posted["ts"]}

    async def chat_appendStream(self, bot, channel, ts, chunks):
        message = self._get_streaming_message(bot, channel, ts)
        for chunk in chunks:
            if chunk["type"] == "task_update":
                message["progress"] = chunk["title"]
            else:
                self.streams[ts] += chunk["text"]
        message["text"] = self.streams[ts].replace("**", "*")

    async def chat_stopStream(self, bot, channel, ts, **fields):
        self._get_streaming_message(bot, channel, ts).update(fields)
        del self.streams[ts]

    async def conversations_history(self, bot, channel, oldest=0, **paging):
        top_level = [
            message
            for message in self.chats[channel].values()
            if message.get("thread_ts", message["ts"]) == message["ts"]
        ]
        return self._build_page(
            "messages", [message for message in top_level[::-1] if float(message["ts"]) > float(oldest)], **paging
        )

    async def conversations_replies(self, bot, channel, ts, oldest=0, **paging):
        if ts not in (chat := self.chats[channel]):
            raise create_error("thread_not_found")
        replies = [message for message in chat.values() if message.get("thread_ts") == ts != message["ts"]]
        return self._build_page(
            "messages", [chat[ts], *(message for message in replies if float(message["ts"]) > float(oldest))], **paging
        )

    async def files_getUploadURLExternal(self, bot, filename, length):
        self.files[id := f"F{next(self._ids)}"] = {"name": filename, "size": int(length)}
        return {"file_id": id, "upload_url": f"{self.url}/up/{id}"}

    async def files_completeUploadExternal(self, bot, files, channel_id, **placement):
        file = self.files.get(files[0]["id"], {})
        if "content" not in file or "message" in file:
            raise create_error("file_not_found")
        thread = placement.get("thread_ts")
        if self.chats[channel_id].get(thread, {}).get("thread_ts", thread) != thread:
            raise create_error("invalid_arguments")  # Slack forbids a reply's ts, but documents no error code.
        message = await self._post(channel_id, bot | placement | {"text": "", "files": files})
        for item in files:
            self.files[item["id"]]["message"] = message

    async def files_info(self, bot, file):
        posted = self.files[file].get("message")
        shares = {"public": {posted["channel"]: [{"ts": posted["ts"]}]}} if posted else {}
        return {"file": {"id": file, "url_private_download": f"{self.url}/file/{file}", "shares": shares}}

    async def files_delete(self, bot, file):
        if (shared := self.files.pop(file, None)) is None:
            raise create_error("file_deleted")
        chat, ts = self.chats[shared["message"]["channel"]], shared["message"]["ts"]
        chat[ts]["files"] = [item for item in chat[ts]["files"] if item["id"] != file]
        if not chat[ts]["files"]:
            del chat[ts]

    def _validate_content(self, fields):
        if not (fields.get("text") or fields.get("blocks") or fields.get("attachments")):
            raise create_error("no_text")
        if len(fields.get("text", "").encode("utf-16-le")) > 8000:
            raise create_error("msg_too_long")
        ids = [button["action_id"] for button in list_buttons(fields)]
        is_oversized = any(
            len(button["text"]["text"]) > 75 or len(button.get("value", "")) > 2000 for button in list_buttons(fields)
        )
        if is_oversized or len(set(ids)) < len(ids):
            raise create_error("invalid_attachments")
        if not (self.keeps_metadata and re.fullmatch(r"[\w-]+", fields.get("metadata", {}).get("event_type", ""))):
            fields.pop("metadata", None)
        return fields

    def _store_message(self, channel, message):
        self._last_microseconds = max(self._last_microseconds + 1, time.time_ns() // 1000)
        ts, chat = f"{self._last_microseconds // 10**6}.{self._last_microseconds % 10**6:06}", self.chats[channel]
        if parent := chat.get(message.pop("thread_ts", None)):
            root = chat.get(parent.get("thread_ts"), parent)
            root |= {"thread_ts": root["ts"], "latest_reply": ts}
            message["thread_ts"] = root["ts"]
        chat[ts] = {"type": "message", "ts": ts, "team": "T1", **message}
        return chat[ts]

    async def _post(self, channel, message):
        message = self._store_message(channel, message)
        self._post_count += 1
        await self.emit(self.build_event(channel, message))
        return {"channel": channel, "ts": message["ts"], "message": message}

    def _get_own_message(self, bot, channel, ts):
        if (message := self.chats[channel].get(ts)) is None or "visible_to" in message:
            raise create_error("message_not_found")
        if message.get("bot_id") != bot["bot_id"]:
            raise create_error("cant_update_message")
        return message

    def _get_streaming_message(self, bot, channel, ts):
        message = self._get_own_message(bot, channel, ts)
        if ts not in self.streams:
            raise create_error("message_not_in_streaming_state")
        return message

    def _build_page(self, name, items, limit=100, cursor=0, include_all_metadata=None, types=None):
        items = [item for item in items if "visible_to" not in item]
        end = int(cursor) + min(int(limit), self.page_size)
        omitted_key = None if include_all_metadata == "true" else "metadata"
        page = [{key: value for key, value in item.items() if key != omitted_key} for item in items[int(cursor) : end]]
        return {name: page, "response_metadata": {"next_cursor": str(end) if end < len(items) else ""}}
