"""Converts a platform's delivery and read reports into events."""

from typing import Literal

from ..batch import get_unit_key
from ..event import Event
from ..receipt import ReceiptPart
from ..value import Value
from . import events as e
from . import retry_policy
from .state import Outbound


class Report(Value, frozen=True):
    """A platform's report on the delivery of an outbound message, which an adapter passes as `Incoming.report`."""

    delivery: Literal["sent"] | e.Delivery
    platform_id: str | None = None
    key: str | None = None
    """The unit's idempotency key, if the platform returns it. With it, a report can resolve an unknown outcome."""
    detail: str | None = None

    @property
    def message_id(self) -> str | None:
        return None if self.key is None else self.key.partition("-")[0]


def decide_on_delivery_report(state: Outbound, report: Report, at: float) -> list[Event]:
    """Return the events for `report`. Reports can be duplicated, reordered, or arrive before the send's response."""
    events: list[Event] = []
    unit = next((unit for unit in state.units if get_unit_key(state.id, unit) == report.key), None)
    if unit is not None and state.attempt is not None and unit.index <= state.attempt.unit:
        attempt_number = next((part.attempt for part in state.parts if part.index == unit.index), state.attempts)
        is_recorded = any(part.platform_id == report.platform_id for part in state.parts + state.duplicates)
        # The parts of an abandoned final are no longer in the receipt, and are cleaned up with the previews.
        is_past_unit = unit.index < state.next_unit_index
        is_recorded |= is_past_unit and state.live is not None and report.platform_id in state.live.posted_ids
        is_attempted = is_past_unit or state.status == "sending" or state.doubtful
        # A resend decision clears the unknown outcome, but a report of the first copy still prevents the second.
        if not is_recorded and (is_attempted or report.delivery != "undeliverable"):
            parts = retry_policy.annotate_receipt_parts([ReceiptPart(report.platform_id)], unit, attempt_number)
            events = retry_policy.decide_on_success(state, parts, at)
    current_rank = e.DELIVERY_RANK[dict(state.deliveries).get(report.platform_id)]
    if report.delivery != "sent" and e.DELIVERY_RANK[report.delivery] > current_rank and (events or state.parts):
        events.append(e.DeliveryReported(at, report.delivery, report.platform_id, report.detail))
    return events
