"""Converts between an event's JSON object and the array that a segment stores for it. `docs/storage.md` has the format.

The array is `[time, *values, other_fields]`. A `Layout` defines the values of a frequent topic, which need no names.
`other_fields` is an object with the remaining fields, and is omitted if it is empty.
"""

from collections.abc import Callable
from typing import Any

from msgspec import Struct

from ..domain.value import Json

TIME_UNITS_PER_SECOND = float(1 << 22)
"""The resolution of a Unix time as a float, so the difference of two is a whole number of these units."""

type _Values = list[Any]
type _Lines = list[int | str]


class Layout(Struct, frozen=True):
    """Its functions take the event's fields, which they modify, and the text of the stream's latest intent."""

    code: str
    """The abbreviation of the topic."""
    value_count: int = 0
    extract_values: Callable[[Json, str], _Values] | None = None
    restore_values: Callable[[Json, str | None, _Values], None] | None = None


def pack_event(layout: Layout, fields: Json, previous_time: float | None, intent_text: str) -> _Values:
    """Return the array for `fields`, which it modifies. `previous_time` is that of the row's previous event."""
    array = layout.extract_values(fields, intent_text) if layout.extract_values else []
    time = fields.pop("at")
    array.insert(0, 0 if time == previous_time else _pack_time(time, previous_time))
    if fields:
        array.append(fields)
    return array


def _pack_time(time: float, previous_time: float | None) -> float:
    """Return an integer offset from `previous_time` if that is exact, and otherwise `time` as a float."""
    if previous_time is not None:
        offset = (time - previous_time) * TIME_UNITS_PER_SECOND
        if offset.is_integer() and previous_time + offset / TIME_UNITS_PER_SECOND == time:
            return int(offset)
    return float(time)


def unpack_event(layout: Layout, array: _Values, previous_time: float | None, intent_text: str | None) -> Json:
    """The inverse of `pack_event`. A corrupt `array` raises one of `UNPACK_ERRORS`, or gives invalid fields."""
    time, end = array[0], layout.value_count + 1
    if type(time) is int and previous_time is not None:
        time = previous_time + time / TIME_UNITS_PER_SECOND
    fields = {"at": time}
    if len(array) != end:
        [other_fields] = array[end:]
        fields |= other_fields
    if layout.restore_values:
        layout.restore_values(fields, intent_text, array[1:end])
    return fields


UNPACK_ERRORS = (LookupError, TypeError, ValueError, AttributeError, OverflowError)


def _extract_intent(fields: Json, _: str) -> _Values:
    intent = fields["intent"]
    conversation, target, body = intent.pop("conversation"), intent.pop("target"), intent.pop("body")
    if len(target) == 2 and target["id"] == conversation:
        target = target["kind"]
    if len(body) == 1:
        body = body.get("text", body)
    values = [intent.pop("channel"), conversation, target, body, intent.pop("expire_after"), fields.pop("anchor", None)]
    if not intent:
        del fields["intent"]
    return values


def _restore_intent(fields: Json, _: str | None, values: _Values) -> None:
    channel, conversation, target, body, expire_after, anchor = values
    fields["intent"] = {
        "channel": channel,
        "conversation": conversation,
        "target": {"kind": target, "id": conversation} if isinstance(target, str) else target,
        "body": {"text": body} if isinstance(body, str) else body,
        "expire_after": expire_after,
        **fields.get("intent", {}),
    }
    if anchor is not None:
        fields["anchor"] = anchor


def _extract_batch(fields: Json, intent_text: str) -> _Values:
    units = fields.pop("units")
    if len(units) == 1 and units[0] == {"text": intent_text}:
        return [None]
    line_indexes = {line: index for index, line in enumerate(intent_text.split("\n"))}
    packed_units = []
    for unit in units:
        text = _pack_text(unit.pop("text", None), intent_text, line_indexes)
        plain = _pack_text(unit.pop("plain", None), intent_text, line_indexes)
        packed_units.append([text, plain, unit] if unit else [text, plain])
    return [packed_units]


def _restore_batch(fields: Json, intent_text: str | None, values: _Values) -> None:
    if intent_text is None:
        return
    if values[0] is None:
        fields["units"] = [{"text": intent_text}]
        return
    intent_lines, fields["units"] = intent_text.split("\n"), []
    for text, plain, *other_fields in values[0]:
        unit = dict(*other_fields)
        if text is not None:
            unit["text"] = _unpack_text(text, intent_lines)
        if plain is not None:
            unit["plain"] = _unpack_text(plain, intent_lines)
        fields["units"].append(unit)


def _pack_text(text: str | None, intent_text: str, line_indexes: dict[str, int]) -> _Lines | None:
    """Return the lines of `text`, with an index for each that the intent has. An empty list is the intent's text."""
    if text is None:
        return None
    return [] if text == intent_text else [line_indexes.get(line, line) for line in text.split("\n")]


def _unpack_text(lines: _Lines, intent_lines: list[str]) -> str:
    return "\n".join([intent_lines[line] if isinstance(line, int) else line for line in lines] or intent_lines)


def _extract_attempt(fields: Json, _: str) -> _Values:
    timeout = fields["deadline"] - fields["at"]
    if fields["at"] + timeout == fields["deadline"]:
        del fields["deadline"]
    number, unit = fields.pop("number"), fields.pop("unit")
    return [number, unit, timeout, fields.pop("worker"), fields.pop("ticks"), fields.pop("clock")]


def _restore_attempt(fields: Json, _: str | None, values: _Values) -> None:
    fields["number"], fields["unit"], timeout, fields["worker"], fields["ticks"], fields["clock"] = values
    fields.setdefault("deadline", fields["at"] + timeout)


def _extract_parts(fields: Json, _: str) -> _Values:
    return [[part.get("platform_id", part) if len(part) == 1 else part for part in fields.pop("parts")]]


def _restore_parts(fields: Json, _: str | None, values: _Values) -> None:
    fields["parts"] = [{"platform_id": part} if isinstance(part, str) else part for part in values[0]]


LAYOUTS = {
    "outbound.intent_recorded": Layout("i", 6, _extract_intent, _restore_intent),
    "outbound.batch_rendered": Layout("b", 1, _extract_batch, _restore_batch),
    "outbound.attempt_started": Layout("a", 6, _extract_attempt, _restore_attempt),
    "outbound.part_recorded": Layout("p", 1, _extract_parts, _restore_parts),
    "outbound.receipt_committed": Layout("r"),
    "outbound.acked": Layout("k"),
}
"""By topic. They are part of the stored format."""

DEFAULT_LAYOUT = Layout("")
"""For every other topic, which is not abbreviated."""
