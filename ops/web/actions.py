"""The console's operator commands. Each records an event that names the actor, and redirects.

A form has the version of each message that its page showed. Submitting it again changes nothing, and reports the same
result.
"""

import re
from typing import Literal
from urllib.parse import urlencode

from aiohttp import web
from msgspec import Struct

from ...domain.errors import IllegalMove, InvalidInput
from ...messages.admin.bulk_commands import CANCEL, RETRY, create_resolve_command, create_step_command
from ...messages.admin.step_results import parse_result
from ...messages.admin.timeline import get_listed_status
from .middleware import parse_fields, read_form
from .service import SERVICE
from .templating import SESSION, format_label, redirect

MAX_SELECTION_SIZE = 1000

_COMMANDS = {
    "sent": create_resolve_command(sent=True),
    "resend": create_resolve_command(sent=False),
    "retry": RETRY,
    "dismiss": CANCEL,
    "rerun": create_step_command(completed=False),
}
_SELECTION_ITEM = re.compile(r"([\w-]{1,64}):([0-9]{1,18})", re.ASCII)

routes = web.RouteTableDef()


class _CommandForm(Struct):
    command: Literal["sent", "resend", "retry", "dismiss", "completed", "rerun"]
    version: int
    result: str = ""
    """For `completed`, the step's result as JSON."""


class _SelectionForm(Struct):
    command: Literal["sent", "resend", "retry", "dismiss"]


@routes.post("/messages/{id}")
async def apply_command(request: web.Request) -> web.Response:
    state, form = request.app[SERVICE].state, parse_fields(await read_form(request), _CommandForm)
    id = (await state.find(request.match_info["id"])).id
    command = _COMMANDS.get(form.command) or create_step_command(
        completed=True, result=parse_result("result", form.result)
    )
    if (await state.apply_to_versions(command, {id: form.version}, by=_get_actor(request)))[id] == "stale":
        message = await state.find(id)
        raise IllegalMove(
            f"the message has changed since the page was loaded, and the command was not applied: it is "
            f"{format_label(get_listed_status(message))}, after attempt {message.attempts}"
        )
    return redirect(f"/messages/{id}?done={form.command}")


@routes.post("/attention")
async def apply_command_to_selection(request: web.Request) -> web.Response:
    fields = await read_form(request)
    name, versions = parse_fields(fields, _SelectionForm).command, _parse_selection(fields)
    outcomes = await request.app[SERVICE].state.apply_to_versions(_COMMANDS[name], versions, by=_get_actor(request))
    applied_count = list(outcomes.values()).count("applied")
    return redirect(
        f"/attention?{urlencode({'done': name, 'count': applied_count, 'stale': len(outcomes) - applied_count})}"
    )


@routes.post("/pause")
@routes.post("/resume")
async def apply_channel_command(request: web.Request) -> web.Response:
    service, command, fields = request.app[SERVICE], request.path.removeprefix("/"), await read_form(request)
    channel, actor = fields.get("channel", ""), _get_actor(request)
    if command == "pause":
        await service.state.pause(channel, by=actor, known_channels=service.channel_names)
    elif not await service.state.resume(channel, by=actor):
        await service.state.require_channel(channel, service.channel_names)
    return redirect(f"{'/attention' if fields.get('return_to') == '/attention' else '/'}?done={command}")


def _parse_selection(fields: dict[str, str]) -> dict[str, int]:
    """The value of each checkbox is a list of `ID:VERSION`. Select all lists the rows that the page showed."""
    values = (value for name, value in fields.items() if name.startswith("select-"))
    items = dict.fromkeys(item for value in values for item in value.split())
    if len(items) > MAX_SELECTION_SIZE:
        raise InvalidInput(f"at most {MAX_SELECTION_SIZE} messages can be selected, got {len(items)}")
    versions = {}
    for item in items:
        if (match := _SELECTION_ITEM.fullmatch(item)) is None:
            raise InvalidInput(f"a selected message must be ID:VERSION, got {item[:100]!a}")
        versions[match[1]] = int(match[2])
    return versions


def _get_actor(request: web.Request) -> str:
    return f"{request[SESSION].principal.name} (console)"
