"""Teams addresses are conversation ids. A thread's is its channel's id, `;messageid=` and the root message id."""

import re

from ...domain.errors import InvalidMessage
from ...domain.target import Target, TargetKind

_ADDRESS = re.compile(r"((?:a|19):[\w.:@=+-]{1,400})(?:;messageid=(\d{1,20}))?", re.ASCII)
_CHANNELS = ("@thread.tacv2", "@thread.skype")


def parse_target(address: str) -> Target:
    if (match := _ADDRESS.fullmatch(address)) is None:
        expected = "a:1x, 19:x@thread.v2 or 19:x@thread.tacv2;messageid=7"
        raise InvalidMessage(f"{address!r} is not a Teams conversation: expected {expected}")
    id, root = match.groups()
    kind: TargetKind = "direct" if id.startswith("a:") else "channel" if id.endswith(_CHANNELS) else "group"
    return Target("thread" if root else kind, id, thread=root)


def format_conversation_id(target: Target, thread: str | None) -> str:
    return target.id if thread is None else f"{target.id};messageid={thread}"
