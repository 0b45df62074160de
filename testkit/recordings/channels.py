"""Channels for a replay. They store nothing, and answer each call as the platform did in the recording."""

import asyncio
from collections.abc import Callable, Sequence
from itertools import count

from msgspec.structs import replace

from ...adapters import Adapter, Call, PlatformError
from ...adapters.base import Posted
from ...adapters.qa.platform import Method
from ...domain.content import Attachment, Reaction
from ...domain.failure import Failure
from ...domain.outbound.state import Outbound
from ...domain.receipt import ReceiptPart, Verdict
from ...messages import Messages
from ..sandbox.adapter import SimulatedAdapter
from ..sandbox.binding import Binding
from ..sandbox.platform import SimulatedPlatform
from ..sandbox.receiver import SimulatedReceiver
lazy from .driver import Driver

_NEW_IDS = count(1)
_LEASE_SECONDS = 100 * 365 * 86400.0
"""An idle process sends no heartbeat."""


class _Platform(SimulatedPlatform):
    async def serve[T](self, method: Method, chat: str, effect: Callable[[], T]) -> T:
        """Toasts, acknowledgements and command lists are not in a ledger, so there is nothing to compare."""
        return None  # type: ignore[return-value]


class _Receiver(SimulatedReceiver):
    driver: Driver

    async def download(self, attachment: Attachment) -> bytes:
        await self.driver.skip_current_turn("reads an attachment outside a step")
        raise RuntimeError(f"the recording does not have the bytes of the attachment {attachment.name!r}")


class _Adapter(SimulatedAdapter):
    def __init__(self, channel: str, real: Adapter, platform: SimulatedPlatform, driver: Driver) -> None:
        super().__init__(channel, real, platform)
        self.options = replace(self.options, rate_limit=False, typing=False)
        if real.receiver is not None:
            self.receiver = receiver = _Receiver(channel, real.receiver, platform)
            receiver.listens, receiver.driver = False, driver
        self._driver = driver

    async def send(self, call: Call) -> Posted:
        recorded = await self._begin_call(call)
        ids = self._driver.posted_ids.setdefault(call.message_id, {})
        recorded_parts: Sequence[ReceiptPart] = recorded.shown_parts if recorded else ()
        parts = []
        for _ in range(1 + len(call.unit.album)):
            unused = (part for part in recorded_parts if part.platform_id not in ids)
            part = next(unused, None) or ReceiptPart(f"replay-{next(_NEW_IDS)}", call.thread)
            parts.append(ReceiptPart(part.platform_id if self.capabilities.receipt_ids else None, part.thread))
            ids[part.platform_id] = call.key, parts[-1]
        await self._driver.cross_call_boundary(call, "after")
        return parts if call.unit.album else parts[0]

    async def edit(self, call: Call, subject: ReceiptPart) -> None:
        await self._begin_call(call)
        await self._driver.cross_call_boundary(call, "after")

    async def delete(self, call: Call, subject: ReceiptPart) -> None:
        self._driver.posted_ids.get(call.message_id, {}).pop(subject.platform_id, None)
        await self.edit(call, subject)

    async def add_reaction(self, call: Call, subject: ReceiptPart, reaction: Reaction) -> None:
        await self.edit(call, subject)

    remove_reaction = add_reaction

    async def show_draft(self, call: Call) -> None:
        """A draft is not a message."""

    async def reconcile(self, call: Call) -> Verdict:
        posted = self._driver.posted_ids.get(call.message_id, {}).values()
        parts = tuple(part for key, part in posted if key == call.key)
        return Verdict("sent", parts) if parts else Verdict("not_sent")

    async def _begin_call(self, call: Call) -> Outbound | None:
        driver = self._driver
        await driver.cross_call_boundary(call, "before")
        if (recorded := driver.matcher.find_recorded(call.message_id)) is None:
            return None
        is_failed = recorded.status == "failed" and call.unit.index >= recorded.next_unit_index
        failure = recorded.failure if is_failed else None
        # Other content would have met the same failure only if the chat was the cause.
        if failure and (failure.kind in ("permission", "not_found") or call.intent.body == recorded.intent.body):
            kind = "permission" if failure.is_retryable or failure.kind == "conflict" else failure.kind
            raise PlatformError(Failure(kind, failure.detail, not_posted=True))
        if delay := driver.get_call_delay(recorded):
            await asyncio.sleep(min(delay, self.options.timeout / 2))
        return recorded


class ReplayBinding(Binding):
    def __init__(self, messages: Messages, driver: Driver) -> None:
        super().__init__(messages, _Platform())
        self._driver = driver
        self._original_engine.lease_seconds = _LEASE_SECONDS
        self._original_engine.retention_seconds = None

    def _create_adapter(self, channel: str, real: Adapter) -> Adapter:
        return _Adapter(channel, real, self._platform, self._driver)
