"""The Tlon adapter. Each unit stores a unique `sent` timestamp, by which reconciliation finds it in history."""

import re
import time
from contextlib import suppress
from typing import Unpack

from msgspec.structs import replace

from ...domain.batch import Unit
from ...domain.capabilities import Capabilities
from ...domain.content import Body, Reaction
from ...domain.errors import InvalidConfig, InvalidMessage
from ...domain.failure import Failure
from ...domain.options import AdapterOptions
from ...domain.outbound.intent import Intent
from ...domain.receipt import Receipt, ReceiptPart, Verdict
from ...domain.target import Target, TargetKind
from ...domain.value import Json
from ..base import Adapter
from ..call import Call, PlatformError, refused
from ..support.message_metadata import CLOCK_SKEW_SECONDS
from ..transport.sse import EventStream
from . import story
from .api import SUBSCRIBE_CHANNELS, ShipApi, build_post_poke, build_reaction_poke, is_direct, parse_update
from .payloads import NEST, SHIP, Message, encode_time_id, normalize_id
from .receiver import TlonReceiver

MODEL_TAG = "model:"

_ID = r"[0-9][0-9.]{0,60}"
_ADDRESSES = (rf"({SHIP})(?:/({SHIP}/{_ID}))?", rf"({NEST})(?:/({_ID}))?")
_MAX_TRACE_LENGTH = 300


class Tlon(Adapter):
    """One Urbit ship that runs Tlon."""

    type = "tlon"
    capabilities = Capabilities(text_limit=10_000, remote_url=True, native_thread=True, reactions=True, reconcile=True)
    dialect = story.StoryDialect()

    def __init__(
        self,
        ship: str,
        code: str,
        api_url: str,
        *,
        model_signature: str | None = None,
        **options: Unpack[AdapterOptions],
    ) -> None:
        """Use `ship` at `api_url`, with its `+code` as `code`. `model_signature` appends a model name to messages.

        Raises `InvalidConfig` for an invalid setting.
        """
        if not isinstance(ship, str) or not re.fullmatch(SHIP, ship):
            raise InvalidConfig('ship must be the name of the bot\'s ship, such as "~sampel-palnet"')
        if not isinstance(code, str) or not code:
            raise InvalidConfig("code must not be empty: read it with +code in the ship's dojo")
        if not isinstance(model_signature, str | None):
            raise InvalidConfig(f"model_signature must be a model name, got {model_signature!r}")
        # A ship processes one event at a time, and sends every post to the subscription of each concurrent send.
        options.setdefault("concurrency", 8)
        super().__init__(secrets=[code], connection=[ship, code, api_url], **options)
        self._model = model_signature
        self._ship = ShipApi(ship, code, api_url, self.secrets, self.options.timeout)
        self.receiver: TlonReceiver = TlonReceiver(self._ship)

    def parse_target(self, target: str) -> Target:
        for pattern in _ADDRESSES:
            if match := re.fullmatch(pattern, target):
                kind: TargetKind = "direct" if is_direct(target) else "thread" if match[2] else "channel"
                return Target(kind, match[1], match[2] and normalize_id(match[2]))
        raise InvalidMessage(f"{target!r} is not a Tlon chat: write ~ship[/THREAD_ID] or chat/~host/name[/THREAD_ID]")

    def get_direct_target(self, user_id: str) -> Target | None:
        return Target("direct", user_id) if re.fullmatch(SHIP, user_id) else None

    def render(self, message_id: str, body: Body) -> list[Unit]:
        units = super().render(message_id, body)
        if self._model and units:
            last = units[-1]
            plain = last.text if last.plain is None else last.plain
            units[-1] = replace(last, text=last.text + story.SIGNATURE, plain=plain)
        return units

    def needs_preparation(self, unit: Unit) -> bool:
        return True

    async def prepare(self, call: Call) -> Json:
        """Allocate a unique `sent`: the ship silently drops a post whose `sent` equals an earlier one's."""
        # A ship acknowledges a reply to a deleted message, and then drops it.
        if (thread := self._get_thread_id(call)) and not await self._ship.get_thread(call.target.id, thread):
            raise refused("not_found", f"the ship has no message {thread} to reply under")
        tagged_models = (tag.removeprefix(MODEL_TAG) for tag in call.intent.tags if tag.startswith(MODEL_TAG))
        model = next(tagged_models, self._model) if call.origin is None else None
        return {"sent": await call.next_number(int(time.time() * 1000)), "model": model}

    async def send(self, call: Call) -> ReceiptPart:
        call.mark_not_written()
        chat, thread, prepared = call.target.id, self._get_thread_id(call), call.unit.prepared or {}
        content = story.build_story(call.unit.text, call.unit.attachment, prepared["model"])
        essay = {"content": content, "author": self._ship.name, "sent": prepared["sent"], "blob": None}
        poke = build_post_poke(chat, thread, self._get_own_id(call), essay)
        actions = [poke] if is_direct(chat) else [SUBSCRIBE_CHANNELS, poke]
        async with self._ship.open_channel(actions, call) as (_, results):
            return ReceiptPart(await self._wait_for_confirmation(call, results), thread=thread)

    async def add_reaction(self, call: Call, subject: ReceiptPart, reaction: Reaction) -> None:
        await self._set_reaction(call, subject, reaction.emoji)

    async def remove_reaction(self, call: Call, subject: ReceiptPart, reaction: Reaction) -> None:
        await self._set_reaction(call, subject, None)

    async def reconcile(self, call: Call) -> Verdict:
        chat, thread = call.target.id, self._get_thread_id(call)
        if thread or is_direct(chat):
            candidates = await self._ship.get_thread(chat, thread or self._get_own_id(call))
        else:
            since = min(call.first_attempt_at, _get_sent_time(call) / 1000) - CLOCK_SKEW_SECONDS
            candidates = [post async for post in self._ship.iter_history(chat, since) if self._matches_unit(call, post)]
        if post := next((post for post in candidates if self._matches_unit(call, post)), None):
            return Verdict("sent", (ReceiptPart(post.id, thread=thread),))
        # The attempt may still be in transit to the host. The ship deduplicates everything except channel replies.
        if thread and not is_direct(chat) and chat.split("/")[1] != self._ship.name:
            return Verdict("unresolved", detail="the channel's host may still post this reply")
        return Verdict("not_sent")

    async def after_send_success(self, intent: Intent, receipt: Receipt) -> None:
        for part in receipt.parts:
            if thread := part.thread or part.platform_id:
                self.receiver.mark_joined(receipt.target.id, thread)

    async def probe(self) -> None:
        await self._ship.list_direct_chats()

    async def check(self) -> str:
        return f"{self._ship.name}, in {len(await self._ship.list_channels())} chat channels"

    async def close(self) -> None:
        await self._ship.http.close()

    async def _set_reaction(self, call: Call, subject: ReceiptPart, emoji: str | None) -> None:
        chat, id = call.target.id, self._parse_message_id(call, subject.platform_id or "")
        thread = self._parse_message_id(call, subject.thread) if subject.thread else None
        poke = build_reaction_poke(chat, None if thread == id else thread, id, self._ship.name, emoji)
        async with self._ship.open_channel([poke], call) as (_, results):
            while (await self._read_result(results)).get("response") != "poke":
                pass

    async def _read_result(self, results: EventStream) -> Json:
        """Return the next frame, or raise `PlatformError` if it reports a failure."""
        match frame := (await results.read_event()).data:
            case {"response": "poke", "err": trace}:
                detail = self.secrets.redact(f"the ship rejected the poke: {trace}")
                raise refused("invalid_payload", detail[:_MAX_TRACE_LENGTH])
            case {"response": "quit"} | {"response": "subscribe", "err": _}:
                raise PlatformError(Failure("transient", "the ship ended or rejected the channels subscription"))
        return frame or {}

    async def _wait_for_confirmation(self, call: Call, results: EventStream) -> str:
        """Return the post's id. In a channel, `ok` means only queued, so wait for the host's echo, which has the id."""
        while True:
            frame = await self._read_result(results)
            if frame.get("response") == "poke" and is_direct(call.target.id):
                return self._get_own_id(call)
            with suppress(ValueError):
                for message in parse_update(frame):
                    if self._matches_unit(call, message):
                        return message.id

    def _get_thread_id(self, call: Call) -> str | None:
        return self._parse_message_id(call, call.thread) if call.thread else None

    def _parse_message_id(self, call: Call, id: str) -> str:
        try:
            return str(self.parse_target(f"{call.target.id}/{id}").thread)
        except InvalidMessage:
            raise refused("not_found", f"{id!r} is not the id of a message in this chat") from None

    def _get_own_id(self, call: Call) -> str:
        return f"{self._ship.name}/{encode_time_id(_get_sent_time(call))}"

    def _matches_unit(self, call: Call, message: Message) -> bool:
        expected = call.target.id, self._ship.name, _get_sent_time(call)
        return (message.chat, message.essay.ship, message.essay.sent) == expected


def _get_sent_time(call: Call) -> int:
    return int((call.unit.prepared or {})["sent"])
