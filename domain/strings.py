"""Converts `str` subclasses to `str` where a caller's values enter the engine."""

from typing import Any, cast

from msgspec import Struct
from msgspec.structs import asdict, replace


def normalize_strings[T](value: T) -> T:
    """Returns `value` with each `str` subclass in it, at any depth, replaced by its string value.

    A subclass can override operators: `markupsafe.Markup` escapes the other operand of `+` and `join`.
    """
    return value if type(value) is str else cast(T, _normalize_value(value))


def _normalize_value(value: Any) -> object:
    if isinstance(value, str):
        # `str(value)` would call an overridden `__str__`, which can return the subclass or an enum member's name.
        return str.__str__(value)
    if isinstance(value, dict):
        return {_normalize_value(key): _normalize_value(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_normalize_value, value))
    if isinstance(value, Struct):
        return replace(value, **normalize_strings(asdict(value)))
    return value
