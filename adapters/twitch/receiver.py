"""The EventSub WebSocket receiver. Twitch does not replay events, so a reconnect overlaps both sockets."""

import asyncio
import re
from collections.abc import Sequence
from contextlib import AsyncExitStack, suppress

import msgspec

from ...domain.content import Body
from ...domain.inbound.incoming import Incoming
from ...domain.message import Sender
from ...domain.target import Target
from ...domain.value import Json
from ..call import refused
from ..receiver import Inbox, Receiver, find_id
from ..support.ctcp import decode_action
from ..support.inbound_events import parse_command
from ..transport.websocket import Closed, WebSocket, connect
from .api import Helix
from .subscriptions import Subscriptions

_KEEPALIVE_MARGIN_SECONDS = 5.0
_DRAIN_SECONDS = 0.2


class _Text(msgspec.Struct):
    text: str


class _Parent(msgspec.Struct):
    parent_message_id: str
    parent_user_id: str


class _Badge(msgspec.Struct):
    set_id: str


class _ChatMessageEvent(msgspec.Struct):
    broadcaster_user_id: str
    chatter_user_id: str
    chatter_user_login: str
    chatter_user_name: str
    message_id: str
    message: _Text
    badges: list[_Badge] = []
    reply: _Parent | None = None
    source_broadcaster_user_id: str | None = None


class TwitchReceiver(Receiver):
    listens = True

    def __init__(self, helix: Helix, url: str, channels: Sequence[str]) -> None:
        self._helix, self._url, self._subscriptions = helix, url, Subscriptions(helix, channels)

    async def account(self) -> str:
        return (await self._helix.validate()).user_id

    def find_target(self, raw: Json) -> Target | None:
        channel = find_id(raw, "broadcaster_user_id")
        return Target("channel", channel) if channel else None

    def translate(self, raw: Json) -> Sequence[Incoming]:
        chat, user = msgspec.convert(raw, _ChatMessageEvent), self._helix.user
        is_bot = any(badge.set_id == "bot-badge" for badge in chat.badges)
        mention = re.search(rf"@{re.escape(user.login)}\b", chat.message.text, re.IGNORECASE)
        is_from_other_channel = chat.source_broadcaster_user_id not in (None, chat.broadcaster_user_id)
        incoming = Incoming(
            chat.message_id,
            "message",
            Target("channel", chat.broadcaster_user_id),
            Sender(chat.chatter_user_id, chat.chatter_user_name, chat.chatter_user_login, is_bot),
            Body(decode_action(chat.message.text, chat.chatter_user_name), plain=True),
            chat.message_id,
            reply_to=chat.reply.parent_message_id if chat.reply else None,
            mentioned=bool(mention or (chat.reply and chat.reply.parent_user_id == user.user_id)),
            own=chat.chatter_user_id == user.user_id,
            rejection_reason="written in another channel of a shared chat" if is_from_other_channel else None,
            raw=raw,
        )
        return [parse_command(incoming, mention[0] if mention else "")]

    async def listen(self, inbox: Inbox) -> None:
        try:
            async with AsyncExitStack() as stack, asyncio.TaskGroup() as tasks:
                socket, session_id = await self._connect(stack, self._url)
                self._subscriptions.reset(inbox, session_id)
                tasks.create_task(self._subscriptions.maintain())
                while True:
                    if url := await self._handle_frame(await socket.receive(), inbox):
                        socket = await self._reconnect(stack, socket, url, inbox)
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None

    async def _reconnect(self, stack: AsyncExitStack, old_socket: WebSocket, url: str, inbox: Inbox) -> WebSocket:
        """Replace the socket in `stack`. Subscriptions are transferred, so no token is sent to `url`."""
        async with stack.pop_all():
            socket, self._subscriptions.session_id = await self._connect(stack, url)
            with suppress(Closed):
                while frame := await old_socket.poll(_DRAIN_SECONDS):
                    await self._handle_frame(frame, inbox)
        return socket

    async def _connect(self, stack: AsyncExitStack, url: str) -> tuple[WebSocket, str]:
        socket = await stack.enter_async_context(connect(self._helix.http, url))
        match await socket.receive():
            case {"payload": {"session": {"id": str(id), **session}}}:
                if isinstance(keepalive := session.get("keepalive_timeout_seconds"), int):
                    socket.idle = keepalive + _KEEPALIVE_MARGIN_SECONDS
                return socket, id
        raise refused("transient", "EventSub sent no welcome")

    async def _handle_frame(self, frame: Json, inbox: Inbox) -> str | None:
        """Deliver the events in `frame`. Return the new URL if it is a reconnect message."""
        events: Sequence[Incoming] = []
        match frame:
            case {"metadata": {"message_type": "session_reconnect"}, "payload": {"session": {"reconnect_url": url}}}:
                return str(url)
            case {"metadata": {"message_type": "revocation"}}:
                channel = find_id(frame, "payload.subscription.condition.broadcaster_user_id")
                self._subscriptions.mark_revoked(channel, find_id(frame, "payload.subscription.status"))
            case {"metadata": {"message_type": "notification"}, "payload": {"event": event}}:
                events = self.translate_or_reject(event)
        await inbox.deliver(events)
        return None
