"""Compares one conversation in the recording and in the replay, turn by turn."""

from collections import defaultdict
from dataclasses import dataclass
from functools import cache
from math import inf

from ...domain.inbound.state import Inbound
from ...domain.outbound.state import Outbound
from ...domain.target import split_address
from ...domain.tombstone import Tombstone
from ...projections.search import Search
from .findings import Findings
from .ledger import LedgerReader, Stream
from .sources import Recording
from .turn import RecordedTurn
from .views import ShownMessage, View, get_question_code, list_shown_messages


@dataclass(frozen=True)
class Difference:
    """The messages of one turn in one conversation."""

    address: str
    inbound_id: str | None
    """None for the messages that are not replies."""
    at: float | None
    """When the event was recorded, in Unix seconds."""
    text: str
    """The event's text, or the value of its button or reaction."""
    recorded: list[str]
    """What the reader saw, one string for each message."""
    replayed: list[str]
    """What they would see now."""
    notes: list[str]


class Comparison:
    def __init__(
        self, recording: Recording, replay: LedgerReader, findings: Findings, recorded_ids: dict[str, str], address: str
    ) -> None:
        """`recorded_ids` maps the ids of replayed messages without a key to those in the recording."""
        self._recording, self._replay, self._findings, self._address = recording, replay, findings, address
        self._recorded_ids = recorded_ids
        self._find_turn = cache(self._read_turn)

    def list_differences(self) -> list[Difference]:
        recorded, replayed = self._read_messages(self._recording), self._read_messages(self._replay)
        if self._recording.is_export and not recorded and self._address not in self._findings.addresses:
            return []
        recorded = {id: stream for id, stream in recorded.items() if id in replayed or self._is_expected(stream)}
        ignored_ids = {id for id in recorded | replayed if self._is_ignored(id, recorded.get(id), replayed.get(id))}
        # A copy of a recorded edit must not hide a new one.
        replayed_streams = sorted(replayed.items(), key=lambda item: item[0] not in recorded and _is_revision(item[1]))
        before = self._group(self._recording, [stream for id, stream in recorded.items() if id not in ignored_ids], {})
        after = self._group(
            self._replay, [stream for id, stream in replayed_streams if id not in ignored_ids], recorded
        )
        notes, differences = self._findings.notes.get(self._address, {}), []
        positions = {id: stream.positions[0] for id, stream in recorded.items()}
        for turn_id in before | after | notes:
            turn, messages = self._find_turn(turn_id), after[turn_id]
            if turn is None or turn.state.steps or turn.is_interrupted:
                # Some of these messages are copies, whose order among the others means nothing.
                messages.sort(key=lambda message: positions.get(self._get_recorded_id(message.original.id), inf))
            views = [message.view for message in before[turn_id]], [message.view for message in messages]
            if views[0] == views[1] and turn_id not in notes:
                continue
            difference = self._build_difference(turn_id, *views, notes.get(turn_id or "", []))
            if turn_id in self._findings.raced_ids and not difference.notes:
                self._findings.abandon_turn(turn_id, "the handler's transcript raced a concurrent turn")
            else:
                differences.append(difference)
        return sorted(differences, key=lambda difference: difference.at or inf)

    def _get_recorded_id(self, replayed_id: str) -> str:
        return self._recorded_ids.get(replayed_id, replayed_id)

    def _read_messages(self, ledger: LedgerReader) -> dict[str, Stream]:
        channel, conversation = split_address(self._address)
        pages = ledger.iter_summaries(Search(channel=channel, conversation=conversation, direction="outbound"))
        streams = (stream for page in pages for stream in ledger.read_page([summary.id for summary in page]))
        return {
            self._get_recorded_id(stream.after.id): stream for stream in streams if isinstance(stream.after, Outbound)
        }

    def _read_turn(self, id: str | None) -> RecordedTurn | None:
        """Return None unless the event was replayed, rather than copied or left out."""
        recorded, replayed = (ledger.find_stream(id or "") for ledger in (self._recording, self._replay))
        if recorded is None or replayed is None or not isinstance(recorded.after, Inbound):
            return None
        return None if recorded.events == replayed.events else RecordedTurn(recorded)

    def _is_expected(self, recorded: Stream) -> bool:
        turn = self._find_turn(self._recording.find_turn_id(recorded.after))
        return turn is not None and not turn.may_omit(recorded)

    def _is_ignored(self, id: str, recorded: Stream | None, replayed: Stream | None) -> bool:
        """Return whether a difference in this message would not be caused by the bot's code."""
        stream, ledger = (recorded, self._recording) if recorded else (replayed, self._replay)
        assert stream is not None
        message: Outbound = stream.after
        turn = self._find_turn(ledger.find_turn_id(message))
        if turn is not None and (turn.id in self._findings.abandoned_ids or turn.is_obsolete_notice(message)):
            return True
        if recorded is None or not message.has_content:
            is_interrupted = turn is not None and turn.is_interrupted and self._is_interrupted(turn.id)
            return is_interrupted or isinstance(self._recording.find_state(id), Tombstone)
        # The platform or an operator decided its outcome.
        is_unsent = message.status != "sent" and not message.is_suppressed
        return is_unsent and replayed is not None and replayed.after.intent.body == message.intent.body

    def _is_interrupted(self, turn_id: str) -> bool:
        stream = self._replay.find_stream(turn_id)
        return stream is not None and RecordedTurn(stream).is_interrupted

    def _group(
        self, ledger: LedgerReader, streams: list[Stream], recorded: dict[str, Stream]
    ) -> defaultdict[str | None, list[ShownMessage]]:
        """A message with a counterpart in `recorded` is in that one's turn, since several turns can use one key."""
        groups = defaultdict[str | None, list[ShownMessage]](list)
        for message in list_shown_messages(streams):
            original, counterpart = message.original, recorded.get(self._get_recorded_id(message.original.id))
            turn_id = self._recording.find_turn_id(counterpart.after) if counterpart else ledger.find_turn_id(original)
            code = get_question_code(original)
            if not (code and turn_id and _is_asked_again(ledger.find_state(turn_id), code)):
                groups[turn_id].append(message)
        return groups

    def _build_difference(
        self, turn_id: str | None, recorded: list[View], replayed: list[View], notes: list[str]
    ) -> Difference:
        state, replayed_state = self._recording.find_state(turn_id or ""), self._replay.find_state(turn_id or "")
        at, text, notes = None, "", [*notes]
        if isinstance(state, Inbound):
            at, text = state.accepted_at, state.envelope.incoming.body.text or state.envelope.incoming.value or ""
        else:
            recorded, replayed = _subtract(recorded, replayed), _subtract(replayed, recorded)
        if isinstance(replayed_state, Inbound) and self._find_turn(turn_id) is not None:
            if replayed_state.status == "dead_letter":
                notes.append(f"the handler failed: {replayed_state.error}")
            if replayed_state.dropped is not None:
                notes.append(f"the event is dropped: {replayed_state.dropped}")
        if turn_id in self._findings.truncated_ids:
            notes.append("its transcript may lack messages that were pruned or erased after this turn")
        texts = [[view.format(is_detailed=False) for view in views] for views in (recorded, replayed)]
        if texts[0] == texts[1] and recorded != replayed:
            texts = [[view.format(is_detailed=True) for view in views] for views in (recorded, replayed)]
        return Difference(self._address, turn_id, at, text, texts[0], texts[1], notes)


def _is_revision(stream: Stream) -> bool:
    return stream.after.intent.target_message_id is not None


def _is_asked_again(turn: object, code: str) -> bool:
    """Return whether a rerun replaced the question. A replay repeats only the last run."""
    if not isinstance(turn, Inbound) or (question := turn.get_question(code)) is None or not question.opened.name:
        return False
    return [other for other in turn.questions if other.opened.name == question.opened.name][-1] is not question


def _subtract(views: list[View], others: list[View]) -> list[View]:
    remaining = [*views]
    for view in others:
        if view in remaining:
            remaining.remove(view)
    return remaining
