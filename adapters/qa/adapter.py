"""The QA channel's adapter and its native stream."""

from collections.abc import Mapping
from functools import partial
from typing import Any, Unpack, get_args

import msgspec
from msgspec.structs import replace

from ...domain.batch import Unit
from ...domain.capabilities import Capabilities, Rate
from ...domain.content import Attachment, Reaction
from ...domain.errors import InvalidConfig, InvalidMessage
from ...domain.receipt import ReceiptPart, Verdict
from ...domain.settings import parse_setting, parse_settings
from ...domain.target import Target
from ...domain.value import Json
from ..base import Adapter, Posted
from ..call import Call, refused
from ..markdown import measure_length
from ..native_stream import CancelReason, Frame, NativeStream
from .options import QAOptions
from .platform import ACCOUNT, PostedMessage, QAPlatform
from .receiver import Echo, QAReceiver
from .updates import ReactionChange


class QA(Adapter):
    """An adapter for `platform`, or for a new `QAPlatform(path, latency=latency)`. Raises `InvalidConfig`.

    A keyword argument that names a field of `Capabilities` overrides it; the rest are the shared options. Accounts on
    one platform receive each other's group messages. An `echo` is published as soon as its message is posted, so with
    any `latency` it arrives before the receipt. A `webhook_secret` serves a webhook instead of polling.
    """

    type = "qa"
    extra_settings = Capabilities.__struct_fields__
    capabilities = Capabilities(
        text_limit=4096,
        upload=True,
        remote_url=True,
        voice=True,
        caption_limit=1024,
        album_limit=10,
        reply=True,
        topic=True,
        native_quote=True,
        silent=True,
        buttons=True,
        polls=True,
        native_payloads=True,
        reactions=True,
        ephemeral=True,
        toasts=True,
        commands=True,
        edit=True,
        delete=True,
        reconcile=True,
        retry_after=True,
        origin="native",
    )

    def __init__(
        self,
        path: str | None = None,
        *,
        latency: float = 0.0,
        prepares: bool = False,
        account_rate: float | None = None,
        chat_rate: float | None = None,
        platform: QAPlatform | None = None,
        account: str = ACCOUNT,
        echo: Echo = "off",
        webhook_secret: str | None = None,
        **options: Unpack[QAOptions],
    ) -> None:
        settings: dict[str, Any] = dict(options)
        overrides = {name: settings.pop(name) for name in self.extra_settings if name in settings}
        secrets = parse_setting("secrets", settings.pop("secrets", ()), tuple[str, ...])
        super().__init__(secrets=[webhook_secret, *secrets], **settings)
        if echo not in get_args(Echo.__value__):
            raise InvalidConfig(f"echo must be one of {', '.join(get_args(Echo.__value__))}, not {echo!r}")
        if webhook_secret == "":
            raise InvalidConfig("webhook_secret must not be empty")
        settings_by_name: Mapping[str, object] = msgspec.structs.asdict(self.capabilities) | overrides
        self.capabilities = parse_settings(settings_by_name, Capabilities)
        self.platform, self.account = platform or QAPlatform(path, latency=latency), account
        self.receiver = QAReceiver(self.platform, account, echo, webhook_secret, self.parse_target)
        self.rates = [Rate(account_rate)] if account_rate else []
        self.rates_per_chat = [Rate(chat_rate)] if chat_rate else []
        self._prepares = prepares
        self.stream = QAStream(self) if self.capabilities.native_stream else None

    def parse_target(self, target: str) -> Target:
        """Accept `name` for a direct chat or `#name` for a group, each with an optional `/thread`."""
        chat, slash, thread = target.partition("/")
        if not chat or (slash and not thread):
            raise InvalidMessage(f"{target!r} is not a QA target: write name, #group or #group/thread")
        return Target("thread" if thread else "group" if chat.startswith("#") else "direct", chat, thread or None)

    def get_direct_target(self, user_id: str) -> Target | None:
        return None if user_id.startswith("#") or "/" in user_id else Target("direct", user_id)

    def needs_preparation(self, unit: Unit) -> bool:
        return self._prepares and unit.action == "send"

    async def prepare(self, call: Call) -> Json:
        await self.platform.serve("prepare", self._get_chat(call.target), lambda: None)
        return {"upload_id": len(self.platform.calls)}

    async def send(self, call: Call) -> Posted:
        self._check_length(call.unit)
        first = await self._build_message(call, call.unit.attachment)
        others = [
            replace(await self._build_message(call, attachment), text="", key=f"{call.key}/{index}", buttons=())
            for index, attachment in enumerate(call.unit.album, 1)
        ]
        window = self.capabilities.idempotency_window
        posted = await self.platform.serve(
            "send", first.chat, lambda: [self.platform.post(message, window) for message in (first, *others)]
        )
        return [*map(self._build_receipt, posted)] if others else self._build_receipt(posted[0])

    async def _build_message(self, call: Call, attachment: Attachment | None) -> PostedMessage:
        unit, reply = call.unit, call.reply
        return PostedMessage(
            self._get_chat(call.target),
            unit.text,
            call.key,
            kind=unit.kind,
            thread=call.thread,
            reply_to=call.reply_to,
            quote=reply.quote if reply else None,
            silent=call.intent.body.silent,
            file=(attachment.url or attachment.name) if attachment else None,
            data=await call.read(attachment) if attachment and attachment.digest else None,
            buttons=unit.buttons,
            poll=unit.poll,
            native=unit.native or unit.prepared,
            origin=call.origin if self.capabilities.origin == "native" else None,
            account=self.account,
            visible_to=call.intent.body.visible_to,
            album=call.key if unit.album else None,
        )

    async def edit(self, call: Call, subject: ReceiptPart) -> None:
        self._check_length(call.unit)
        unit = call.unit
        edit = partial(
            self.platform.change, subject.platform_id, text=unit.text, buttons=unit.buttons, native=unit.native
        )
        await self.platform.serve("edit", self._get_chat(call.target), edit)

    async def delete(self, call: Call, subject: ReceiptPart) -> None:
        delete = partial(self.platform.change, subject.platform_id, deleted=True)
        await self.platform.serve("delete", self._get_chat(call.target), delete)

    async def add_reaction(self, call: Call, subject: ReceiptPart, reaction: Reaction) -> None:
        change = ReactionChange(subject.platform_id or "", self.account, reaction.emoji, is_added=True)
        await self.platform.serve(
            "add_reaction", self._get_chat(call.target), partial(self.platform.change_reaction, change)
        )

    async def remove_reaction(self, call: Call, subject: ReceiptPart, reaction: Reaction) -> None:
        change = ReactionChange(subject.platform_id or "", self.account, reaction.emoji, is_added=False)
        await self.platform.serve(
            "remove_reaction", self._get_chat(call.target), partial(self.platform.change_reaction, change)
        )

    async def reconcile(self, call: Call) -> Verdict:
        message = await self.platform.serve(
            "reconcile", self._get_chat(call.target), partial(self.platform.find, call.key)
        )
        if message is None:
            return Verdict("not_sent")
        return Verdict("sent", tuple(map(self._build_receipt, self.platform.list_album(message) or [message])))

    async def probe(self) -> None:
        await self.platform.serve("probe", "", lambda: None)

    def _get_chat(self, target: Target) -> str:
        return target.id

    def _build_receipt(self, message: PostedMessage) -> ReceiptPart:
        return ReceiptPart(message.id if self.capabilities.receipt_ids else None, message.thread, message.reply_to)

    def _check_length(self, unit: Unit) -> None:
        limit = self.capabilities.text_limit if unit.kind == "text" else self.capabilities.caption_limit
        if (length := measure_length(unit.text, self.capabilities.text_unit)) > limit:
            raise refused("invalid_payload", f"the text is too long: its length is {length}, and the limit is {limit}")


class QAStream(NativeStream):
    """A message whose text can only be appended to until it is finalized."""

    append_only = True

    def __init__(self, adapter: QA) -> None:
        self.statuses: list[str] = []
        """Each status line that was shown beside the text."""
        self._adapter = adapter

    async def begin(self, call: Call, frame: Frame) -> ReceiptPart:
        self._show_status(frame)
        posted = await self._adapter.send(call)
        assert isinstance(posted, ReceiptPart)
        return posted

    async def update(self, call: Call, stream: ReceiptPart, frame: Frame) -> None:
        if not call.unit.text.startswith(frame.confirmed_markup):
            raise refused("invalid_payload", "the text of an append-only stream must extend the previous text")
        self._show_status(frame)
        await self._adapter.edit(call, stream)

    async def finalize(self, call: Call, stream: ReceiptPart) -> None:
        await self._adapter.edit(call, stream)

    async def cancel(self, call: Call, stream: ReceiptPart, reason: CancelReason) -> None:
        await (self._adapter.delete if reason == "removed" else self._adapter.edit)(call, stream)

    def _show_status(self, frame: Frame) -> None:
        if frame.progress and frame.progress not in self.statuses[-1:]:
            self.statuses.append(frame.progress)
