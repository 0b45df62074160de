"""The HTTP layer: authentication, request encodings, fault injection, request recording and the control endpoint.

GET  /control/state   {"chats": {id: [message]}, "requests": [...], "pending": [update]}
GET  /control/counts  {"requests": n, "messages": n}, cheap enough to poll
POST /control/NAME    calls one of the methods in CONTROLS with a JSON object's keys
"""

import asyncio
import copy
import inspect
import json
import random
import re
import time
from collections import defaultdict, deque
from dataclasses import dataclass
from http import HTTPStatus
from urllib.parse import parse_qsl

import msgspec
from aiohttp import web

from tests.support.ports import allocate_port
from tests.support.server_shutdown import close_runner

from .chats import MIB, Chats
from .content import count_utf16_units
from .fields import ApiError, File, create_bad_request
from .updates import Updates

TOKEN = "123456:fake-server-token"
CONTROLS = {"reset", "fail", "configure", "revoke", "inject", "say", "press", "converse"}
CONTROLS |= {"fail_randomly", "configure_ids", "call_as_other_program"}


class Request(msgspec.Struct, gc=False):
    method: str
    fields: dict
    at: float
    status: int | None = None
    """None until the response is sent, and permanently if the connection is dropped."""


@dataclass
class Fault:
    """Applies to the next `times` matching requests. If it has only delays, the response is the normal one."""

    status: int | None = None
    description: str | None = None
    retry_after: int | None = None
    body: str | None = None
    """Sent instead of the Bot API's JSON, as by a gateway."""
    drop: bool = False
    posted: bool = False
    """Whether the call takes effect before the error or the drop."""
    delay: float = 0.0
    """Seconds before the call takes effect, which it does even if the client has disconnected."""
    stall: float = 0.0
    """Seconds between the effect and the response."""
    method: str | None = None
    """By default any method but getMe and getUpdates."""
    chat: int | str | None = None
    skip: int = 0
    times: int = 1

    def matches(self, request):
        method = request.method.lower()
        is_method_match = method == self.method.lower() if self.method else method not in ("getme", "getupdates")
        return is_method_match and (self.chat is None or str(self.chat) == str(request.fields.get("chat_id")))

    def build_response(self):
        if self.body is not None:
            return web.Response(status=self.status, text=self.body, content_type="text/html")
        if self.status == 429:
            retry_after = self.retry_after or 1
            return _build_error_response(
                ApiError(429, f"Too Many Requests: retry after {retry_after}", retry_after=retry_after)
            )
        return _build_error_response(ApiError(self.status, self.description or HTTPStatus(self.status).phrase))


class TelegramServer:
    def __init__(self, token=TOKEN, *, port=0, latency=0.0):
        self.token, self.port, self.latency = token, port, latency
        self.me = {"id": int(token.partition(":")[0]), "is_bot": True, "first_name": "Bot", "username": "test_bot"}
        self._clear()

    async def __aenter__(self):
        """Entering again after an exit serves the same chats on the same port, as after an outage."""
        loop = asyncio.get_running_loop()

        def create_request(*parts):
            return web.BaseRequest(*parts, loop, client_max_size=52 * MIB)

        server = web.Server(self._handle, request_factory=create_request, access_log=None)
        self._runner = web.ServerRunner(server, shutdown_timeout=0.05)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", self.port or allocate_port(), backlog=2048).start()
        self.port = self._runner.addresses[0][1]
        self.url = f"http://127.0.0.1:{self.port}"
        return self

    async def __aexit__(self, *error):
        await self.updates.close()
        await close_runner(self._runner)

    # Recorded state

    def messages(self, chat):
        """Return the bot's current messages in `chat`, oldest first, as Bot API objects."""
        chat_state = self.chats.get(chat)
        return [message for message_id, message in chat_state.messages.items() if message_id in chat_state.own_ids]

    def texts(self, chat):
        return [item.get("text", item.get("caption", "")) for item in self.messages(chat)]

    def calls(self, method):
        return [request.fields for request in self.requests if request.method == method]

    # Test controls

    async def reset(self):
        await self.updates.close()
        self._clear()

    def fail(self, status=None, description=None, **fault):
        self.faults.append(Fault(status, description, **fault))

    def fail_randomly(self, rate, *, seed=0, methods=None, posted=None):
        """Respond 502 to the fraction `rate` of the requests to `methods` (by default all).

        `posted` is whether such a request takes effect first. By default half of them do.
        """
        generator, method_names = random.Random(seed), methods and {method.lower() for method in methods}

        def draw_fault(request):
            if (method_names and request.method.lower() not in method_names) or generator.random() >= rate:
                return None
            return Fault(502, posted=generator.random() < 0.5 if posted is None else posted)

        self._draw_fault = draw_fault

    def configure_ids(self, chat, *, next_id=None, max_gap=0, seed=0):
        """Advance the id sequence of `chat` to `next_id`, and skip up to `max_gap` ids before each later message."""
        sequence = self.chats.get(chat).sequence
        if next_id is not None and next_id < sequence.next_id:
            raise ValueError(f"next_id must be at least {sequence.next_id}, not {next_id}")
        sequence.next_id, sequence.max_gap, sequence.random = next_id or sequence.next_id, max_gap, random.Random(seed)

    def call_as_other_program(self, method, **fields):
        """Call `method` as a second program with the same token would, and return a copy of the result.

        The call is not recorded in `requests`, and no fault applies to it.
        """
        return copy.deepcopy(self.chats.methods[method.lower()](fields))

    def configure(self, chat, *, name=None, **settings):
        """Give `chat` an @name, or set fields of its `Chat`, such as `type`, `blocked` or `migrated_to`."""
        if name:
            self.chats.names[name.lower()] = chat
        chat_state = self.chats.get(chat)
        for setting, value in settings.items():
            if not hasattr(chat_state, setting):
                raise TypeError(f"a chat has no setting {setting!r}")
            setattr(chat_state, setting, value)

    def remove_methods(self, *names):
        """Respond to the methods `names` as a server of an earlier version does."""
        for name in names:
            del self._methods[name.lower()]

    def revoke(self, revoked=True):
        self.revoked = revoked

    def inject(self, update):
        return self.updates.add(update)

    def say(self, chat, text=None, *, user=None, is_bot=False, **fields):
        """Add a user's message to `chat`. `fields` are additional fields of the message."""
        body = fields if text is None else {"text": text, **_detect_entities(text), **fields}
        message = self.chats.get(chat).add(_build_user(chat, user, is_bot), body)
        return self.inject({"channel_post" if message["chat"]["type"] == "channel" else "message": dict(message)})

    def press(self, chat, message_id, data, *, user=None):
        message = dict(self.chats.get(chat).messages[message_id])
        press = {"id": str(self.updates.next_id), "from": _build_user(chat, user), "chat_instance": str(chat)}
        return self.inject({"callback_query": press | {"message": message, "data": data}})

    async def converse(self, texts, chats, at_once=False, gap=0.0):
        """Send `texts` round-robin to `chats` chats: all at once, or each `gap` seconds after the previous reply.

        Return the latency of each reply in seconds, once every text has been echoed in its chat.
        """
        pending_by_text, latencies = defaultdict(deque), []

        def on_post(message):
            if pending := pending_by_text[message["chat"]["id"], message.get("text")]:
                sent_at, latency = pending.popleft()
                latency.set_result(time.perf_counter() - max(sent_at, started_at))

        self.chats.on_post, started_at = on_post, time.perf_counter()
        try:
            for index, text in enumerate(texts):
                chat, latency = index % chats + 1, asyncio.get_running_loop().create_future()
                pending_by_text[chat, text].append((time.perf_counter(), latency))
                latencies.append(latency)
                self.say(chat, text)
                if not at_once:
                    await latency
                    await asyncio.sleep(gap)
            started_at = time.perf_counter()  # Texts sent all at once can be polled only from this point.
            return await asyncio.gather(*latencies)
        finally:
            self.chats.on_post = None

    def add_file(self, name, content):
        """Store a file for an inbound message, and return its Bot API fields, such as `file_id`."""
        return self.chats.store(File(name, content))

    # Request handling

    def _clear(self):
        self.chats, self.updates = Chats(self.me), Updates()
        self.requests, self.faults, self.revoked = [], [], False
        self.concurrent_poll_count, self._poller, self._draw_fault = 0, None, None
        self._methods = self.chats.methods | self.updates.methods

    async def _handle(self, http):
        _, first, rest = [*http.path.split("/", 2), ""][:3]
        try:
            if first == "control":
                return _build_json_response(await self._control(rest, http))
            if first == "file":
                return self._download(rest)
            request = Request(rest, await _read_fields(http), time.monotonic())
        except ApiError as error:
            return _build_error_response(error)
        self.requests.append(request)
        if rest == "getUpdates":
            self._count_concurrent_poll(http, request)
        if self.latency:
            await asyncio.sleep(self.latency)
        fault = self._take_fault(request) if self.faults else None
        if fault is None and self._draw_fault:
            fault = self._draw_fault(request)
        if fault is None:
            response = await self._perform(first, request)
        else:
            await asyncio.sleep(fault.delay)
            has_effect = fault.posted or not (fault.status or fault.drop)
            response = await self._perform(first, request) if has_effect else web.Response()
            await asyncio.sleep(fault.stall)
            if fault.drop:
                if http.transport:
                    http.transport.abort()
                return response
            response = fault.build_response() if fault.status else response
        request.status = response.status
        return response

    def _count_concurrent_poll(self, http, request):
        """Count a poll that arrives while the client of the previous one is still waiting."""
        if self._poller:
            previous_http, previous_request = self._poller
            self.concurrent_poll_count += previous_request.status is None and previous_http.transport is not None
        self._poller = http, request

    async def _perform(self, bot, request):
        try:
            self._authorize(bot)
            method = self._methods.get(request.method.lower())
            if method is None:
                raise ApiError(404, "Not Found: method not found")
            result = method(request.fields)
            return _build_json_response({"ok": True, "result": await result if inspect.iscoroutine(result) else result})
        except ApiError as error:
            return _build_error_response(error)

    def _authorize(self, bot):
        if not bot.startswith("bot") or ":" not in bot:
            raise ApiError(404, "Not Found")
        if self.revoked or bot[3:] != self.token:
            raise ApiError(401, "Unauthorized")

    def _take_fault(self, request):
        for position, fault in enumerate(self.faults):
            if not fault.matches(request):
                continue
            if fault.skip:
                fault.skip -= 1
                continue
            fault.times -= 1
            return fault if fault.times else self.faults.pop(position)
        return None

    def _download(self, path):
        bot, _, file_path = path.partition("/")
        self._authorize(bot)
        file = self.chats.files.get(file_path.removeprefix("files/"))
        if file is None or len(file.content) > 20 * MIB:
            raise ApiError(404, "Not Found")
        return web.Response(body=file.content)

    async def _control(self, name, http):
        if name in ("state", "counts"):
            chats = {chat: self.messages(chat) for chat in self.chats.by_id}
            if name == "counts":
                return {"requests": len(self.requests), "messages": sum(map(len, chats.values()))}
            return {"chats": chats, "requests": self.requests, "pending": list(self.updates.pending.values())}
        if name not in CONTROLS or http.method != "POST":
            raise ApiError(404, "Not Found")
        result = getattr(self, name)(**msgspec.json.decode(await http.read() or b"{}"))
        return await result if inspect.iscoroutine(result) else result


async def _read_fields(http):
    kind = http.headers.get("Content-Type", "")
    if kind.startswith("application/json"):
        try:
            fields = msgspec.json.decode(await http.read() or b"{}", type=dict)
        except msgspec.DecodeError:
            raise create_bad_request("can't parse JSON") from None
    elif kind.startswith("multipart/"):
        fields = {}
        async for part in await http.multipart():
            upload = part.filename
            fields[part.name] = File(upload, bytes(await part.read())) if upload else await part.text()
    else:
        fields = dict(parse_qsl(await http.text()))
    return {**fields, **http.query} if http.query_string else fields


def _detect_entities(text):
    """Return the command and mention entities that Telegram detects in a user's text."""
    entities = [
        {
            "type": "mention" if match[0][0] == "@" else "bot_command",
            "offset": count_utf16_units(text[: match.start()]),
            "length": len(match[0]),
        }
        for match in re.finditer(r"(?<!\S)(/\w+(@\w+)?|@\w{4,})", text, re.ASCII)
    ]
    return {"entities": entities} if entities else {}


def _build_user(chat, user, is_bot=False):
    return {"id": user or (int(chat) if int(chat) > 0 else 1001), "is_bot": is_bot, "first_name": "User"}


def _build_json_response(value, status=200):
    try:
        body = msgspec.json.encode(value)
    except UnicodeEncodeError:  # `json` escapes a lone surrogate.
        body = json.dumps(value).encode()
    return web.Response(body=body, status=status, content_type="application/json")


def _build_error_response(error):
    response = _build_json_response(error.body, error.code)
    if error.code == 429:
        response.headers["Retry-After"] = str(error.body["parameters"]["retry_after"])
    return response
