"""Translates slash commands, block actions, shortcuts and modal submissions."""

import re

import msgspec
from msgspec import Struct

from ...domain.content import Body
from ...domain.inbound.incoming import Incoming
from ...domain.message import Sender
from ...domain.value import Json
from ..receiver import find_id
from ..support.inbound_text import format_forwarded, join_lines
from .content import create_attachments, decode_mrkdwn, read_block, read_body
from .payloads import File, Message, UserOrChannel
from .targets import create_target

INTERACTION_TYPES = ("block_actions", "interactive_message", "message_action", "shortcut", "view_submission")

_OWN_ACTION_ID = re.compile(r"\d+\.\d+")


class _Command(Struct):
    command: str
    channel_id: str
    user_id: str
    user_name: str | None = None
    text: str = ""


class _State(Struct, frozen=True):
    values: dict[str, dict[str, Json]] = {}
    """The input elements by block id and action id."""


class _View(Struct):
    callback_id: str = ""
    state: _State = _State()


class _ResponseUrl(Struct):
    channel_id: str


class _Container(Struct, frozen=True):
    is_ephemeral: bool = False


class _Interaction(Struct):
    type: str
    user: UserOrChannel
    callback_id: str = ""
    actions: tuple[Json, ...] = ()
    container: _Container = _Container()
    message: Message | None = None
    view: _View | None = None
    response_urls: tuple[_ResponseUrl, ...] = ()


def translate_command(event_id: str, raw: Json) -> Incoming:
    command = msgspec.convert(raw, _Command)
    arguments = decode_mrkdwn(command.text).strip()
    target, sender = create_target(command.channel_id, None), Sender(command.user_id, username=command.user_name)
    body, name = Body(f"{command.command} {arguments}".strip(), plain=True), command.command.removeprefix("/").lower()
    context = {"user": command.user_id}
    return Incoming(event_id, "command", target, sender, body, value=name, arguments=arguments, context=context)


def translate_interaction(event_id: str, raw: Json) -> Incoming | None:
    """Return an `action`. Outside a chat, as in a modal or the Home tab, its target is the user."""
    payload = msgspec.convert(raw, _Interaction)
    if (content := _read_content(payload)) is None:
        return None
    user, (value, body) = payload.user, content
    # A click on an ephemeral message has no `message`.
    ts = find_id(raw, "message.ts", "container.message_ts", "message_ts")
    thread = find_id(raw, "message.thread_ts", "container.thread_ts", "original_message.thread_ts")
    selected_channel = next((item.channel_id for item in payload.response_urls), None)
    channel = find_id(raw, "channel.id", "container.channel_id") or selected_channel or user.id
    # A message with replies has its own ts as `thread_ts`, although it was not posted in a thread.
    target = create_target(channel, thread if thread != ts else None)
    sender = Sender(user.id, username=user.name or user.username)
    context = {"user": user.id, "team": user.team_id}
    platform_id = None if payload.container.is_ephemeral else ts
    return Incoming(event_id, "action", target, sender, body, platform_id, value=value, context=context)


def _read_content(payload: _Interaction) -> tuple[str, Body] | None:
    """Return the action's value and body, or None for a click on a link button."""
    if payload.type == "view_submission" and payload.view:
        inputs = [item for block in payload.view.state.values.values() for item in block.items()]
        lines = [f"{name}: {value}" for name, element in inputs if (value := _read_value(element))]
        files = msgspec.convert([file for _, element in inputs for file in element.get("files") or ()], list[File])
        return payload.view.callback_id, Body(join_lines(*lines), plain=True, attachments=create_attachments(files))
    if payload.type == "message_action" and payload.message:
        body = read_body(payload.message)
        text = format_forwarded(body.text, payload.message.user and f"<@{payload.message.user}>")
        return payload.callback_id, Body(text, plain=True, attachments=body.attachments)
    if not payload.actions:
        return (payload.callback_id, Body()) if payload.callback_id else None
    action = payload.actions[0]
    value, name = _read_value(action), find_id(action, "action_id", "name") or ""
    if value is None and ("url" in action or _OWN_ACTION_ID.fullmatch(name)):
        return None
    return name if value is None else value, Body()


def _read_value(element: Json) -> str | None:
    """Return the value of any interactive element, with commas between several. None if it has no field for one."""
    if "rich_text_value" in element:
        return read_block(element["rich_text_value"])
    for name, value in element.items():
        if name == "value" or name.startswith("selected_"):
            items = value if isinstance(value, list) else [] if value is None else [value]
            return ",".join(str(item.get("value", "") if isinstance(item, dict) else item) for item in items)
    return None
