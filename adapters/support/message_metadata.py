"""The marker: hidden message metadata with the key that reconciliation searches for, and the origin tag."""

from collections.abc import Iterator
from contextlib import contextmanager

import msgspec
from msgspec.structs import replace

from ...domain.origin import Origin
from ..call import Call, PlatformError

CLOCK_SKEW_SECONDS = 300.0
"""How far the local clock may be ahead of a platform's. History queries start this much earlier."""


def write_marker(call: Call) -> dict[str, str]:
    """Return the marker for `call`. It has only flat strings, which every platform's metadata accepts."""
    tag = {} if call.origin is None else {"origin": msgspec.json.encode(call.origin).decode()}
    return {"key": call.key, **tag}


def is_marker_of(call: Call, marker: object) -> bool:
    """Return whether `marker`, which can be any JSON value, has the key of `call`."""
    return isinstance(marker, dict) and marker.get("key") == call.key


def read_origin(marker: object) -> Origin | None:
    """Return the origin tag in `marker`, or None. Any user can forge a marker, so pass only a bot's."""
    if not isinstance(marker, dict) or not isinstance(tag := marker.get("origin"), str):
        return None
    try:
        return msgspec.json.decode(tag, type=Origin)
    except msgspec.DecodeError, UnicodeError:
        return None


@contextmanager
def before_posting(call: Call) -> Iterator[None]:
    """Wrap the reads that precede a send, so that their `PlatformError` is raised with `not_posted`."""
    call.mark_not_written()
    try:
        yield
    except PlatformError as error:
        raise PlatformError(replace(error.failure, not_posted=True)) from None
