"""What an adapter's author supplies: a way to build the adapter, and a view of its platform."""

from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import dataclass
from typing import Any

from ...adapters import Adapter, WebhookRequest
from ...domain.value import Json

type OptionalWebhook = WebhookRequest | None
"""The signed request that reports an event to a webhook, which the suite makes. None where the adapter listens."""


@dataclass(frozen=True, slots=True)
class Seen:
    """One of the bot's messages, as the platform shows it. Set the fields that the platform supports."""

    text: str = ""
    """What a reader sees, once the platform has read the markup. On media it is the caption."""
    id: str | None = None
    file: bytes | str | None = None
    """Its bytes, or the URL that the platform was given."""
    voice: bool = False
    buttons: Sequence[str] = ()
    """Their labels."""
    poll: Sequence[str] = ()
    """The question, then the options."""
    reply_to: str | None = None
    thread: str | None = None
    quote: str | None = None
    silent: bool = False
    pings: bool = False
    """It triggered a mass mention."""
    native: Json | None = None
    """The native fields that the platform received."""
    origin: str | None = None
    """The code in its origin tag."""
    progress: str | None = None
    """The status line beside a stream."""
    album: Sequence[bytes | str] = ()
    """Every file of the album that it is part of, or that it contains."""
    reactions: Sequence[str] = ()
    """The bot's reactions to it, as Unicode emoji."""
    mentioned_ids: Sequence[str] = ()
    """The users whom it notified by a mention."""
    visible_to: str | None = None
    """The id of the only user who sees it."""


class Harness:
    """Gives the suite access to an adapter and its platform. Each test gets a new instance and event loop.

    `sample`, `address`, `adapter` and `shown` are required. A member that a declared capability needs raises
    `AssertionError` unless it is overridden.
    """

    sample: Adapter
    """Configured like `adapter()`, and never connected. Its capabilities select the tests."""
    address: str
    """One chat's address, without the channel's name. The test of `ephemeral` needs a group."""

    def adapter(self, **options: Any) -> Adapter:
        """Return a new adapter for the same account, with the channel `options`."""
        raise self.create_missing_error("adapter")

    async def shown(self) -> Sequence[Seen]:
        """Return the bot's messages in the chat and its threads, oldest first, as read from the platform."""
        raise self.create_missing_error("shown")

    # Optional

    secrets: Sequence[str] = ()
    """Credentials that must not appear in the ledger or the log after any test."""
    patience = 20.0
    """The timeout, in seconds, of each wait for the platform."""
    fuzz_examples = 60
    """The number of generated inputs in each fuzzing test."""
    engine_url = ""
    """Set by the suite. For `served_media`: the URL that replaces the channel's `public_url`."""

    @asynccontextmanager
    async def platform(self) -> AsyncIterator[None]:
        """Entered for each test. It may start a server, set `address` and `sender`, and add to `secrets`."""
        yield

    async def refuse(self) -> None:
        """Make the platform reject the next post with a permission error."""
        raise self.create_missing_error("refuse")

    async def lose_answer(self) -> None:
        """Make the platform accept the next post, and close the connection before it responds."""
        raise self.create_missing_error("lose_answer")

    def unreachable(self) -> AbstractAsyncContextManager[object]:
        """Return a context manager within which the platform accepts no connections."""
        raise self.create_missing_error("unreachable")

    # Needed by one capability each

    native: Json | None = None
    """For `native_payloads`: a payload whose fields must appear in `Seen.native`."""
    crowd_ping: str | None = None
    """For a dialect with a `crowd` pattern: a mass mention, such as `@everyone`. `Seen.pings` reports its effect."""
    mention_address: str | None = None
    """A group that `shown` also reads, where the dialect has `mention_user` but `address` cannot have mentions."""

    async def throttle(self, seconds: int) -> None:
        """For `retry_after`: make the platform reject the next post, and request a delay of `seconds`."""
        raise self.create_missing_error("throttle")

    async def publish(self, name: str, content: bytes) -> str:
        """For `remote_url`: return a URL from which the platform can fetch `content` as the file `name`."""
        raise self.create_missing_error("publish")

    async def open_thread(self) -> str:
        """For `topic`: return the id of a thread in the chat. `native_thread` can use a message's id instead."""
        raise self.create_missing_error("open_thread")

    async def report_delivery(self, message: Seen) -> OptionalWebhook:
        """For `delivery_reports`: make the platform report `message` as delivered. Returns like `say`."""
        raise self.create_missing_error("report_delivery")

    async def list_toasts(self) -> Sequence[str]:
        """For `toasts`: return the texts with which clicks were confirmed, oldest first."""
        raise self.create_missing_error("list_toasts")

    async def list_commands(self) -> Mapping[str, str]:
        """For `commands`: return the description of each registered command, by name."""
        raise self.create_missing_error("list_commands")

    # Receiving. `say` and `sender` are needed where the adapter has a receiver.

    sender: str | None = None
    """The id of the user who writes, and whom the test of a dialect's `mention_user` mentions."""
    sender_name = "Ada"
    """That user's name, for a platform that mentions by name."""
    signs_body = True
    """False where a webhook carries only a fixed token, so that an altered body passes."""

    async def say(self, text: str) -> OptionalWebhook:
        """Make the user write `text` in the chat. Returns the signed webhook request, or None for a listener.

        If the platform keeps no backlog, first wait for the adapter to connect.
        """
        raise self.create_missing_error("say")

    async def press(self, message: Seen, label: str) -> OptionalWebhook:
        """Make the user click the button `label` of `message`. Returns like `say`."""
        raise self.create_missing_error("press")

    async def echo(self, message: Seen) -> OptionalWebhook:
        """Make the platform deliver the bot's own `message` to it, unless it always does. Returns like `say`."""
        return None

    async def redeliver(self) -> None:
        """Make the platform deliver the last event to a listener again. By default `Incoming.raw` is reused."""
        raise self.create_missing_error("redeliver")

    def forge(self, request: WebhookRequest) -> Sequence[WebhookRequest]:
        """Return copies of `request` with its headers and query removed or corrupted.

        Override this if the secret is in the body.
        """
        retained = {name: value for name, value in request.headers.items() if name.lower() == "content-type"}
        headers = {name: _corrupt(value) for name, value in request.headers.items()} | retained
        query = {name: _corrupt(value) for name, value in request.query.items()}
        return [request._replace(headers=retained, query={}), request._replace(headers=headers, query=query)]

    def overrides(self, member: str) -> bool:
        """Return whether the subclass defines `member`."""
        return getattr(type(self), member) is not getattr(Harness, member)

    def create_missing_error(self, member: str) -> AssertionError:
        """Return the error for a `member` that a declared capability needs, and that the subclass lacks."""
        return AssertionError(f"{type(self).__name__} needs `{member}` to test what its adapter declares")


def _corrupt(value: str) -> str:
    """Change one character and keep the length and alphabet. The last characters of base64 may be padding."""
    index = max(0, len(value) - 5)
    return value[:index] + ("2" if value[index : index + 1] == "1" else "1") + value[index + 1 :]
