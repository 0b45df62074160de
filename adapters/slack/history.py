"""Reads the chats and messages that a backfill needs."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from functools import partial

from ...domain.inbound.incoming import Incoming
from ...domain.value import Json
from ..support.backfill import MAX_BACKFILL_SECONDS, CursorBackfill
from . import events
from .api import Page, WebApi, suppress_errors


class HistoryReader:
    def __init__(self, api: WebApi) -> None:
        self._api = api
        self.backfill = CursorBackfill("Slack", self._list_chats, self._fetch_missed)

    async def _list_chats(self, since: float) -> list[str]:
        types = "public_channel,private_channel,mpim,im"
        pages = await self._fetch_pages(partial(self._api.fetch_page, "users.conversations", types=types))
        return [conversation["id"] for page in pages for conversation in page.channels]

    async def _fetch_missed(self, channel: str, since: float) -> list[Incoming]:
        # History indicates new replies only on the thread's root message, which can be older than `since`.
        messages = await self._fetch_history(channel, None, since - MAX_BACKFILL_SECONDS)
        for root in [message["ts"] for message in messages if _may_have_replies(message, since)]:
            with suppress_errors("thread_not_found"):
                messages += await self._fetch_history(channel, root, since)
        missed = {message["ts"]: message for message in messages if float(message["ts"]) > since}
        bot = await self._api.get_identity()
        return [
            events.translate({"event_id": ts, "event": missed[ts] | {"channel": channel}}, bot) for ts in sorted(missed)
        ]

    async def _fetch_history(self, channel: str, thread: str | None, since: float) -> list[Json]:
        async def fetch_page(cursor: str | None) -> Page:
            while (delay := self._api.history_reserved_until - time.monotonic()) > 0:
                await asyncio.sleep(delay)
            return await self._api.fetch_history_page(channel, thread, since, cursor)

        return [message for page in await self._fetch_pages(fetch_page) for message in page.messages]

    async def _fetch_pages(self, fetch_page: Callable[[str | None], Awaitable[Page]]) -> list[Page]:
        pages = [await self.backfill.retry_rate_limited(partial(fetch_page, None))]
        while cursor := pages[-1].next_cursor:
            pages.append(await self.backfill.retry_rate_limited(partial(fetch_page, cursor)))
        return pages


def _may_have_replies(message: Json, since: float) -> bool:
    return float(message["latest_reply"]) > since if "latest_reply" in message else bool(message.get("reply_count"))
