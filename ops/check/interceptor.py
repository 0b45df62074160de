"""Observes an adapter's posts and lookups, and can discard a response as if the connection had dropped."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

from ...adapters import Adapter, Call, Failure, PlatformError, Posted, ReceiptPart, Verdict, refused

DISCARDED_RESPONSE = Failure("transient", "`sendledger check` discarded the response on purpose")


class Interceptor:
    """The calls of one test message. The engine never sees `discarded`, so it can only learn it from the platform."""

    def __init__(self, adapter: Adapter, *, discards_response: bool = False, allows_repeat: bool = True) -> None:
        self.parts: list[ReceiptPart] = []
        """What `send` has returned, including `discarded`."""
        self.discarded: list[ReceiptPart] = []
        self.has_unconfirmed_post = False
        self.has_blocked_repeat = False
        self.lookup_result: Verdict | Failure | None = None
        self._adapter, self._send, self._reconcile = adapter, adapter.send, adapter.reconcile
        self._discards_response, self._allows_repeat = discards_response, allows_repeat

    @contextmanager
    def install(self, **attributes: Any) -> Iterator[None]:
        """Intercept the adapter's calls, and override its `attributes`, during the block."""
        with patch.multiple(self._adapter, send=self._intercept_send, reconcile=self._intercept_lookup, **attributes):
            yield

    async def _intercept_send(self, call: Call) -> Posted:
        is_first_unit = call.unit.index == 0
        if self.discarded and is_first_unit and not self._allows_repeat:
            self.has_blocked_repeat = True
            raise refused("permission", "`sendledger check` blocked a duplicate")
        try:
            posted = await self._send(call)
        except BaseException as error:
            is_ambiguous = error.failure.is_ambiguous if isinstance(error, PlatformError) else call.written is not False
            self.has_unconfirmed_post |= is_ambiguous
            raise
        parts = [posted] if isinstance(posted, ReceiptPart) else list(posted)
        self.parts += parts
        if self._discards_response and is_first_unit and not self.discarded:
            self.discarded = parts
            raise PlatformError(DISCARDED_RESPONSE)
        return parts

    async def _intercept_lookup(self, call: Call) -> Verdict:
        try:
            self.lookup_result = verdict = await self._reconcile(call)
        except PlatformError as error:
            self.lookup_result = error.failure
            raise
        return verdict
