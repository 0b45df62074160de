"""Helpers that build inbound events: text commands, remote attachments and batches."""

import re
from collections.abc import Callable, Iterable

from msgspec.structs import replace

from ...domain.content import Attachment, get_attachment_kind
from ...domain.inbound.incoming import Incoming
from ...domain.value import Json
from ..receiver import create_unparsable_event

# Most clients intercept lines that start with a slash, so `!` is accepted too.
_COMMAND = re.compile(r"[!/]([A-Za-z][\w-]*)(?:\s+(.*))?", re.DOTALL)


def parse_command(incoming: Incoming, *mentions: str) -> Incoming:
    """Return `incoming` as a command if its text is `/name arguments`, optionally after one of the bot's `mentions`."""
    text = incoming.body.text
    for mention in mentions:
        text = text.removeprefix(mention).lstrip()
    if incoming.kind != "message" or not (command := _COMMAND.fullmatch(text)):
        return incoming
    return replace(incoming, kind="command", value=command[1].lower(), arguments=(command[2] or "").strip())


def create_remote_attachment(
    name: str, content_type: str | None, size: int | None, reference: Json | None
) -> Attachment:
    """Return an inbound attachment that the platform stores. `Receiver.download` locates it by `reference`."""
    content_type = content_type or "application/octet-stream"
    return Attachment(get_attachment_kind(content_type), name, content_type, size, reference=reference)


def translate_batch(payloads: Iterable[Json], translate: Callable[[Json], Incoming]) -> list[Incoming]:
    """Return a malformed payload as a rejected event, so that the others in its webhook request are not lost."""
    events = []
    for raw in payloads:
        try:
            events.append(translate(raw))
        except ValueError as error:
            events.append(create_unparsable_event(raw, error))
    return events
