"""Finds the transcripts that a replay may not reproduce. A ledger does not record what a handler read."""

from ...domain.tombstone import Tombstone
from ...projections.search import Search
from .ledger import LedgerReader
from .timing import MAX_LAG_SECONDS
from .turn import RecordedTurn

_START_DELAY_SECONDS = 0.1
"""How long after its event a concurrent handler may start. Until then, transcripts omit that event."""
_MAX_TOMBSTONES = 20


def is_raced(recording: LedgerReader, turn: RecordedTurn, read_at: float) -> bool:
    """Return whether the session of a concurrent turn got another message at about the recorded time `read_at`."""
    envelope = turn.state.envelope
    if not envelope.concurrent:
        return False
    since, until = read_at - _START_DELAY_SECONDS, min(turn.ended_at, read_at + MAX_LAG_SECONDS)
    summaries = recording.search(Search(session=envelope.session, since=since, until=until))
    return any(turn.id not in (summary.id, summary.cause) for summary in summaries)


def may_lack_history(recording: LedgerReader, turn: RecordedTurn) -> bool:
    """Return whether a message from before `turn` was removed after it. A tombstone does not show its session."""
    for status in ("pruned", "erased"):
        query = Search(status=status, before=turn.position, newest_first=True, limit=_MAX_TOMBSTONES)
        states = (recording.find_state(summary.id) for summary in recording.search(query))
        if any(isinstance(state, Tombstone) and state.erasure.at > turn.started_at for state in states):
            return True
    return False
