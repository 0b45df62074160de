"""Translates Chat's interaction events, in the classic or the add-on format, into incoming events."""

import msgspec
from msgspec.structs import replace

from ...domain.content import Body
from ...domain.inbound.incoming import Incoming
from ...domain.message import Sender
from ...domain.target import Target
from ...domain.value import Json
from ..receiver import build_unsupported, hash_payload
from ..support.inbound_events import create_remote_attachment, parse_command
from ..support.inbound_text import format_content, format_forwarded, join_lines
from .models import Event, Message, Resource
from .requests import BUTTON_FIELD

_EVENT_TYPES = {"messagePayload": "MESSAGE", "appCommandPayload": "APP_COMMAND", "buttonClickedPayload": "CARD_CLICKED"}
_MENU_COMMAND_TYPES = ("QUICK_COMMAND", "MESSAGE_ACTION")
_DRIVE_URL = "https://drive.google.com/open?id="


def translate(raw: Json, bot_user: str | None) -> Incoming:
    event = msgspec.convert(_convert_add_on_event(msgspec.convert(raw, Json)), Event)
    message, space, command = event.message, event.space, event.app_command_metadata
    if not space.name:
        return Incoming(hash_payload(raw))
    event_id = f"{event.type}:{message.name if message else space.name}:{event.user.name}:{event.event_time}"
    target, thread = _resolve_target(space, message)
    platform_id = message.name if message else None
    incoming = Incoming(
        event_id, "action", target, create_sender(event.user), Body(), platform_id, thread=thread, raw=raw
    )
    if event.type == "CARD_CLICKED" and event.dialog_event_type != "CANCEL_DIALOG":
        return replace(incoming, value=_format_action_value(event))
    if command and command.app_command_type in _MENU_COMMAND_TYPES:
        # The event has no name for the command, and its message is the one that the user selected.
        text = format_forwarded(message.text, message.sender.display_name) if message else ""
        command_id = str(command.app_command_id).removesuffix(".0")
        return replace(incoming, kind="command", value=command_id, body=Body(text, plain=True))
    # The mention that adds the app to a space is part of `ADDED_TO_SPACE`.
    if message is None or event.type not in ("MESSAGE", "APP_COMMAND", "ADDED_TO_SPACE"):
        return build_unsupported(event_id, target, raw)
    return parse_command(translate_message(message, space, bot_user, raw))


def translate_message(message: Message, space: Resource, bot_user: str | None, raw: Json) -> Incoming:
    target, thread = _resolve_target(space, message)
    bot_mentions = [item for item in message.annotations if _is_app(item.user_mention.user, bot_user)]
    # `argumentText` omits mentions of the app, but also the name of a slash command.
    if message.slash_command or message.argument_text is None:
        prefix_length = next((int(mention.length) for mention in bot_mentions if mention.start_index == 0), 0)
        text = message.text[prefix_length:]
    else:
        text = message.argument_text
    quote = message.quoted_message_metadata
    return Incoming(
        message.name,
        "message",
        target,
        create_sender(message.sender),
        _build_body(text.strip() or message.fallback_text, message),
        message.name,
        reply_to=None if quote.quote_type == "FORWARD" else quote.name or None,
        thread=thread,
        timestamp=message.create_time.timestamp() if message.create_time else None,
        mentioned=bool(bot_mentions),
        own=message.sender.name == bot_user,
        raw=raw,
    )


def create_sender(user: Resource) -> Sender:
    return Sender(user.name, user.display_name, is_bot=user.type == "BOT")


def _is_app(user: Resource, bot_user: str | None) -> bool:
    return user.name == bot_user if bot_user else user.type == "BOT"


def _build_body(text: str, message: Message) -> Body:
    files = message.attachment
    if (quote := message.quoted_message_metadata).quote_type == "FORWARD":
        snapshot = quote.quoted_message_snapshot
        text = join_lines(text, format_forwarded(snapshot.text, snapshot.sender))
        files = [*files, *snapshot.attachments]
    text = join_lines(
        text,
        *(uri for annotation in message.annotations if (uri := annotation.rich_link_metadata.uri) not in text),
        *(format_content("GIF", gif.uri) for gif in message.attached_gifs),
    )
    drive_ids = [id for file in files if (id := file.drive_data_ref.get("driveFileId")) and id not in text]
    attachments = tuple(
        create_remote_attachment(file.content_name, file.content_type, None, file.attachment_data_ref) for file in files
    )
    return Body(join_lines(text, *(_DRIVE_URL + id for id in drive_ids)), plain=True, attachments=attachments)


def _format_action_value(event: Event) -> str:
    if (common := event.common) is None:
        return "{}"
    if BUTTON_FIELD in common.parameters:
        return common.parameters[BUTTON_FIELD]
    inputs = {
        name: kinds["stringInputs"].get("value") if "stringInputs" in kinds else next(iter(kinds.values()), None)
        for name, kinds in common.form_inputs.items()
    }
    fields = {**common.parameters, **inputs}
    return common.invoked_function if common.invoked_function and not fields else msgspec.json.encode(fields).decode()


def _convert_add_on_event(raw: Json) -> Json:
    if not isinstance(chat := raw.get("chat"), dict):
        return raw
    name = next((name for name in chat if name.endswith("Payload")), "")
    payload = msgspec.convert(chat.get(name, {}), Json)
    return {**chat, **payload, "type": _EVENT_TYPES.get(name, name), "common": raw.get("commonEventObject")}


def _resolve_target(space: Resource, message: Message | None) -> tuple[Target, str | None]:
    if space.space_type == "DIRECT_MESSAGE" or (space.type == "DM" and not space.space_type):
        return Target("direct", space.name), None
    target = Target("group", space.name, label=space.display_name)
    # A subscription's event has only the name of its space.
    has_threads = space.space_type in ("SPACE", "") and space.space_threading_state != "UNTHREADED_MESSAGES"
    if message is None or not has_threads:
        return target, None
    if message.thread.id and message.thread_reply:
        return replace(target, kind="thread", thread=message.thread.id), None
    return target, message.thread.id
