"""The QA channel's receiver: a long poll that confirms updates by its cursor, or a webhook."""

import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Literal

import msgspec
from msgspec.structs import replace

from ...domain.content import Attachment, Body, Command
from ...domain.inbound.incoming import Incoming, IncomingKind
from ...domain.message import Sender
from ...domain.target import Target
from ...domain.value import Json
from ..receiver import Inbox, StaticAccountReceiver, WebhookRequest, same_secret
from .platform import PostedMessage, QAPlatform
from .updates import CommandList, Update

type Echo = Literal["off", "own", "user"]
"""How an account receives its own messages: not at all, under its own name, or as if from the chat's user."""

SECRET_HEADER = "x-qa-secret"
LONG_POLL_SECONDS = 25.0

_KINDS: dict[str, IncomingKind] = {"message": "message", "edit": "edit", "reaction": "reaction", "action": "action"}
_COMMAND = re.compile(r"/(\w+)(?:@(\S+))?(?:\s+(.*))?", re.DOTALL)


class QAReceiver(StaticAccountReceiver):
    typing_duration_seconds = 5.0

    def __init__(
        self, platform: QAPlatform, account: str, echo: Echo, secret: str | None, parse: Callable[[str], Target]
    ) -> None:
        self.listens, self.serves_webhook, self.echoes = secret is None, secret is not None, echo == "user"
        self._platform, self.account_id, self._echo, self._secret = platform, account, echo, secret
        self._parse_target = parse

    def translate(self, raw: Json) -> Sequence[Incoming]:
        return [self._build_incoming(msgspec.convert(raw, Update))]

    async def listen(self, inbox: Inbox) -> None:
        while True:
            poll = partial(self._platform.poll, self.account_id, int(inbox.cursor() or 0))
            start, entries = await self._platform.serve("poll", "", poll)
            events = [
                replace(self._build_incoming(update), cursor=str(position))
                for position, entry in enumerate(entries, start + 1)
                if (update := self._convert_entry(entry, position))
            ]
            await inbox.deliver(events, str(start + len(entries)) if entries else None)
            if not entries:
                await self._platform.wait_for_updates(start, LONG_POLL_SECONDS)

    async def verify(self, request: WebhookRequest) -> bool:
        return self._secret is not None and same_secret(request.headers.get(SECRET_HEADER), self._secret)

    async def parse(self, request: WebhookRequest) -> Sequence[Incoming]:
        return [self._build_incoming(msgspec.json.decode(request.body, type=Update))]

    async def acknowledge(self, event: Incoming) -> None:
        await self._platform.serve("acknowledge", self._get_chat(event.target), lambda: None)

    async def show_toast(self, event: Incoming, text: str) -> None:
        await self._platform.serve("show_toast", self._get_chat(event.target), partial(self._platform.show_toast, text))

    async def register_commands(self, commands: Sequence[Command]) -> None:
        register = partial(self._platform.register_commands, CommandList(self.account_id, tuple(commands)))
        await self._platform.serve("register_commands", "", register)

    async def typing(self, target: Target) -> None:
        await self._platform.serve("typing", self._get_chat(target), lambda: None)

    async def download(self, attachment: Attachment) -> bytes:
        return await self._platform.serve("download", "", partial(self._platform.download, attachment))

    def _get_chat(self, target: Target) -> str:
        return target.id

    def _get_target(self, update: Update) -> Target:
        return self._parse_target(f"{update.chat}/{update.thread}" if update.thread else update.chat)

    def _convert_entry(self, entry: Update | PostedMessage, position: int) -> Update | None:
        if isinstance(entry, Update):
            return entry if entry.to in (None, self.account_id) else None
        if entry.visible_to not in (None, self.account_id):
            return None
        if (self._echo == "off") if entry.account == self.account_id else not entry.chat.startswith("#"):
            return None
        is_disguised = self.echoes and entry.account == self.account_id
        return Update(
            str(position),
            entry.chat,
            entry.chat if is_disguised else entry.account,
            text=entry.text,
            message=entry.id,
            thread=entry.thread,
            reply_to=entry.reply_to,
            bot=not is_disguised,
            origin=None if is_disguised else entry.origin,
            at=entry.at,
        )

    def _build_incoming(self, update: Update) -> Incoming:
        is_named = re.search(rf"(?<!\w)@{re.escape(self.account_id)}(?!\w)", update.text) is not None
        incoming = Incoming(
            update.id,
            _KINDS.get(update.kind, "other"),
            self._get_target(update),
            Sender(update.sender, update.sender, is_bot=update.bot),
            Body(update.text, plain=True, attachments=update.attachments),
            update.message,
            update.reply_to,
            timestamp=update.at or None,
            value=update.value,
            album=update.album,
            mentioned=is_named or self._platform.get_author(update.reply_to) == self.account_id,
            own=update.sender == self.account_id,
            origin=update.origin,
            ack=update.ack,
            raw=update.raw,
        )
        if update.kind != "message" or not (command := _COMMAND.fullmatch(update.text)):
            return incoming
        rejection_reason = None if command[2] in (None, self.account_id) else "the command is for another bot"
        return replace(
            incoming,
            kind="command",
            value=command[1].lower(),
            arguments=command[3] or "",
            rejection_reason=rejection_reason,
        )
