"""Pairs each replayed message with its recorded one, and finds the conversations that need a full comparison."""

from collections import OrderedDict

from ...domain.outbound.state import Outbound
from ...projections.search import Search
from .ledger import LedgerReader

MAX_UNPAIRED = 10_000
_UNKEYED_LOOKBACK_SECONDS = 60.0


def _is_same(recorded: Outbound, replayed: Outbound) -> bool:
    contents = [
        (state.status, state.intent.body, [unit.text for unit in state.units]) for state in (recorded, replayed)
    ]
    return contents[0] == contents[1]


class Matcher:
    """A key determines its message's id, so only a message without a key has to be paired by its content."""

    def __init__(self, recording: LedgerReader) -> None:
        self.recorded_ids: dict[str, str] = {}
        """By the replayed id, for the messages without a key."""
        self._claimed_ids: set[str] = set()
        self._recording = recording
        self._recorded = OrderedDict[str, Outbound]()
        self._replayed = OrderedDict[str, Outbound]()
        self._addresses: set[str] = set()

    def find_recorded(self, replayed_id: str) -> Outbound | None:
        id = self.recorded_ids.get(replayed_id, replayed_id)
        state = self._recorded.get(id) or self._recording.find_state(id)
        return state if isinstance(state, Outbound) else None

    def is_replayed(self, recorded_id: str) -> bool:
        return recorded_id in self._replayed or recorded_id in self._claimed_ids

    def pair_unkeyed(self, replayed: Outbound, turn_id: str | None, recorded_time: float) -> None:
        """`turn_id` is the turn whose handler sent `replayed`. Another turn's message is never its counterpart."""
        intent, since = replayed.intent, recorded_time - _UNKEYED_LOOKBACK_SECONDS
        query = Search(channel=intent.channel, conversation=intent.conversation, direction="outbound", since=since)
        for summary in self._recording.search(query):
            if summary.key is not None or summary.id in self._claimed_ids:
                continue
            state = self._recording.find_state(summary.id)
            if isinstance(state, Outbound) and state.intent.action == intent.action:
                if turn_id is not None and self._recording.find_turn_id(state) not in (None, turn_id):
                    continue
                # A live message has no content yet.
                is_live = state.live is not None and not intent.body.text
                if is_live or (state.intent.body, state.intent.reaction) == (intent.body, intent.reaction):
                    self.recorded_ids[replayed.id] = state.id
                    self._claimed_ids.add(state.id)
                    return

    def add_recorded(self, state: Outbound) -> None:
        self._add(self._recorded, state.id, state)

    def add_replayed(self, state: Outbound) -> None:
        """Takes each new state of the message."""
        self._add(self._replayed, self.recorded_ids.get(state.id, state.id), state)

    def list_addresses_to_compare(self) -> set[str]:
        unpaired = (*self._recorded.values(), *self._replayed.values())
        return self._addresses | {state.intent.address for state in unpaired}

    def _add(self, states: OrderedDict[str, Outbound], id: str, state: Outbound) -> None:
        states[id] = state
        if id in self._recorded and id in self._replayed and self._replayed[id].job.state == "done":
            if not _is_same(self._recorded.pop(id), self._replayed.pop(id)):
                self._addresses.add(state.intent.address)
        elif len(states) > MAX_UNPAIRED:
            self._addresses.add(states.popitem(last=False)[1].intent.address)
