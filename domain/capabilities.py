"""The capabilities of a channel. The engine branches on these, never on a platform's name."""

from typing import Literal

from .value import Value

type TextUnit = Literal["code_points", "utf16", "utf8"]
type Guarantee = Literal["exactly_once", "exactly_once_in_window", "at_most_once"]


class Rate(Value, frozen=True):
    """`count` calls every `seconds`, evenly spaced after the first `burst`."""

    count: float
    seconds: float = 1.0
    burst: int = 1


class Capabilities(Value, frozen=True, kw_only=True):
    """The features and limits of an adapter's platform. The contract tests check those that it declares."""

    text_limit: int
    """The maximum length of one message's text, in `text_unit`."""
    text_unit: TextUnit = "code_points"
    chunking: bool = True
    """Longer text is split into several messages. Without this it is rejected."""

    upload: bool = False
    """An attachment can be sent as bytes."""
    remote_url: bool = False
    """An attachment can be sent by URL."""
    served_media: bool = False
    """Uploads are fetched by the platform from the channel's `public_url`."""
    voice: bool = False
    """Audio can be sent as a voice message."""
    caption_limit: int = 0
    """The maximum length of an attachment's caption, or 0 if captions are not supported."""
    album_limit: int = 0
    """The most attachments that one call posts as an album. Without it, each is a message of its own."""

    reply: bool = False
    """A message can be displayed as a reply to another."""
    topic: bool = False
    native_thread: bool = False
    native_quote: bool = False

    silent: bool = False
    """A message can be delivered without a notification sound."""
    buttons: bool = False
    button_value_bytes: int = 64
    """The maximum size of a button's value. A longer value is replaced by a reference."""
    polls: bool = False
    native_payloads: bool = False
    """The adapter accepts `Body.native`."""
    reactions: bool = False
    """The bot can add and remove its own reactions."""
    reactions_are_messages: bool = False
    """Reactions count against a chat's rate limits."""
    ephemeral: bool = False
    """A message in a group can be shown to one member only."""
    toasts: bool = False
    """A button click can be confirmed with a short notification."""
    commands: bool = False
    """The bot's commands can be registered, so that clients list them."""

    edit: bool = False
    delete: bool = False
    native_stream: bool = False
    """The platform has its own API for streaming text."""
    progress: bool = False
    """The native stream can display a progress line."""

    idempotency_window: float = 0.0
    """Seconds for which the platform deduplicates a unit's idempotency key. Infinite if keys never expire."""
    reconcile: bool = False
    """The adapter implements `reconcile`, which resolves an unknown outcome."""
    proves_absence: bool = True
    """False if `reconcile` can find a message but never returns `not_sent`."""
    probes_ids: bool = False
    """`reconcile` has no history to read, and probes the ids between those in the ledger instead."""
    retry_after: bool = False
    """A rate limit response states its delay."""
    receipt_ids: bool = True
    """A receipt has the platform's message id."""
    delivery_reports: bool = False
    """The platform reports whether a message was delivered or read."""
    origin: Literal["native", "register"] = "register"
    """Whether the origin tag is stored in the platform message, or only in the sender's receipt index."""

    @property
    def guarantee(self) -> Guarantee:
        """The delivery guarantee for an interrupted send, under the default policy `on_unknown="hold"`."""
        if (self.reconcile and self.proves_absence) or self.idempotency_window == float("inf"):
            return "exactly_once"
        return "exactly_once_in_window" if self.idempotency_window else "at_most_once"
