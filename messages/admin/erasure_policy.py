"""Selects the messages to remove: the scope of a conversation for `erase`, and the retention policy of `prune`."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple, Self, get_args

from ...domain.chat_ids import contains_id
from ...domain.errors import InvalidInput
from ...domain.event_registry import JOB_TYPES
from ...domain.inbound.events import QuestionOpened
from ...domain.inbound.state import Inbound
from ...domain.outbound.events import Rerouted
from ...domain.outbound.state import Outbound
from ...domain.target import Target, split_address
from ...projections import message_index
from ...projections.listing import list_messages
from ...projections.message_index import Summary, summarize_stream
from ...projections.search import Search
from ...store import stream_reader
from ...store.changeset import Changeset
from ...store.maintenance import stream_erasure
from ...store.outbox_reader import load_streams
from ...store.sql import SqlSession

FINISHED_STATUSES = ("sent", "cancelled", "handled", "dropped")

type UnresolvedStatus = Literal["failed", "unknown_after_send", "dead_letter"]
"""An operator may still retry or resolve these, so they are pruned only on request."""

UNRESOLVED_STATUSES: tuple[UnresolvedStatus, ...] = get_args(UnresolvedStatus.__value__)


class ConversationScope(NamedTuple):
    channel: str
    addresses: list[str]
    """More than one if the platform has migrated the chat to a new id."""
    chat_ids: set[str]
    thread: str | None

    def is_in_raw_payload(self, session: SqlSession, stream: Changeset[Any]) -> bool:
        """Match an inbound event that its adapter assigned to no chat."""
        if not isinstance(stream.after, Inbound):
            return False
        raw = stream.after.envelope.incoming.raw
        return contains_id(raw, self.chat_ids) and (self.thread is None or contains_id(raw, [self.thread]))


def is_in_child_conversation(address: str, session: SqlSession, stream: Changeset[Any]) -> bool:
    """Match an inbound event at `address/...`, such as an aiogram bot's inline or checkout query."""
    return isinstance(stream.after, Inbound) and stream.after.envelope.address.startswith(f"{address}/")


def find_scope(address: str, session: SqlSession) -> ConversationScope:
    channel, conversation = split_address(address)
    target = _find_target(session, channel, conversation)
    chat_id = conversation if target is None else target.id
    chat_ids, migrations = {chat_id}, _list_chat_migrations(session, channel)
    while linked_ids := {id for migration in migrations if migration & chat_ids for id in migration} - chat_ids:
        chat_ids |= linked_ids
    addresses = sorted({f"{channel}:{conversation.replace(chat_id, id, 1)}" for id in chat_ids})
    return ConversationScope(channel, addresses, chat_ids, target.thread if target else None)


def list_linked_ids(addresses: Collection[str], session: SqlSession) -> list[str]:
    """Return the messages of other chats that share content with `addresses`, through a question asked with `to`."""
    ids = [
        id
        for page in stream_erasure.iter_streams_with_topic(session, QuestionOpened.TOPIC)
        for asker in stream_reader.load_states(session, page).values()
        if isinstance(asker, Inbound)
        for id in _iter_linked_ids(session, asker, addresses)
    ]
    return list(dict.fromkeys(ids))


def _iter_linked_ids(session: SqlSession, asker: Inbound, addresses: Collection[str]) -> Iterator[str]:
    is_asker_erased = asker.envelope.address in addresses
    for question in asker.questions:
        is_chat_erased = question.opened.address in addresses
        if is_chat_erased and not is_asker_erased:
            # The answer is an event of the asker's stream, and the hash chain allows only a whole stream's removal.
            if question.answer is not None and question.answer.inbound_id is not None:
                yield asker.id
        elif is_asker_erased and not is_chat_erased:
            message_id = question.opened.derive_message_id(asker.id)
            yield from (*message_index.list_ids_by_cause(session, message_id), message_id)
            if question.answer is not None and question.answer.inbound_id is not None:
                yield question.answer.inbound_id


def _find_target(session: SqlSession, channel: str, conversation: str) -> Target | None:
    """Read the target from a stored message, because the channel's adapter may not be configured."""
    summaries = list_messages(session, Search(channel=channel, conversation=conversation, limit=5))
    for stream in load_streams(session, [summary.id for summary in summaries]).values():
        if isinstance(stream.after, Inbound):
            return stream.after.envelope.incoming.target
        if isinstance(stream.after, Outbound):
            return stream.after.intent.target
    return None


def _list_chat_migrations(session: SqlSession, channel: str) -> set[frozenset[str]]:
    """Return the old and new id of each rerouted chat."""
    return {
        frozenset((state.intent.target.id, state.target.id))
        for ids in stream_erasure.iter_streams_with_topic(session, Rerouted.TOPIC)
        for state in stream_reader.load_states(session, ids).values()
        if isinstance(state, Outbound) and state.intent.channel == channel
    }


class PruneCount(int):
    """The number of messages pruned."""

    kept: Mapping[UnresolvedStatus, int]
    """The number of old failed, unknown and dead-letter messages that remain, by status."""

    def __new__(cls, pruned_count: int, kept: Mapping[UnresolvedStatus, int] | None = None) -> Self:
        count = super().__new__(cls, pruned_count)
        count.kept = dict(kept or {})
        return count


class PrunePolicy:
    def __init__(self, cutoff: float, include: Collection[str]) -> None:
        is_collection = isinstance(include, Collection) and not isinstance(include, str)
        if not is_collection or any(status not in UNRESOLVED_STATUSES for status in include):
            choices = ", ".join(UNRESOLVED_STATUSES)
            raise InvalidInput(f"include must be a list of statuses from {choices}, got {include!r}")
        self.cutoff = cutoff
        self.retained_counts = Counter[UnresolvedStatus]()
        self._included_statuses = tuple(include)

    def find_prunable(self, ids: Sequence[str], session: SqlSession) -> dict[str, Summary]:
        """Return the prunable messages among `ids`, and among those that `_has_dependents` may have kept for them."""
        streams = list(stream_reader.read_streams(session, ids))
        intents = (stream.after.intent for stream in streams if isinstance(stream.after, Outbound))
        target_ids = [intent.target_message_id for intent in intents if intent.target_message_id is not None]
        related_ids = {*target_ids, *message_index.list_ids_by_causes(session, [*ids, *target_ids])}
        streams += stream_reader.read_streams(session, list(related_ids.difference(ids)))
        return {stream.after.id: summarize_stream(stream) for stream in streams if self.is_prunable(session, stream)}

    def is_prunable(self, session: SqlSession, stream: Changeset[Any]) -> bool:
        state = stream.after
        if not isinstance(state, JOB_TYPES) or stream.events[-1].at >= self.cutoff:
            return False
        if state.job.state == "done" and self._is_final(stream) and not self._has_dependents(session, state):
            return True
        if state.status in UNRESOLVED_STATUSES:
            self.retained_counts[state.status] += 1
        return False

    def _is_final(self, stream: Changeset[Any]) -> bool:
        """Return whether the message will never run again: it is finished, or this run includes it."""
        state, is_old = stream.after, stream.events[-1].at < self.cutoff
        is_included = state.status in self._included_statuses and state.job.state == "done" and is_old
        return is_included or state.status in FINISHED_STATUSES

    def _has_dependents(self, session: SqlSession, state: Outbound | Inbound) -> bool:
        intent = state.intent if isinstance(state, Outbound) else None
        # A handler that runs again needs its earlier replies.
        causes = stream_reader.read_streams(session, [intent.cause] if intent and intent.cause else [])
        if any(isinstance(cause.after, Inbound) and not self._is_final(cause) for cause in causes):
            return True
        # An unfinished edit or delete needs the receipts of its target and of the earlier revisions.
        effect_ids = message_index.list_ids_by_cause(
            session, (intent and intent.target_message_id) or state.id, unsent=True
        )
        return any(
            isinstance(effect.after, Outbound) and effect.after.intent.target_message_id and not self._is_final(effect)
            for effect in stream_reader.read_streams(session, effect_ids)
        )
