"""What a replay learns about the turns while they run."""

from collections import Counter
from dataclasses import dataclass, field

from ...domain.inbound.state import Inbound

MAX_SKIPPED_IDS = 5
UNFINISHED = "the turn is unfinished"


@dataclass
class Findings:
    turn_count: int = 0
    addresses: set[str] = field(default_factory=set)
    """The conversations with a replayed turn."""
    skipped: Counter[str] = field(default_factory=Counter)
    """The number of events that could not be replayed, by reason."""
    skipped_ids: dict[str, list[str]] = field(default_factory=dict)
    """The first `MAX_SKIPPED_IDS` of those events, by reason."""
    abandoned_ids: set[str] = field(default_factory=set)
    """The turns that were skipped after they had started."""
    raced_ids: set[str] = field(default_factory=set)
    """The turns that read a transcript while another turn was changing it."""
    truncated_ids: set[str] = field(default_factory=set)
    """The turns that read a transcript from which messages may have been removed since."""
    changed_arguments: Counter[str] = field(default_factory=Counter)
    """By step name, how often it got a result that was recorded for other arguments."""
    notes: dict[str, dict[str, list[str]]] = field(default_factory=dict)
    """The differences that are not messages, by address and turn id."""
    crashes: dict[str, str] = field(default_factory=dict)
    """The boundary at which each turn was crashed, by turn id."""
    last_crashes: dict[str, str] = field(default_factory=dict)
    """The same for each conversation's last turn, by address."""

    def add_skipped(self, id: str, reason: str) -> None:
        self.skipped[reason] += 1
        if len(ids := self.skipped_ids.setdefault(reason, [])) < MAX_SKIPPED_IDS:
            ids.append(id)

    def abandon_turn(self, id: str, reason: str) -> bool:
        """Count a started turn as skipped. Return False if it is counted already."""
        if id in self.abandoned_ids:
            return False
        self.abandoned_ids.add(id)
        self.turn_count -= 1
        self.add_skipped(id, reason)
        return True

    def add_note(self, turn: Inbound, note: str) -> None:
        self.notes.setdefault(turn.envelope.address, {}).setdefault(turn.id, []).append(note)
