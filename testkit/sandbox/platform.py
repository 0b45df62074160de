"""The platform behind all of an application's simulated channels. Its chats are addresses, such as `tg:12345`."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from contextlib import AbstractContextManager
from typing import Any

from msgspec.structs import replace

from ...adapters import Adapter
from ...adapters.qa import PostedMessage, QAPlatform, Update
from ...adapters.qa.platform import Entry
from ...adapters.qa.updates import ReactionChange
from ...domain.errors import InvalidMessage
from ...domain.failure import Failure
from ...domain.inbound.incoming import Incoming
from ...domain.target import Target, split_address

DRAFT = "draft"
"""The `PostedMessage.kind` of a preview that is not a message. It is stored as deleted."""


def get_channel_name(address: str) -> str:
    return address.partition(":")[0]


class SimulatedPlatform(QAPlatform):
    """Without `channels`, it is a plain `QAPlatform`. A `chat` to read or to fail may also be a channel's name."""

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self.channels: Mapping[str, Adapter] = {}
        """The real adapters, which parse addresses."""
        self.bridged_channels: Collection[str] = ()
        self.recorded_counts: Counter[str] = Counter()
        """By channel, how many of its updates the bot has recorded."""
        self.delivered_events: dict[str, Incoming] = {}
        """The arguments of `deliver`, by update id."""
        self._delivered_message_ids: set[str | None] = set()
        self._delivered_targets: dict[str, Target] = {}
        self._updates: dict[str, list[Update]] = defaultdict(list)

    def format_address(self, channel: str, target: Target) -> str:
        return f"{channel}:{self.channels[channel].format_target(target)}"

    def parse_address(self, address: str) -> tuple[str, Target]:
        """Return the channel and the target of `address`. Raises `InvalidMessage` if it is invalid."""
        channel, target_text = split_address(address)
        target = self._delivered_targets.get(address) or self._get_adapter(channel).parse_target(target_text)
        # A recorded event knows the kind of its chat, which an address does not always show.
        return channel, self._delivered_targets.get(self.format_address(channel, target), target)

    def say(self, chat: str, text: str = "", *, sender: str | None = None, **fields: Any) -> Update:
        if not self.channels:
            return super().say(chat, text, sender=sender, **fields)
        channel, target = self.parse_address(chat)
        self._require_receiver(channel)
        sender = sender or self.get_default_sender(channel, target)
        return self._add_update(self.format_address(channel, target), sender, text, fields)

    def deliver(self, channel: str, incoming: Incoming) -> Update:
        """Add `incoming`, which the bot receives unchanged on `channel`, and return its update."""
        self._require_receiver(channel)
        if not isinstance(incoming, Incoming):
            raise TypeError(f"incoming must be an Incoming, got {type(incoming).__name__}")
        address = self.format_address(channel, incoming.target)
        fields = {"message": incoming.platform_id, "thread": incoming.thread}
        update = self._add_update(address, incoming.sender.id if incoming.sender else "", incoming.body.text, fields)
        self.delivered_events[update.id], self._delivered_targets[address] = incoming, incoming.target
        self._delivered_message_ids.add(incoming.platform_id)
        return update

    def shown(self, chat: str | None = None) -> list[PostedMessage]:
        return super().shown(self._normalize_selector(chat))

    def fail(self, failure: Failure, *, chat: str | None = None, **options: Any) -> None:
        super().fail(failure, chat=self._normalize_selector(chat), **options)

    def was_injected(self, failure: Failure) -> bool:
        """Return whether `fail` was called with a failure of the same kind."""
        return any(fault.failure.kind == failure.kind for fault in self._faults)

    def get_message(self, id: str | None) -> PostedMessage | None:
        return self._messages.get(id or "")

    @property
    def has_unrecorded_update(self) -> bool:
        with self.lock():
            return any(len(updates) > self.recorded_counts[channel] for channel, updates in self._updates.items())

    def lock(self) -> AbstractContextManager[None]:
        """Apply the entries of other processes, and keep them from adding more during the `with` block."""
        return self._lock_and_sync()

    def sync(self) -> None:
        """Apply the entries of other processes."""
        with self.lock():
            pass

    def list_updates(self, channel: str, start: int, limit: int) -> list[Update]:
        return self._updates[channel][start : start + limit]

    async def wait_for_channel_updates(self, channel: str, known_count: int, timeout: float) -> None:
        """Unless `channel` has more than `known_count` updates, wait for any new entry, or for `timeout` seconds."""
        if len(self._updates[channel]) <= known_count:
            await self.wait_for_updates(len(self._feed), timeout)

    def change_reaction(self, change: ReactionChange) -> None:
        if change.message in self._delivered_message_ids:
            self._append(change)
        else:
            super().change_reaction(change)

    def show_draft(self, message: PostedMessage) -> None:
        draft = self.find(message.key)
        message = replace(message, kind=DRAFT, deleted=True)
        if draft is None:
            self.post(message, 0.0)
        else:
            self._append(replace(message, id=draft.id, at=draft.at))

    def _get_adapter(self, channel: str) -> Adapter:
        if channel not in self.channels:
            raise InvalidMessage(f"channel must be one of the simulated {sorted(self.channels)}, got {channel!r}")
        return self.channels[channel]

    def _require_receiver(self, channel: str) -> None:
        if self._get_adapter(channel).receiver is None:
            raise InvalidMessage(f"the channel {channel!r} cannot receive: configure its settings for receiving")
        if channel in self.bridged_channels:
            advice = "call the code that passes events to its bridge, in sandbox.run"
            raise InvalidMessage(f"the channel {channel!r} has a bridge, so the engine does not receive it: {advice}")

    def get_default_sender(self, channel: str, target: Target) -> str:
        """Return the user whose direct chat is `target`. Its id may have a prefix, as in `@123` or `user:123`."""
        if target.kind != "direct":
            return "someone"
        get_direct_target = self.channels[channel].get_direct_target
        suffixes = (target.id[index:] for index in range(len(target.id)))
        return next((id for id in suffixes if (direct := get_direct_target(id)) and direct.id == target.id), target.id)

    def _normalize_selector(self, chat: str | None) -> str | None:
        if chat is None or not self.channels or chat in self.channels:
            return chat
        return self.format_address(*self.parse_address(chat))

    def _matches_chat(self, selector: str | None, chat: str) -> bool:
        is_channel = selector in self.channels and selector == get_channel_name(chat)
        return is_channel or super()._matches_chat(selector, chat)

    def _apply_entry(self, entry: Entry) -> None:
        if isinstance(entry, Update):
            self._updates[get_channel_name(entry.chat)].append(entry)
        super()._apply_entry(entry)
