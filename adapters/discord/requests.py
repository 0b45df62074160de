"""Validates message bodies, and builds the requests that create and edit messages."""

import re
from hashlib import blake2b
from urllib.parse import quote

import msgspec

from ...domain.content import Body, Button, ButtonRows
from ...domain.errors import InvalidMessage
from ...domain.value import Json
from ..call import Call
from ..http import Upload
from .payloads import EPHEMERAL, is_snowflake

_SUPPRESS_NOTIFICATIONS = 1 << 12
_ACTION_ROW, _BUTTON = 1, 2
_SECONDARY, _LINK = 2, 5
NATIVE_FIELDS = ("components", "embeds")
_MENTION_PATTERNS = {
    "everyone": re.compile(r"@everyone|@here"),
    "roles": re.compile(r"<@&\d+>"),
    "users": re.compile(r"<@!?\d+>"),
}
_CUSTOM_EMOJI = re.compile(r"<a?:(\w+:\d+)>")
_BUTTON_URL = re.compile(r"(?=.{,512}\Z)(https?|discord)://\S+")


def build_content(call: Call) -> Json:
    """Build the fields common to all requests. An edit parses mentions again, so it needs `allowed_mentions` too."""
    unit, body = call.unit, call.intent.body
    allowed_mentions = {"parse": _list_allowed_mentions(call), "replied_user": body.mentions and not call.is_preview}
    fields: Json = {"content": unit.text, "allowed_mentions": allowed_mentions}
    if unit.buttons:
        rows = [list(map(_build_button, row)) for row in unit.buttons if row]
        fields["components"] = [{"type": _ACTION_ROW, "components": row} for row in rows]
    return (unit.native or {}) | fields


def has_notifying_mention(call: Call) -> bool:
    """Return whether `call.unit` would notify someone as a new message."""
    patterns = (_MENTION_PATTERNS[kind] for kind in _list_allowed_mentions(call))
    return not call.intent.body.silent and any(pattern.search(call.unit.text) for pattern in patterns)


def _list_allowed_mentions(call: Call) -> list[str]:
    if call.is_preview:
        return []
    return list(_MENTION_PATTERNS) if call.intent.body.mentions else [] if call.intent.body.plain else ["users"]


def build_create_request(call: Call, *, allows_reference: bool) -> Json:
    # A nonce has at most 25 characters, and its scope is all of a bot's channels.
    nonce = blake2b(call.key.encode(), digest_size=12).hexdigest()
    fields = build_content(call) | _build_flags(call, 0) | {"nonce": nonce, "enforce_nonce": True}
    if allows_reference and is_snowflake(call.reply_to or ""):
        fields["message_reference"] = {"message_id": call.reply_to, "fail_if_not_exists": False}
    return fields


def build_followup_request(call: Call) -> Json:
    return build_content(call) | _build_flags(call, EPHEMERAL if call.intent.body.visible_to else 0)


def build_edit_request(call: Call) -> Json:
    """Discord keeps an omitted field, so everything but the attachments is sent."""
    return {"components": [], "embeds": []} | build_content(call)


async def build_body(call: Call, fields: Json) -> Json:
    """Return the arguments of `RestApi.request` that send `fields` with the unit's attachments."""
    files = call.unit.attachments
    if not files:
        return {"fields": fields}
    uploads = [Upload(file.name or file.kind, await call.read(file), file.content_type) for file in files]
    attachments = [{"id": str(index), "filename": upload.name} for index, upload in enumerate(uploads)]
    payload = msgspec.json.encode(fields | {"attachments": attachments}).decode()
    return {"form": {"payload_json": payload, **{f"files[{index}]": upload for index, upload in enumerate(uploads)}}}


def encode_emoji(emoji: str) -> str:
    """Return the path segment for a Unicode `emoji`, or for a custom one in the form `<:name:id>` or `name:id`."""
    return quote(custom[1] if (custom := _CUSTOM_EMOJI.fullmatch(emoji)) else emoji, safe="")


def _build_flags(call: Call, flags: int) -> Json:
    flags |= _SUPPRESS_NOTIFICATIONS if call.intent.body.silent else 0
    return {"flags": flags} if flags else {}


def _build_button(button: Button) -> Json:
    action = {"style": _LINK, "url": button.url} if button.url else {"style": _SECONDARY, "custom_id": button.value}
    return {"type": _BUTTON, "label": button.label, **action}


def validate_body(body: Body) -> None:
    _validate_buttons(body.buttons)
    native = body.native or {}
    if unknown_fields := sorted(native.keys() - NATIVE_FIELDS):
        raise InvalidMessage(f"a Discord native payload accepts components and embeds, not {', '.join(unknown_fields)}")
    if body.buttons and "components" in native:
        raise InvalidMessage("a Discord message can have buttons or native components, not both")


def _validate_buttons(rows: ButtonRows) -> None:
    if len(rows) > 5 or any(len(row) > 5 for row in rows):
        raise InvalidMessage("Discord accepts at most 5 rows of 5 buttons")
    buttons = [button for row in rows for button in row]
    for button in buttons:
        if not button.label.strip() or len(button.label) > 80:
            raise InvalidMessage(f"a Discord button label must have 1 to 80 characters, got {button.label!r}")
        if button.url and not _BUTTON_URL.fullmatch(button.url):
            raise InvalidMessage(f"the button {button.label!r} needs an https:// URL of at most 512 characters")
    values = [button.value or button.label for button in buttons if not button.url]
    if len(set(values)) < len(values):
        raise InvalidMessage(f"the button values of a Discord message must be unique, got {values}")
