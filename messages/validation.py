"""Validates the arguments of a send and builds its `Draft`, before anything is recorded."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from datetime import UTC, datetime, timedelta
from typing import Any, Literal, NamedTuple, cast, get_args
from unicodedata import normalize

from msgspec.structs import replace
lazy import regex

from ..adapters import Adapter
from ..adapters.markdown import extract_images
from ..domain.clock import ClockAnchor
from ..domain.content import Body, Button, ButtonRows
from ..domain.errors import InvalidConfig, InvalidInput, InvalidMessage
from ..domain.ids import derive_id, generate_id
from ..domain.limits import MAX_NAME_LENGTH, MAX_TEXT_BYTES, MIB
from ..domain.outbound.events import Restored
from ..domain.outbound.intent import Intent
from ..domain.outbound.state import IntentRecorded, Outbound
from ..domain.relation import Broadcast, Followup, Relation, Reply, System
from ..domain.settings import format_suggestion
from ..domain.strings import normalize_strings
from ..domain.target import Target, split_address
from ..replay.hooks import Hooks
from ..replay.tracing import CreationRecorder, get_tracer
from ..store.changeset import Changeset
from ..store.mapper import encode
from ..store.runtime import Runtime
from .attachments import Attachable, File, load_attachment
from .ephemeral import route_ephemeral
from .options import SEND_OPTION_NAMES, Buttons, SendOptions, check_options
lazy from .inbound.invocation import current_invocation

type Durability = Literal["required", "best_effort", "disabled"]
"""Whether a message must be recorded before it is sent, is recorded if possible, or is never recorded."""

WAIT_SECONDS = 60.0
ACTOR_TAG_PREFIX = "by:"
"""Reserved for the tag that names who sent a message through the HTTP API, the console or the command line."""

_UNPRINTABLE = re.compile("[\x00-\x1f\x7f\ud800-\udfff]")
_INVISIBLE = r"[\s\u2800\p{Default_Ignorable_Code_Point}\p{Cf}]"
_HOMOGLYPH_PREFIX = re.compile(
    "[b\u0185\u0432\u044c\u03b2\u0299\u13cf\u15af\u13fc\ua4d0]"
    "[y\u0443\u04af\u03b3\u03c5\u0263\u028f\u1eff\u10e7\u13a9\u13bd\ua4ec]"
    "[:\u02d0\u02f8\u0589\u05c3\u0703\u0704\u0903\u0a83\u16ec\u1803\u1809\u205a\u2236\ua4fd\ua789]"
)
"""The characters of `ACTOR_TAG_PREFIX`, each with the case-folded homoglyphs that NFKC does not map to it."""


class Destination(NamedTuple):
    channel: str
    conversation: str
    target: Target


class Draft(NamedTuple):
    """A validated message that is not recorded yet. Pass it to `enqueue_many`: only its `id` is public."""

    id: str
    intent: Intent
    contents: Mapping[str, bytes]
    """Attachment bytes by digest."""
    anchor: ClockAnchor | None = None
    restored: Restored | None = None
    """Set on a reply that may have been sent before the ledger was restored from a backup."""
    record_creation: CreationRecorder | None = None
    """None unless the process has a tracer provider."""

    @property
    def inbound_id(self) -> str | None:
        """The id of the inbound message that this one replies to."""
        return relation.inbound if isinstance(relation := self.intent.relation, Reply) else None

    def create_event(self, at: float, owner_worker_id: str | None = None) -> IntentRecorded:
        invocation = current_invocation.get()
        turn_id = None if invocation is None or self.inbound_id is not None else invocation.inbound.id
        trace_context = None if self.record_creation is None else self.record_creation(self.intent.channel, self.id)
        return IntentRecorded(at, self.intent, owner_worker_id, self.anchor, turn_id, trace_context)

    def create_changeset(self, at: float, owner_worker_id: str | None = None) -> Changeset[Outbound]:
        changeset = Changeset.create_stream(self.id, self.create_event(at, owner_worker_id), self.contents)
        changeset.parent_stream = self.inbound_id
        return changeset if self.restored is None else changeset.add(self.restored)

    def replace_intent(self, **fields: Any) -> Draft:
        return self._replace(intent=replace(self.intent, **fields))

    def with_actor(self, name: str) -> Draft:
        """Add the reserved tag `by:NAME`. Internal: for an interface that has authenticated the sender itself."""
        tag = check_name("tag", ACTOR_TAG_PREFIX + normalize_strings(name))
        return self.replace_intent(tags=(*self.intent.tags, tag))

    def check_encoding(self) -> Draft:
        """Raise `InvalidMessage` for a wrong type or an unencodable string, as an append would."""
        encode(IntentRecorded(0.0, self.intent))
        return self


class DraftBuilder:
    def __init__(
        self, adapters: Mapping[str, Adapter], runtime: Runtime, hooks: Hooks, channel_errors: Mapping[str, str]
    ) -> None:
        self._channel_errors = channel_errors
        self._adapters = adapters
        self._hooks = hooks
        self._runtime = runtime

    def get_adapter(self, channel: str) -> Adapter:
        try:
            return self._adapters[channel]
        except KeyError:
            if error := self._channel_errors.get(channel):
                raise InvalidMessage(f"the channel {channel!r} is unavailable: {error}") from None
            raise InvalidMessage(f"unknown channel {channel!r}: {format_suggestion(channel, self._adapters)}") from None

    def parse_address(self, address: str) -> Destination:
        channel, target = split_address(check_name("address", address))
        return self.get_destination(channel, self.get_adapter(channel).parse_target(target))

    def get_destination(self, channel: str, target: Target) -> Destination:
        return Destination(channel, self.get_adapter(channel).format_target(target), target)

    def materialize_options(self, options: SendOptions) -> SendOptions:
        """Read the iterators, files and relative `send_at` in `options` once, so that many drafts can share them."""
        fixed: SendOptions = {"tags": _parse_tags(options.get("tags", ()))}
        if isinstance(delay := options.get("send_at"), timedelta):
            fixed["send_at"] = datetime.fromtimestamp(_add_delay(self._runtime.now(), delay), UTC)
        fixed["attachments"] = preload_attachments(options.get("attachments", ()))
        fixed["buttons"] = _parse_buttons(options.get("buttons", ()))
        return fixed

    def build_draft(self, address: str, text: str, options: SendOptions) -> Draft:
        return self.build_draft_for(self.parse_address(address), text, options)

    def build_draft_for(self, destination: Destination, text: str, options: SendOptions) -> Draft:
        channel, conversation, target = destination
        adapter = self.get_adapter(channel)
        if not options.keys() <= SEND_OPTION_NAMES:
            check_options("send", options, SendOptions)
        try:
            options = normalize_strings(options) if options else options
        except RecursionError:
            raise InvalidMessage("an option's value contains itself, or is nested too deeply") from None
        body, contents = _build_body(check_text(text), options, adapter)
        clock, key = self._runtime.read_clock(), options.get("key")
        intent = Intent(
            channel,
            conversation,
            target,
            body,
            _parse_expire_after(options.get("expire_after"), adapter.options.expire_after),
            key if key is None else check_name("key", key),
            _parse_relation(options),
            options.get("origin"),
            _parse_tags(options["tags"]) if "tags" in options else (),
            _parse_send_at(options.get("send_at"), clock.wall),
            options.get("atomicity", "all_or_retry_remaining"),
            required_hooks=self._hooks.names,
        )
        if (user_id := options.get("visible_to")) is not None:
            intent = route_ephemeral(intent, check_name("visible_to", user_id), adapter)
        if key is None:
            id = generate_id(clock.wall, self._runtime.random_bits(52))
        else:
            id = derive_id(channel, intent.conversation, key)
        draft = Draft(id, intent, contents, clock.anchor, None, get_tracer(self._runtime).prepare_creation())
        if body.buttons or body.poll or body.native:
            # `adapter.validate` reads these fields, and assumes that their types are correct.
            draft.check_encoding()
        adapter.validate(intent.body)
        if body.buttons and not adapter.supports_buttons(intent.target):
            raise InvalidMessage(f"the chat {intent.address!r} has no buttons, although other chats of its channel do")
        return draft


def expand_iterators(options: SendOptions) -> SendOptions:
    """Replace each iterator in `options` with a list, so that they can be read more than once."""
    expanded = {name: list(value) if isinstance(value, Iterator) else value for name, value in options.items()}
    return cast(SendOptions, expanded)


def preload_attachments(attachments: Iterable[Attachable]) -> list[Attachable]:
    """Read the files now. The result is a value for the option `attachments` that no longer depends on them."""
    # `load_attachment` returns a loaded attachment unchanged, which the public type does not say.
    return cast(list[Attachable], list(map(load_attachment, _check_list("attachments", attachments))))


def check_choice(name: str, value: str, choices: Collection[str], error_type: type[Exception] = InvalidInput) -> None:
    if value not in choices:
        raise error_type(f"unknown {name} {value!r}: {format_suggestion(str(value), choices)}")


def check_durability(durability: Durability) -> Durability:
    check_choice("durability", durability, get_args(Durability.__value__), InvalidConfig)
    return durability


def check_timeout(timeout: float) -> None:
    if not isinstance(timeout, int | float) or not timeout >= 0:
        raise InvalidInput(f"timeout must be a number of seconds, zero or more, got {timeout!r}")


def check_text(text: object) -> str:
    """Return `text` as an exact `str`."""
    if not isinstance(text, str):
        raise InvalidMessage(f"text must be a string, not {type(text).__name__}")
    measure_text(text := normalize_strings(text))
    return text


def measure_text(text: str, preceding_bytes: int = 0) -> int:
    """Return `preceding_bytes` plus the UTF-8 size of `text`. Raises `InvalidMessage` above the limit."""
    try:
        size = preceding_bytes + (len(text) if text.isascii() else len(text.encode()))
    except UnicodeEncodeError as error:
        raise InvalidMessage(f"text cannot be encoded as UTF-8 at position {error.start}") from None
    if size > MAX_TEXT_BYTES:
        raise InvalidMessage(f"text is {size:,} bytes, over the limit of {MAX_TEXT_BYTES // MIB} MiB")
    return size


def check_name(parameter: str, value: object) -> str:
    if not isinstance(value, str):
        raise InvalidMessage(f"the {parameter} must be a string, not {type(value).__name__}")
    value = normalize_strings(value)
    if not 0 < len(value) <= MAX_NAME_LENGTH:
        raise InvalidMessage(f"the {parameter} must have 1 to {MAX_NAME_LENGTH} characters, got {len(value)}")
    if _UNPRINTABLE.search(value):
        raise InvalidMessage(f"the {parameter} {value!a} contains a control or unencodable character")
    return value


def _check_list[T](parameter: str, items: Iterable[T]) -> list[T]:
    if isinstance(items, str | bytes) or not isinstance(items, Iterable):
        raise InvalidMessage(f"{parameter} must be a list, not {type(items).__name__}")
    return normalize_strings(list(items))


def _build_body(text: str, options: SendOptions, adapter: Adapter) -> tuple[Body, dict[str, bytes]]:
    sources = _check_list("attachments", options["attachments"]) if "attachments" in options else []
    if not isinstance(attach_images := options.get("attach_images", False), bool):
        raise InvalidMessage(f"attach_images must be True or False, not {attach_images!r}")
    attach_images = attach_images and not options.get("plain")
    if attach_images and "![" in text:
        text, urls = extract_images(text)
        sources += [File(url, kind="image") for url in urls]
    files = [load_attachment(source) for source in sources]
    body = Body(
        text,
        options.get("plain", False),
        tuple([attachment for attachment, _ in files]),
        _parse_buttons(options["buttons"]) if "buttons" in options else (),
        options.get("poll"),
        options.get("native"),
        options.get("silent", False),
        options.get("mentions", False),
        options.get("anchored", False),
        attach_images and adapter.has_media_tags(text),
    )
    return body, {attachment.digest: data for attachment, data in files if attachment.digest and data}


def _parse_buttons(buttons: Buttons) -> ButtonRows:
    """A flat list is one row."""
    items: list[object] = _check_list("buttons", buttons)
    is_nested = any(isinstance(item, list | tuple) for item in items)
    rows = [item if isinstance(item, list | tuple) else [item] for item in items] if is_nested else [items]
    return tuple(tuple(map(_parse_button, row)) for row in rows if row)


def _parse_button(value: object) -> Button:
    button = Button(value) if isinstance(value, str) else value
    if not isinstance(button, Button) or not str(button.label).strip():
        raise InvalidMessage(f"a button is a non-empty label, or a Button that has one, got {value!a}")
    return button


def _parse_tags(values: Iterable[str]) -> tuple[str, ...]:
    tags = tuple(dict.fromkeys(check_name("tag", value) for value in _check_list("tags", values)))
    for tag in filter(_has_actor_prefix, tags):
        raise InvalidMessage(f"the tag {tag!a} starts with {ACTOR_TAG_PREFIX!r}, which is reserved for the sender")
    return tags


def _has_actor_prefix(tag: str) -> bool:
    """Ignores case, invisible characters and homoglyphs."""
    if tag.isascii():
        return tag.replace(" ", "").lower().startswith(ACTOR_TAG_PREFIX)
    return _HOMOGLYPH_PREFIX.match(regex.sub(_INVISIBLE, "", normalize("NFKC", tag).casefold())) is not None


def _parse_relation(options: SendOptions) -> Relation | None:
    relation, reply_to = options.get("relation"), options.get("reply_to")
    if not (relation is None or isinstance(relation, Reply | Followup | Broadcast | System)):
        raise InvalidMessage(f"relation must be a Reply, Followup, Broadcast or System, not {type(relation).__name__}")
    if reply_to is None:
        return relation
    if relation is not None:
        raise InvalidMessage("pass reply_to or relation, not both")
    if not isinstance(reply_to, str | int):
        expected = "a platform's message id, such as result.receipt.primary_id"
        raise InvalidMessage(f"reply_to must be {expected}, not {type(reply_to).__name__}")
    return Reply(str(reply_to))


def _parse_expire_after(value: float | timedelta | None, default: float) -> float:
    if value is None:
        return default
    seconds = value.total_seconds() if isinstance(value, timedelta) else value
    if not isinstance(seconds, int | float) or not 0 < seconds < float("inf"):
        raise InvalidMessage(f"expire_after must be a positive number of seconds, or a timedelta, got {value!r}")
    return seconds


def _add_delay(now: float, delay: timedelta) -> float:
    try:
        datetime.fromtimestamp(due_at := now + delay.total_seconds(), UTC)
    except ValueError:
        raise InvalidMessage(f"send_at is outside the range of a datetime, got {delay!r}") from None
    return due_at


def _parse_send_at(value: datetime | timedelta | None, now: float) -> float | None:
    if value is None:
        return None
    if isinstance(value, timedelta):
        return _add_delay(now, value)
    if not isinstance(value, datetime) or value.utcoffset() is None:
        raise InvalidMessage(f"send_at must be a datetime with a time zone, or a timedelta from now, got {value!r}")
    return value.timestamp()
