"""The label and the severity (`tone`) of each message event."""

from typing import Literal

type Tone = Literal["plain", "good", "warning", "bad"]
"""The severity with which an event is displayed."""

_OUTBOUND_LABELS = {
    "intent_recorded": "Accepted",
    "queued": "Queued to be sent",
    "released": "Released by the process that reserved it",
    "became_due": "Became due",
    "deferred": "Deferred behind an unconfirmed edit of the same message",
    "deferral_ended": "Queued again after its deferral",
    "batch_rendered": "Rendered for the platform",
    "unit_prepared": "Prepared for sending",
    "unit_replaced": "Rendered again",
    "rerouted": "Redirected to another chat",
    "attempt_started": "Send attempt started",
    "attempt_recovered": "Outcome recovered from a stopped worker's call journal",
    "part_recorded": "The platform confirmed it",
    "unit_skipped": "Optional part skipped",
    "retry_scheduled": "Not posted; retry scheduled",
    "failed": "Failed; awaiting an operator",
    "outcome_unknown": "May or may not have been posted",
    "restored": "The ledger was restored from a backup",
    "possibly_sent": "May have been posted after the backup",
    "repeat_ruled_out": "No longer safe to retry",
    "repeat_allowed": "Safe to retry",
    "found": "Found in the chat",
    "proved_not_sent": "Confirmed absent from the chat",
    "check_unresolved": "Reconciliation was inconclusive",
    "check_deferred": "Not decided yet; reconciliation continues",
    "placeholder_started": "Reconciling with a silent placeholder",
    "placeholder_removed": "The placeholder is not in the chat",
    "held": "Held until an operator resolves it",
    "late_arrival_window_ended": "Can no longer arrive late; later messages are sent",
    "late_arrival_possible": "May still arrive, after later messages",
    "overtaken": "The rest is sent out of order, after a later message",
    "resend_chosen": "Resend chosen, at the risk of a duplicate",
    "late_receipt_recorded": "The platform confirmed it late",
    "receipt_amended": "Platform id added from a late receipt",
    "duplicate_recorded": "Duplicate post recorded",
    "receipt_committed": "Sent",
    "cancellation_requested": "Cancellation requested during an attempt",
    "cancelled": "Cancelled",
    "suppressed": "Nothing was sent",
    "retried": "Queued again",
    "delivery_reported": "The platform reported on its delivery",
    "undeliverable_dismissed": "The delivery failure was dismissed",
    "acked": "Hooks and cleanup finished",
    "live_opened": "Opened as a live message",
    "live_taken_over": "Taken over by a rerun",
    "preview_started": "Posted a preview",
    "preview_edited": "Edited the preview",
    "preview_shown": "The platform showed the preview",
    "preview_failed": "The preview could not be updated",
    "final_recorded": "The final text is ready",
    "previews_abandoned": "The final will be sent as a new message",
    "live_interrupted": "Interrupted before its final",
    "cleanup_retry_scheduled": "Preview cleanup failed; retry scheduled",
    "preview_removed": "Removed a preview",
    "preview_marked": "Marked the preview as interrupted",
    "preview_settled": "Reapplied the text after an unconfirmed edit",
    "preview_repost_started": "Repeating a possibly posted preview under its key",
    "preview_sought": "Reconciled a possibly posted preview",
}
_INBOUND_LABELS = {
    "received": "Received",
    "dropped": "Dropped by a filter or an operator",
    "acked": "Safe to confirm to the platform",
    "nacked": "Rejected, so that the platform redelivers it",
    "released": "Released by the process that reserved it",
    "collected": "Later messages joined its batch",
    "merged": "Handled as part of another message",
    "handler_started": "The handler started",
    "handler_failed": "The handler failed",
    "handed_over": "Passed to the next handler run",
    "handled": "The handler finished",
    "interrupted": "Interrupted by a newer message",
    "reply_superseded": "A rerun's reply differs from the recorded one, and was withheld",
    "reply_corrected": "A rerun's reply replaces the recorded one",
    "cancellation_requested": "Cancellation requested",
    "session_reset": "Reset the session's transcript",
    "question_opened": "Asked a question",
    "asked": "Waiting for the answer",
    "answered": "The question was closed",
    "answer_delivered": "The handler received the decision",
    "question_withdrawn": "The question was withdrawn",
    "step_started": "A step started",
    "step_completed": "The step completed",
    "step_failed": "The step failed",
    "step_cleared": "The step may run again",
    "step_diverged": "A rerun passed other arguments to the step",
    "step_held": "The step may or may not have run",
    "wait_ended": "The handler resumed",
    "dead_lettered": "Moved to the dead letters; awaiting an operator",
    "retried": "Queued again",
}

LABELS = (
    {f"outbound.{name}": label for name, label in _OUTBOUND_LABELS.items()}
    | {f"inbound.{name}": label for name, label in _INBOUND_LABELS.items()}
    | {"tombstone.erased": "Removed from the ledger"}
)

_TOPICS_BY_TONE: dict[Tone, str] = {
    "warning": "outbound.outcome_unknown outbound.possibly_sent outbound.held outbound.retry_scheduled "
    "outbound.late_arrival_possible outbound.overtaken "
    "outbound.duplicate_recorded outbound.preview_failed outbound.live_interrupted inbound.handler_failed "
    "inbound.step_failed inbound.step_held inbound.step_diverged inbound.reply_superseded",
    "bad": "outbound.failed inbound.dead_lettered",
    "good": "outbound.found outbound.receipt_committed inbound.handled",
}
TONES = {topic: tone for tone, topics in _TOPICS_BY_TONE.items() for topic in topics.split()}


def get_label(topic: str) -> str:
    return LABELS.get(topic) or topic.replace(".", " ").replace("_", " ").capitalize()
