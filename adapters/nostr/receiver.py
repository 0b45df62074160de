"""The Nostr receiver. It subscribes to the account's gift wraps on each configured relay."""

import asyncio
import json
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress

from ...domain.content import Attachment
from ...domain.failure import Failure
from ...domain.inbound.incoming import Incoming
from ...domain.value import Json
from ..call import PlatformError, refused
from ..http import Http
from ..receiver import Inbox, StaticAccountReceiver, require_reference
from ..support.message_metadata import CLOCK_SKEW_SECONDS
from ..transport.public_hosts import download_public_file
from .api import APP_DATA, GIFT_WRAP, INBOX_LIST, Relay, RelayConnector, SubscriptionClosed
from .events import decrypt_file, translate_rumor
lazy from .identity import Identity

LOOK_BACK_SECONDS = 2 * 86400 + 3600  # Relays filter by `created_at`, which a wrap backdates by up to 2 days.
CURSOR_STEP_SECONDS = 3600
IDLE_SECONDS = 30.0
MIN_RETRY_SECONDS = 1.0
MAX_RETRY_SECONDS = 60.0

type _Query = Callable[[Json], Awaitable[list[Json]]]
"""Returns the account's stored wraps that match additional filter fields."""


class _RelayCursor:
    """The cursor: the time of the first listen, and for each relay the time up to which all events were received."""

    def __init__(self, inbox: Inbox) -> None:
        self._inbox, self._lock = inbox, asyncio.Lock()
        self._times: dict[str, int] = json.loads(inbox.cursor() or "{}")
        self._started_at = self._times.setdefault("first", int(time.time()))

    def get_since(self, url: str) -> int:
        return self._times.get(url, self._started_at) - LOOK_BACK_SECONDS

    async def deliver(self, url: str, events: list[Incoming], received_until: float = 0.0) -> None:
        new_events = [event for event in events if (event.timestamp or 0) >= self._started_at - CLOCK_SKEW_SECONDS]
        async with self._lock:
            times = self._times
            if received_until - times.get(url, self._started_at) >= CURSOR_STEP_SECONDS:
                times = times | {url: int(received_until)}
            await self._inbox.deliver(sorted(new_events, key=lambda event: event.timestamp or 0), json.dumps(times))
            self._times = times


class NostrReceiver(StaticAccountReceiver):
    listens = True

    def __init__(self, account: Identity, http: Http, connector: RelayConnector, urls: Sequence[str]) -> None:
        self._identity, self._http, self._connector, self._urls = account, http, connector, urls
        self.account_id = account.public_key
        self._test_wrap: Json | None = None

    def translate(self, raw: Json) -> Sequence[Incoming]:
        rumor = self._identity.unwrap(raw)
        is_test_wrap = (rumor["pubkey"], rumor["kind"]) == (self.account_id, APP_DATA)
        return [] if is_test_wrap else [translate_rumor(rumor, raw, self.account_id)]

    async def listen(self, inbox: Inbox) -> None:
        cursor = _RelayCursor(inbox)
        try:
            async with asyncio.TaskGroup() as group:
                for url in self._urls:
                    group.create_task(self._follow_with_reconnect(url, cursor, inbox))
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None

    async def download(self, attachment: Attachment) -> bytes:
        reference = require_reference(attachment)
        return decrypt_file(await download_public_file(self._http, reference["url"]), reference)

    async def _follow_with_reconnect(self, url: str, cursor: _RelayCursor, inbox: Inbox) -> None:
        """Report each error in health and reconnect, so that one relay's failure does not stop the others."""
        retry_seconds = MIN_RETRY_SECONDS

        def report_failure(failure: Failure | None) -> None:
            nonlocal retry_seconds
            retry_seconds = retry_seconds if failure else MIN_RETRY_SECONDS
            inbox.report_problem(url, f"cannot read relays[{self._urls.index(url)}]: {failure}" if failure else None)

        while True:
            try:
                async with self._connector.open(url) as relay:
                    await self._follow_relay(relay, url, cursor, report_failure)
            except PlatformError as error:
                report_failure(error.failure)
                await asyncio.sleep(max(retry_seconds, error.failure.retry_after or 0))
                retry_seconds = min(2 * retry_seconds, MAX_RETRY_SECONDS)

    async def _follow_relay(
        self, relay: Relay, url: str, cursor: _RelayCursor, report_failure: Callable[[Failure | None], None]
    ) -> None:
        account = self._identity
        # A relay that rejects the inbox list can still have messages for this account.
        with suppress(PlatformError, TimeoutError):
            tags = [["relay", relay_url] for relay_url in self._urls]
            await relay.publish(account.sign(account.create_rumor(INBOX_LIST, int(time.time()), tags)))
        event_filter: Json = {"kinds": [GIFT_WRAP], "#p": [account.public_key], "since": cursor.get_since(url)}

        async def query(fields: Json) -> list[Json]:
            """Repeat the query after a rate limit, and deliver live events during the delay."""
            while True:
                try:
                    return await relay.query(event_filter | fields)
                except PlatformError as error:
                    if error.failure.kind != "rate_limit" or isinstance(error, SubscriptionClosed):
                        raise
                    report_failure(error.failure)
                    deadline = time.monotonic() + (error.failure.retry_after or IDLE_SECONDS)
                while (seconds := deadline - time.monotonic()) > 0:
                    await cursor.deliver(url, self._translate_wraps(await relay.receive_events(seconds)))

        # The filter already identifies the account, so every challenge is answered: a relay can withhold silently.
        while True:
            started_at = time.time()
            await relay.authenticate()
            await relay.subscribe(event_filter)
            events = await self._fetch_stored_events(query, event_filter["since"])
            if relay.can_authenticate:
                continue
            if events is None and await self._is_withholding(relay, query):
                if relay.can_authenticate:
                    continue
                cause = "rejected the authentication" if relay.is_authentication_rejected else "withholds gift wraps"
                raise refused("permission", f"the relay {cause}, so no message can be read")
            await cursor.deliver(url, events or [], started_at)
            while not relay.can_authenticate:
                report_failure(None)
                started_at = time.time()
                if not (wraps := await relay.receive_events(IDLE_SECONDS)):
                    await query({"limit": 1})  # NIP-01 has no ping.
                await cursor.deliver(url, self._translate_wraps(wraps), started_at)

    async def _is_withholding(self, relay: Relay, query: _Query) -> bool:
        """Distinguish an empty inbox from a hidden one, by publishing a wrap to the account and reading it back."""
        account, now = self._identity, int(time.time())
        if self._test_wrap is None or self._test_wrap["created_at"] < now - LOOK_BACK_SECONDS:
            rumor = account.create_rumor(APP_DATA, now, [["d", "sendledger"]])
            self._test_wrap = account.wrap(rumor, account.public_key)
        try:
            await relay.publish(self._test_wrap)
        except SubscriptionClosed:
            raise
        except PlatformError, TimeoutError:
            return relay.is_authentication_rejected
        return not await query({"limit": 1})

    async def _fetch_stored_events(self, query: _Query, since: int) -> list[Incoming] | None:
        """Return None if the relay has no wraps. Pages overlap by 1 second, because timestamps are not unique."""
        events: list[Incoming] = []
        seen_ids: set[str] = set()
        until = int(time.time()) + LOOK_BACK_SECONDS
        while until >= since and (page := await query({"until": until})):
            new_wraps = [wrap for wrap in page if wrap["id"] not in seen_ids]
            seen_ids.update(wrap["id"] for wrap in new_wraps)
            events += await asyncio.to_thread(self._translate_wraps, new_wraps)
            if (oldest := min(wrap["created_at"] for wrap in page)) > until:
                break
            until = oldest if new_wraps else oldest - 1
        return events if seen_ids else None

    def _translate_wraps(self, wraps: list[Json]) -> list[Incoming]:
        """Skip invalid wraps without recording them: anyone can publish one, and it has no sender."""
        events: list[Incoming] = []
        for wrap in wraps:
            with suppress(ValueError):
                events += self.translate(wrap)
        return events
