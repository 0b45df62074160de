"""One person's ids and names on a channel, and the tests for whether stored data refers to or quotes them."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from .chat_ids import COUNTER_FIELDS
from .errors import InvalidInput
from .inbound.incoming import NO_TARGET
from .inbound.state import Inbound
from .target import Target

MIN_DISTINCTIVE_ID_LENGTH = 8
MIN_QUOTE_LENGTH = 20
"""The number of consecutive letters and digits that two texts must share."""

# Slack repeats the id of a thread's author in every reply, without their text or name.
_IGNORED_FIELDS = (*COUNTER_FIELDS, "parent_user_id")
_USER_FIELD = re.compile(
    r"(user|sender|author|from|member|mention|participant|recipient)s?([._]?(user_?)?ids?)?$", re.IGNORECASE
)
_SENDER_NAME_FIELD = re.compile(r"sender\w*name$")
_DIRECT_CHAT_PREFIX = re.compile(r"^(@|user:|.*;)")
"""Discord, Mattermost and iMessage address a direct chat by a user's id with one of these prefixes."""


@dataclass
class Person:
    channel: str
    requested_id: str
    ids: set[str] = field(init=False)
    stable_id: str | None = None
    chat_ids: set[str] = field(default_factory=set)
    """The direct chats in which they have written."""
    names: set[str] = field(default_factory=set)
    usernames: set[str] = field(default_factory=set)

    def __post_init__(self) -> None:
        self.ids = {self.requested_id}

    @property
    def identifiers(self) -> set[str]:
        return self.ids | self.chat_ids | self.names | self.usernames

    def is_sender_of(self, event: Inbound) -> bool:
        """Raises `InvalidInput` if `event` shows that `requested_id` does not identify one person."""
        incoming, sender = event.envelope.incoming, f"{self.channel}:{self.requested_id}"
        if event.envelope.channel != self.channel:
            return False
        if event.envelope.account == self.requested_id:
            raise InvalidInput(f"sender {sender!r} is the bot's own account")
        if incoming.is_group_chat and incoming.target.id == self.requested_id and _is_distinctive(self.requested_id):
            # An anonymous event's sender has this id, which every other member's message contains too.
            raise InvalidInput(f"sender {sender!r} is a group chat, not a person: select the chat by its address")
        stable_id = incoming.stable_sender_id
        if is_echo(event) or self.ids.isdisjoint((*incoming.sender_ids, stable_id)):
            return False
        if None in (stable_id, self.stable_id) or stable_id == self.stable_id:
            return True
        if self.requested_id in incoming.sender_ids:
            choices = f"{self.channel}:{self.stable_id} or {self.channel}:{stable_id}"
            raise InvalidInput(f"sender {sender!r} was used by more than one person: pass {choices}")
        return False

    def add_identifiers(self, event: Inbound) -> None:
        incoming = event.envelope.incoming
        self.stable_id = self.stable_id or incoming.stable_sender_id
        self.ids.update(filter(None, (*incoming.sender_ids, self.stable_id)))
        if not incoming.is_group_chat and incoming.target.id != NO_TARGET.id:
            self.chat_ids.add(incoming.target.id)
        if incoming.sender is not None:
            self.names.update(filter(None, [incoming.sender.name]))
            self.usernames.update(filter(None, [incoming.sender.username]))

    def is_direct_chat(self, target: Target) -> bool:
        user_ids = (target.id, _DIRECT_CHAT_PREFIX.sub("", target.id))
        return target.id in self.chat_ids or (target.kind == "direct" and not self.ids.isdisjoint(user_ids))

    def is_referenced_in(self, value: object, author_name: str | None) -> bool:
        """Return whether the JSON `value` has their id, a mention of them, or their name as that of a sender.

        An id that could be a word or a small number counts only in a mention, or in a field that names a user.
        """
        distinctive_ids = [re.escape(id) for id in self.ids if _is_distinctive(id)]
        mentions = (f"(?i:<@!?{name}|(?<!\\w)@{name})" for name in map(re.escape, self.ids | self.usernames))
        # A minus sign makes a Telegram user's id that of a group.
        tokens = (rf"(?<![^\W_])(?:(?<!-)|(?<=\w-)){id}" for id in distinctive_ids)
        pattern = re.compile(rf"(?:{'|'.join((*mentions, *tokens))})(?!\w|[.-]\w)")
        # A forward can hide the id. A name that the author shares is taken to be the author's.
        names = self.names - {author_name}
        return any(
            pattern.search(text)
            or (text in self.ids and _USER_FIELD.search(path))
            or (text in names and _SENDER_NAME_FIELD.search(path))
            for path, text in _iter_scalars(value)
        )


def is_echo(event: Inbound) -> bool:
    return event.envelope.incoming.own or event.dropped == "own_message"


def contains_quote(event: Inbound, text: str) -> bool:
    """Return whether the text or the raw payload of `event` repeats `text` or a part of it, in any markup."""
    incoming, quoted = event.envelope.incoming, _normalize_text(text)
    own_text = _normalize_text(incoming.body.text)
    raw_texts = {_normalize_text(scalar) for _, scalar in _iter_scalars(incoming.raw)}
    if len(quoted) < MIN_QUOTE_LENGTH:
        return bool(quoted) and quoted != own_text and quoted in raw_texts
    return any(
        candidate[index : index + MIN_QUOTE_LENGTH] in quoted
        for candidate in (own_text, *raw_texts)
        for index in range(len(candidate) - MIN_QUOTE_LENGTH + 1)
    )


def _is_distinctive(id: str) -> bool:
    return id.startswith(("@", "~")) or (len(id) >= MIN_DISTINCTIVE_ID_LENGTH and not id.isalpha())


def _normalize_text(text: str) -> str:
    return "".join(filter(str.isalnum, text.casefold()))


def _iter_scalars(value: object) -> Iterator[tuple[str, str]]:
    """Yield each key, string and integer in `value` as text, with the last two keys of its path."""
    pending = [("", "", value)]
    while pending:
        parent, name, item = pending.pop()
        match item:
            case dict():
                pending += [(name, key, child) for key, child in item.items() if key not in _IGNORED_FIELDS]
                yield from ((name, str(key)) for key in item)
            case list() | tuple():
                pending += [(parent, name, child) for child in item]
            case str() | int():
                yield f"{parent}.{name}", str(item)
