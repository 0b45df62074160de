"""A request middleware that sends a bot's new messages through the ledger."""

import json
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, cast, get_origin

from aiogram import Bot
from aiogram.client.session.middlewares.base import NextRequestMiddlewareType
from aiogram.exceptions import TelegramBadRequest, TelegramNetworkError
from aiogram.methods import TelegramMethod
from aiogram.types import InputFile
from msgspec.structs import replace

from ...adapters.telegram.targets import format_chat, format_thread
from ...domain.errors import InvalidMessage, KeyReused, NotRunning
from ...domain.outbound.result import SendResult
from ...domain.receipt import Receipt
from ...domain.relation import Reply
from ..attachments import File
from ..client import Messages
from ..inbound.message import InboundMessage
from ..options import PostOptions, SendOptions
from .channel import API_CALL_KEY, format_upload_name

_CONTENT_TYPES = (
    *("Animation", "Audio", "Checklist", "Contact", "Dice", "Document", "Game", "Invoice", "LivePhoto", "Location"),
    *("MediaGroup", "Message", "PaidMedia", "Photo", "Poll", "RichMessage", "Sticker", "Venue", "Video", "VideoNote"),
    *("Voice", "Widget", "SharedWidget"),
)
DURABLE_METHODS = {"copyMessage", "copyMessages", "forwardMessage", "forwardMessages"}
DURABLE_METHODS |= {f"send{name}" for name in _CONTENT_TYPES}

_REVISION_PREFIXES = ("edit", "delete")
_ALREADY_APPLIED_ERRORS = ("is not modified", "message to delete not found")
_EDIT_NOT_FOUND_ERROR = "message to edit not found"
_QUERY_EXPIRED_ERROR = "query is too old"


class OutcomeUnknown(TelegramNetworkError):
    """The send has an unknown outcome and awaits an operator, so a rerun would raise this again."""


@dataclass
class _HandlerState:
    inbound: InboundMessage | None
    """None once the handler has ended, for the tasks that it left running."""
    send_counts: Counter[tuple[str, str]] = field(default_factory=Counter)
    posted_ids: set[str] = field(default_factory=set)
    revision_count: int = 0
    rejection_tags: list[str] = field(default_factory=list)
    """Tags for the next send, which tell a rerun that Telegram also rejected these edits in the first run."""


class DurableSendMiddleware:
    def __init__(self, messages: Messages, channel: str, bot: Bot) -> None:
        self._messages = messages
        self._channel = channel
        self._bot = bot
        self._timeout = messages.channels[channel].options.expire_after
        self._handler_state: ContextVar[_HandlerState] = ContextVar("handler_state")

    @contextmanager
    def bind_inbound(self, inbound: InboundMessage) -> Iterator[None]:
        self._handler_state.set(state := _HandlerState(inbound))
        try:
            yield
        finally:
            state.inbound = None

    async def __call__(
        self, make_request: NextRequestMiddlewareType[Any], bot: Bot, method: TelegramMethod[Any]
    ) -> Any:
        state = self._handler_state.get(_HandlerState(None))
        # A payment provider's token is a credential, so an invoice that has one is not recorded.
        has_credential = bool(getattr(method, "provider_token", None))
        if bot.id == self._bot.id and method.__api_method__ in DURABLE_METHODS and not has_credential:
            # Startup and shutdown hooks run without the engine.
            with suppress(NotRunning):
                return _decode_result(bot, method, await self._send(bot, method, state))
        if (inbound := state.inbound) is None:
            return await make_request(bot, method)
        state.revision_count += method.__api_method__.startswith(_REVISION_PREFIXES)
        tag = f"refused:{inbound.id}:{state.revision_count}"
        try:
            return await make_request(bot, method)
        except TelegramBadRequest as error:
            # A callback query can expire in the queue or during a restart, and its handler should still finish.
            if _QUERY_EXPIRED_ERROR in error.message:
                return True
            # A missing message counts as deleted by the first run only if this handler posted it.
            is_own_message = str(getattr(method, "message_id", "")) in state.posted_ids
            is_already_deleted = is_own_message and _EDIT_NOT_FOUND_ERROR in error.message
            if not (is_already_deleted or any(phrase in error.message for phrase in _ALREADY_APPLIED_ERRORS)):
                raise
            # A rerun must succeed where the first run applied the change, and raise where the first run raised.
            if inbound.attempt > 1 and not await self._messages.state.list(tag=tag):
                return _synthesize_revision_result(bot, method)
            state.rejection_tags.append(tag)
            raise

    async def _send(self, bot: Bot, method: Any, state: _HandlerState) -> SendResult:
        chat = format_chat(method.chat_id, getattr(method, "business_connection_id", None))
        topic = format_thread(
            getattr(method, "message_thread_id", None), getattr(method, "direct_messages_topic_id", None)
        )
        address = f"{self._channel}:{chat}{f'/{topic}' if topic else ''}"
        # Counted before any await, so that a rerun's concurrent sends get the same keys.
        state.send_counts[kind := (address, method.__api_method__)] += 1
        name, inbound = f"{method.__api_method__}:{state.send_counts[kind]}", state.inbound
        tags, state.rejection_tags = state.rejection_tags, []
        text, options = await _serialize_call(bot, method)
        options["tags"] = tags
        try:
            if inbound is not None and inbound.address == address:
                result = await inbound.reply(text, name=name, timeout=self._timeout, **options)
            else:
                send_options = cast(SendOptions, options)
                if inbound is not None:
                    send_options |= {"key": f"{inbound.id}:elsewhere:{name}", "relation": Reply(inbound=inbound.id)}
                result = await self._send_once(address, text, send_options)
        except InvalidMessage as error:
            raise TelegramBadRequest(method, f"Bad Request: {error}") from None
        state.posted_ids.update(result.receipt.platform_ids if result.receipt else ())
        if result.superseded and inbound is not None:
            inbound.logger.warning("%s: this run's %s differs from the first run's, which is kept", inbound.id, name)
        return result

    async def _send_once(self, address: str, text: str, options: SendOptions) -> SendResult:
        try:
            return await self._messages.send(address, text, timeout=self._timeout, **options)
        except KeyReused as error:
            return replace(await self._messages.wait(error.id, timeout=self._timeout), superseded=True)


async def _serialize_call(bot: Bot, method: TelegramMethod[Any]) -> tuple[str, PostOptions]:
    """Apply the bot's defaults, and replace aiogram's random upload names so that every run has the same content."""
    files: dict[str, InputFile] = {}
    encoded = bot.session.prepare_value(method.model_dump(warnings=False), bot, files)
    attachments = []
    for index, (name, file) in enumerate(files.items()):
        encoded = encoded.replace(name, format_upload_name(index))
        attachments.append(File(b"".join([chunk async for chunk in file.read(bot)]), file.filename))
    fields = json.loads(encoded)
    native = {API_CALL_KEY: [method.__api_method__, fields]}
    album = fields["media"] if isinstance(fields.get("media"), list) else []
    captions = "\n".join(item["caption"] for item in (fields, *album) if item.get("caption"))
    return fields.get("text") or captions, {"plain": True, "attachments": attachments, "native": native}


def _decode_result(bot: Bot, method: TelegramMethod[Any], result: SendResult) -> Any:
    """Return or raise what aiogram would have for `result`, using its own response decoder."""
    failure = result.failure
    if result.status == "sent" and result.receipt is not None:
        posted = _get_api_results(result.receipt)
        returns_list = get_origin(method.__returning__) is list
        status, response = 200, {"ok": True, "result": posted if returns_list else posted[0]}
    elif result.status == "failed" and failure and failure.http_status and 400 <= failure.http_status < 500:
        status = failure.http_status
        response = {"ok": False, "description": failure.detail.removeprefix(f"HTTP {status} ")}
    elif result.status == "unknown":
        raise OutcomeUnknown(method, f"message {result.id} may have been posted: resolve it with `sendledger resolve`")
    else:
        raise TelegramNetworkError(method, f"message {result.id} is {result.status} in the ledger: {result.failure}")
    return bot.session.check_response(bot, method, status, json.dumps(response)).result


def _get_api_results(receipt: Receipt) -> list[Any]:
    if results := [part.raw["result"] for part in receipt.parts if part.raw and "result" in part.raw]:
        return results
    # An operator resolved the message as sent, so there is no response from Telegram.
    return [_build_minimal_message(receipt.target.id, receipt.primary_id, receipt.sent_at)]


def _synthesize_revision_result(bot: Bot, method: Any) -> Any:
    """An edit returns its message, unless that is an inline one."""
    if not method.__api_method__.startswith("edit") or not getattr(method, "message_id", None):
        return True
    text_fields = {name: getattr(method, name, None) for name in ("text", "caption")}
    edited = _build_minimal_message(str(method.chat_id), method.message_id, time.time()) | text_fields
    return bot.session.check_response(bot, method, 200, json.dumps({"ok": True, "result": edited})).result


def _build_minimal_message(chat_id: str, message_id: str | int | None, at: float) -> dict[str, Any]:
    chat = int(chat_id.partition("@")[0] or 0)
    chat_fields = {"id": chat, "type": "private" if chat > 0 else "supergroup"}
    return {"message_id": int(message_id or 0), "date": int(at), "chat": chat_fields}
