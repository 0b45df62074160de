"""Parses durations such as `90d`."""

import re
from datetime import timedelta

from .errors import InvalidConfig

MIN_RETENTION_SECONDS = 3600.0
"""Rejects `6m` where six months were meant."""
_UNIT_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}


def parse_duration(text: str) -> float | None:
    """Return the seconds of a number with the unit `s`, `m`, `h`, `d` or `w`, or None for any other text."""
    match = re.fullmatch(r"(\d{1,9}(?:\.\d+)?)([smhdw])", text)
    return None if match is None else float(match[1]) * _UNIT_SECONDS[match[2]]


def parse_retention(retention: str | timedelta | None) -> float | None:
    """Return the seconds of `retention`. A number is invalid, because `90` could mean days or seconds."""
    if retention is None:
        return None
    seconds = retention.total_seconds() if isinstance(retention, timedelta) else parse_duration(str(retention))
    if seconds is None or seconds < MIN_RETENTION_SECONDS:
        expected = 'a duration of at least an hour, with the unit h, d or w, such as "90d"'
        raise InvalidConfig(f"retention must be {expected}, got {retention!r}")
    return seconds
