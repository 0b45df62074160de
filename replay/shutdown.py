"""The deadlines of a shutdown, which by default ends within the 10 s that Docker allows after SIGTERM."""

import asyncio
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager, nullcontext
from enum import Enum

from ..domain.options import ChannelOptions

_DEFAULT_OPTIONS = ChannelOptions()


class Phase(Enum):
    """Each value is the phase's deadline, in seconds after the end of the grace period."""

    HANDLERS = 0.0
    HANDLER_CLEANUP = 1.0
    CALLS_AND_HOOKS = 2.5
    LEASES = 3.0
    ADAPTERS = 3.3
    ENGINE = 3.5


class Shutdown:
    """The shutdown of an engine or of one channel. No deadline applies before `begin`."""

    def __init__(self, channel_options: Iterable[ChannelOptions] = (), parent: Shutdown | None = None) -> None:
        # A short `grace` limits its channel's handlers, but not the calls in flight.
        self._grace = max(options.grace for options in (_DEFAULT_OPTIONS, *channel_options))
        self._parent = parent
        self._loop = asyncio.get_running_loop()
        self._started_at: float | None = None
        self._timeouts: dict[asyncio.Timeout, Phase] = {}

    @property
    def has_begun(self) -> bool:
        return self._started_at is not None

    def create_child(self, options: ChannelOptions) -> Shutdown:
        """Return a channel's shutdown, which can begin on its own and is also limited by this one."""
        self._grace = max(self._grace, options.grace)
        return Shutdown([options], self)

    def get_timeout(self, phase: Phase) -> float:
        """Return the seconds from the start of the shutdown to the deadline of `phase`."""
        return self._grace + phase.value

    def begin(self, at: float) -> None:
        """Start the grace period at the loop time `at`, unless it started earlier.

        If it is over already, as after a server's own shutdown, the later phases get their full time from `at`.
        """
        self._started_at = at if self._started_at is None else max(min(self._started_at, at), at - self._grace)
        for timeout, phase in self._timeouts.items():
            if not timeout.expired():
                timeout.reschedule(self._get_deadline(phase))

    @asynccontextmanager
    async def limit(self, phase: Phase) -> AsyncIterator[None]:
        """Cancel the block at the deadline of `phase`, and continue after it."""
        timeout = asyncio.timeout_at(self._get_deadline(phase))
        try:
            async with timeout, nullcontext() if self._parent is None else self._parent.limit(phase):
                self._timeouts[timeout] = phase
                try:
                    yield
                finally:
                    del self._timeouts[timeout]
        except TimeoutError:
            if not timeout.expired():
                raise

    def _get_deadline(self, phase: Phase) -> float | None:
        return None if self._started_at is None else self._started_at + self.get_timeout(phase)
