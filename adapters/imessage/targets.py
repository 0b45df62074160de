"""iMessage addresses: a person's handle, or a chat's GUID."""

import re
from typing import Literal

from ...domain.errors import InvalidMessage
from ...domain.target import Target
from ...domain.value import Json

type Service = Literal["imessage", "sms", "auto"]

_HANDLE = r"\+[1-9][0-9]{5,14}|[^\s@;/]+@[^\s@;/]+"


def parse_target(address: str) -> Target:
    """Normalize a direct iMessage chat to its handle. Any other chat keeps its GUID, which includes the service."""
    if handle := re.fullmatch(rf"(?:(?:imessage|any);-;)?({_HANDLE})", address.lower()):
        return Target("direct", handle[1])
    if guid := re.fullmatch(r"[A-Za-z]+;([+-]);\S+", address):
        return Target("group" if guid[1] == "+" else "direct", address)
    raise InvalidMessage(f"{address!r} is not an iMessage chat: write +NUMBER, an email address or a chat's GUID")


def get_direct_target(handle: str) -> Target | None:
    return Target("direct", handle.lower()) if re.fullmatch(_HANDLE, handle) else None


def build_chat_params(target: Target, service: Service) -> Json:
    return {"chat_guid": target.id} if ";" in target.id else {"to": target.id, "service": service}
