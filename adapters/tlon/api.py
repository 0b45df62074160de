"""The client of a ship's HTTP server (Eyre). Tlon versions its marks and paths, so all of them are in this module."""

import re
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import partial
from itertools import count
from secrets import token_hex
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace
from yarl import URL

from ...domain.failure import Failure
from ...domain.value import Json
from ..call import Call, PlatformError, refused
from ..http import Response, base_url
from ..support.paging import Retry, call_once
from ..support.redaction import Secrets
from ..transport.sse import EventStream, StreamingHttp
from ..transport.token_cache import AccessToken, Grant
from .payloads import Essay, Message, Post, flatten_post, normalize_id, to_milliseconds

PAGE_SIZE = 100
SUBSCRIBE_CHANNELS = {"action": "subscribe", "app": "channels", "path": "/v4"}
SUBSCRIBE_DIRECT = {"action": "subscribe", "app": "chat", "path": "/v4"}

_COOKIE_SECONDS = 86400.0  # A ship's cookie is valid for one week.
_DELETE_TIMEOUT_SECONDS = 1.0


class _Page(Struct):
    posts: dict[str, Post | None] = {}
    writs: dict[str, Post | None] = {}


def is_direct(chat: str) -> bool:
    return chat.startswith("~")


def build_post_poke(chat: str, thread: str | None, id: str, essay: Json) -> Json:
    """Return the poke that posts `essay`. `id` is used only in a direct chat: a channel's host assigns the id."""
    post_essay = essay | {"kind": "/chat", "meta": None}
    if is_direct(chat):
        content = {"reply-essay": essay} if thread else {"essay": post_essay}
        return _build_direct_poke(chat, thread, id, {"add": content | {"time": None}})
    return _build_channel_poke(chat, thread, {"add": essay if thread else post_essay})


def build_reaction_poke(chat: str, thread: str | None, id: str, ship: str, emoji: str | None) -> Json:
    """Return the poke that sets the reaction of `ship` to message `id`, or clears it if `emoji` is None."""
    if is_direct(chat):
        delta: Json = {"add-react": {"react": emoji, "author": ship}} if emoji else {"del-react": ship}
        return _build_direct_poke(chat, thread, id, delta)
    fields = {"id": id, "ship": ship}
    return _build_channel_poke(
        chat, thread, {"add-react": fields | {"react": emoji}} if emoji else {"del-react": fields}
    )


def _build_direct_poke(chat: str, thread: str | None, id: str, delta: Json) -> Json:
    diff = {"id": thread or id, "delta": {"reply": {"id": id, "meta": None, "delta": delta}} if thread else delta}
    return {"action": "poke", "app": "chat", "mark": "chat-dm-action-2", "json": {"ship": chat, "diff": diff}}


def _build_channel_poke(chat: str, thread: str | None, change: Json) -> Json:
    post = {"reply": {"id": thread, "action": change}} if thread else change
    action = {"channel": {"nest": chat, "action": {"post": post}}}
    return {"action": "poke", "app": "channels", "mark": "channel-action-2", "json": action}


def parse_update(frame: Json | None) -> list[Message]:
    """Return the new message in an update, if any. Raise `ValueError` if the update is malformed."""
    match (frame or {}).get("json"):
        case {"whom": str(whom), "id": str(id), "response": response} if is_direct(whom):
            match response:
                case {"add": {"essay": essay}}:
                    return [Message(whom, normalize_id(id), msgspec.convert(essay, Essay))]
                case {"reply": {"id": str(reply_id), "delta": {"add": {"reply-essay": essay}}}}:
                    return [Message(whom, normalize_id(reply_id), msgspec.convert(essay, Essay), normalize_id(id))]
        case {"nest": str(nest), "response": {"post": {"id": str(id), "r-post": change}}} if nest.startswith("chat/"):
            match change:
                case {"set": post}:
                    return _parse_unedited_post(nest, post, None)
                case {"reply": {"r-reply": {"set": post}}}:
                    return _parse_unedited_post(nest, post, normalize_id(id))
    return []


def _parse_unedited_post(nest: str, raw: object, parent: str | None) -> list[Message]:
    """Skip edits: an edit resends the complete post, however old it is."""
    post = msgspec.convert(raw, Post | None)
    return flatten_post(nest, post, parent)[:1] if post and not int(post.revision or 0) else []


def _is_ship_error(body: bytes) -> bool:
    """Eyre's errors are not JSON: they are its error page, its login page, or a line about an expired session."""
    markers = (b"There was an error while handling the request for", b'action="/~/login"', b"bad session auth")
    return any(marker in body for marker in markers)


class ShipApi:
    def __init__(self, name: str, code: str, api_url: str, secrets: Secrets, timeout: float) -> None:
        self.name = name
        self.http = StreamingHttp(secrets, timeout=timeout, error_format=_is_ship_error)
        self._code, self._root = code, base_url(api_url) / "~"
        self._cookie = AccessToken(self._log_in, secrets)
        self._ids = count(1)

    @asynccontextmanager
    async def open_channel(
        self, actions: Sequence[Json], call: Call | None = None
    ) -> AsyncIterator[tuple[URL, EventStream]]:
        """Submit `actions` on a new Eyre channel, and yield its URL and the stream of their results."""
        url = self._root / "channel" / f"sendledger-{token_hex(12)}"
        await self.submit_actions(url, actions, call)
        async with AsyncExitStack() as stack:
            stack.push_async_callback(self._delete_channel, url)

            async def open_stream(cookie: str) -> EventStream:
                return await stack.enter_async_context(
                    self.http.open_event_stream(url, headers=self._build_headers(cookie))
                )

            try:
                stream = await self._cookie.call_with_token(open_stream)
            except PlatformError as error:  # The ship has received the actions, so the outcome is unknown.
                raise PlatformError(Failure("transient", error.failure.detail, outage=True)) from None
            yield url, stream

    async def submit_actions(
        self, channel: URL, actions: Sequence[Json], call: Call | None = None, **options: Any
    ) -> None:
        ship = {"ship": self.name[1:]}
        body = [{"id": next(self._ids), **(ship if "app" in action else {}), **action} for action in actions]
        (await self._request("PUT", channel, call, json=body, **options)).raise_for_status()

    async def list_direct_chats(self) -> list[str]:
        return (await self._scry("chat/dm")).json(list[str])

    async def list_invited_chats(self) -> list[str]:
        """Return the ships that wrote first. Their chats are accepted only when the bot replies."""
        return (await self._scry("chat/dm/invited")).json(list[str])

    async def list_channels(self) -> list[str]:
        return [nest for nest in (await self._scry("channels/v4/channels")).json(Json) if nest.startswith("chat/")]

    async def get_thread(self, chat: str, id: str) -> list[Message]:
        """Return message `id` and its replies, or an empty list if the ship does not have it."""
        if is_direct(chat):
            # A missing direct message gives 500. Misreading a real error is safe: the ship deduplicates these.
            response, missing = await self._scry(f"chat/v4/dm/{chat}/writs/writ/id/{id}"), (404, 500)
            return [] if response.status in missing else flatten_post(chat, response.json(Post))
        response = await self._scry(f"channels/v5/{chat}/posts/post/{id}")
        return [] if response.status == 404 else flatten_post(chat, response.json(Post))

    async def iter_history(self, chat: str, since: float, retry: Retry = call_once) -> AsyncIterator[Message]:
        """Yield the newest page with its replies and, in a channel, each older page back to `since`."""
        posts, writs = f"channels/v5/{chat}/posts", f"chat/v4/dm/{chat}/writs"
        path = f"{writs}/newest/{PAGE_SIZE}/heavy" if is_direct(chat) else f"{posts}/newest/{PAGE_SIZE}/post"
        while True:
            page = await retry(partial(self._read_page, path))
            for post in (page.posts | page.writs).values():
                for message in flatten_post(chat, post):
                    yield message
            if len(page.posts) < PAGE_SIZE:
                return
            if to_milliseconds(oldest := min(page.posts, key=to_milliseconds)) < since * 1000:
                return
            path = f"{posts}/older/{normalize_id(oldest)}/{PAGE_SIZE}/post"

    async def _read_page(self, path: str) -> _Page:
        return (await self._scry(path)).json(_Page)

    async def _scry(self, path: str) -> Response:
        if not re.fullmatch(r"(?:/[\w~-][\w~.-]*)+", f"/{path}"):
            raise refused("not_found", f"invalid chat or message id in the scry path {path!r}")
        return await self._request("GET", self._root / "scry" / f"{path}.json", None)

    async def _request(self, method: str, url: URL, call: Call | None, **options: Any) -> Response:
        async def request(cookie: str) -> Response:
            response = await self.http.request(method, url, call=call, headers=self._build_headers(cookie), **options)
            if response.status in (401, 403):
                raise PlatformError(replace(response.failure(), kind="auth"))
            return response

        return await self._cookie.call_with_token(request, call)

    def _build_headers(self, cookie: str) -> dict[str, str]:
        return {"Cookie": f"urbauth-{self.name}={cookie}"}

    async def _log_in(self) -> Grant:
        form = {"password": self._code}
        response = await self.http.request("POST", self._root / "login", form=form, body_format="text")
        if response.status in (400, 401, 403):
            raise refused("auth", "the ship rejected the code: read it with +code in its dojo")
        if response.status > 400:
            raise PlatformError(response.failure("from the login"))
        cookie = re.match(rf"urbauth-{self.name}=([^;]+)", response.headers.get("Set-Cookie", ""))
        if cookie is None:
            raise refused("auth", f"api_url is not the address of {self.name}")
        return Grant(cookie[1], _COOKIE_SECONDS)

    async def _delete_channel(self, channel: URL) -> None:
        with suppress(PlatformError):  # The ship also deletes idle channels.
            await self.submit_actions(channel, [{"action": "delete"}], timeout=_DELETE_TIMEOUT_SECONDS)
