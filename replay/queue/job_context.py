"""The lease, priority and cancellation flags that a partition shares with the executor."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ...domain.actions import BROADCAST, Observation
from ...store.changeset import Lease
lazy from ..outbound.fast_path import EagerAttempt


class JobContext:
    __slots__ = (
        "eager_attempt",
        "is_stopping",
        "is_uninterruptible",
        "job_added",
        "lease",
        "observation",
        "observed_version",
        "on_priority_raised",
        "priority",
        "task",
    )

    task: asyncio.Task[None]

    def __init__(self, lease: Lease | None = None) -> None:
        self.lease = lease
        self.is_uninterruptible = False
        """Set by the executor while a call or a handler is in flight. A shutdown then waits instead of cancelling."""
        self.is_stopping = False
        """Set by a shutdown: no further action may start."""
        self.job_added: asyncio.Event | None = None
        """Assigned by the executor, and set when another job joins the partition."""
        self.priority = BROADCAST
        """The highest priority of any job in the partition. The jobs ahead of that one inherit it."""
        self.on_priority_raised: Callable[[], None] | None = None
        """Set by the executor when it waits for a permit at the lowest priority."""
        self.observation: Observation | None = None
        """The input of the current job's latest decision, which was made at `observed_version`."""
        self.observed_version = 0
        self.eager_attempt: EagerAttempt | None = None
        """Set while the executor works on a message that the dispatcher has not delivered."""

    def inherit_priority(self, priority: int) -> None:
        if priority < self.priority:
            self.priority = priority
            if self.on_priority_raised is not None:
                self.on_priority_raised()

    @contextmanager
    def defer_cancellation(self) -> Iterator[None]:
        """Make a shutdown wait for the block, within its grace period."""
        self.is_uninterruptible = True
        try:
            yield
        finally:
            self.is_uninterruptible = False
