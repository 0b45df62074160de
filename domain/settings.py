"""Converts a mapping of settings to a struct, with errors that name the invalid setting."""

import re
from collections.abc import Collection, Mapping
from difflib import get_close_matches
from typing import Any

import msgspec
lazy from msgspec import inspect

from .errors import InvalidConfig

_INVALID_CHOICE = re.compile(r"""Invalid enum value ['"](?P<value>.*)['"](?P<key> - at `key`)?""")
_FIELD_NAME = re.compile(r"`\$\.(\w+)[^`]*`\Z")


def format_suggestion(name: str, valid_names: Collection[str]) -> str:
    """Return the hint for an error message about a `name` that is not in `valid_names`."""
    if close_matches := get_close_matches(name, valid_names, n=1):
        return f"did you mean {close_matches[0]!r}?"
    return f"choose from {', '.join(sorted(valid_names))}" if valid_names else "there are none"


def reject_unknown_settings(names: Collection[str], valid_names: Collection[str]) -> None:
    for name in names:
        if name not in valid_names:
            raise InvalidConfig(f"unknown setting {name!r}: {format_suggestion(name, valid_names)}")


def parse_settings[S: msgspec.Struct](settings: Mapping[str, object], into: type[S]) -> S:
    reject_unknown_settings(settings, into.__struct_fields__)
    try:
        # Not strict, because a value from an environment variable is always a string.
        return msgspec.convert(settings, into, strict=False)
    except msgspec.ValidationError as error:
        path = _FIELD_NAME.search(str(error))
        annotations = {field.encode_name: field.type for field in msgspec.structs.fields(into)}
        hint = _format_choice_hint(error, annotations[path[1]]) if path else ""
        raise InvalidConfig(f"bad setting: {str(error).replace('`$.', '`')}{hint}") from None


def parse_setting(name: str, value: object, annotation: Any) -> Any:
    """Convert the `value` of the one setting `name` to the type `annotation`, as `parse_settings` does."""
    try:
        return msgspec.convert(value, annotation, strict=False)
    except msgspec.ValidationError as error:
        raise InvalidConfig(f"bad setting {name!r}: {error}{_format_choice_hint(error, annotation)}") from None


def _format_choice_hint(error: msgspec.ValidationError, annotation: Any) -> str:
    """Return a suggestion if `error` is about a string that is not one of the literals in `annotation`, else ""."""
    match = _INVALID_CHOICE.match(str(error))
    if match and (choices := _collect_choices(inspect.type_info(annotation), is_key=bool(match["key"]))):
        return f": {format_suggestion(match['value'], choices)}"
    return ""


def _collect_choices(type_info: inspect.Type, *, is_key: bool) -> set[str]:
    match type_info:
        case inspect.LiteralType(values) if not is_key:
            return set(map(str, values))
        case inspect.UnionType(members):
            return {choice for member in members for choice in _collect_choices(member, is_key=is_key)}
        case inspect.DictType(key_type, value_type):
            return _collect_choices(key_type if is_key else value_type, is_key=False)
    return set()
