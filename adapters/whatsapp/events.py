"""Translates webhook notifications into incoming events."""

import re
from contextlib import suppress
from functools import partial
from typing import Literal

import msgspec
from msgspec import Struct, field
from msgspec.structs import replace

from ...domain.content import Body
from ...domain.inbound.incoming import Incoming
from ...domain.message import Sender
from ...domain.outbound.delivery_reports import Report
from ...domain.target import Target
from ...domain.value import Json
from ..receiver import build_unsupported, find_id
from ..support.inbound_events import parse_command, translate_batch
from .api import GraphError
from .content import Content

_DELIVERY_STATUSES: dict[str, Literal["sent", "delivered", "read", "undeliverable"]] = {
    "sent": "sent",
    "delivered": "delivered",
    "read": "read",
    "played": "read",
    "failed": "undeliverable",
}


class _Reaction(Struct):
    message_id: str
    emoji: str = ""


class _Button(Struct):
    payload: str = ""
    text: str = ""


class _Choice(Struct):
    id: str


class _FlowReply(Struct):
    response_json: str
    name: str = "flow"


class _FlowResponse(Struct):
    flow_token: str = ""


class _Interactive(Struct):
    button_reply: _Choice | None = None
    list_reply: _Choice | None = None
    nfm_reply: _FlowReply | None = None


class _Edit(Struct):
    original_message_id: str
    message: Content


class _Message(Content):
    id: str
    timestamp: int
    phone: str = field(name="from", default="")
    from_user_id: str = ""
    group_id: str = ""
    reaction: _Reaction | None = None
    button: _Button | None = None
    interactive: Json = field(default_factory=dict)
    edit: _Edit | None = None


class _Status(Struct):
    id: str
    status: str
    recipient_id: str = ""
    recipient_user_id: str = ""
    recipient_type: str = "individual"
    recipient_participant_id: str = ""
    recipient_participant_user_id: str = ""
    biz_opaque_callback_data: str | None = None
    errors: tuple[GraphError, ...] = ()


class _Profile(Struct, frozen=True):
    name: str | None = None
    username: str | None = None


class _Contact(Struct):
    wa_id: str = ""
    user_id: str = ""
    profile: _Profile = _Profile()


class _Metadata(Struct, frozen=True):
    phone_number_id: str = ""
    display_phone_number: str = ""


class _Value(Struct):
    metadata: _Metadata = _Metadata()
    contacts: tuple[Json, ...] = ()
    messages: tuple[Json, ...] = ()
    statuses: tuple[Json, ...] = ()


class _Change(Struct):
    field: str
    value: Json


class _Entry(Struct):
    changes: tuple[_Change, ...] = ()


class _Notification(Struct):
    entry: tuple[_Entry, ...]


def translate(raw: Json, phone_number_id: str) -> list[Incoming]:
    """Skips the events of the app's other phone numbers, which share its webhook."""
    events: list[Incoming] = []
    for entry in msgspec.convert(raw, _Notification).entry:
        for value in (msgspec.convert(change.value, _Value) for change in entry.changes if change.field == "messages"):
            if value.metadata.phone_number_id == phone_number_id:
                contacts = {id: contact for contact in value.contacts for id in _get_contact_ids(contact)}
                events += translate_batch(value.messages, partial(_translate_message, value=value, contacts=contacts))
                events += translate_batch(value.statuses, partial(_translate_status, value=value))
    return events


def _get_contact_ids(raw: Json) -> set[str]:
    contact = msgspec.convert(raw, _Contact)
    return {contact.wa_id, contact.user_id} - {""}


def _build_notification(value: _Value, **lists: list[Json]) -> Json:
    """Build a notification with one event, so that each stored event does not contain its whole batch."""
    single_event = {"metadata": msgspec.to_builtins(value.metadata), **lists}
    return {"entry": [{"changes": [{"field": "messages", "value": single_event}]}]}


def _translate_status(raw: Json, value: _Value) -> Incoming:
    status = msgspec.convert(raw, _Status)
    chat = status.recipient_id or status.recipient_user_id
    event_id = f"{status.id}/{status.status}/{status.recipient_participant_user_id or status.recipient_participant_id}"
    report = None
    if delivery := _DELIVERY_STATUSES.get(status.status):
        detail = "; ".join(map(str, status.errors)) or None
        report = Report(delivery, status.id, status.biz_opaque_callback_data, detail)
    target = Target("group" if status.recipient_type == "group" else "direct", chat) if chat else None
    incoming = build_unsupported(event_id, target, _build_notification(value, statuses=[raw]))
    return replace(incoming, platform_id=status.id, report=report)


def _translate_message(raw: Json, value: _Value, contacts: dict[str, Json]) -> Incoming:
    message = msgspec.convert(raw, _Message, strict=False)
    # A user with a username can hide their phone number.
    author = message.phone or message.from_user_id
    contact = contacts.get(author) or contacts.get(message.from_user_id) or {}
    notification = _build_notification(value, contacts=[contact], messages=[raw])
    if not author:
        group_id = find_id(raw, "group_id")
        return build_unsupported(message.id, Target("group", group_id) if group_id else None, notification)
    person = msgspec.convert(contact, _Contact)
    own_number = re.sub(r"\D", "", value.metadata.display_phone_number)
    user_id = message.from_user_id or person.user_id
    content = message.edit.message if message.edit else message
    body = content.create_body()
    incoming = Incoming(
        message.id,
        "message" if body.text or body.attachments else "other",
        Target("group", message.group_id) if message.group_id else Target("direct", author),
        Sender(author, person.profile.name, person.profile.username),
        body,
        message.id,
        reply_to=content.context.id,
        timestamp=min(message.timestamp, 1 << 32),
        mentioned=content.context.author == own_number or own_number in re.findall(r"(?<!\w)@\+?(\d+)", body.text),
        own=author == own_number,
        raw=notification,
        sender_aliases=tuple(filter(None, (message.phone, user_id))),
        stable_sender_id=user_id or None,
    )
    if reaction := message.reaction:
        return replace(incoming, kind="reaction", platform_id=reaction.message_id, value=reaction.emoji or None)
    if message.edit and incoming.kind == "message":
        return replace(incoming, kind="edit", platform_id=message.edit.original_message_id)
    if action := _parse_action(message):
        button_value, form = action
        body = Body(form, plain=True)
        return replace(incoming, kind="action", body=body, platform_id=message.context.id, value=button_value)
    return parse_command(incoming, f"@{own_number}")


def _parse_action(message: _Message) -> tuple[str, str] | None:
    """Return the value of an interactive reply, and the JSON of the data that it submits, which may be empty."""
    if message.button:
        return message.button.payload or message.button.text, ""
    interactive = msgspec.convert(message.interactive, _Interactive)
    if choice := interactive.button_reply or interactive.list_reply:
        return choice.id, ""
    if flow := interactive.nfm_reply:
        with suppress(ValueError):
            if flow_token := msgspec.json.decode(flow.response_json, type=_FlowResponse).flow_token:
                return flow_token, flow.response_json
        return flow.name, flow.response_json
    if reply_type := find_id(message.interactive, "type"):
        return reply_type, msgspec.json.encode(message.interactive.get(reply_type, {})).decode()
    return None
