"""The transition table of an outbound message's status. An event that it does not allow raises `IllegalMove`."""

from typing import Literal, get_args

from ..live import events as live
from ..state_machine import SAME, StateTable, TransitionRule
from . import events as e

type Status = Literal["pending", "sending", "unknown_after_send", "committing", "sent", "failed", "cancelled"]

STATUSES: tuple[Status, ...] = get_args(Status.__value__)
PENDING, SENDING, UNKNOWN, COMMITTING, SENT, FAILED, CANCELLED = STATUSES
ENDED = (SENT, FAILED, CANCELLED)
CANCELLABLE = (PENDING, UNKNOWN, FAILED)

OUTBOUND = StateTable(
    "outbound",
    STATUSES,
    [
        TransitionRule(PENDING, [e.Queued, e.BecameDue, e.BatchRendered, e.UnitPrepared, e.UnitReplaced], SAME),
        TransitionRule(PENDING, [e.Rerouted, e.Deferred, e.DeferralEnded, e.Overtaken], SAME),
        TransitionRule(PENDING, e.AttemptStarted, SENDING, when="is_rendered"),
        TransitionRule(SENDING, [e.AttemptRecovered, e.CancellationRequested], SAME),
        TransitionRule(SENDING, e.PartRecorded, COMMITTING, when="is_complete"),
        TransitionRule(SENDING, e.PartRecorded, PENDING),
        TransitionRule([PENDING, SENDING], e.UnitSkipped, COMMITTING, when="is_complete"),
        TransitionRule([PENDING, SENDING], e.UnitSkipped, PENDING),
        TransitionRule([PENDING, SENDING], e.RetryScheduled, PENDING),
        TransitionRule([PENDING, SENDING], e.Failed, FAILED, when="has_known_outcome"),
        TransitionRule(SENDING, e.OutcomeUnknown, UNKNOWN),
        TransitionRule([PENDING, UNKNOWN], e.Restored, SAME),
        TransitionRule(PENDING, e.PossiblySent, UNKNOWN, when="is_rendered"),
        TransitionRule([PENDING, SENDING], e.RepeatRuledOut, UNKNOWN, when="doubtful"),
        TransitionRule(UNKNOWN, e.Found, COMMITTING, when="is_complete"),
        TransitionRule(UNKNOWN, e.Found, PENDING),
        TransitionRule(UNKNOWN, [e.RepeatAllowed, e.ProvedNotSent, e.ResendChosen], PENDING),
        TransitionRule(UNKNOWN, [e.CheckUnresolved, e.Held], SAME),
        TransitionRule(UNKNOWN, e.LateArrivalWindowEnded, SAME, when="is_held"),
        TransitionRule([UNKNOWN, CANCELLED], e.LateArrivalPossible, SAME, when="may_be_posted"),
        TransitionRule([UNKNOWN, *ENDED], [e.CheckDeferred, e.PlaceholderStarted, e.PlaceholderRemoved], SAME),
        TransitionRule([PENDING, SENDING, UNKNOWN, FAILED], e.LateReceiptRecorded, COMMITTING, when="is_complete"),
        TransitionRule([PENDING, SENDING, UNKNOWN, FAILED], e.LateReceiptRecorded, PENDING),
        TransitionRule(CANCELLED, e.LateReceiptRecorded, SAME),
        TransitionRule(STATUSES, [e.ReceiptAmended, e.DuplicateRecorded, e.Released], SAME),
        TransitionRule(COMMITTING, e.ReceiptCommitted, SENT),
        TransitionRule(CANCELLABLE, e.Cancelled, CANCELLED),
        TransitionRule(PENDING, e.Suppressed, CANCELLED),
        TransitionRule(FAILED, e.Retried, PENDING),
        TransitionRule(STATUSES, e.DeliveryReported, SAME, when="parts"),
        TransitionRule(SENT, e.UndeliverableDismissed, SAME, when="is_undeliverable"),
        TransitionRule(ENDED, e.Acked, SAME),
        TransitionRule(UNKNOWN, e.Acked, SAME, when="is_held"),
        TransitionRule(PENDING, live.LiveOpened, SAME, when="is_reserved"),
        TransitionRule([PENDING, CANCELLED], live.LiveTakenOver, PENDING),
        TransitionRule(PENDING, live.PreviewStarted, SAME),
        TransitionRule([PENDING, *ENDED], live.PreviewEdited, SAME),
        TransitionRule(STATUSES, [live.PreviewShown, live.PreviewFailed], SAME),
        TransitionRule(PENDING, live.FinalRecorded, SAME),
        TransitionRule([PENDING, SENDING], live.PreviewsAbandoned, PENDING),
        TransitionRule(PENDING, live.LiveInterrupted, CANCELLED),
        TransitionRule(ENDED, live.CLEANUP_EVENTS, SAME),
    ],
)
