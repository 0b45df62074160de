"""The `Adapter` base class.

An adapter plans the units of a message, performs one platform call at a time and classifies its failure. The engine
does the ordering, rate limiting, retries and recovery. Each platform call takes a `Call`, which holds the unit and its
target, and reports a failure by raising `PlatformError`.
"""

import hmac
import json
from abc import ABC, abstractmethod
from annotationlib import Format, get_annotations
from collections.abc import Iterable, KeysView, Mapping, Sequence, ValuesView
from functools import cached_property
from hashlib import scrypt
from typing import ClassVar, Self, Unpack

from ..domain.batch import Unit
from ..domain.capabilities import Capabilities, Rate
from ..domain.content import Attachment, Body, Reaction
from ..domain.errors import InvalidConfig, InvalidMessage
from ..domain.options import AdapterOptions, ChannelOptions
from ..domain.outbound.intent import Intent
from ..domain.receipt import Receipt, ReceiptPart, Verdict
from ..domain.settings import parse_settings
from ..domain.target import Target
from ..domain.value import Json
from .call import Call, refused
from .markdown import PLAIN, Dialect
from .native_stream import NativeStream
from .receiver import Receiver
from .support.previews import PreviewRenderer
from .support.redaction import Secrets
from .support.renderer import Renderer

type Posted = ReceiptPart | Sequence[ReceiptPart]
"""The receipt of one call: usually one platform message, sometimes several."""


class Adapter(ABC):
    """One account on one platform. Only `capabilities` and `send` are required. It never retries, sleeps or splits."""

    type: ClassVar[str]
    """The adapter's name in configuration files, and in the `sendledger.adapters` entry-point group."""
    extra_settings: ClassVar[Sequence[str]] = ()
    """Names of the settings that the constructor accepts through `**`, besides the shared options."""
    capabilities: Capabilities
    dialect: Dialect = PLAIN
    rates: Sequence[Rate] = ()
    """The platform's rate limits for the whole account."""
    rates_per_chat: Sequence[Rate] = ()
    """The rate limits for each chat. Override `get_chat_rates` if they depend on the chat."""
    rates_per_method: Mapping[str, Sequence[Rate]] = frozendict()
    """Rates that replace `rates` for one kind of call, such as `edit`, `add_reaction` or `stream.begin`."""
    receiver: Receiver | None = None
    stream: NativeStream | None = None
    spreads = True
    """Whether several workers may send for the account concurrently. False if it allows only one connection."""
    preview_interval = 1.0
    """Seconds between the edits of one live message."""
    min_auth_retry_seconds = 0.0
    """The shortest wait before rejected credentials are tried again, for a platform that bans repeated attempts."""

    _connection: Sequence[object]

    def __new__(cls, *args: object, **settings: object) -> Self:
        _reject_boolean_strings(cls, settings)
        adapter = super().__new__(cls)
        own_settings = [value for name, value in settings.items() if name not in ChannelOptions.__struct_fields__]
        adapter._connection = sorted(value for value in (*args, *own_settings) if isinstance(value, str))
        return adapter

    def __init__(
        self,
        *,
        secrets: Iterable[str | None] = (),
        connection: Sequence[object] | None = None,
        **options: Unpack[AdapterOptions],
    ) -> None:
        """Register `secrets` for redaction and parse `options` as `ChannelOptions`, or raise `InvalidConfig`.

        `connection` lists the credentials and endpoints: the values whose change ends an auth pause. The default is
        every string argument of the constructor that is not a shared option.
        """
        if isinstance(secrets, str):  # Each of its characters would be redacted.
            raise InvalidConfig("secrets must be a list of strings, not a string")
        if connection is not None:
            self._connection = connection
        self.secrets = Secrets(secrets)
        settings = {name: _convert_view(value) for name, value in options.items()}
        self.options = parse_settings(settings, ChannelOptions)

    def compute_fingerprint(self) -> str:
        """Return a digest of `connection`, which is stored with an auth pause.

        It is slow to compute and has only 16 bits, so a brute-force search for a credential is costly and ambiguous.
        """
        connection = json.dumps(self._connection, default=str, sort_keys=True).encode()
        return scrypt(connection, salt=b"sendledger", n=2**14, r=8, p=1, dklen=2).hex()

    def sign(self, text: str) -> str:
        """Return an HMAC of `text` under a key derived from `secrets`, so that every worker computes the same one."""
        return hmac.new(self.secrets.key, text.encode(errors="replace"), "sha256").hexdigest()[:32]

    def parse_target(self, target: str) -> Target:
        """Parse `target`, the part of an address after the colon. Raise `InvalidMessage` if it is malformed."""
        return Target("direct", target)

    def format_target(self, target: Target) -> str:
        """Return the canonical form of `target`, which identifies its conversation. `parse_target` must accept it."""
        return target.id if target.thread is None else f"{target.id}/{target.thread}"

    def get_direct_target(self, user_id: str) -> Target | None:
        """Return the bot's direct chat with the sender `user_id`, or None if the id alone does not address it."""
        return None

    def supports_buttons(self, target: Target) -> bool:
        """Return whether the chat of `target` can show buttons. If not, a question asks for a typed answer."""
        return self.capabilities.buttons

    def supports_reactions(self, target: Target) -> bool:
        """Return whether the bot can react in the chat of `target`. If not, a reaction is suppressed."""
        return self.capabilities.reactions

    def get_chat_rates(self, target: Target) -> Sequence[Rate]:
        """Return the platform's rate limits for the chat of `target`."""
        return self.rates_per_chat

    def validate(self, body: Body) -> None:
        """Raise `InvalidMessage` if the channel can never send `body`. Called before anything is recorded."""
        self._renderer.validate(body)
        cannot_serve = body.attachments and self.capabilities.served_media and not self.options.public_url
        if cannot_serve and any(not attachment.url for attachment in body.attachments):
            raise InvalidMessage("this channel takes media only by URL: attach a URL, or set its public_url")

    def has_media_tags(self, text: str) -> bool:
        """Return whether `text` has tags whose URLs `render` attaches if `Body.attach_media_tags` is set."""
        return False

    def render(self, message_id: str, body: Body) -> list[Unit]:
        """Return the units that send `body`, or none if it has no visible content. Buttons refer to `message_id`."""
        return self._renderer.render(message_id, body)

    def render_edit(self, message_id: str, body: Body, visible: Sequence[ReceiptPart]) -> list[Unit]:
        """Return the edit, send and delete units that turn the `visible` platform messages into `body`."""
        return self._renderer.render_edit(message_id, body, visible)

    def label_repeat(self, unit: Unit) -> list[Unit]:
        """Return the units that replace `unit` to label it as a possible duplicate, or none if it takes no label."""
        return self._renderer.label_repeat(unit)

    def append_interrupted_marker(self, markup: str) -> str:
        """Return the `markup` of a preview, ending with the marker of an interrupted stream."""
        return self.preview_renderer.append_interrupted_marker(markup)

    def render_fallback(self, unit: Unit) -> list[Unit]:
        """Return the units to try once in place of `unit`, which was rejected as `invalid_payload`. May be empty."""
        return self._renderer.render_fallback(unit)

    def split_rejected(self, unit: Unit) -> list[Unit]:
        """Return the parts of a rejected `unit` as separate units, its text first. Empty if it has only one part."""
        return self._renderer.split_rejected(unit)

    def is_album_item(self, attachment: Attachment) -> bool:
        """Return whether `attachment` can be posted in an album. Used only with an `album_limit`."""
        return attachment.kind in ("image", "video")

    @cached_property
    def _renderer(self) -> Renderer:
        return Renderer(self.capabilities, self.dialect, self.is_album_item)

    @cached_property
    def preview_renderer(self) -> PreviewRenderer:
        """Splits the text of a live message into previews, and plans its final edits."""
        return PreviewRenderer(self.capabilities, self.dialect)

    def needs_preparation(self, unit: Unit) -> bool:
        """Return whether `prepare` must run before `unit` is sent."""
        return False

    async def prepare(self, call: Call) -> Json:
        """Run a step that posts nothing, such as an upload. Return JSON to store as `call.unit.prepared`."""
        raise NotImplementedError

    @abstractmethod
    async def send(self, call: Call) -> Posted:
        """Post `call.unit` and return its receipt. Raise `PlatformError`, with `not_posted` only on proof."""

    async def edit(self, call: Call, subject: ReceiptPart) -> None:
        """Replace the content of `subject` with `call.unit`, or raise `PlatformError`. Must be idempotent."""
        raise refused("invalid_payload", f"{self.type} cannot edit messages")

    async def delete(self, call: Call, subject: ReceiptPart) -> None:
        """Delete `subject`, or raise `PlatformError`. A message that is already deleted counts as success."""
        raise refused("invalid_payload", f"{self.type} cannot delete messages")

    async def add_reaction(self, call: Call, subject: ReceiptPart, reaction: Reaction) -> None:
        """Add the bot's `reaction` to `subject`, or raise `PlatformError`. An existing one counts as success."""
        raise refused("invalid_payload", f"{self.type} cannot add reactions")

    async def remove_reaction(self, call: Call, subject: ReceiptPart, reaction: Reaction) -> None:
        """Remove the bot's `reaction` from `subject`, or raise `PlatformError`. An absent one counts as success."""
        raise refused("invalid_payload", f"{self.type} cannot remove reactions")

    async def reconcile(self, call: Call) -> Verdict:
        """Query the platform for `call.unit`, whose outcome is unknown.

        Return `sent` with the receipt, `not_sent` if absence is proven, or `unresolved`. May raise `PlatformError`.
        The first call is made at once, and the engine ignores `not_sent` until the late-arrival window has ended.
        """
        return Verdict("unresolved")

    @property
    def is_probe_authenticated(self) -> bool:
        """Whether a successful `probe` shows that the credentials work. If not, only a send ends an auth pause."""
        return type(self).probe is not Adapter.probe

    async def probe(self) -> None:  # noqa: B027
        """Make a call without side effects. Raise `PlatformError` while the platform is unreachable."""

    async def check(self) -> str:
        """Verify the credentials and scopes, and return a description of the account. Raise `PlatformError`."""
        await self.probe()
        return "nothing to check"

    async def check_reconciliation(self, latest: Receipt | None) -> str | None:
        """Test `reconcile`'s assumptions on the channel's `latest` receipt, and describe the result, or return None."""
        return None

    async def close(self) -> None:  # noqa: B027
        """Close the connections. They open on first use, so the adapter remains usable."""

    async def after_send_success(self, intent: Intent, receipt: Receipt) -> None:  # noqa: B027
        """Called at least once when every unit of `intent` is posted, before `receipt` is committed."""

    async def after_commit(self, intent: Intent, receipt: Receipt) -> None:  # noqa: B027
        """Called at least once after `receipt` is committed and the message of `intent` is `sent`."""


def _convert_view(value: object) -> object:
    """Return a range or a dictionary's view as a tuple. It matches an option's type, but msgspec rejects it."""
    return tuple(value) if isinstance(value, range | KeysView | ValuesView) else value


def _reject_boolean_strings(adapter_class: type[Adapter], settings: Mapping[str, object]) -> None:
    """Raise `InvalidConfig` for a string in a boolean parameter, where even "false" would count as true."""
    for constructor in (vars(base)["__init__"] for base in adapter_class.__mro__ if "__init__" in vars(base)):
        for name, annotation in get_annotations(constructor, format=Format.STRING).items():
            if annotation == "bool" and isinstance(value := settings.get(name), str):
                raise InvalidConfig(f"{name} must be True or False, not {value!r}")
