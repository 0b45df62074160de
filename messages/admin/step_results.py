"""The result that an operator supplies for a held step."""

import msgspec

from ...domain.errors import InvalidInput


def parse_result(parameter: str, text: str) -> object:
    """Return the JSON value in `text`, or None if it is blank."""
    try:
        return msgspec.json.decode(text) if text.strip() else None
    except ValueError, msgspec.DecodeError, RecursionError:
        raise InvalidInput(f"{parameter} must be JSON, with a string in double quotes, got {text[:200]!a}") from None
