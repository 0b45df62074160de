"""Finds and removes chat ids in JSON whose structure only an adapter knows."""

import json
from collections.abc import Collection

COUNTER_FIELDS = ("update_id", "message_id", "date")
"""Counters and timestamps, which may equal a numeric chat id by coincidence."""


def contains_id(value: object, ids: Collection[str]) -> bool:
    """Return whether one of `ids` is a whole key, string or integer anywhere in `value`."""
    pending = [value]
    while pending:
        match item := pending.pop():
            case dict():
                pending += [*item, *(child for name, child in item.items() if name not in COUNTER_FIELDS)]
            case list() | tuple():
                pending += item
            case str() | int() if str(item) in ids:
                return True
    return False


def is_structured(cursor: str) -> bool:
    """Return whether `cursor` is a JSON object or array. Other cursors are offsets or times, with no chat id."""
    try:
        return isinstance(json.loads(cursor), dict | list)
    except ValueError:
        return False


def remove_ids(cursor: str, ids: Collection[str]) -> str:
    """Return the JSON `cursor` without the keys that are in `ids`, and without the array items that contain one."""

    def remove_from(value: object) -> object:
        if isinstance(value, dict):
            return {name: remove_from(child) for name, child in value.items() if name not in ids}
        return [child for child in value if not contains_id(child, ids)] if isinstance(value, list) else value

    return json.dumps(remove_from(json.loads(cursor)), separators=(",", ":"))
