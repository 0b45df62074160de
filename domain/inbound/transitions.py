"""The transition table of an inbound event's status."""

from typing import Literal, get_args

from ..state_machine import SAME, StateTable, TransitionRule
from . import events as e

type InboundStatus = Literal["received", "handling", "waiting", "handled", "dropped", "dead_letter"]

INBOUND_STATUSES: tuple[InboundStatus, ...] = get_args(InboundStatus.__value__)
RECEIVED, HANDLING, WAITING, HANDLED, DROPPED, DEAD_LETTER = INBOUND_STATUSES
RUNNING = (HANDLING, WAITING)

INBOUND = StateTable(
    "inbound",
    INBOUND_STATUSES,
    [
        TransitionRule([RECEIVED, WAITING, DEAD_LETTER], e.Dropped, DROPPED),
        TransitionRule(RECEIVED, e.Collected, SAME),
        TransitionRule(RECEIVED, e.Merged, HANDLED),
        TransitionRule(RECEIVED, e.HandlerStarted, HANDLING),
        TransitionRule(RUNNING, [e.HandlerFailed, e.HandedOver, e.StepHeld], RECEIVED),
        TransitionRule(RUNNING, [e.StepStarted, e.StepFailed, e.StepDiverged], SAME),
        TransitionRule(INBOUND_STATUSES, e.StepCompleted, SAME),
        TransitionRule([*RUNNING, DEAD_LETTER], e.StepCleared, SAME),
        TransitionRule(RUNNING, e.Handled, HANDLED),
        TransitionRule([RECEIVED, *RUNNING], e.Interrupted, HANDLED),
        TransitionRule(RUNNING, e.Asked, WAITING),
        TransitionRule(RUNNING, [e.QuestionOpened, e.QuestionWithdrawn, e.AnswerDelivered, e.SessionReset], SAME),
        TransitionRule([RECEIVED, *RUNNING], [e.Answered, e.CancellationRequested], SAME),
        TransitionRule(RUNNING, e.ReplyCorrected, SAME),
        TransitionRule(WAITING, e.WaitEnded, HANDLING),
        TransitionRule(RECEIVED, e.DeadLettered, DEAD_LETTER),
        TransitionRule(DEAD_LETTER, e.Retried, RECEIVED),
        TransitionRule(INBOUND_STATUSES, [e.ReplySuperseded, e.Released, e.Acked], SAME),
        TransitionRule(INBOUND_STATUSES, e.Nacked, SAME, when="is_unacked"),
    ],
)
