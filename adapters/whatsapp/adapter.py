"""The WhatsApp adapter. An unknown outcome stays unknown until a status webhook confirms the message."""

import re
from collections.abc import Mapping
from typing import Annotated, ClassVar, Unpack

from msgspec import Meta, Struct
from msgspec.structs import replace

from ...domain.batch import Unit
from ...domain.capabilities import Capabilities, Rate
from ...domain.content import Attachment, Body, Reaction
from ...domain.errors import InvalidConfig, InvalidMessage
from ...domain.options import AdapterOptions
from ...domain.receipt import ReceiptPart
from ...domain.target import Target
from ...domain.value import Json
from ..call import Call
from ..http import Upload, base_url
from ..http_adapter import HttpAdapter
from ..markdown import AT_NAME
from ..markdown.zero_width_escape import WordJoinerDialect
from ..support.buttons import validate_buttons
from ..support.renderer import Renderer
from ..support.settings import require_token
from .api import ERROR_FORMAT, PAIR_INTERVAL_SECONDS, GraphApi
from .buttons import MAX_BODY_LENGTH, MAX_VALUE_BYTES, build_interactive, lay_out_buttons
from .media import get_media_format
from .receiver import WhatsAppReceiver

_TARGET = re.compile(r"\+?(?P<phone>[0-9]{5,15})|(?P<user>[A-Z]{2}(?:\.ENT)?\.[A-Za-z0-9]+)|group:(?P<group>[!-~]+)")
_RESERVED_FIELDS = frozenset({"messaging_product", "recipient_type", "to", "recipient", "biz_opaque_callback_data"})
_VOICE_TYPES = ("audio/ogg", "application/octet-stream")  # The type of a URL can be unknown.


class WhatsAppMarkup(WordJoinerDialect):
    styles: ClassVar[Mapping[str, tuple[str, str]]] = {
        "bold": ("*", "*"),
        "italic": ("_", "_"),
        "strike": ("~", "~"),
        "code": ("`", "`"),
        "code_block": ("```", "```"),
    }
    nested_quotes = False
    styled_code = False
    mention = re.compile(AT_NAME)


class _Node(Struct):
    id: str


class _SendResponse(Struct):
    messages: Annotated[list[_Node], Meta(min_length=1)]


class _PhoneNumber(Struct):
    display_phone_number: str
    verified_name: str = ""


class WhatsApp(HttpAdapter):
    """One business phone number."""

    type = "whatsapp"
    capabilities = Capabilities(
        text_limit=4096,
        text_unit="utf16",
        upload=True,
        remote_url=True,
        voice=True,
        caption_limit=1024,
        reply=True,
        buttons=True,
        button_value_bytes=MAX_VALUE_BYTES,
        native_payloads=True,
        reactions=True,
        reactions_are_messages=True,
        delivery_reports=True,
    )
    dialect = WhatsAppMarkup()
    rates = (Rate(70, 1, burst=10),)
    rates_per_chat = (Rate(1, PAIR_INTERVAL_SECONDS, burst=40),)

    def __init__(
        self,
        token: str,
        phone_number_id: str | int,
        api_url: str = "https://graph.facebook.com",
        *,
        app_secret: str | None = None,
        verify_token: str | None = None,
        version: str = "v23.0",
        media_url: str = "https://lookaside.fbsbx.com",
        **options: Unpack[AdapterOptions],
    ) -> None:
        """Configure the access `token` of a phone number. Raises `InvalidConfig` for an invalid argument.

        The webhook requires both `app_secret` and `verify_token`. Without them the channel only sends.
        """
        connection = [token, phone_number_id, api_url]
        super().__init__(ERROR_FORMAT, secrets=[token, app_secret, verify_token], connection=connection, **options)
        self._phone_number_id = str(phone_number_id)
        require_token(token, "token", "expected a WhatsApp access token, without spaces")
        if not re.fullmatch("[0-9]+", self._phone_number_id):
            raise InvalidConfig("phone_number_id must be the numeric id of the phone number, not the number itself")
        if not re.fullmatch(r"v[0-9]+\.[0-9]+", version):
            raise InvalidConfig(f"version must be a Graph API version such as v23.0, got {version!r}")
        self._api = GraphApi(self._http, token, base_url(api_url) / version, base_url(media_url, "media_url"))
        self._captionless = Renderer(replace(self.capabilities, caption_limit=0), self.dialect)
        self._interactive = Renderer(replace(self.capabilities, text_limit=MAX_BODY_LENGTH), self.dialect)
        if app_secret and verify_token:
            self.receiver = WhatsAppReceiver(self._api, self._phone_number_id, app_secret, verify_token)
        elif app_secret is None and verify_token is None:
            self.capabilities = replace(self.capabilities, delivery_reports=False)
        else:
            raise InvalidConfig("WhatsApp's webhook needs both app_secret and verify_token")

    def parse_target(self, target: str) -> Target:
        if not (match := _TARGET.fullmatch(target)):
            raise InvalidMessage(f"{target!r} is not a WhatsApp chat: expected +15551234567, US.1234 or group:ID")
        return Target("group", match["group"]) if match["group"] else Target("direct", match["phone"] or target)

    def format_target(self, target: Target) -> str:
        return f"group:{target.id}" if target.kind == "group" else target.id

    def get_direct_target(self, user_id: str) -> Target | None:
        match = _TARGET.fullmatch(user_id)
        return self.parse_target(user_id) if match and not match["group"] else None

    def supports_buttons(self, target: Target) -> bool:
        return target.kind != "group"

    def validate(self, body: Body) -> None:
        super().validate(body)
        validate_buttons(body.buttons)
        if not body.native:
            return
        if reserved := sorted(_RESERVED_FIELDS & body.native.keys()):
            raise InvalidMessage(f"a native payload cannot set {', '.join(reserved)}: the adapter sets that")
        kind = body.native.get("type")
        if not isinstance(kind, str) or kind not in body.native or body.text.strip() or body.attachments:
            example = '{"type": "template", "template": {...}}'
            raise InvalidMessage(f"a native payload must be a whole message like {example}, without text or files")

    def render(self, message_id: str, body: Body) -> list[Unit]:
        renderer = self._captionless if body.attachments and _is_audio(body.attachments[0]) else self._renderer
        units = renderer.render(message_id, body)
        if units and body.buttons:
            units[-1:] = lay_out_buttons(units[-1], message_id, renderer)
        return units

    def label_repeat(self, unit: Unit) -> list[Unit]:
        if unit.attachment and _is_audio(unit.attachment):
            return self._captionless.label_repeat(unit)
        return self._interactive.label_repeat(unit) if unit.buttons else super().label_repeat(unit)

    def needs_preparation(self, unit: Unit) -> bool:
        return unit.attachment is not None and not unit.attachment.url

    async def prepare(self, call: Call) -> Json:
        file = call.unit.attachment
        assert file is not None
        content = await call.read(file)
        message_type, content_type = get_media_format(file, content)
        upload = Upload(file.name, content, content_type)
        form: dict[str, str | Upload] = {"messaging_product": "whatsapp", "type": content_type, "file": upload}
        media = await self._api.request("POST", f"{self._phone_number_id}/media", _Node, form=form)
        return {"id": media.id, "type": message_type}

    async def send(self, call: Call) -> ReceiptPart:
        fields = {
            **({"context": {"message_id": call.reply_to}} if call.reply_to else {}),
            **_build_content(call.unit),
            "biz_opaque_callback_data": call.key,
        }
        return ReceiptPart(await self._post_message(call, fields), reply_to=call.reply_to)

    async def add_reaction(self, call: Call, subject: ReceiptPart, reaction: Reaction) -> None:
        await self._set_reaction(call, subject, reaction.emoji)

    async def remove_reaction(self, call: Call, subject: ReceiptPart, reaction: Reaction) -> None:
        await self._set_reaction(call, subject, "")

    async def probe(self) -> None:
        await self.check()

    async def check(self) -> str:
        number = await self._api.request("GET", self._phone_number_id, _PhoneNumber)
        return f"{number.verified_name} ({number.display_phone_number})".strip()

    async def _set_reaction(self, call: Call, subject: ReceiptPart, emoji: str) -> None:
        reaction = {"message_id": subject.platform_id, "emoji": emoji}
        await self._post_message(call, {"type": "reaction", "reaction": reaction})

    async def _post_message(self, call: Call, fields: Json) -> str:
        target = call.target
        request = fields | {
            "messaging_product": "whatsapp",
            "recipient_type": "group" if target.kind == "group" else "individual",
            "to" if target.kind == "group" or target.id.isdigit() else "recipient": _format_recipient(target),
        }
        path = f"{self._phone_number_id}/messages"
        return (await self._api.request("POST", path, _SendResponse, call=call, json=request)).messages[0].id


def _format_recipient(target: Target) -> str:
    # Without "+", Meta can prepend the country code of the business number.
    return f"+{target.id}" if target.kind != "group" and target.id.isdigit() else target.id


def _is_audio(file: Attachment) -> bool:
    return get_media_format(file).message_type == "audio"


def _build_content(unit: Unit) -> Json:
    if unit.native:
        return unit.native
    if unit.buttons:
        return {"type": "interactive", "interactive": build_interactive(unit)}
    if (file := unit.attachment) is None:
        return {"type": "text", "text": {"body": unit.text}}
    media_format = get_media_format(file)
    media: Json = dict(unit.prepared or {"link": file.url})
    kind = media.pop("type", media_format.message_type)
    if unit.text:
        media["caption"] = unit.text
    if kind == "document":
        media["filename"] = file.name
    if kind == "audio" and unit.kind == "voice" and media_format.content_type in _VOICE_TYPES:
        media["voice"] = True
    return {"type": kind, kind: media}
