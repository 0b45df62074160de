"""The Tlon receiver. It subscribes to direct messages and channels, and backfills from history on connect."""

from collections import OrderedDict
from collections.abc import Sequence
from functools import partial

import msgspec
from msgspec.structs import replace

from ...domain.content import Attachment, Body
from ...domain.failure import Failure
from ...domain.inbound.incoming import Incoming
from ...domain.message import Sender
from ...domain.target import Target, TargetKind
from ...domain.value import Json
from ..call import PlatformError
from ..receiver import Inbox, StaticAccountReceiver, create_unparsable_event, find_id
from ..support.backfill import CursorBackfill
from ..support.inbound_events import parse_command
from ..support.inbound_text import join_lines
from ..transport.public_hosts import download_public_file
from . import story
from .api import SUBSCRIBE_CHANNELS, SUBSCRIBE_DIRECT, ShipApi, is_direct, parse_update
from .blob import parse_file_entries
from .payloads import Essay, Message, Profile

MAX_CACHED_THREADS = 10_000


class TlonReceiver(StaticAccountReceiver):
    listens = True

    def __init__(self, ship: ShipApi) -> None:
        self._ship, self.account_id = ship, ship.name
        self._backfill = CursorBackfill("Tlon", self._list_chats, self._fetch_missed)
        # A cache. After a restart, `_has_joined` reads the ship's history.
        self._joined_threads: OrderedDict[tuple[str, str], None] = OrderedDict()

    def mark_joined(self, chat: str, thread: str) -> None:
        self._joined_threads[chat, thread] = None
        if len(self._joined_threads) > MAX_CACHED_THREADS:
            self._joined_threads.popitem(last=False)

    def translate(self, raw: Json) -> Sequence[Incoming]:
        message, own_ship = msgspec.convert(raw, Message), self.account_id
        essay, author = message.essay, message.essay.author
        kind: TargetKind = "direct" if is_direct(message.chat) else "thread" if message.parent else "channel"
        # A ship does not verify the author of a direct message. Only the chat identifies the sender.
        sender = message.chat if kind == "direct" and essay.ship != own_ship else essay.ship
        incoming = Incoming(
            message.id,
            "message",
            Target(kind, message.chat, message.parent),
            Sender(sender, author.nickname, is_bot=True) if isinstance(author, Profile) else Sender(sender),
            _build_body(essay),
            message.id,
            reply_to=message.parent,
            timestamp=essay.sent / 1000,
            mentioned=message.joined or story.has_mention(essay.content, own_ship),
            own=essay.ship == own_ship,
            raw=raw,
        )
        return [parse_command(incoming, own_ship)]

    async def listen(self, inbox: Inbox) -> None:
        subscriptions = [SUBSCRIBE_DIRECT, SUBSCRIBE_CHANNELS]
        async with self._backfill.run(inbox), self._ship.open_channel(subscriptions) as (channel, updates):
            self._backfill.mark_connected()
            while True:
                id, frame = await updates.read_event()
                match frame:
                    case {"response": "quit"} | {"response": "subscribe", "err": _}:
                        raise PlatformError(Failure("transient", "the ship ended or rejected a subscription"))
                try:
                    events = await self._translate_messages(parse_update(frame))
                except ValueError as error:
                    events = [create_unparsable_event(frame, error, _find_target(frame))]
                await self._backfill.deliver(events)
                if id and id.isdecimal():
                    await self._ship.submit_actions(channel, [{"action": "ack", "event-id": int(id)}])

    async def download(self, attachment: Attachment) -> bytes:
        return await download_public_file(self._ship.http, attachment.url or "")

    async def _list_chats(self, since: float) -> list[str]:
        # Invitations are listed first, so that a chat that is accepted in between is in one of the lists.
        requests = self._ship.list_invited_chats, self._ship.list_direct_chats, self._ship.list_channels
        return [chat for request in requests for chat in await self._backfill.retry_rate_limited(request)]

    async def _fetch_missed(self, chat: str, since: float) -> list[Incoming]:
        retry = self._backfill.retry_rate_limited
        history = self._ship.iter_history(chat, since, retry)
        missed = [post async for post in history if post.essay.sent >= int(since * 1000)]
        return await retry(partial(self._translate_messages, sorted(missed, key=lambda post: post.essay.sent)))

    async def _translate_messages(self, messages: Sequence[Message]) -> list[Incoming]:
        annotated = [replace(post, joined=await self._has_joined(post)) for post in messages]
        return [event for post in annotated for event in self.translate(msgspec.to_builtins(post))]

    async def _has_joined(self, message: Message) -> bool:
        if message.parent is None or is_direct(message.chat) or message.essay.ship == self.account_id:
            return False
        if (message.chat, message.parent) not in self._joined_threads:
            thread = await self._ship.get_thread(message.chat, message.parent)
            if all(post.essay.ship != self.account_id for post in thread):
                return False
            self.mark_joined(message.chat, message.parent)
        return True


def _build_body(essay: Essay) -> Body:
    files = parse_file_entries(essay.blob)
    text = join_lines(story.extract_text(essay.content), *(file.transcription for file in files))
    attachments = (*story.extract_images(essay.content), *(file.to_attachment() for file in files))
    return Body(text, plain=True, attachments=attachments)


def _find_target(frame: object) -> Target | None:
    chat = find_id(frame, "json.nest", "json.whom")
    return Target("direct" if is_direct(chat) else "channel", chat) if chat else None
