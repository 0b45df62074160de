"""Selects one person's data, for `erase` and `export` with `sender`. `docs/erasure.md` specifies it."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import batched, chain
from typing import Any

from msgspec import to_builtins

from ...domain.event_registry import JOB_TYPES
from ...domain.inbound.events import Answered, QuestionEvent
from ...domain.inbound.state import Inbound
from ...domain.outbound.state import Outbound
from ...domain.person import Person, contains_quote, is_echo
from ...domain.relation import Reply
from ...domain.target import Target
from ...projections.listing import Pager, list_messages
from ...projections.message_index import Summary, list_ids_by_causes, list_inbound_ids, summarize_stream
from ...projections.search import MAX_POSITION, Search
from ...store import recorder
from ...store.changeset import Changeset
from ...store.database import Database
from ...store.maintenance.log_scan import iter_streams_containing
from ...store.outbox_reader import load_streams
from ...store.stream_reader import PAGE_STREAMS

type Stream = Changeset[Any]


class SenderSelection:
    """The constructor reads the ledger, and blocks. It writes nothing."""

    def __init__(self, database: Database, channel: str, sender_id: str) -> None:
        self.person = Person(channel, sender_id)
        self.summaries: dict[str, Summary] = {}
        """Each message precedes those that were found through it, so they can be erased in reverse order."""
        self.exported_ids: set[str] = set()
        """The messages that disclose no message of another person."""
        self.shared_turn_ids: set[str] = set()
        """The person's events whose handlers also got another person's answer."""
        self.head_position = database.read(recorder.get_head_position)
        self._database = database
        staged = database.read(partial(list_messages, query=Search(after=self.head_position, limit=MAX_POSITION)))
        self._staged_positions = {summary.id: summary.position for summary in staged}
        self._own_ids: set[str] = set()
        self._reassigned_ids: set[str] = set()
        """The person's ids, such as a phone number, that another person has used too."""
        self._withheld_ids: set[str] = set()
        self._input_positions: dict[str, int] = {}
        """For each event whose handler got the person's input, the position after which replies can depend on it."""
        self._texts: defaultdict[tuple[str, str], set[str]] = defaultdict(set)
        """The selected texts, by chat id and platform id."""
        self._sent_texts: set[str] = set()
        self._addresses: set[str] = set()
        merge_target_ids = self._identify_person()
        matching_ids = iter_streams_containing(database, self.person.identifiers)
        self._select_candidates(chain(self._staged_positions, matching_ids, merge_target_ids))
        for id, position in self._input_positions.items():
            self._select_effects(id, position)
        self._scan_conversations("outbound", self._select_indirect_effect)
        self._scan_conversations("inbound", self._select_quote)
        # An echo can have another address than its original, such as a thread or the bot's own chat.
        platform_ids = [platform_id for _, platform_id in self._texts]
        event_ids = database.read(partial(list_inbound_ids, channel=channel, platform_ids=platform_ids))
        for stream in self._iter_streams(event_ids):
            self._select_quote(stream)
        self.exported_ids -= self._withheld_ids

    def _identify_person(self) -> list[str]:
        """Select the person's own events. Return the ids of the events that those were merged into."""
        person, searched, merge_target_ids = self.person, set[str](), dict[str, None]()
        while substrings := person.identifiers - searched:
            searched |= substrings
            for stream in self._iter_streams(iter_streams_containing(self._database, substrings)):
                state = stream.after
                if isinstance(state, Inbound) and person.is_sender_of(state):
                    person.add_identifiers(state)
                    self._own_ids.add(state.id)
                    self._add_stream(stream, is_exported=True)
                    if state.merged_into is not None:
                        merge_target_ids[state.merged_into] = None
                elif isinstance(state, Inbound) and state.envelope.channel == person.channel and not is_echo(state):
                    self._reassigned_ids |= person.ids.intersection(state.envelope.incoming.sender_ids)
                elif isinstance(state, Outbound) and state.intent.channel == person.channel:
                    targets = (state.intent.target, state.target)
                    if targets[0].id != targets[1].id and any(map(person.is_direct_chat, targets)):
                        person.chat_ids.update(target.id for target in targets)
                        self._add_stream(stream, is_exported=False)
        return list(merge_target_ids)

    def _select_candidates(self, ids: Iterable[str]) -> None:
        person, direct_messages, other_ids = self.person, list[tuple[Summary, Target]](), set[str]()
        for stream in self._iter_streams(ids):
            state, summary = stream.after, summarize_stream(stream)
            if isinstance(state, Inbound):
                self._select_turn(stream)
            if summary.channel != person.channel or state.id in self._own_ids:
                continue
            message = state.message
            if person.is_direct_chat(message.target):
                if isinstance(state, Inbound) and message.sender and not (message.sender.is_bot or is_echo(state)):
                    other_ids.add(state.id)
                direct_messages.append((summary, message.target))
            elif message.body.visible_to in person.ids:
                self._add_stream(stream, is_exported=message.body.visible_to not in self._reassigned_ids)
                self._select_effects(state.id, 0)
            elif self._has_reference(stream, summary):
                self._add_stream(stream, is_exported=False)
                if isinstance(state, Outbound):
                    self._select_effects(state.id, 0)
        self._select_direct_messages(direct_messages, other_ids)

    def _select_turn(self, stream: Stream) -> None:
        """Select an event whose handler got the person's input. A turn collects the messages of only one sender."""
        state: Inbound = stream.after
        answers = [
            (position, event.inbound_id in self._own_ids or self._is_own_answer(state, event))
            for position, event in zip(stream.positions, stream.events, strict=True)
            if isinstance(event, Answered) and event.inbound_id is not None
        ]
        inputs = [(0, state.id in self._own_ids), *answers]
        if own_positions := [position for position, is_own in inputs if is_own]:
            self._add_stream(stream, is_exported=False)
            self._input_positions[state.id] = own_positions[0]
            if len(own_positions) < len(inputs) and state.id in self._own_ids:
                self.shared_turn_ids.add(state.id)

    def _is_own_answer(self, asker: Inbound, answer: Answered) -> bool:
        """The answer's own event may have been pruned."""
        question, person = asker.get_question(answer.code), self.person
        is_same_channel = question is not None and question.opened.address.startswith(f"{person.channel}:")
        return is_same_channel and answer.sender is not None and answer.sender.id in person.ids

    def _has_reference(self, stream: Stream, summary: Summary) -> bool:
        """A question that the person did not answer has only their id, which does not justify erasing its asker."""
        state = stream.after
        if isinstance(state, Inbound) and not self.person.ids.isdisjoint(state.envelope.incoming.sender_ids):
            return False  # Its sender is another owner of a reassigned id.
        if summary.session in (f"{summary.to}:{id}" for id in self.person.ids):
            return True
        sender = state.message.sender
        events = [event for event in stream.events if not isinstance(event, QuestionEvent)]
        return self.person.is_referenced_in(to_builtins(events), sender and sender.name)

    def _select_direct_messages(self, messages: list[tuple[Summary, Target]], other_ids: set[str]) -> None:
        """`other_ids` are the events of other people among `messages`.

        Another person writes in the chat if it has become a group, or if its id, such as a nick, was reassigned.
        """
        shared_chat_ids = self._reassigned_ids | {target.id for summary, target in messages if summary.id in other_ids}
        for summary, target in sorted(messages, key=lambda pair: pair[0].position):
            is_shared = target.id in shared_chat_ids
            if summary.id in other_ids or summary.cause in other_ids:
                other_ids.add(summary.id)
            elif target.kind == "direct" or not is_shared:
                self.summaries.setdefault(summary.id, summary)
                if not is_shared:
                    self.exported_ids.add(summary.id)

    def _select_effects(self, cause_id: str, after: int) -> None:
        """Select the direct and indirect effects of `cause_id` that have an event after the position `after`."""
        ids = [cause_id]
        while ids := self._database.read(partial(list_ids_by_causes, causes=ids)):
            for stream in self._iter_streams(ids):
                if stream.positions[-1] > after:
                    self._add_effect(stream, cause_id)

    def _add_effect(self, stream: Stream, cause_id: str) -> None:
        intent = stream.after.intent
        trigger_id = intent.relation.inbound if isinstance(intent.relation, Reply) else None
        if intent.target_message_id and trigger_id and trigger_id not in self._own_ids:
            # Another person's click made this edit, which the export of the original would show too.
            self._withheld_ids |= {stream.after.id, intent.target_message_id}
        is_visible = intent.body.visible_to in (None, *self.person.ids)
        is_private = cause_id in self.exported_ids and cause_id not in self.shared_turn_ids
        self._add_stream(stream, is_exported=is_visible and is_private)

    def _scan_conversations(self, direction: str, select: Callable[[Stream], None]) -> None:
        for address in sorted(self._addresses):
            channel, _, conversation = address.partition(":")
            pager = Pager(Search(channel=channel, conversation=conversation, direction=direction), PAGE_STREAMS)
            while page := self._database.read(pager.read_page):
                for stream in self._iter_streams(summary.id for summary in page):
                    select(stream)

    def _select_indirect_effect(self, stream: Stream) -> None:
        """Select a reply that is indexed under another cause, as a click's edit is, or that is still in the outbox."""
        relation = stream.after.intent.relation
        turn_id = relation.inbound if isinstance(relation, Reply) else None
        if turn_id in self._input_positions and stream.positions[-1] > self._input_positions[turn_id]:
            self._add_effect(stream, turn_id)

    def _select_quote(self, stream: Stream) -> None:
        """Select an echo of a selected message, or a reply, click or reaction that repeats its text."""
        state, incoming = stream.after, stream.after.envelope.incoming
        subject_texts, parent_texts = (
            self._texts.get((incoming.target.id, id), ()) for id in (incoming.platform_id, incoming.reply_to)
        )
        is_quote = any(contains_quote(state, text) for text in (*subject_texts, *parent_texts))
        if is_quote or (is_echo(state) and (subject_texts or incoming.body.text.strip() in self._sent_texts)):
            self.summaries.setdefault(state.id, summarize_stream(stream))

    def _add_stream(self, stream: Stream, *, is_exported: bool) -> None:
        state, summary = stream.after, summarize_stream(stream)
        self.summaries.setdefault(state.id, summary)
        if is_exported:
            self.exported_ids.add(state.id)
        message = state.message
        if isinstance(state, Outbound):
            platform_ids = [part.platform_id for part in (*state.parts, *state.duplicates)]
            self._sent_texts |= {text.strip() for unit in state.units for text in (unit.text, unit.plain) if text}
        elif state.id in self._own_ids:
            platform_ids = [state.envelope.incoming.platform_id]
        else:
            return
        self._addresses.add(summary.to)
        for id in filter(None, platform_ids):
            if isinstance(state, Outbound) or state.envelope.incoming.kind not in ("action", "reaction"):
                self._texts[message.target.id, id].add(message.body.text)

    def _iter_streams(self, ids: Iterable[str]) -> Iterator[Stream]:
        """Yield the messages among `ids`, in that order."""
        for page in batched(ids, PAGE_STREAMS, strict=False):
            streams = self._database.read(partial(load_streams, ids=page))
            for id in page:
                if (stream := streams.get(id)) and isinstance(stream.after, JOB_TYPES):
                    stream.positions = stream.positions or [self._staged_positions.get(id, MAX_POSITION)]
                    yield stream
