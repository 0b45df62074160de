"""The Feishu adapter. The `uuid` field of a message is an idempotency key, valid for one hour."""

import re
from collections.abc import Sequence
from typing import Literal, Unpack, get_args

from msgspec.structs import replace

from ...domain.batch import Unit
from ...domain.capabilities import Capabilities, Rate
from ...domain.content import Body, Reaction
from ...domain.errors import InvalidConfig, InvalidMessage
from ...domain.options import AdapterOptions
from ...domain.receipt import ReceiptPart
from ...domain.target import Target
from ...domain.value import Json
from ..call import Call, refused
from ..http import Upload, base_url
from ..http_adapter import HttpAdapter
from ..markdown import Dialect
from ..support.buttons import validate_buttons
from ..transport.foreign_responses import match_json_fields
from . import comments, reactions
from .api import OpenApi
from .buttons import MAX_VALUE_BYTES, separate_buttons
from .dialect import OPEN_ID, CardDialect, RawDialect, TextDialect
from .receiver import FeishuReceiver
from .requests import build_text, build_unit_card, encode_json, get_text
from .stream import CardStream

type RenderFormat = Literal["card", "text", "raw"]

_ADDRESS = re.compile(r"(o[cun]_[\w-]+)(?:/(om_[\w-]+))?|(doc/[\w-]+/[\w-]+)/([\w-]+)", re.ASCII)
_MESSAGE_TYPES = {"opus": "audio", "mp4": "media", "stream": "file"}
_ERROR_FORMAT = match_json_fields(code=int)


class Feishu(HttpAdapter):
    """One custom app on Feishu or Lark."""

    type = "feishu"
    capabilities = Capabilities(
        text_limit=7000,  # A card request is limited to 30 KB, and a quote takes 4 bytes in nested JSON.
        text_unit="utf8",
        upload=True,
        voice=True,
        reply=True,
        native_thread=True,
        buttons=True,
        button_value_bytes=MAX_VALUE_BYTES,
        reactions=True,
        edit=True,
        delete=True,
        native_stream=True,
        idempotency_window=3600,
        retry_after=True,
    )
    dialect: Dialect = CardDialect()
    rates = (Rate(950, 60.0, burst=30),)
    rates_per_chat = (Rate(4),)
    preview_interval = 0.5

    def __init__(
        self,
        app_id: str,
        app_secret: str,
        verification_token: str | None = None,
        encrypt_key: str | None = None,
        api_url: str = "https://open.feishu.cn/open-apis",
        *,
        render_as: RenderFormat = "card",
        voice_twin: bool = False,
        **options: Unpack[AdapterOptions],
    ) -> None:
        """Configure the app. To receive, set both `verification_token` and `encrypt_key`.

        `render_as` selects the message format. If `voice_twin` is true, the text is also sent with a voice note. Raises
        `InvalidConfig` for an invalid setting.
        """
        if not (app_id and app_secret):
            raise InvalidConfig("app_id and app_secret cannot be empty")
        if render_as not in get_args(RenderFormat.__value__):
            raise InvalidConfig(f"render_as must be card, text or raw, not {render_as!r}")
        # A text message allows only 20 edits, which previews would exhaust.
        options.setdefault("live", "native" if render_as == "card" else "off")
        secrets = [app_secret, verification_token, encrypt_key]
        super().__init__(_ERROR_FORMAT, secrets=secrets, connection=[app_id, app_secret, api_url], **options)
        self._render_as, self._voice_twin = render_as, voice_twin
        self._api = OpenApi(self._http, self.secrets, base_url(api_url), app_id, app_secret)
        if render_as == "card":
            self.stream = CardStream(self._api)
        else:
            self.dialect = RawDialect() if render_as == "raw" else TextDialect()
            self.capabilities = replace(self.capabilities, native_stream=False)
        if verification_token is not None or encrypt_key is not None:
            if not (verification_token and encrypt_key):
                raise InvalidConfig("the webhook needs both verification_token and encrypt_key")
            self.receiver = FeishuReceiver(self._api, verification_token, encrypt_key)

    def parse_target(self, target: str) -> Target:
        if not (match := _ADDRESS.fullmatch(target)):
            raise InvalidMessage(
                f"{target!r} is not a Feishu address: write oc_CHAT[/om_TOPIC], ou_USER or doc/TYPE/TOKEN/COMMENT"
            )
        if match[3]:
            return Target("thread", match[3], match[4])
        return Target("group" if target.startswith("oc_") else "direct", match[1], match[2])

    def get_direct_target(self, user_id: str) -> Target | None:
        return Target("direct", user_id) if OPEN_ID.fullmatch(user_id) else None

    def supports_buttons(self, target: Target) -> bool:
        return not comments.is_document(target)

    def supports_reactions(self, target: Target) -> bool:
        return not comments.is_document(target)

    def validate(self, body: Body) -> None:
        super().validate(body)
        validate_buttons(body.buttons)

    def render(self, message_id: str, body: Body) -> list[Unit]:
        return separate_buttons(self._render_content(message_id, body), is_card_format=self._render_as == "card")

    def render_edit(self, message_id: str, body: Body, visible: Sequence[ReceiptPart]) -> list[Unit]:
        """A card that has only buttons is deleted, and the new buttons are laid out as for a send."""
        units = super().render_edit(message_id, body, visible)
        removals = [Unit("card", action="delete", target_part=part) for part in visible if part.kind == "card"]
        return separate_buttons(units, is_card_format=self._render_as == "card") + removals

    def _render_content(self, message_id: str, body: Body) -> list[Unit]:
        units = super().render(message_id, body)
        voice = next((unit for unit in units if unit.kind == "voice"), None)
        if voice is None or self._voice_twin or body.buttons:  # Buttons are meaningless without their text.
            return units
        # Store the text in the voice unit, for use by its fallback.
        text_units = super().render(message_id, replace(body, attachments=()))
        media_units = super().render(message_id, replace(body, text=""))
        media_units[media_units.index(voice)] = replace(voice, plain="\n".join(map(get_text, text_units)))
        return media_units

    def needs_preparation(self, unit: Unit) -> bool:
        return unit.attachment is not None

    async def prepare(self, call: Call) -> Json:
        file = call.unit.attachment
        assert file is not None
        upload = Upload(file.name, await call.read(file), file.content_type)
        if file.kind == "image":
            image_form = {"image_type": "message", "image": upload}
            key = await self._api.create_resource("im/v1/images", "image_key", form=image_form)
            return {"kind": "image", "content": {"image_key": key}}
        if file.kind == "voice" and not upload.content.startswith(b"OggS"):
            raise refused("invalid_payload", "a voice note must be Opus in an Ogg file")
        is_mp4 = file.kind == "video" and file.content_type == "video/mp4"
        file_type = "opus" if file.kind == "voice" else "mp4" if is_mp4 else "stream"
        form: dict[str, str | Upload] = {"file_type": file_type, "file_name": file.name, "file": upload}
        key = await self._api.create_resource("im/v1/files", "file_key", form=form)
        return {"kind": _MESSAGE_TYPES[file_type], "content": {"file_key": key}}

    async def send(self, call: Call) -> ReceiptPart:
        unit = call.unit
        if comments.is_document(call.target):
            return await comments.post_reply(self._api, call)
        if unit.prepared:
            return await self._api.post_message(call, unit.prepared["kind"], unit.prepared["content"])
        if unit.buttons or (self._render_as == "card" and not unit.fallback):
            return await self._api.post_message(call, "interactive", build_unit_card(call))
        return await self._api.post_message(call, "text", self._build_text(unit))

    async def edit(self, call: Call, subject: ReceiptPart) -> None:
        path = f"im/v1/messages/{subject.platform_id}"
        if comments.is_document(call.target):
            await comments.edit_reply(self._api, call, subject)
        elif subject.raw:
            await CardStream(self._api).finalize(call, subject)
        elif subject.edit_token == "interactive":
            await self._api.request("PATCH", path, call, json={"content": encode_json(build_unit_card(call))})
        else:
            fields = {"msg_type": "text", "content": encode_json(self._build_text(call.unit))}
            await self._api.request("PUT", path, call, json=fields)

    async def delete(self, call: Call, subject: ReceiptPart) -> None:
        if comments.is_document(call.target):
            await comments.delete_reply(self._api, call, subject)
        else:
            await self._api.recall_message(call, subject)

    async def add_reaction(self, call: Call, subject: ReceiptPart, reaction: Reaction) -> None:
        await reactions.add_reaction(self._api, call, subject, reaction.emoji)

    async def remove_reaction(self, call: Call, subject: ReceiptPart, reaction: Reaction) -> None:
        await reactions.remove_reaction(self._api, call, subject, reaction.emoji)

    async def probe(self) -> None:
        await self._api.get_bot_info()

    async def check(self) -> str:
        bot = await self._api.get_bot_info()
        return f"bot {bot.get('app_name')} ({bot.get('open_id')})"

    def _build_text(self, unit: Unit) -> Json:
        """A text message cannot show the markup of a card."""
        return build_text(get_text(unit) if self._render_as == "card" else unit.text)
