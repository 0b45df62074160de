"""The Nostr adapter.

`prepare` signs and encrypts a message once, and the engine stores the event. Every attempt publishes that same event,
and relays deduplicate by event id, so a retry is always safe.
"""

import asyncio
import re
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import Unpack

from msgspec.structs import replace

from ...domain.batch import Unit
from ...domain.capabilities import Capabilities, Rate
from ...domain.errors import InvalidConfig, InvalidMessage
from ...domain.failure import FailureKind
from ...domain.options import AdapterOptions
from ...domain.receipt import ReceiptPart
from ...domain.target import Target
from ...domain.value import Json
from ..base import Adapter
from ..call import Call, PlatformError, refused
from ..http import Http
from ..markdown import Dialect
from ..support.settings import require_extra
from ..transport.public_hosts import require_public_url
from .api import DIRECT_MESSAGE, INBOX_LIST, Relay, RelayConnector
from .receiver import NostrReceiver
lazy from . import identity

MAX_RECIPIENT_RELAYS = 5

_PUBLIC_KEY = re.compile(r"[0-9a-f]{64}")


class _NostrDialect(Dialect):
    mention = re.compile(r"nostr:(?=npub1|nprofile1)", re.IGNORECASE)  # NIP-27.

    def mention_user(self, inner: str, user_id: str) -> str | None:
        try:
            return f"nostr:{identity.format_npub(identity.parse_public_key(user_id))}"
        except InvalidMessage:
            return None


class Nostr(Adapter):
    """One Nostr key pair, which sends and receives encrypted direct messages."""

    type = "nostr"
    capabilities = Capabilities(text_limit=4000, text_unit="utf8", reply=True, idempotency_window=float("inf"))
    dialect = _NostrDialect()
    rates_per_chat = (Rate(1, burst=5),)

    def __init__(
        self, secret_key: str, relays: Sequence[str], *, other_relays: bool = True, **options: Unpack[AdapterOptions]
    ) -> None:
        """Configure the account with `secret_key` (nsec or hex) and its inbox `relays`.

        If `other_relays` is false, it publishes only to `relays`. Raises `InvalidConfig` for an invalid setting.
        """
        super().__init__(secrets=[secret_key], connection=[secret_key, relays], **options)
        require_extra("nostr", "nostr_sdk")
        if not relays or not all(url.startswith(("wss://", "ws://")) for url in relays):
            raise InvalidConfig("relays must be a list of addresses that start with wss:// or ws://")
        self._identity = identity.Identity(secret_key)
        self._urls, self._allow_other_relays = list(dict.fromkeys(url.rstrip("/") for url in relays)), other_relays
        # A send connects and publishes twice, and one unresponsive relay must not use the whole timeout.
        timeout = self.options.timeout / 5
        self._http = Http(self.secrets, timeout=timeout)
        self._connector = RelayConnector(self._http, self._identity, timeout)
        self._last_created_at: dict[str, int] = {}
        self.receiver = NostrReceiver(self._identity, self._http, self._connector, self._urls)

    def parse_target(self, target: str) -> Target:
        return Target("direct", identity.parse_public_key(target))

    def get_direct_target(self, user_id: str) -> Target | None:
        return Target("direct", user_id) if _PUBLIC_KEY.fullmatch(user_id) else None

    def needs_preparation(self, unit: Unit) -> bool:
        return True

    async def prepare(self, call: Call) -> Json:
        recipient = call.target.id
        relays = await self._find_inbox_relays(recipient)
        # The `sendledger` tag gives equal texts in the same second different ids.
        tags = [["p", recipient], ["sendledger", call.key]]
        tags += [["e", call.reply_to]] if call.reply_to else []
        rumor = self._identity.create_rumor(DIRECT_MESSAGE, self._allocate_created_at(recipient), tags, call.unit.text)
        try:
            wrap, copy = self._identity.wrap(rumor, recipient), self._identity.wrap(rumor, self._identity.public_key)
        except ValueError as error:
            raise refused("invalid_payload", str(error)) from None
        return {"id": rumor["id"], "wrap": wrap, "copy": copy, "relays": relays}

    async def send(self, call: Call) -> ReceiptPart:
        prepared = call.unit.prepared
        assert prepared is not None
        call.mark_not_written()
        accepted = await self._run_on_relays(prepared["relays"], lambda relay: relay.publish(prepared["wrap"], call))
        # The sender's copy only lets other clients with this key show the conversation.
        with suppress(PlatformError):
            await self._run_on_relays(self._urls, lambda relay: relay.publish(prepared["copy"]))
        return ReceiptPart(prepared["id"], raw={"wrap": prepared["wrap"]["id"], "relays": list(accepted)})

    async def check(self) -> str:
        responses = await self._query_inbox_lists(self._identity.public_key)
        return f"{self._identity.npub}, with {len(responses)} of {len(self._urls)} relays"

    async def close(self) -> None:
        await self._http.close()

    def _allocate_created_at(self, recipient: str) -> int:
        """Return a strictly increasing `created_at` for `recipient`, because clients sort by whole seconds."""
        now = int(time.time())
        self._last_created_at = {key: timestamp for key, timestamp in self._last_created_at.items() if timestamp >= now}
        self._last_created_at[recipient] = self._last_created_at.get(recipient, now - 1) + 1
        return self._last_created_at[recipient]

    async def _query_inbox_lists(self, public_key: str) -> dict[str, list[Json]]:
        query = {"kinds": [INBOX_LIST], "authors": [public_key]}
        return await self._run_on_relays(self._urls, lambda relay: relay.query(query))

    async def _find_inbox_relays(self, public_key: str) -> list[str]:
        results = await self._query_inbox_lists(public_key)
        events = (event for result in results.values() for event in result)
        matches = (event for event in events if (event.get("pubkey"), event.get("kind")) == (public_key, INBOX_LIST))
        if not (lists := list(filter(identity.is_signed, matches))):
            kind: FailureKind = "not_found" if len(results) == len(self._urls) else "transient"
            raise refused(kind, "no relay that responded has the recipient's list of inbox relays (kind 10050)")
        tags = max(lists, key=lambda event: event["created_at"])["tags"]
        listed = dict.fromkeys(tag[1].rstrip("/") for tag in tags if tag[1:] and tag[0] == "relay")
        urls = [url for url in listed if url in self._urls or (self._allow_other_relays and url.startswith("wss://"))]
        if not urls:
            raise refused("not_found", "the recipient lists no relay that this channel may use")
        return urls[:MAX_RECIPIENT_RELAYS]

    async def _run_on_relays[T](self, urls: Sequence[str], operation: Callable[[Relay], Awaitable[T]]) -> dict[str, T]:
        """Return the result of `operation` by relay URL. If all relays fail, raise the most recoverable failure."""
        results: dict[str, T] = {}
        failures = []

        async def run_on_relay(url: str) -> None:
            try:
                if url not in self._urls:
                    await require_public_url(url, "the recipient's relay")
                async with self._connector.open(url) as relay:
                    results[url] = await operation(relay)
            except PlatformError as error:
                failures.append(error.failure)

        await asyncio.gather(*map(run_on_relay, urls))
        if not results:
            failure = max(failures, key=lambda failure: (failure.is_ambiguous, failure.is_retryable))
            # A failure of one recipient's relays must not pause the channel.
            is_outage = failure.outage and set(self._urls) <= set(urls)
            kind = "permission" if failure.kind == "auth" else failure.kind
            raise PlatformError(replace(failure, kind=kind, outage=is_outage, is_chat_scoped=True))
        return results
