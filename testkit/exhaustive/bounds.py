"""The bounds of the exhaustive check, and the channels that it covers. Times are in ticks."""

from math import inf
from typing import NamedTuple, get_args

from msgspec.structs import replace

from ...domain.capabilities import Capabilities
from ...domain.options import AckPolicy, ChannelOptions, OnUnknown
from ...domain.value import Value

OPTIONS = ChannelOptions(timeout=1, settle=1, backoff=2, max_backoff=2, max_attempts=3, max_checks=2, max_resends=1)
"""With a jitter of 0, every backoff is one tick."""
HANDLER_ATTEMPTS = 2
LATE_ARRIVAL_TICKS = OPTIONS.timeout + OPTIONS.settle
GUARANTEES = {
    "permanent key": Capabilities(text_limit=40, idempotency_window=inf),
    "expiring key": Capabilities(text_limit=40, idempotency_window=LATE_ARRIVAL_TICKS + 2),
    "reconciliation": Capabilities(text_limit=40, reconcile=True),
    "neither": Capabilities(text_limit=40),
}


class Bounds(Value, frozen=True, kw_only=True):
    parts: int = 2
    workers: int = 2
    faults: int = 3
    live_faults: int = 1
    """Replaces `faults` for a live message, which has many more states."""
    commands: int = 0
    """The number of operator commands."""

    def __post_init__(self) -> None:
        for name, minimum in (("parts", 1), ("workers", 1), ("faults", 0), ("live_faults", 0), ("commands", 0)):
            if not isinstance(value := getattr(self, name), int) or value < minimum:
                raise ValueError(f"{name} must be an integer of at least {minimum}, got {value!r}")


class Scenario(NamedTuple):
    name: str
    capabilities: Capabilities
    options: ChannelOptions
    is_live: bool = False


class InboundScenario(NamedTuple):
    name: str
    ack: AckPolicy
    asks: bool
    """Whether the handler can ask for an approval."""


SEND_SCENARIOS = tuple(
    Scenario(f"{guarantee}, {on_unknown}", capabilities, replace(OPTIONS, on_unknown=on_unknown))
    for guarantee, capabilities in GUARANTEES.items()
    for on_unknown in get_args(OnUnknown.__value__)
)
LIVE_SCENARIOS = tuple(
    Scenario(f"live, {guarantee}", GUARANTEES[guarantee], OPTIONS, is_live=True)
    for guarantee in ("permanent key", "reconciliation")
)
INBOUND_SCENARIOS = (
    InboundScenario("inbound, manual ack", "manual", asks=False),
    InboundScenario("inbound, approval", "after_dispatch", asks=True),
)
SCENARIOS = SEND_SCENARIOS + LIVE_SCENARIOS + INBOUND_SCENARIOS
