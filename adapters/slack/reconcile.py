"""Reconciles an unknown outcome against a conversation's history."""

import re
import time
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from ...domain.actions import RecordedCall
from ...domain.receipt import ReceiptPart
from ..call import Call, PlatformError
from ..support.message_metadata import CLOCK_SKEW_SECONDS, is_marker_of
from .api import WebApi, has_error_code
from .dialect import unescape
from .files import list_uploads
from .payloads import MessageHeader
from .requests import get_thread_ts

MAX_SUSPENDED_SEARCHES = 1000
RESERVATION_MARGIN = 0.1
"""The backfill yields for this fraction longer than a rate limit lasts, so that the next check is first."""


class _Position(NamedTuple):
    thread: str | None
    cursor: str | None = None


class HistorySearch:
    """Searches page by page. After a 429 or a timeout, the next check of the same call continues at that page."""

    def __init__(self, api: WebApi) -> None:
        self._api = api
        self._positions: dict[tuple[str, RecordedCall], _Position] = {}

    async def find_message(self, call: Call) -> tuple[ReceiptPart, ...]:
        channel = await self._api.get_channel_id(call)
        # A page that was read before the end of the late-arrival window proves nothing.
        key = (call.key, call.check.last_call) if call.check and call.check.is_settled else None
        position: _Position | None = (key and self._positions.get(key)) or _Position(get_thread_ts(call))
        parts: tuple[ReceiptPart, ...] = ()
        try:
            while position is not None:
                if key is not None:
                    self._positions[key] = position
                parts, position = await self._search_page(call, channel, position)
        except PlatformError as error:
            if error.failure.kind == "rate_limit":
                delay = (error.failure.retry_after or 0.0) * (1 + RESERVATION_MARGIN)
                self._api.history_reserved_until = time.monotonic() + delay
                # The limit on reading must not delay posts to the chat.
                raise PlatformError(replace(error.failure, is_scope_uncertain=False)) from None
            if has_error_code(error, "invalid_cursor"):
                position = None
            raise
        finally:
            if key is not None and position is None:
                self._positions.pop(key, None)
            elif len(self._positions) > MAX_SUSPENDED_SEARCHES:
                del self._positions[next(iter(self._positions))]
        return parts

    async def _search_page(
        self, call: Call, channel: str, position: _Position
    ) -> tuple[tuple[ReceiptPart, ...], _Position | None]:
        """Return the message's receipt if it is on the page, and the next position if the search continues."""
        bot, thread = await self._api.get_identity(), position.thread
        file_ids = [upload["id"] for upload in list_uploads(call.unit)]
        try:
            # No `oldest` is passed, so that clock skew cannot hide a message on the newest page.
            page = await self._api.fetch_history_page(channel, thread, 0, position.cursor)
        except PlatformError as error:
            if thread is None or not has_error_code(error, "thread_not_found"):
                raise
            return (), _Position(None)  # A message with a nonexistent `thread_ts` can be posted in the channel itself.
        messages = msgspec.convert(page.messages, list[MessageHeader])
        for message in messages:
            if thread and message.ts == thread and message.thread_ts not in (None, thread):  # `thread` is a reply.
                return (), _Position(message.thread_ts)
            if not message.is_authored_by(bot):
                continue
            if any(file.id in file_ids for file in message.files):
                return tuple(ReceiptPart(file_id, thread=thread) for file_id in file_ids), None
            if is_marker_of(call, message.marker) or (thread and _is_unfinished_stream(call, message)):
                return (ReceiptPart(message.ts, thread=thread),), None
        is_older = thread is None and messages and float(messages[-1].ts) < call.first_attempt_at - CLOCK_SKEW_SECONDS
        return (), None if is_older or not page.next_cursor else _Position(thread, page.next_cursor)


def _is_unfinished_stream(call: Call, message: MessageHeader) -> bool:
    """A stream gets its marker when it stops. If the response to its start was lost, it has only its first text."""
    is_unmarked = message.metadata is None and not message.files and message.ts != message.thread_ts
    if not (call.is_preview and is_unmarked) or float(message.ts) < call.first_attempt_at - CLOCK_SKEW_SECONDS:
        return False
    return len({re.sub(r"[\W_]+", "", unescape(text)) for text in (message.text, call.unit.text)}) == 1
