"""Adapts an async function to a channel, for a platform without an adapter or for an existing client."""

from collections.abc import Awaitable, Callable, Sequence
from inspect import iscoroutinefunction
from typing import Unpack

from ..domain.capabilities import Capabilities
from ..domain.errors import InvalidConfig
from ..domain.inbound.incoming import Incoming
from ..domain.options import AdapterOptions
from ..domain.receipt import ReceiptPart
from ..domain.value import Json
from .base import Adapter, Posted
from .call import Call
from .markdown import PLAIN, Dialect
from .receiver import StaticAccountReceiver

type PlatformIds = str | int | Sequence[str | int] | None
"""A callback's result: one platform id, several, or None if the id is unknown."""

_TEXT_ONLY = Capabilities(text_limit=2000)


def normalize_platform_ids(result: PlatformIds) -> tuple[str, ...]:
    """Return a callback's `result` as a tuple of ids. Raise `TypeError` if it is not `PlatformIds`."""
    ids = () if result is None else (result,) if isinstance(result, str | int) else result
    if not isinstance(ids, Sequence) or not all(isinstance(item, str | int) for item in ids):
        raise TypeError(f"a callback returns a platform id, a list of them or None, not {type(result).__name__}")
    return tuple(map(str, ids))


class _ManualReceiver(StaticAccountReceiver):
    account_id = "callback"

    def translate(self, raw: Json) -> Sequence[Incoming]:
        raise TypeError("a callback channel takes an Incoming, since it cannot read raw events")


class Callback(Adapter):
    """A send-only channel in which `deliver(call)` posts one unit and returns `PlatformIds`.

    Any exception but `refused(...)` is an unknown outcome. The constructor raises `InvalidConfig` if `deliver` is not
    async, or if `capabilities` declares edits, deletes, streams or reconciliation.
    """

    type = "callback"

    def __init__(
        self,
        deliver: Callable[[Call], Awaitable[PlatformIds]],
        *,
        capabilities: Capabilities = _TEXT_ONLY,
        dialect: Dialect = PLAIN,
        **options: Unpack[AdapterOptions],
    ) -> None:
        if not iscoroutinefunction(deliver):
            raise InvalidConfig(f"deliver must be an async function, got {type(deliver).__name__}")
        if capabilities.edit or capabilities.delete or capabilities.reconcile or capabilities.native_stream:
            raise InvalidConfig("a callback only sends: to edit, delete, stream or reconcile, write an adapter")
        super().__init__(**options)
        self._deliver, self.capabilities, self.dialect = deliver, capabilities, dialect
        self.receiver = _ManualReceiver()

    async def send(self, call: Call) -> Posted:
        return [ReceiptPart(id) for id in normalize_platform_ids(await self._deliver(call))] or ReceiptPart()
