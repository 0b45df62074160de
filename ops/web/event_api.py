"""`GET /api/v1/events`: a page of JSON, or a stream of server-sent events."""

import asyncio
import time
from collections import Counter
from collections.abc import Collection
from contextlib import suppress

import msgspec
from aiohttp import web

from ...domain.errors import StoreError
from ...domain.public_positions import UnknownPosition, check_position
from ...messages.admin.health import log_unexpected_error
from ...messages.admin.message_events import EventPage
from . import schemas
from .access import ACCESS
from .auth import Principal
from .event_feed import Channels, EventFeed
from .middleware import HttpError, create_json_response, parse_fields
from .openapi import EVENT_STREAM_TYPE, EVENTS_PATH, LAST_EVENT_HEADER
from .service import SERVICE

HEARTBEAT_SECONDS = 15.0
WRITE_TIMEOUT_SECONDS = 60.0
MAX_STREAMS_PER_TOKEN = 256

routes = web.RouteTableDef()


class EventStreams:
    """The open streams. Each has a timeout that is expired to end it, whatever it is waiting for."""

    def __init__(self, feed: EventFeed) -> None:
        self._feed = feed
        self._principals: dict[asyncio.Timeout, Principal] = {}
        self._counts: Counter[Principal] = Counter()
        self._is_closed = False

    def end_streams(self, principals: Collection[Principal]) -> None:
        for timeout, principal in self._principals.items():
            if principal in principals and not timeout.expired():
                timeout.reschedule(0)

    async def close(self, app: web.Application) -> None:
        self._is_closed = True
        self.end_streams(set(self._principals.values()))

    async def serve(self, request: web.Request, after: int | None, channels: Channels) -> web.StreamResponse:
        principal = request[ACCESS].principal
        if self._is_closed:
            raise HttpError(503, "the server is stopping")
        if self._counts[principal] >= MAX_STREAMS_PER_TOKEN:
            raise HttpError(429, f"a token can have at most {MAX_STREAMS_PER_TOKEN} open streams")
        # Without the header, nginx buffers the response.
        response = web.StreamResponse(headers={"Content-Type": EVENT_STREAM_TYPE, "X-Accel-Buffering": "no"})
        self._counts[principal] += 1
        try:
            async with asyncio.timeout(None) as timeout:
                self._principals[timeout] = principal
                positions = await request.app[SERVICE].read_positions()
                after = positions.public_head if after is None else after
                check_position(after, positions.round_down(after))
                await response.prepare(request)
                with (
                    self._feed.subscribe(positions.public_head),
                    suppress(ConnectionError, UnknownPosition, StoreError),
                ):
                    await self._write_events(request, response, after, channels)
        except TimeoutError:
            pass
        except Exception as error:
            if not response.prepared:
                raise
            log_unexpected_error("an event stream", error)
        finally:
            del self._principals[timeout]
            self._counts[principal] -= 1
        if request.transport is not None and request.transport.get_write_buffer_size():
            # An orderly close would wait for a client that is not reading.
            request.transport.abort()
        return response

    async def _write_events(
        self, request: web.Request, response: web.StreamResponse, after: int, channels: Channels
    ) -> None:
        page, heartbeat_at = EventPage([], after, after), 0.0
        while request.transport is not None:
            if page.events or time.monotonic() >= heartbeat_at:
                # The write waits while the socket's buffer is full, so a slow client holds one page.
                async with asyncio.timeout(WRITE_TIMEOUT_SECONDS):
                    await response.write(_format_page(page))
                heartbeat_at = time.monotonic() + HEARTBEAT_SECONDS
            page = await self._feed.wait_for_page(page.next, channels, heartbeat_at - time.monotonic())


EVENT_STREAMS = web.AppKey("event_streams", EventStreams)


@routes.get(EVENTS_PATH, allow_head=False)
async def get_events(request: web.Request) -> web.StreamResponse:
    query = parse_fields(request.query, schemas.EventQuery)
    channels = request[ACCESS].select_channels(query.channel)
    # A client reconnects to its first URL, so the header takes precedence.
    header = parse_fields({LAST_EVENT_HEADER: request.headers.get(LAST_EVENT_HEADER, "")}, schemas.EventHeaders)
    after = query.after if header.last_event_id is None else header.last_event_id
    if EVENT_STREAM_TYPE in request.headers.get("Accept", "").lower():
        return await request.app[EVENT_STREAMS].serve(request, after, channels)
    page = await request.app[SERVICE].event_feed.read_page(after or 0, query.limit, channels)
    events = list(map(schemas.build_message_event, page.events))
    return create_json_response(schemas.MessageEvents(events, page.next, page.next < page.head))


def _format_page(page: EventPage) -> bytes:
    """An empty page is a heartbeat. Its `id` advances the client's `Last-Event-ID`, and dispatches no event."""
    if not page.events:
        return b": heartbeat\nid: %d\n\n" % page.next
    return b"".join(
        b"id: %d\ndata: %s\n\n" % (event.position, msgspec.json.encode(schemas.build_message_event(event)))
        for event in page.events
    )
