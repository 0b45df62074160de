"""The Signal receiver: the daemon's event stream, resumed from the last event id."""

from collections.abc import Sequence

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from ...domain.content import Attachment, Body
from ...domain.inbound.incoming import Incoming
from ...domain.message import Sender
from ...domain.target import Target
from ...domain.value import Json
from ..receiver import Inbox, StaticAccountReceiver, find_id, require_reference
from ..support.inbound_events import create_remote_attachment, parse_command
from ..support.inbound_text import format_contact, format_content, format_poll, format_sticker, join_lines
from .api import GROUP_PREFIX, DaemonApi, build_chat_params
from .dialect import MENTION_PLACEHOLDER

_INITIAL_CURSOR = "0"
"""The daemon replays its whole buffer for an unknown event id."""
_MAX_QUOTE_LENGTH = 300


class _Group(Struct, rename="camel"):
    group_id: str


class _Quote(Struct, rename="camel"):
    id: int
    author_uuid: str | None = None
    author_number: str | None = None


class _Mention(Struct):
    start: int
    uuid: str | None = None
    number: str | None = None


class _File(Struct, rename="camel"):
    id: str
    content_type: str | None = None
    filename: str | None = None
    size: int | None = None
    caption: str | None = None
    is_voice_note: bool = False

    def to_attachment(self, chat: Json) -> Attachment:
        file = create_remote_attachment(self.filename or self.id, self.content_type, self.size, {"id": self.id} | chat)
        return replace(file, kind="voice") if self.is_voice_note else file


class _ContactName(Struct):
    given: str | None = None
    middle: str | None = None
    family: str | None = None
    nickname: str | None = None


class _ContactField(Struct):
    value: str | None = None


class _Contact(Struct):
    name: _ContactName | None = None
    phone: tuple[_ContactField, ...] | None = None
    email: tuple[_ContactField, ...] | None = None
    organization: str | None = None

    def format_text(self) -> str:
        name = self.name or _ContactName()
        full_name = " ".join(filter(None, (name.given, name.middle, name.family)))
        numbers, emails = ([field.value or "" for field in fields or ()] for fields in (self.phone, self.email))
        return format_contact(full_name or name.nickname or self.organization, numbers, emails)


class _Poll(Struct):
    question: str = ""
    options: tuple[str, ...] = ()


class _Payment(Struct):
    note: str | None = None


class _Reaction(Struct, rename="camel"):
    emoji: str
    target_sent_timestamp: int
    target_author_uuid: str | None = None
    target_author_number: str | None = None
    is_remove: bool = False


class _DataMessage(Struct, rename="camel"):
    message: str | None = None
    group_info: _Group | None = None
    quote: _Quote | None = None
    mentions: tuple[_Mention, ...] = ()
    attachments: tuple[_File, ...] = ()
    reaction: _Reaction | None = None
    sticker: Json | None = None
    contacts: tuple[_Contact, ...] = ()
    poll_create: _Poll | None = None
    payment: _Payment | None = None

    def format_text(self) -> str:
        text = self.message or ""
        for mention in sorted(self.mentions, key=lambda mention: mention.start):
            text = text.replace(MENTION_PLACEHOLDER, f"@{mention.number or mention.uuid}", 1)
        return join_lines(
            text,
            *(file.caption for file in self.attachments if file.caption != text),
            *(contact.format_text() for contact in self.contacts),
            format_sticker() if self.sticker else None,
            format_poll(self.poll_create.question, self.poll_create.options) if self.poll_create else None,
            format_content("Payment", self.payment.note) if self.payment else None,
        )


class _Edit(Struct, rename="camel"):
    target_sent_timestamp: int
    data_message: _DataMessage


class _Envelope(Struct, rename="camel"):
    timestamp: int
    source_uuid: str | None = None
    source_number: str | None = None
    source_name: str | None = None
    data_message: _DataMessage | None = None
    edit_message: _Edit | None = None


class _Event(Struct):
    envelope: _Envelope


class _AttachmentData(Struct):
    data: bytes


class SignalReceiver(StaticAccountReceiver):
    listens = True
    typing_duration_seconds = 15.0

    def __init__(self, api: DaemonApi) -> None:
        self._api, self.account_id = api, api.account

    def translate(self, raw: Json) -> Sequence[Incoming]:
        """Skip receipts, typing indicators and sync messages, which would only grow the database."""
        if error_type := find_id(raw, "exception.type"):
            raise ValueError(f"signal-cli cannot read the message: {error_type}")
        envelope = msgspec.convert(raw, _Event).envelope
        data = envelope.edit_message.data_message if envelope.edit_message else envelope.data_message
        author = envelope.source_uuid or envelope.source_number
        if data is None or author is None:
            return []
        if not 0 <= envelope.timestamp < 1 << 63:
            raise ValueError("the timestamp is out of range")
        return [replace(self._translate_envelope(envelope, data, author), raw=raw)]

    def find_target(self, raw: Json) -> Target | None:
        paths = "envelope.dataMessage.groupInfo.groupId", "envelope.editMessage.dataMessage.groupInfo.groupId"
        if group_id := find_id(raw, *paths):
            return Target("group", GROUP_PREFIX + group_id)
        author = find_id(raw, "envelope.sourceUuid", "envelope.sourceNumber")
        return Target("direct", author) if author else None

    async def listen(self, inbox: Inbox) -> None:
        url = (self._api.root / "events").with_query(account=self.account_id)
        last_event_id = inbox.cursor()
        async with self._api.http.open_event_stream(url, last_event_id=last_event_id) as stream:
            await inbox.deliver([], last_event_id or _INITIAL_CURSOR)
            while True:
                event_id, raw = await stream.read_event()
                events = self.translate_or_reject(raw) if raw else []
                # Each cursor update is stored, so a skipped event does not advance it.
                await inbox.deliver(events, event_id if events else None)

    async def typing(self, target: Target) -> None:
        await self._api.request("sendTyping", build_chat_params(target), object)

    async def download(self, attachment: Attachment) -> bytes:
        return (await self._api.request("getAttachment", require_reference(attachment), _AttachmentData)).data

    def _translate_envelope(self, envelope: _Envelope, data: _DataMessage, author: str) -> Incoming:
        account, quote, edit, group = self.account_id, data.quote, envelope.edit_message, data.group_info
        chat = {"groupId": group.group_id} if group else {"recipient": author}
        text, files = data.format_text(), tuple(file.to_attachment(chat) for file in data.attachments)
        incoming = Incoming(
            f"{envelope.timestamp}:{author}",
            "edit" if edit else "message" if text or files else "other",
            Target("group", GROUP_PREFIX + group.group_id) if group else Target("direct", author),
            Sender(author, envelope.source_name, envelope.source_number),
            Body(text, plain=True, attachments=files),
            self._format_id(edit.target_sent_timestamp if edit else envelope.timestamp, author, envelope.source_number),
            reply_to=self._format_id(quote.id, quote.author_uuid, quote.author_number) if quote else None,
            timestamp=envelope.timestamp / 1000,
            mentioned=account in (quote and quote.author_number, *(mention.number for mention in data.mentions)),
            own=envelope.source_number == account,
            context={"text": text[:_MAX_QUOTE_LENGTH]},
        )
        if (reaction := data.reaction) is None:
            return parse_command(incoming, f"@{account}")
        reacted_id = self._format_id(
            reaction.target_sent_timestamp, reaction.target_author_uuid, reaction.target_author_number
        )
        emoji = None if reaction.is_remove else reaction.emoji
        return replace(incoming, kind="reaction", platform_id=reacted_id, value=emoji)

    def _format_id(self, timestamp: int, uuid: str | None, number: str | None) -> str:
        """A message id is `TIMESTAMP:AUTHOR`. The account's own messages omit the author, as their receipts do."""
        return str(timestamp) if number == self.account_id else f"{timestamp}:{uuid or number}"
