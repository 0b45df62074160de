"""The base of every value, event and aggregate."""

from typing import Any

import msgspec

Json = dict[str, Any]
"""Not a `type` statement, since decoders take it as a class."""


class Value(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """An immutable struct that is stored as JSON.

    A field at its default is omitted, so defaults are part of the stored format. So is each field's name, unless
    `field(name=...)` sets it. Values never form reference cycles, so the garbage collector does not track them.
    """
