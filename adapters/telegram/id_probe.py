"""The Bot API requests of `support.id_search`.

The probe is `editMessageLiveLocation`. The server fetches the message, checks that the bot may edit it, checks that it
is a live location, and only then validates the coordinates. With an impossible latitude the request therefore always
fails, and its description tells which check failed. This order is that of the server's source (TDLib's
`MessagesManager::edit_message_live_location`), and is not documented.
"""

import html
import re
import unicodedata
from collections.abc import Callable
from typing import Any

import msgspec
from msgspec.structs import replace

from ...domain.receipt import ReceiptPart
from ...domain.target import Target
from ...domain.value import Json
from ..call import Call, KnownId, PlatformError, refused, suppress_failures
from ..support.id_search import Presence, QuotedAlbum, QuotedMessage
from . import rich_text
from .bot_api import BotApi
from .targets import format_thread, has_own_id_sequence, is_business_chat, is_shared, parse_target

_IMPOSSIBLE_LOCATION = {"latitude": 91, "longitude": 0}
_PRESENCE_BY_PHRASE: dict[str, Presence] = {
    "message to edit not found": "absent",
    "message can't be edited": "foreign",
    "there is no live location in the message to edit": "own",
    "invalid live location specified": "own",
}
_EDITABLE_METHODS = frozenset(
    f"send{name}" for name in ("Message", "RichMessage", "Photo", "Video", "Animation", "Audio", "Voice", "Document")
) | {"sendMediaGroup", "sendPaidMedia", "sendGame", "sendPoll"}
"""The bot may edit what these post. The probe reports its other messages, such as stickers, as foreign."""
_CLOSING_POLL_FIELDS = ("is_closed", "open_period", "close_date")
_STICKER_SUFFIXES = (".webp", ".tgs", ".webm")
_VIDEO_METHODS = ("sendVideo", "sendPaidMedia")
_BATCH_METHODS = ("copyMessages", "forwardMessages")
_TOPIC_FIELDS = ("message_thread_id", "direct_messages_topic_id")
_ALBUM_FIELDS = (
    "date",
    "chat",
    "from",
    "media_group_id",
    "message_thread_id",
    "is_topic_message",
    "direct_messages_topic",
)
"""The fields of a message that are the same for every item of its album."""
_WORD = re.compile(r"[^\W\d_]+")
_OTHER_SEQUENCE_FIELDS = ("business_connection_id", "receiver_user_id", "ephemeral_message_parameters")
_HTML_TAG = re.compile(r"<[^>]*>")
_MARKDOWN_HIDDEN_TEXT = re.compile(r"(?<!\\)\]\((?:\\.|[^)\\])*\)|```[^\s`]+(?=\s)")
_MARKDOWN_SYMBOLS = str.maketrans("", "", "_*[]()~`>#+-=|{}.!\\")


class _Peer(msgspec.Struct):
    id: int


class _Question(msgspec.Struct):
    question: str = ""


class _Message(msgspec.Struct):
    message_id: int
    date: int = 0
    author: _Peer | None = msgspec.field(default=None, name="from")
    sender_chat: Json | None = None
    text: str = ""
    caption: str = ""
    poll: _Question = msgspec.field(default_factory=_Question)
    rich_message: Json | None = None
    media_group_id: str | None = None
    reply_to_message: Json | None = None


async def probe_message_id(api: BotApi, target: Target, message_id: int) -> Presence | None:
    """Return None if the response is none of those that the server's source gives."""
    request = {"chat_id": target.id, "message_id": message_id, **_IMPOSSIBLE_LOCATION}
    try:
        await api.invoke("editMessageLiveLocation", request, object, target=target)
    except PlatformError as error:
        status = error.failure.http_status
        # Status 404 is a server without the method here, not a malformed token.
        if status in (None, 429) or (error.failure.kind == "auth" and status != 404):
            raise
        description = error.failure.detail.lower()
        return next((presence for phrase, presence in _PRESENCE_BY_PHRASE.items() if phrase in description), None)
    return None


async def resolve_chat_id(api: BotApi, call: Call) -> str:
    """Return the numeric id of `call.target`, under which the ledger may know other messages of an `@name` chat."""
    if not call.target.id.startswith("@"):
        return call.target.id
    call.mark_not_written()
    await call.wait_for_account_rate()
    try:
        return str((await api.invoke("getChat", {"chat_id": call.target.id}, _Peer, target=call.target)).id)
    except PlatformError as error:
        raise PlatformError(replace(error.failure, not_posted=True)) from None


async def has_migrated_before(call: Call) -> bool:
    """Return whether `call.target` is a group that became a supergroup before the send, which it then rejected."""
    assert call.receipt_lookup is not None
    chat = call.target.id
    if not is_shared(call.target) or has_own_id_sequence(chat):
        return False
    messages = await call.receipt_lookup.read_known_messages(call)
    return messages is not None and any(
        known.timing == "before" and known.chat == chat and has_own_id_sequence(_get_posted_chat(known))
        for known in messages.ids
    )


def is_in_chat_sequence(request: Json) -> bool:
    """Return whether `request` posts a message whose id the probe can fetch."""
    return not any(map(request.get, _OTHER_SEQUENCE_FIELDS))


class TelegramIdProbe:
    def __init__(
        self,
        api: BotApi,
        call: Call,
        chat_id: str,
        method: str,
        request: Json,
        build_receipt: Callable[[Json], ReceiptPart],
    ) -> None:
        """`method` and `request` are those of the send whose outcome is unknown. `chat_id` is numeric."""
        self._api, self._call, self._chat = api, call, chat_id
        self._method, self._request, self._build_receipt = method, request, build_receipt
        self._topic_fields = {name: request[name] for name in _TOPIC_FIELDS if request.get(name)}
        self._album: list[Json] = request["media"] if method == "sendMediaGroup" else []
        self.message_count = max(1, len(self._album))
        self.thread = format_thread(*map(request.get, _TOPIC_FIELDS))
        self.is_reported_as_own = _is_editable(call, method, request)
        has_video = method in _VIDEO_METHODS or any(item.get("type") == "video" for item in self._album)
        self.is_posted_promptly = not (has_video and is_shared(call.target))

    def get_sequence_number(self, known_id: KnownId) -> int | None:
        platform_id, raw = known_id.part.platform_id or "", known_id.part.raw or {}
        if not platform_id.isdecimal() or not int(platform_id) or raw.get("result", {}).get("business_connection_id"):
            return None
        if is_business_chat(chat := _get_posted_chat(known_id)):
            return None
        is_same_chat = chat in (self._chat, self._call.target.id)
        is_same_sequence = is_same_chat or not (has_own_id_sequence(chat) or has_own_id_sequence(self._chat))
        return int(platform_id) if is_same_sequence else None

    def has_unit_content(self, message: QuotedMessage) -> bool:
        request = self._album[0] if self._album else self._request
        if self._method in _BATCH_METHODS:  # One message does not give the receipt of several.
            return False
        if self._method == "sendRichMessage":
            return self._has_rich_content(message.text or "")
        source = request.get("text") or request.get("caption") or request.get("question")
        if source is None and self._method in ("copyMessage", "forwardMessage"):  # The request has no content.
            return True
        expected, shown = source or "", message.text or ""
        match (request.get("parse_mode") or request.get("question_parse_mode") or "").lower():
            case "html":
                expected = html.unescape(_HTML_TAG.sub("", expected))
            case "markdown" | "markdownv2":
                expected = _MARKDOWN_HIDDEN_TEXT.sub("", expected).translate(_MARKDOWN_SYMBOLS)
                shown = shown.translate(_MARKDOWN_SYMBOLS)
        return _remove_invisible_characters(expected) == _remove_invisible_characters(shown)

    def _has_rich_content(self, shown: str) -> bool:
        rich_message = self._request["rich_message"]
        if expected := rich_text.format_text(rich_message, has_urls=False):
            return _remove_invisible_characters(expected) == _remove_invisible_characters(shown)
        # Telegram parses this markup, so only its words are known.
        source, words = rich_message.get("markdown") or rich_message.get("html") or "", _WORD.findall(shown)
        return bool(words) and all(word in source for word in words)

    async def probe(self, message_id: int) -> Presence | None:
        return await probe_message_id(self._api, self._call.target, message_id)

    async def post_placeholder(self, text: str, reply_to: int | None) -> tuple[int, QuotedMessage | None]:
        request: Json = {"chat_id": self._chat, "text": text, "disable_notification": True}
        request |= self._topic_fields
        if reply_to is not None:
            # Without a forum topic, a reply goes to its parent's. In any other it would not return the parent.
            request.pop("message_thread_id", None)
            request["reply_parameters"] = {"message_id": reply_to, "allow_sending_without_reply": True}
        placeholder = await self._api.invoke("sendMessage", request, _Message, call=self._call)
        return placeholder.message_id, None if reply_to is None else self._read_parent(placeholder, reply_to)

    async def delete(self, message_id: int) -> None:
        request = {"chat_id": self._chat, "message_id": message_id}
        with suppress_failures("not_found"):
            await self._api.invoke("deleteMessage", request, object, target=self._call.target)

    def _read_parent(self, placeholder: _Message, message_id: int) -> QuotedMessage:
        fields: Any = placeholder.reply_to_message
        location = None if self._chat == self._call.intent.target.id else {"chat": self._chat}
        unquoted = QuotedMessage(ReceiptPart(str(message_id), self.thread, raw=location))
        # In a topic, a message that is not a reply has the topic's first message as its parent.
        if not fields or fields.get("message_id") != message_id:
            return unquoted
        try:
            parent, receipt = msgspec.convert(fields, _Message), self._build_receipt(fields)
        except msgspec.ValidationError:
            return unquoted
        is_foreign = parent.sender_chat is None and parent.author is not None and parent.author.id != self._api.bot_id
        text = parent.text or parent.caption or parent.poll.question
        text = text or rich_text.format_text(parent.rich_message, has_urls=False)
        album = None
        # A copy, a forward or a media group of one item may or may not be posted as an album.
        if parent.media_group_id is not None and self._method.startswith("send") and len(self._album) != 1:
            shared_fields = {name: fields[name] for name in _ALBUM_FIELDS if name in fields}
            album = QuotedAlbum(
                parent.media_group_id, lambda id: self._build_receipt(shared_fields | {"message_id": id})
            )
        return QuotedMessage(receipt, text, placeholder.date - parent.date, is_foreign, album)


async def check_probe(api: BotApi, chat: str, own_message_id: int) -> str:
    """Probe a message that the bot has sent, and describe the result. Raise `PlatformError` if it is unexpected."""
    match await probe_message_id(api, parse_target(chat), own_message_id):
        case "own":
            return "the id probe recognises the bot's latest message"
        case None:
            raise refused("unknown", "the id probe got an unrecognised response, so an interrupted send will be held")
    return "the id probe responds, but the bot's latest message is deleted or cannot be edited"


def _get_posted_chat(known_id: KnownId) -> str:
    """Return the chat that has the message. It differs from the address for an `@name` or a migrated group."""
    match known_id.part.raw:
        case {"chat": chat} | {"result": {"chat": {"id": chat}}}:
            return str(chat)
    return known_id.chat


def _is_editable(call: Call, method: str, request: Json) -> bool:
    attachment, keyboard = call.unit.attachment, request.get("reply_markup")
    files = call.intent.body.attachments if attachment is None else (attachment,)
    names = [str(request.get("document", "")), *(file.name or file.url or "" for file in files)]
    may_be_sticker = method == "sendDocument" and any(name.lower().endswith(_STICKER_SUFFIXES) for name in names)
    has_reply_keyboard = bool(keyboard) and "inline_keyboard" not in (keyboard or ())
    is_closed_poll = any(map(request.get, _CLOSING_POLL_FIELDS))
    is_suggested = "suggested_post_parameters" in request
    return method in _EDITABLE_METHODS and not (may_be_sticker or has_reply_keyboard or is_closed_poll or is_suggested)


def _remove_invisible_characters(text: str) -> str:
    """The server trims, replaces or removes whitespace, control characters and some combining marks."""
    categories = ("Cc", "Cf", "Zs", "Zl", "Zp")
    return "".join(
        char for char in text if char not in "\u030a\u0333\u033f" and unicodedata.category(char) not in categories
    )
