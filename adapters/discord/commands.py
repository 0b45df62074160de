"""Registers global slash commands one at a time, because a bulk overwrite would delete the owner's other commands."""

from collections.abc import Sequence

from msgspec import Struct

from ...domain.content import Command
from .api import RestApi
from .payloads import Application, Snowflake

_CHAT_INPUT, _STRING = 1, 3
_MAX_DESCRIPTION_LENGTH = 100
_ARGUMENTS_OPTION = {"type": _STRING, "name": "arguments", "description": "The text after the command"}


class _RegisteredCommand(Struct):
    id: Snowflake
    name: str
    description: str = ""
    type: int = _CHAT_INPUT


async def upsert_commands(api: RestApi, commands: Sequence[Command]) -> None:
    """Create the missing `commands`. An existing one keeps its options and permissions, and gets the description."""
    path = f"/applications/{(await api.get('/applications/@me', Application)).id}/commands"
    listed = await api.get(path, list[_RegisteredCommand])
    registered = {command.name: command for command in listed if command.type == _CHAT_INPUT}
    for command in commands:
        description = command.description[:_MAX_DESCRIPTION_LENGTH].strip()
        if (existing := registered.get(command.name)) is None:
            fields = {"name": command.name, "description": description, "options": [_ARGUMENTS_OPTION]}
            await api.request("POST", path, fields)
        elif existing.description != description:
            await api.request("PATCH", f"{path}/{existing.id}", {"description": description})
