"""The `Receiver` base class. A receiver verifies and translates events; the engine stores and dispatches them."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from hashlib import sha256
from hmac import compare_digest
from typing import NamedTuple, Protocol

import msgspec

from ..domain.content import Attachment, Command
from ..domain.inbound.incoming import NO_TARGET, Incoming
from ..domain.target import Target
from ..domain.value import Json
from .call import Claims, refused


class Inbox(Protocol):
    """The engine's interface for `Receiver.listen`."""

    def cursor(self, max_age: float = ...) -> str | None:
        """Return the position before which every event is acked, or None if absent or over `max_age` seconds old.

        Resume from it, and never confirm a later position to the platform.
        """

    async def deliver(self, events: Sequence[Incoming], cursor: str | None = None) -> None:
        """Store `events` durably, and advance towards `cursor` as far as their acks allow. May raise `StoreError`.

        Call it after every successful poll or heartbeat, also without events: it updates the listener's health.
        Several tasks may call it concurrently.
        """

    def report_problem(self, source: str, problem: str | None) -> None:
        """Show `problem` in health while `listen` continues, until it returns or `source` reports None.

        `source` is any key that separates independent problems. `problem` is stored and `erase` does not remove it, so
        it must not contain message text or the id of a chat or user.
        """

    async def wait_for_ack(self, event: Incoming) -> bool:
        """Wait for the ack of a delivered `event`, and return True. Return False after a nack or a timeout."""


class WebhookRequest(NamedTuple):
    """An HTTP request to a channel's webhook. It is untrusted until `Receiver.verify` accepts it."""

    method: str
    headers: Mapping[str, str]
    """The names are in lower case."""
    query: Mapping[str, str]
    body: bytes


class WebhookResponse(NamedTuple):
    """The HTTP response to a `WebhookRequest`."""

    status: int = 200
    body: bytes = b""
    content_type: str = "text/plain"


class Receiver(ABC):
    """The inbound side of an adapter. It gets events in `listen`, or from a webhook through `verify` and `parse`."""

    listens = False
    """Whether the engine runs `listen`. One process at a time does."""
    serves_webhook = False
    """Whether the shared webhook server routes requests to `verify` and `parse`."""
    echoes = False
    """Whether the bot's own messages can arrive unmarked, so that each event must be checked against receipts."""
    typing_duration_seconds = 0.0
    """How long one `typing` call shows the indicator. Zero if the platform has no such call."""
    max_deferral_seconds = 0.0
    """How long after an event `end_deferral` is called at the latest. Zero if `is_deferred` is never true."""
    ack_response = WebhookResponse()
    """The response to a webhook request whose events are acked."""

    @abstractmethod
    async def account(self) -> str:
        """Return the bot's platform id, which scopes cursors and deduplication. Awaited before any `translate`."""

    @abstractmethod
    def translate(self, raw: Json) -> Sequence[Incoming]:
        """Return the events in `raw`, with kind `other` if unsupported. Raise `ValueError` if `raw` is malformed."""

    def translate_or_reject(self, raw: Json) -> Sequence[Incoming]:
        """Like `translate`, but return a malformed `raw` as a rejected event, so that it does not block `listen`."""
        try:
            return self.translate(raw)
        except ValueError as error:
            return [create_unparsable_event(raw, error, self.find_target(raw))]

    def find_target(self, raw: Json) -> Target | None:
        """Return the chat of a `raw` payload that `translate` rejects, or None if it names none. Must not raise."""
        return None

    def may_echo(self, incoming: Incoming) -> bool:
        """Return whether `incoming` may be the bot's own message. Override it to narrow `echoes`."""
        return self.echoes

    async def listen(self, inbox: Inbox) -> None:
        """Deliver events to `inbox` until cancelled. After a `PlatformError`, the engine backs off and calls again."""
        raise NotImplementedError

    async def verify(self, request: WebhookRequest) -> bool:
        """Return whether the platform sent `request`. `parse` is called only if it did."""
        return False

    async def parse(self, request: WebhookRequest) -> Sequence[Incoming] | WebhookResponse:
        """Return the events in `request`, or the response to a handshake. Raise `ValueError` for a malformed body."""
        return self.translate(msgspec.json.decode(request.body))

    def get_ack_response(self, events: Sequence[Incoming]) -> WebhookResponse:
        """Return the response to the request that contained `events`. Override it if `ack_response` depends on them."""
        return self.ack_response

    async def register(self) -> None:  # noqa: B027
        """Register the webhook's URL with the platform, or raise `PlatformError`. Called once the server is up."""

    async def acknowledge(self, event: Incoming) -> None:  # noqa: B027
        """Confirm a recorded button click `event` to the platform, for example to stop its spinner. Best effort."""

    async def show_toast(self, event: Incoming, text: str) -> None:
        """Confirm the click `event` with the notification `text`, in place of `acknowledge`. Requires `toasts`."""
        raise NotImplementedError

    def is_deferred(self, event: Incoming) -> bool:
        """Return whether the platform shows a loading state for the command or click `event` until its first reply."""
        return False

    async def end_deferral(self, event: Incoming, claims: Claims) -> None:
        """Remove that loading state if it remains, or raise `PlatformError`. Called after the turn's replies."""
        raise NotImplementedError

    async def register_commands(self, commands: Sequence[Command]) -> None:
        """Make the platform list `commands`, or raise `PlatformError`. Must be idempotent. Requires `commands`."""
        raise NotImplementedError

    async def typing(self, target: Target) -> None:  # noqa: B027
        """Show the typing indicator in `target`, or raise `PlatformError`."""

    async def download(self, attachment: Attachment) -> bytes:
        """Return the bytes of an inbound `attachment`, or raise `PlatformError`."""
        raise refused("not_found", "this channel cannot download attachments")


class StaticAccountReceiver(Receiver):
    """A receiver whose account is known without a platform call."""

    account_id: str

    async def account(self) -> str:
        return self.account_id


def require_reference(attachment: Attachment) -> Json:
    """Return `attachment.reference`, or raise `PlatformError` if it is None."""
    if attachment.reference is None:
        raise refused("not_found", f"attachment.reference of {attachment.name!r} is None: it is not a received file")
    return attachment.reference


def create_unparsable_event(raw: object, error: ValueError, target: Target | None = None) -> Incoming:
    """Return an event for `target` that is recorded as dropped, with `error` as the reason and without `raw`."""
    return Incoming(hash_payload(raw), target=target or NO_TARGET, rejection_reason=str(error))


def build_unsupported(event_id: str, target: Target | None, raw: Json) -> Incoming:
    """Return an event of kind `other`. Without a `target` it omits `raw`, because `erase` could not find it."""
    return Incoming(event_id, target=target, raw=raw) if target else Incoming(event_id)


def hash_payload(raw: object) -> str:
    """Return an event id that is the same on every redelivery, and contains none of the payload."""
    return sha256(ascii(raw).encode()).hexdigest()


def find_value(raw: object, path: str) -> object:
    """Return the value at the dotted `path`, or None. `raw` can have any shape."""
    for name in path.split("."):
        raw = raw.get(name) if isinstance(raw, dict) else None
    return raw


def find_id(raw: object, *paths: str) -> str | None:
    """Return the first string or integer at one of the dotted `paths`. `raw` can have any shape."""
    for path in paths:
        value = find_value(raw, path)
        if type(value) in (str, int) and (text := str(value)) and text.isprintable():
            return text
    return None


def same_secret(actual: str | None, expected: str) -> bool:
    """Return whether `actual`, which may be any untrusted string or None, equals `expected`, in constant time."""
    return actual is not None and compare_digest(actual.encode(errors="replace"), expected.encode())
