"""The Web API client."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from msgspec import Struct
from msgspec.structs import replace
from yarl import URL

from ...domain.receipt import ReceiptPart
from ...domain.value import Json
from ..call import Call, PlatformError, refused
from ..http import Http, Response, base_url
from ..support.bounded_cache import put_bounded
from ..support.message_metadata import before_posting
from .errors import classify_error
from .payloads import FileInfo, Identity, UserOrChannel

PAGE_SIZE = 200
_CHAT_FIRST_METHODS = ("chat.postMessage", "conversations.open", "conversations.replies")
"""Slack limits each method separately. Posts have a limit per channel too, and only some sends need the other two."""


class _Status(Struct, gc=False):
    ok: bool
    error: str = ""
    needed: str | None = None


class _OpenResponse(Struct):
    channel: UserOrChannel


class _ResponseMetadata(Struct, frozen=True):
    next_cursor: str = ""


class Page(Struct):
    messages: list[Json] = []
    channels: list[Json] = []
    response_metadata: _ResponseMetadata = _ResponseMetadata()

    @property
    def next_cursor(self) -> str | None:
        return self.response_metadata.next_cursor or None


class _FileResponse(Struct):
    file: FileInfo


class WebApi:
    def __init__(self, http: Http, token: str, api_url: str) -> None:
        self.http = http
        self._base_url = base_url(api_url)
        self._urls: dict[str, URL] = {}
        self._headers = {"Authorization": f"Bearer {token}"}
        self._identity: Identity | None = None
        self._direct_channel_ids: dict[str, str] = {}
        self.history_reserved_until = 0.0
        """The `time.monotonic` until which a rate-limited reconciliation has priority over the backfill."""

    async def post_json[T](self, method: str, fields: Json, response_type: type[T], call: Call | None = None) -> T:
        return (await self._post(method, call=call, json=fields)).json(response_type)

    async def post_for_message(self, method: str, call: Call, message: ReceiptPart, fields: Json) -> None:
        """Call a method whose `channel` and `ts` arguments identify an existing message."""
        location = {"channel": await self.get_channel_id(call), "ts": message.platform_id}
        await self._post(method, call=call, json=location | fields)

    async def post_form(self, method: str, **fields: str) -> Response:
        """Call a method that does not accept JSON. None of those posts a message."""
        return await self._post(method, form=fields)

    async def fetch_page(self, method: str, cursor: str | None, **fields: str) -> Page:
        """Pass the `next_cursor` of the previous page. A short page is not necessarily the last."""
        paging = {"limit": str(PAGE_SIZE)} | ({"cursor": cursor} if cursor else {})
        return (await self.post_form(method, **paging, **fields)).json(Page)

    async def fetch_history_page(self, channel: str, thread: str | None, since: float, cursor: str | None) -> Page:
        """A channel's pages are newest first and exclude replies. A thread's pages are oldest first."""
        fields = {"channel": channel, "include_all_metadata": "true"} | ({"oldest": f"{since:.6f}"} if since else {})
        if thread is None:
            return await self.fetch_page("conversations.history", cursor, **fields)
        return await self.fetch_page("conversations.replies", cursor, ts=thread, **fields)

    async def fetch_file(self, file_id: str) -> FileInfo:
        return (await self.post_form("files.info", file=file_id)).json(_FileResponse).file

    async def get_thread_root(self, channel: str, ts: str) -> str:
        """Return the ts of the root of the thread that contains `ts`, or `ts` if there is no thread."""
        with suppress_errors("thread_not_found"):
            response = await self.post_form("conversations.replies", channel=channel, ts=ts, limit="1")
            page = response.json(Page)
            return next((str(message["thread_ts"]) for message in page.messages if "thread_ts" in message), ts)
        return ts

    async def get_identity(self) -> Identity:
        if self._identity is None:
            self._identity = (await self.post_form("auth.test")).json(Identity)
        return self._identity

    async def get_channel_id(self, call: Call) -> str:
        """Resolve a user id to its DM channel id, which edits, files and history require."""
        id = call.target.id
        if id[0] not in "UW":
            return id
        with before_posting(call):
            return await self.get_direct_channel_id(id)

    async def get_direct_channel_id(self, user_id: str) -> str:
        if user_id not in self._direct_channel_ids:
            response = await self.post_json("conversations.open", {"users": user_id}, _OpenResponse)
            put_bounded(self._direct_channel_ids, user_id, response.channel.id)
        return self._direct_channel_ids[user_id]

    def is_slack_url(self, url: URL) -> bool:
        is_slack_host = url.scheme == "https" and (url.host or "").endswith((".slack.com", ".slack-gov.com"))
        return is_slack_host or (url.absolute and url.origin() == self._base_url.origin())

    async def download(self, file_url: str) -> bytes:
        """Reject a `file_url` on another host, which must not receive the token."""
        url = URL(file_url)
        if not self.is_slack_url(url):
            raise refused("permission", f"the file is on {url.host}, which is not a Slack host")
        return await self.http.download(url, headers=self._headers)

    async def _post(self, method: str, **options: Any) -> Response:
        url = self._urls.get(method) or self._urls.setdefault(method, self._base_url / method)
        try:
            response = await self.http.request("POST", url, headers=self._headers, **options)
            if not (status := response.json(_Status)).ok:  # Slack returns most errors with HTTP 200.
                raise PlatformError(classify_error(status.error, status.needed, response.retry_after))
        except PlatformError as error:
            if error.failure.kind != "rate_limit":
                raise
            failure = replace(error.failure, is_method_scoped=True, is_scope_uncertain=method in _CHAT_FIRST_METHODS)
            raise PlatformError(failure) from None
        return response


def has_error_code(error: PlatformError, *codes: str) -> bool:
    return error.failure.detail.partition(" ")[0] in codes


@contextmanager
def suppress_errors(*codes: str) -> Iterator[None]:
    try:
        yield
    except PlatformError as error:
        if not has_error_code(error, *codes):
            raise
