"""The simulated platform behind the QA channel: its chats, its users' actions, and fault injection.

All state is a fold of an append-only log of entries. With a file, each operation locks it and first applies the entries
that other processes have appended.
"""

import asyncio
import fcntl
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any, Literal

import msgspec
from msgspec.structs import replace

from ...domain.content import Attachment, AttachmentKind, ButtonRows, Poll
from ...domain.failure import Failure
from ...domain.origin import Origin
from ...domain.value import Json, Value
from ..call import PlatformError, refused
from .updates import CommandList, Confirmation, ReactionChange, Toast, Update, Upload

type Method = Literal[
    "send",
    "edit",
    "delete",
    "prepare",
    "reconcile",
    "probe",
    "poll",
    "typing",
    "download",
    "add_reaction",
    "remove_reaction",
    "acknowledge",
    "show_toast",
    "register_commands",
]

ACCOUNT = "bot"
POLL_PAGE_SIZE = 100
FILE_POLL_SECONDS = 0.02

LOST_RESPONSE = Failure("transient", "the connection dropped before the response arrived", outage=True)


class PostedMessage(Value, frozen=True, tag="shown", tag_field="entry"):
    """One message that an account posted. An edit or a delete is a later entry with the same id."""

    chat: str
    text: str
    key: str = ""
    id: str = ""
    at: float = 0.0
    kind: str = "text"
    thread: str | None = None
    reply_to: str | None = None
    quote: str | None = None
    silent: bool = False
    file: str | None = None
    data: bytes | None = None
    buttons: ButtonRows = ()
    poll: Poll | None = None
    native: Json | None = None
    origin: Origin | None = None
    deleted: bool = False
    account: str = ACCOUNT
    visible_to: str | None = None
    album: str | None = None
    """The same for all messages of an album."""
    markup: str | None = None
    """On a simulated channel, `text` in the markup of the real platform."""


type Entry = PostedMessage | Update | Upload | Confirmation | ReactionChange | Toast | CommandList

_ENTRY_DECODER: msgspec.json.Decoder[Entry] = msgspec.json.Decoder(Entry)


@dataclass
class _Fault:
    failure: Failure
    times: float
    method: Method
    chat: str | None
    after: bool
    skip: int


def _get_message_id(message: PostedMessage | Update) -> str | None:
    return message.id if isinstance(message, PostedMessage) else message.message


class QAPlatform:
    """An in-memory platform. With a `path`, it is stored there as JSON Lines, and shared between processes."""

    def __init__(
        self, path: str | Path | None = None, *, latency: float = 0.0, now: Callable[[], float] = time.time
    ) -> None:
        self.latency = latency
        self.calls: list[tuple[Method, str]] = []
        """The method and chat of each call that this process made."""
        self._path = None if path is None else Path(path)
        self._now = now
        self._read_bytes = 0
        self._messages: dict[str, PostedMessage] = {}
        self._by_key: dict[str, PostedMessage] = {}
        self._faults: list[_Fault] = []
        self._feed: list[Update | PostedMessage] = []
        self._first_feed_index: dict[str, int] = {}
        self._uploads: dict[str, bytes] = {}
        self._confirmed: dict[str, int] = {}
        self._reactions: dict[tuple[str, str], list[str]] = {}
        """By message id and account."""
        self._toasts: list[str] = []
        self._commands: dict[str, dict[str, str]] = {}
        self._waiters: list[asyncio.Event] = []

    def shown(self, chat: str | None = None) -> list[PostedMessage]:
        """Return the undeleted messages that accounts posted to `chat`, or to any chat, oldest first."""
        with self._lock_and_sync():
            return [
                message
                for message in self._messages.values()
                if not message.deleted and self._matches_chat(chat, message.chat)
            ]

    def texts(self, chat: str | None = None) -> list[str]:
        """Return the text of each message in `shown(chat)`."""
        return [message.text for message in self.shown(chat)]

    def list_reactions(self, message: PostedMessage | Update, account: str = ACCOUNT) -> list[str]:
        """Return the reactions of `account` to `message`, oldest first."""
        with self._lock_and_sync():
            return [*self._reactions.get((_get_message_id(message) or "", account), ())]

    def list_toasts(self) -> list[str]:
        """Return the texts with which clicks were confirmed, oldest first."""
        with self._lock_and_sync():
            return [*self._toasts]

    def list_commands(self, account: str = ACCOUNT) -> dict[str, str]:
        """Return the description of each command that `account` has registered, by name."""
        with self._lock_and_sync():
            return dict(self._commands.get(account, {}))

    def fail(
        self,
        failure: Failure,
        *,
        times: float = 1,
        method: Method = "send",
        chat: str | None = None,
        after: bool = False,
        skip: int = 0,
    ) -> None:
        """Fail `times` calls of `method` to `chat` with `failure`, after `skip` such calls have succeeded.

        With `after`, each call takes effect before it fails. Raise `TypeError` if `failure` is not a `Failure`.
        """
        if not isinstance(failure, Failure):
            raise TypeError(f'failure must be a Failure, such as Failure("permission", "blocked"), got {failure!r}')
        self._faults.append(_Fault(failure, times, method, chat, after, skip))

    def lose_answer(self, *, times: float = 1, method: Method = "send", skip: int = 0) -> None:
        """After `skip` calls of `method`, let `times` more take effect but lose their response."""
        self.fail(LOST_RESPONSE, times=times, method=method, after=True, skip=skip)

    def clear_faults(self) -> None:
        """Remove the faults that `fail` and `lose_answer` have added."""
        self._faults.clear()

    def is_confirmed(self, update: Update, account: str = ACCOUNT) -> bool:
        """Return whether `account` has confirmed `update` to the platform."""
        with self._lock_and_sync():
            return self._first_feed_index[update.id] < self._confirmed.get(account, 0)

    def say(self, chat: str, text: str = "", *, sender: str | None = None, **fields: Any) -> Update:
        """Add a message from `sender` to `chat`, and return its update. `fields` are other fields of `Update`.

        `/name` in `text` is a command, and `@account` a mention. In a direct chat, `sender` defaults to `chat`.
        """
        chat, _, thread = chat.partition("/")
        sender = sender or ("someone" if chat.startswith("#") else chat)
        return self._add_update(chat, sender, text, {"thread": thread or None} | fields)

    def _add_update(self, chat: str, sender: str, text: str, fields: Json) -> Update:
        with self._lock_and_sync():
            id = f"u{len(self._feed) + 1}"
            defaults: Json = {"id": id, "message": id, "at": self._now()} | fields
            return self._append(Update(chat=chat, sender=sender, text=text, **defaults))

    def edit(self, update: Update, text: str) -> Update:
        """Add the sender's edit of `update` to `text`, and return the new update."""
        return self._add_action(update, "edit", text=text, sender=update.sender, bot=update.bot)

    def react(self, message: PostedMessage | Update, reaction: str, **fields: Any) -> Update:
        """Add a `reaction` to `message`, and return its update."""
        return self._add_action(message, "reaction", value=reaction, **fields)

    def press(self, message: PostedMessage, label: str, **fields: Any) -> Update:
        """Add a click on the button `label` of `message`, and return its update. Raise `KeyError` if it has none."""
        button = {button.label: button for button in chain.from_iterable(message.buttons)}[label]
        return self._add_action(message, "action", value=button.value or label, **fields)

    def upload(self, data: bytes, name: str, kind: AttachmentKind = "file") -> Attachment:
        """Store `data`, and return its attachment for `say(..., attachments=[...])`."""
        with self._lock_and_sync():
            upload = self._append(Upload(str(len(self._uploads) + 1), data))
        return Attachment(kind, name, size=len(data), reference={"upload": upload.id})

    def redeliver(self, update: Update) -> None:
        """Deliver `update` again, with the same id."""
        with self._lock_and_sync():
            self._append(update)

    def _add_action(self, subject: PostedMessage | Update, kind: str, **fields: Any) -> Update:
        return self.say(subject.chat, kind=kind, message=_get_message_id(subject), thread=subject.thread, **fields)

    async def serve[T](self, method: Method, chat: str, effect: Callable[[], T]) -> T:
        """Perform one call from the adapter: run `effect`, with the latency and any injected fault."""
        self.calls.append((method, chat))
        fault = self._take_fault(method, chat)
        if fault is not None and not fault.after:
            raise PlatformError(fault.failure)
        with self._lock_and_sync():
            result = effect()
        # Polls have no latency, so that an echo can arrive before its receipt.
        if self.latency and method != "poll":
            await asyncio.sleep(self.latency)
        if fault is not None:
            raise PlatformError(fault.failure)
        return result

    def post(self, message: PostedMessage, window: float) -> PostedMessage:
        existing = self.find(message.key)
        if existing is not None and self._now() - existing.at < window:
            return existing
        return self._append(replace(message, id=str(len(self._messages) + 1), at=self._now()))

    def change(self, id: str | None, **fields: object) -> PostedMessage:
        message = self._messages.get(id or "")
        if message is None or (message.deleted and "deleted" not in fields):
            raise refused("not_found", f"no message {id}")
        return self._append(replace(message, **fields))

    def change_reaction(self, change: ReactionChange) -> None:
        posted = self._messages.get(change.message)
        if change.message not in self._first_feed_index if posted is None else posted.deleted:
            raise refused("not_found", f"no message {change.message}")
        self._append(change)

    def show_toast(self, text: str) -> None:
        self._append(Toast(text))

    def register_commands(self, commands: CommandList) -> None:
        self._append(commands)

    def find(self, key: str) -> PostedMessage | None:
        return self._by_key.get(key)

    def list_album(self, message: PostedMessage) -> list[PostedMessage]:
        """Return the messages of the album that `message` is part of, or none."""
        return [item for item in self._messages.values() if item.album == message.album] if message.album else []

    def get_author(self, id: str | None) -> str | None:
        message = self._messages.get(id or "")
        return None if message is None else message.account

    def download(self, attachment: Attachment) -> bytes:
        if (data := self._uploads.get(str((attachment.reference or {}).get("upload")))) is None:
            raise refused("not_found", f"no file {attachment.name}")
        return data

    def poll(self, account: str, cursor: int) -> tuple[int, list[Update | PostedMessage]]:
        """Confirm the entries before `cursor`. Return the index of the first unconfirmed entry, and a page from it."""
        if cursor > self._confirmed.get(account, 0):
            self._append(Confirmation(account, min(cursor, len(self._feed))))
        start = self._confirmed.get(account, 0)
        return start, self._feed[start : start + POLL_PAGE_SIZE]

    async def wait_for_updates(self, known_count: int, timeout: float) -> None:
        """Wait until the feed has more than `known_count` entries, or for `timeout` seconds."""
        self._waiters.append(has_updates := asyncio.Event())
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(timeout):
                    while len(self._feed) <= known_count:
                        await (has_updates.wait() if self._path is None else self._check_file())
        finally:
            self._waiters.remove(has_updates)

    async def _check_file(self) -> None:
        await asyncio.sleep(FILE_POLL_SECONDS)
        with self._lock_and_sync():
            pass

    def _matches_chat(self, selector: str | None, chat: str) -> bool:
        return selector in (None, chat)

    def _take_fault(self, method: Method, chat: str) -> _Fault | None:
        for fault in self._faults:
            if fault.times > 0 and fault.method == method and self._matches_chat(fault.chat, chat):
                if fault.skip:
                    fault.skip -= 1
                    continue
                fault.times -= 1
                return fault
        return None

    def _append[E: Entry](self, entry: E) -> E:
        if self._path is not None:
            with self._path.open("ab") as file:
                self._read_bytes += file.write(msgspec.json.encode(entry) + b"\n")
        self._apply_entry(entry)
        return entry

    def _apply_entry(self, entry: Entry) -> None:
        match entry:
            case PostedMessage():
                if entry.id not in self._messages:
                    self._by_key[entry.key] = entry
                    self._publish(entry)
                self._messages[entry.id] = entry
            case Update():
                self._first_feed_index.setdefault(entry.id, len(self._feed))
                self._publish(entry)
            case Upload():
                self._uploads[entry.id] = entry.data
            case Confirmation():
                self._confirmed[entry.account] = entry.count
            case ReactionChange():
                key = (entry.message, entry.account)
                others = [emoji for emoji in self._reactions.get(key, ()) if emoji != entry.emoji]
                self._reactions[key] = [*others, entry.emoji] if entry.is_added else others
            case Toast():
                self._toasts.append(entry.text)
            case CommandList():
                self._commands[entry.account] = {command.name: command.description for command in entry.commands}

    def _publish(self, entry: Update | PostedMessage) -> None:
        self._feed.append(entry)
        for waiter in self._waiters:
            waiter.set()

    @contextmanager
    def _lock_and_sync(self) -> Iterator[None]:
        """Lock the file, and apply the entries that other processes have appended."""
        if self._path is None:
            yield
            return
        with self._path.open("a+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            file.seek(self._read_bytes)
            for line in file:
                self._apply_entry(_ENTRY_DECODER.decode(line))
                self._read_bytes += len(line)
            yield
