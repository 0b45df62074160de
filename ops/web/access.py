"""The ledger as one token may read and change it. This is the only place that applies a token's channels.

Another channel's message is indistinguishable from one that does not exist, and so is the channel itself.
"""

from collections.abc import AsyncIterator, Mapping
from typing import Any, cast

from aiohttp import web
from msgspec.structs import replace

from ...domain.broadcast import get_broadcast_stream
from ...domain.errors import InvalidMessage
from ...domain.inbound.state import Inbound
from ...domain.outbound.result import SendResult
from ...domain.outbound.state import Outbound
from ...domain.receipt import Action
from ...domain.search_filters import Filters
from ...domain.target import split_address
from ...messages.admin.export import Format
from ...messages.admin.reports import Report
from ...messages.admin.revisions import Revision
from ...messages.admin.timeline import Timeline
from ...messages.options import SendOptions
from ...messages.validation import check_choice
from .auth import Principal
from .event_feed import Channels
from .middleware import HttpError
from .service import ConsoleService, Page, read_page


class LedgerAccess:
    """Each `reference` is an id or a key. A key is resolved among the token's channels."""

    def __init__(self, service: ConsoleService, principal: Principal) -> None:
        self.principal = principal
        self._service = service
        self._queries = service.create_queries(principal.channels)
        self._actor = f"{principal.name} (api)"

    def select_channels(self, channel: str | None) -> Channels:
        """Return the channels of a request with the filter `channel`. None stands for all."""
        if channel is None:
            return self.principal.channels
        if not self._can_access(channel):
            raise HttpError(403, f"this token has no access to the channel {channel!a}")
        return frozenset([channel])

    async def find(self, reference: str) -> Outbound | Inbound:
        return await self._queries.find(reference)

    async def get_current_revision(self, message: Outbound | Inbound) -> Revision | None:
        return (await self._queries.get_current_revisions([message])).get(message.id)

    async def read_timeline(self, reference: str) -> Timeline:
        timeline = await self._queries.timeline(reference)
        if self.principal.channels is None:
            return timeline
        # A message can reply to or follow one of another channel.
        replies = await self._queries.find_many([reply.result.id for reply in timeline.replies])
        visible_ids = {id for id, reply in replies.items() if self._can_access(reply.message.channel)}
        return replace(
            timeline,
            cause=timeline.cause if timeline.cause and self._can_access(timeline.cause.channel) else None,
            replies=[reply for reply in timeline.replies if reply.result.id in visible_ids],
        )

    async def read_page(self, filters: Mapping[str, Any], limit: int, cursor: int | None, newest_first: bool) -> Page:
        return await read_page(self._queries, self._check_filters(filters), limit, cursor, newest_first)

    def export(self, format: Format, filters: Mapping[str, Any]) -> AsyncIterator[str]:
        return self._queries.export(format, **self._check_filters(filters))

    async def read_report(self, query: Mapping[str, Any]) -> Report:
        self._check_filters(query)
        return await self._queries.stats(**query)

    async def send(self, to: str, text: str, options: SendOptions, timeout: float) -> SendResult:
        self._check_destination(split_address(to)[0])
        self._check_key(options.get("key"))
        return await self._service.send(to, text, options, actor=self.principal.name, timeout=timeout)

    async def revise(
        self, action: Action, reference: str, text: str, options: SendOptions, timeout: float
    ) -> SendResult:
        original = await self._queries.get(reference)
        self._check_destination(original.intent.channel)
        self._check_key(options.get("key"))
        return await self._service.revise(action, original, text, options, actor=self.principal.name, timeout=timeout)

    async def cancel(self, reference: str) -> Outbound | Inbound:
        return await self._service.state.cancel((await self.find(reference)).id, by=self._actor)

    async def retry(self, reference: str) -> Outbound | Inbound:
        return await self._service.state.retry((await self.find(reference)).id, by=self._actor)

    async def resolve(self, reference: str, *, sent: bool, attempt: int, platform_id: str | None) -> Outbound:
        id = (await self.find(reference)).id
        return await self._service.state.resolve(
            id, sent=sent, attempt=attempt, platform_id=platform_id, by=self._actor
        )

    def _can_access(self, channel: str) -> bool:
        return self.principal.channels is None or channel in self.principal.channels

    def _check_filters(self, filters: Mapping[str, Any]) -> Filters:
        self.select_channels(filters.get("channel"))
        for name in ("to", "sender"):
            # The query rejects a value without a channel.
            if ":" in (address := filters.get(name) or ""):
                self.select_channels(address.partition(":")[0])
        return cast(Filters, filters)

    def _check_key(self, key: str | None) -> None:
        """A broadcast stops at a recipient whose key is in use, so one tenant could block it for the others."""
        if self.principal.channels is not None and key and key.startswith(prefix := get_broadcast_stream("")):
            raise InvalidMessage(f"the key {key!a} starts with {prefix!r}, which is reserved for broadcasts")

    def _check_destination(self, channel: str) -> None:
        self.select_channels(channel)
        if channel not in (names := self._service.channel_names):
            self._service.check_available(channel)
            # The error suggests other names, so it must be built from the token's own.
            check_choice("channel", channel, list(filter(self._can_access, names)), InvalidMessage)


ACCESS = web.RequestKey("ledger_access", LedgerAccess)


def check_all_channels(principal: Principal) -> None:
    if principal.channels is not None:
        raise HttpError(403, "this token is limited to channels, and this resource covers the whole ledger")
