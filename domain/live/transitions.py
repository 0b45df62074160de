"""The transition table of a live message's phase. Both this table and the outbound table must allow an event."""

from typing import Literal, get_args

from ..outbound import events as outbound
from ..state_machine import SAME, StateTable, TransitionRule
from . import events as e

type LivePhase = Literal["idle", "previewing", "finalizing", "finalized", "cancelled"]

LIVE_PHASES: tuple[LivePhase, ...] = get_args(LivePhase.__value__)
IDLE, PREVIEWING, FINALIZING, FINALIZED, CANCELLED = LIVE_PHASES
OPEN = (IDLE, PREVIEWING)
PREVIEWED = (PREVIEWING, FINALIZING, FINALIZED, CANCELLED)
CLOSED = (FINALIZING, FINALIZED, CANCELLED)

LIVE = StateTable(
    "live",
    LIVE_PHASES,
    [
        TransitionRule(OPEN, e.PreviewStarted, PREVIEWING),
        TransitionRule(PREVIEWED, [e.PreviewEdited, e.PreviewShown, e.PreviewFailed], SAME),
        TransitionRule([*OPEN, CANCELLED], e.LiveTakenOver, PREVIEWING, when="call_count"),
        TransitionRule([IDLE, CANCELLED], e.LiveTakenOver, IDLE),
        TransitionRule(OPEN, e.FinalRecorded, FINALIZING),
        TransitionRule(FINALIZING, e.PreviewsAbandoned, SAME),
        TransitionRule([*OPEN, FINALIZING], outbound.Failed, FINALIZING),
        TransitionRule(FINALIZING, outbound.ReceiptCommitted, FINALIZED),
        TransitionRule(OPEN, e.LiveInterrupted, CANCELLED),
        TransitionRule([*OPEN, FINALIZING], [outbound.Cancelled, outbound.Suppressed], CANCELLED),
        TransitionRule(CLOSED, e.CLEANUP_EVENTS, SAME),
    ],
)
