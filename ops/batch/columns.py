"""Matches column names, and parses the values of the columns that are send options."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal
from functools import lru_cache
from typing import cast
from unicodedata import normalize

from ...domain.errors import InvalidInput
from ...messages.options import SendOptions

type Fields = Mapping[str, object]
"""A row's values by normalised column name."""

_BOOLEANS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


@dataclass(frozen=True, slots=True)
class JsonNumber:
    """A number as written, so that 12.50 does not become 12.5."""

    literal: str

    def __repr__(self) -> str:
        return self.literal


@lru_cache(1024)
def normalize_name(name: str) -> str:
    """`Send At`, `send-at` and `sendAt` all give the same result as `send_at`."""
    return re.sub(r"[\s_\ufeff\u2010-\u2015-]+", "", normalize("NFC", name).casefold())


def parse_string(name: str, value: object) -> str:
    """Normalises line endings and strips whitespace. A JSON null is empty."""
    if not isinstance(value, str | None):
        raise InvalidInput(f"{name!r} must be a string, not {value!r}")
    return (value or "").replace("\r\n", "\n").strip()


def parse_scalar(name: str, value: object) -> str:
    """Also accepts a JSON number."""
    if not isinstance(value, JsonNumber):
        return parse_string(name, value)
    # Serialisers write 0.00001 as 1e-05. The exponent is bounded, since it determines the result's length.
    return format(Decimal(value.literal), "f") if re.search(r"[eE][+-]?\d\d?$", value.literal) else value.literal


def _parse_boolean(name: str, value: object) -> bool:
    if (result := _BOOLEANS.get(str(value).strip().lower())) is None:
        raise InvalidInput(f"{name!r} must be true or false, not {value!r}")
    return result


def _parse_datetime(name: str, value: object) -> datetime:
    text = parse_scalar(name, value)
    try:
        if (result := datetime.fromisoformat(text)).tzinfo is not None:
            return result
    except ValueError:
        pass
    raise InvalidInput(f"{name!r} must be ISO 8601 with a time zone, as in 2030-01-31T09:00+01:00, not {text!r}")


def _parse_seconds(name: str, value: object) -> float:
    text = parse_scalar(name, value)
    if isinstance(value, str) and re.fullmatch(r"[1-9]\d{0,2}\.\d{3}", text):
        raise InvalidInput(f"{name!r} is ambiguous as {text!r}: write {text.replace('.', '')} or {text}0")
    try:
        return float(text)
    except ValueError:
        raise InvalidInput(f"{name!r} must be a number of seconds, as in 3600, not {text!r}") from None


def _parse_tags(name: str, value: object) -> list[str]:
    items = value if isinstance(value, list) else re.split("[,;\n]", parse_scalar(name, value))
    return [tag for item in items if (tag := parse_scalar(name, item))]


_PARSERS: dict[str, Callable[[str, object], object]] = {
    "key": parse_scalar,
    "send_at": _parse_datetime,
    "expire_after": _parse_seconds,
    "plain": _parse_boolean,
    "silent": _parse_boolean,
    "reply_to": parse_scalar,
    "tags": _parse_tags,
}
SEND_OPTIONS = frozenset(_PARSERS)
"""The options that a row of `send --file` can set."""
BROADCAST_OPTIONS = SEND_OPTIONS - {"key", "reply_to"}

_OTHER_OPTION_NAMES = ("attach", "attachment", "tag", "idempotency_key", "durability", "timeout", "no_wait", "dry_run")
OPTIONS_BY_COLUMN = {normalize_name(name): name for name in (*SendOptions.__annotations__, *_OTHER_OPTION_NAMES)}
"""Every option of a send, in Python, on the command line or in the HTTP API."""


def parse_options(fields: Fields, supported_options: frozenset[str]) -> SendOptions:
    """An empty value sets nothing. A value for an option outside `supported_options` is an error."""
    options = {}
    for column, value in fields.items():
        name = OPTIONS_BY_COLUMN.get(column)
        if name is None or value in (None, []) or (isinstance(value, str) and not value.strip()):
            continue
        if name not in supported_options:
            raise InvalidInput(
                f"the column {name!r} names a send option that this file cannot set: remove or rename it "
                f"(supported: {', '.join(sorted(supported_options))})"
            )
        options[name] = _PARSERS[name](name, value)
    return cast(SendOptions, options)
