"""Pairs each send attempt in a message's history with the platform's response."""

from collections.abc import Iterable
from typing import NamedTuple

from ...domain.event import Event
from ...domain.failure import Failure
from ...domain.outbound import events as e
from ...domain.receipt import ReceiptPart


class Attempt(NamedTuple):
    """One platform call for one unit of a message. Times are in Unix seconds."""

    number: int
    unit: int
    started_at: float
    ended_at: float | None = None
    """None while no result is recorded."""
    failure: Failure | None = None
    parts: tuple[ReceiptPart, ...] = ()
    """The platform's confirmation. With a `failure`, it arrived late."""


def list_attempts(events: Iterable[Event]) -> list[Attempt]:
    attempts: dict[int, Attempt] = {}
    for event in events:
        latest = next(reversed(attempts.values()), None)
        if isinstance(event, e.AttemptStarted):
            attempts[event.number] = Attempt(event.number, event.unit, event.at)
        elif isinstance(event, e.PartRecorded | e.LateReceiptRecorded | e.ReceiptAmended | e.DuplicateRecorded):
            if event.parts and (attempt := attempts.get(event.parts[0].attempt)):
                attempts[attempt.number] = attempt._replace(ended_at=attempt.ended_at or event.at, parts=event.parts)
        elif latest and latest.ended_at is None and isinstance(failure := getattr(event, "failure", None), Failure):
            attempts[latest.number] = latest._replace(ended_at=event.at, failure=failure)
    return list(attempts.values())
