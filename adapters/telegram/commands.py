"""Registers commands in the bot's default scope."""

import re
from collections.abc import Sequence

from ...domain.content import Command
from ...domain.value import Json
from ..call import refused
from .bot_api import BotApi

_NAME = re.compile(r"[a-z0-9_]{1,32}")
_DESCRIPTION_LIMIT = 256


async def merge_commands(api: BotApi, commands: Sequence[Command]) -> None:
    """Add `commands` to the bot's list. Raise `PlatformError` for invalid names, after registering the others."""
    # `setMyCommands` replaces the whole list, which includes the commands that were set in @BotFather.
    registered = await api.invoke("getMyCommands", {}, list[Json])
    merged = {entry.get("command"): entry for entry in registered}
    invalid_names = [command.name for command in commands if not _NAME.fullmatch(command.name)]
    for command in commands:
        if command.name not in invalid_names:
            description = (command.description.strip() or command.name)[:_DESCRIPTION_LIMIT]
            merged[command.name] = merged.get(command.name, {}) | {"command": command.name, "description": description}
    if list(merged.values()) != registered:
        await api.invoke("setMyCommands", {"commands": list(merged.values())}, bool)
    if invalid_names:
        raise refused("invalid_payload", f"a Telegram command takes 1 to 32 of a-z, 0-9 and _, got {invalid_names}")
