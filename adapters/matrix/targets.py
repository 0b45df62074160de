"""Matrix addresses: a room id, and optionally a thread's root event id."""

import re

from ...domain.errors import InvalidMessage
from ...domain.target import Target

USER_ID = re.compile(r"@[!-9;-~]+?:[\w-]+(?:\.[\w-]+)*(?::\d+)?", re.ASCII)
EVENT_ID = re.compile(r"\$[!-~]{1,254}")

# From room version 12, a room id has no server name.
_ADDRESS = re.compile(rf"(![!-.0-~]{{1,254}})(?:/({EVENT_ID.pattern}))?")


def parse_target(target: str) -> Target:
    if (match := _ADDRESS.fullmatch(target)) is None:
        raise InvalidMessage(f"{target!r} is not a Matrix room id: expected !abc:example.org[/$thread_root]")
    return Target("thread" if match[2] else "group", match[1], thread=match[2])
