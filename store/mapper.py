"""Converts between events and their stored form: a fixed topic, and the fields as JSON.

Stored events are never rewritten. Those of an earlier format are upcast each time they are decoded.
"""

import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

import msgspec
from eventsourcing.domain import DomainEventProtocol
from eventsourcing.persistence import Mapper, MapperDeserialisationError, StoredEvent

from ..domain.errors import InvalidMessage
from ..domain.event import Event
from ..domain.event_registry import EVENT_TYPES
from ..domain.outbound.intent import ANY_HOOK
from ..domain.value import Json


class Recorded(NamedTuple):
    """An event with its stream id and version."""

    originator_id: str
    originator_version: int
    event: Event


class Upcaster(NamedTuple):
    pattern: bytes
    """Occurs in the JSON of every event that needs `convert`, which saves parsing the others twice."""
    convert: Callable[[Json], None]


def _name_required_hooks(event: Json) -> None:
    if event["intent"].pop("hooked", False):
        event["intent"]["required_hooks"] = [ANY_HOOK]


def _add_failure_code(event: Json) -> None:
    """Format 1 identified these failures by their English text."""
    failure = event["failure"]
    if failure["detail"] == "the worker stopped before it recorded the outcome":
        failure["code"] = "worker_crashed"
    elif failure["detail"].startswith("its send context raised"):
        failure["code"] = "context_raised"
    elif match := re.match(r"HTTP (4\d\d) ", failure["detail"]):
        failure.setdefault("http_status", int(match[1]))


_REQUIRED_HOOKS = Upcaster(b'"hooked":', _name_required_hooks)
_FAILURE_CODE = Upcaster(b'"failure":', _add_failure_code)

UPCASTERS = {
    "outbound.intent_recorded": _REQUIRED_HOOKS,
    "outbound.final_recorded": _REQUIRED_HOOKS,
    "outbound.outcome_unknown": _FAILURE_CODE,
    "outbound.failed": _FAILURE_CODE,
}
"""By topic."""


class _Decoders(dict[str, msgspec.json.Decoder[Event]]):
    def __missing__(self, topic: str) -> msgspec.json.Decoder[Event]:
        return self.setdefault(topic, msgspec.json.Decoder(EVENT_TYPES[topic]))


_DECODERS = _Decoders()


def _encode_subclass(value: object) -> str:
    """Encode an instance of a `str` subclass, such as Django's `SafeString`, as its string value."""
    if not isinstance(value, str):
        raise TypeError(f"values of type {type(value).__name__} are not supported")
    return str.__str__(value)


encode_json = msgspec.json.Encoder(enc_hook=_encode_subclass).encode


ENCODE_ERRORS = (msgspec.MsgspecError, TypeError, ValueError, RecursionError)


def convert_encode_error(error: Exception) -> InvalidMessage:
    """`error` is one of `ENCODE_ERRORS`."""
    if isinstance(error, UnicodeEncodeError):
        character = ascii(error.object[error.start : error.end])
        return InvalidMessage(f"a string holds {character}, which cannot be encoded as UTF-8")
    return InvalidMessage(f"cannot be stored: {error}")


def encode(event: Event) -> bytes:
    try:
        return encode_json(event) if event.SKIP_VALIDATION else _encode_and_validate(event)
    except ENCODE_ERRORS as error:
        raise convert_encode_error(error) from None


def _encode_and_validate(event: Event) -> bytes:
    """Encoding checks no types. Decoding does, so the log never stores an event that it cannot return."""
    _DECODERS[event.TOPIC].decode(payload := encode_json(event))
    return payload


def _convert_to_builtin(value: object) -> object:
    """Unlike the JSON encoder, `to_builtins` does not support `Raw`."""
    return msgspec.json.decode(value) if isinstance(value, msgspec.Raw) else _encode_subclass(value)


def to_json_objects(events: Sequence[Event]) -> list[Json]:
    """Return the fields of each event as new dictionaries. Raises one of `ENCODE_ERRORS` for an invalid one."""
    for event in events:
        if not event.SKIP_VALIDATION:
            _encode_and_validate(event)
    objects: list[Json] = msgspec.to_builtins(events, enc_hook=_convert_to_builtin)
    return objects


def decode(topic: str, payload: bytes) -> Event:
    if topic not in EVENT_TYPES:
        raise MapperDeserialisationError(f"unknown event type {topic!r}")
    try:
        if (upcaster := UPCASTERS.get(topic)) and upcaster.pattern in payload:
            upcaster.convert(fields := msgspec.json.decode(payload))
            payload = msgspec.json.encode(fields)
        return _DECODERS[topic].decode(payload)
    except (msgspec.MsgspecError, UnicodeDecodeError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise MapperDeserialisationError(f"bad {topic} event: {error}") from None


class StructMapper(Mapper[str]):
    def __init__(self) -> None:
        """Skip the base class, which requires a transcoder."""

    def to_stored_event(self, domain_event: DomainEventProtocol[str]) -> StoredEvent:
        stream, version, event = cast(Recorded, domain_event)
        return StoredEvent(stream, version, event.TOPIC, encode(event))

    def to_domain_event(self, stored_event: StoredEvent) -> Any:
        event = decode(stored_event.topic, stored_event.state)
        return Recorded(str(stored_event.originator_id), stored_event.originator_version, event)
