"""Matches an incoming event to the question that it answers, and records that answer.

This happens at ingestion, so that an answer never waits in a queue, and counts even while no worker has handlers.
"""

from collections.abc import Iterable
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from ...adapters import Adapter
from ...domain.inbound import commands, filters, questions
from ...domain.inbound.events import Answered, QuestionOpened
from ...domain.inbound.incoming import Incoming
from ...domain.inbound.state import Inbound, InboundEnvelope
from ...domain.outbound.state import Outbound
from ...projections import open_questions, receipt_index
from ...projections.search import Search, search
from ...store import stream_reader
from ...store.async_event_store import AsyncEventStore
from ...store.sql import SqlSession
from ..state_queries import load_inbound_states

MAX_ASKERS = 50
"""How many of a chat's newest waiting handlers are considered for one event."""
CLOCK_SKEW_SECONDS = 2.0
"""How much earlier than its question the platform may date a typed answer."""


class AnswerMatch(NamedTuple):
    asker_id: str
    answer: Answered | None
    """None if the event refers to a question, but is late, repeated or from the wrong person."""


class _Candidate(NamedTuple):
    asker: Inbound
    opened: QuestionOpened
    answer: Answered


class _ChatSnapshot(NamedTuple):
    askers: list[Inbound]
    question_messages: dict[str, Outbound]
    """The messages of the askers' open questions, by id."""
    parent_id: str | None
    """The id of the message that the event replies to."""
    is_redelivery: bool


class AnswerMatcher:
    def __init__(self, store: AsyncEventStore, channel_name: str, adapter: Adapter) -> None:
        self._store = store
        self._channel_name = channel_name
        self._adapter = adapter
        self._options = adapter.options

    def list_addresses(self, incoming: Incoming, *, includes_parent: bool = True) -> list[str]:
        """Return the addresses whose questions `incoming` may answer: its own, then that of its thread's chat."""
        targets = [replace(incoming.target, id=id) for id in dict.fromkeys(incoming.chat_ids)]
        if includes_parent and incoming.target.thread is not None:
            targets.append(replace(incoming.target, thread=None))
        return [f"{self._channel_name}:{self._adapter.format_target(target)}" for target in targets]

    async def read_asked_addresses(self, events: Iterable[Incoming]) -> set[str]:
        """Return those addresses of `events` that have a question."""
        messages = (incoming for incoming in events if incoming.is_message_or_command)
        # An address that cannot be stored has no question, and must not fail the query.
        addresses = [
            address for incoming in messages for address in self.list_addresses(incoming) if address.isprintable()
        ]
        if not addresses:
            return set()
        return await self._store.read(partial(open_questions.filter_addresses, addresses=addresses))

    async def match_coded_answer(self, id: str, envelope: InboundEnvelope) -> AnswerMatch | None:
        """Match a button click, or a typed answer that includes its question's code."""
        if (coded := questions.parse_coded_answer(envelope.incoming)) is None:
            return None
        query = Search(
            channel=envelope.channel, tag=questions.format_question_tag(coded.code), newest_first=True, limit=MAX_ASKERS
        )
        askers = await self._store.read(
            lambda session: load_inbound_states(session, [row.cause for row in search(session, query) if row.cause])
        )
        rejected, addresses = None, self.list_addresses(envelope.incoming)
        for asker in askers:
            if (question := asker.get_question(coded.code)) is None:
                continue
            opened, is_same_chat = question.opened, question.opened.address in addresses
            # A platform may report a direct chat under another id than the address that the question was sent to.
            is_direct_elsewhere = opened.user_ids and opened.address != asker.envelope.address
            if not (is_same_chat or (is_direct_elsewhere and not envelope.incoming.is_group_chat)):
                continue
            answer = questions.create_answer(opened, envelope.incoming, id, self._read_time(), coded.word)
            if answer is not None and (match := await self._record(asker, answer)):
                return match
            rejected = AnswerMatch(asker.id, None)
        return rejected

    async def match_typed_answer(self, id: str, envelope: InboundEnvelope) -> AnswerMatch | None:
        """Match a message in a chat that has questions. In `interrupt` mode, any other message ends their handlers."""
        incoming = envelope.incoming
        if filters.lacks_mention(incoming, self._options):
            return None
        addresses = self.list_addresses(incoming)
        chat = await self._store.read(partial(_read_chat, id=id, envelope=envelope, addresses=addresses))
        for asker in chat.askers:
            for question in asker.questions:
                if question.answer is not None and question.answer.inbound_id == id:
                    return AnswerMatch(asker.id, question.answer)
        if chat.is_redelivery:
            return None
        candidates = self._list_candidates(id, incoming, chat) if incoming.kind == "message" else []
        # Text goes to the newest question. A decision must not be applied to a question that it may not have meant.
        is_clear = len(candidates) == 1 or all(candidate.opened.kind == "text" for candidate in candidates)
        if candidates and is_clear and (match := await self._record(candidates[0].asker, candidates[0].answer)):
            return match
        # Another item of an album may be the answer, so an album interrupts only when its own turn starts.
        if self._options.dispatch == "interrupt" and not incoming.is_album_item:
            await _interrupt_askers(self._store, chat.askers, id, envelope)
        return None

    def _list_candidates(self, id: str, incoming: Incoming, chat: _ChatSnapshot) -> list[_Candidate]:
        """Return the open questions that `incoming` answers, newest first. A reply to a question answers no other."""
        addresses, now = self.list_addresses(incoming), self._read_time()
        asked = [(asker, question) for asker in chat.askers for question in reversed(asker.questions)]
        replied_to = [
            (asker, question)
            for asker, question in asked
            if question.opened.derive_message_id(asker.id) == chat.parent_id
        ]
        # Some platforms give each message outside a thread a new thread of its own.
        if not (replied_to or incoming.target.thread == incoming.platform_id):
            addresses = self.list_addresses(incoming, includes_parent=False)
        return [
            _Candidate(asker, question.opened, answer)
            for asker, question in replied_to or asked
            if question.is_open
            and question.opened.address in addresses
            and _may_have_seen(incoming, asker, question.opened, chat)
            and (answer := questions.create_answer(question.opened, incoming, id, now))
        ]

    async def _record(self, asker: Inbound, answer: Answered) -> AnswerMatch | None:
        asker = await self._store.update_with_retry(asker, partial(questions.record_answer, answer=answer))
        question = asker.get_question(answer.code)
        recorded = None if question is None else question.answer
        return AnswerMatch(asker.id, recorded) if recorded and recorded.inbound_id == answer.inbound_id else None

    def _read_time(self) -> float:
        return self._store.runtime.read_clock().get_steady_time()


async def interrupt_waiting_turns(store: AsyncEventStore, item: Inbound) -> None:
    """End the turns that wait for an answer in the session of `item`, apart from that of its own album."""

    def read(session: SqlSession) -> list[Inbound]:
        return load_inbound_states(session, open_questions.list_asker_ids(session, item.envelope.address, MAX_ASKERS))

    askers = [asker for asker in await store.read(read) if not asker.is_in_album_of(item)]
    await _interrupt_askers(store, askers, item.id, item.envelope)


async def _interrupt_askers(store: AsyncEventStore, askers: list[Inbound], id: str, envelope: InboundEnvelope) -> None:
    if envelope.incoming.from_bot:
        return
    for asker in askers:
        is_same_session = (asker.envelope.address, asker.envelope.session) == (envelope.address, envelope.session)
        if is_same_session and asker.status == "waiting" and asker.envelope.incoming.kind == "message":
            await store.update_with_retry(asker, partial(commands.request_cancellation, at=store.runtime.now(), by=id))


def _read_chat(session: SqlSession, id: str, envelope: InboundEnvelope, addresses: list[str]) -> _ChatSnapshot:
    incoming, parent_id = envelope.incoming, None
    if incoming.reply_to is not None:
        parent_id = receipt_index.find_message_ids(session, incoming.target.id, incoming.reply_to).get(envelope.channel)
    asker_ids = [
        asker_id for address in addresses for asker_id in open_questions.list_asker_ids(session, address, MAX_ASKERS)
    ]
    askers = load_inbound_states(session, list(dict.fromkeys(asker_ids)))
    message_ids = [
        question.opened.derive_message_id(asker.id)
        for asker in askers
        for question in asker.questions
        if question.is_open
    ]
    states = stream_reader.load_states(session, [id, *message_ids])
    messages = {message_id: state for message_id, state in states.items() if isinstance(state, Outbound)}
    return _ChatSnapshot(askers, messages, parent_id, id in states)


def _may_have_seen(incoming: Incoming, asker: Inbound, opened: QuestionOpened, chat: _ChatSnapshot) -> bool:
    """Return whether the chat may have shown the question when `incoming` was written.

    An answer to an earlier wording looks the same, so a reworded question needs a receipt and tolerates no clock skew.
    """
    message = chat.question_messages.get(opened.derive_message_id(asker.id))
    if message is None or message.attempt is None:
        return False
    if message.id == chat.parent_id:
        return True
    is_reworded = sum(question.opened.name == opened.name for question in asker.questions) > 1 and bool(opened.name)
    tolerance = 0 if is_reworded else CLOCK_SKEW_SECONDS
    if incoming.timestamp is not None and incoming.timestamp < message.attempt.at - tolerance:
        return False
    may_be_posted = message.status in ("sending", "unknown_after_send") or message.unknown_outcome is not None
    return message.status == "sent" or (may_be_posted and not is_reworded)
