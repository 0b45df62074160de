"""`messages.state` with the operations that only the console and its metrics need. Not public API."""

from collections.abc import Mapping, Sequence
from functools import cached_property, partial

from ...store.restore_point import read_position_map
from . import statistics
from .bulk_commands import OperatorCommand
from .selection import CommandOutcome, apply_to_versions
from .state import DEFAULT_ACTOR, State
from .traffic import Traffic, read_traffic


class ConsoleState(State):
    async def apply_to_versions(
        self, command: OperatorCommand, versions: Mapping[str, int], *, by: str = DEFAULT_ACTOR
    ) -> dict[str, CommandOutcome]:
        """Apply `command` once to each id in `versions`, unless its status has changed since that version."""
        async with self._engine.open_store() as store:
            return await apply_to_versions(store, command, versions, by)

    async def get_traffic(self, range_name: str, catch_up_seconds: float) -> Traffic:
        """Return the charts' series for a key of `TIME_RANGES`, after at most `catch_up_seconds` of catching up."""
        return await self._run_blocking(partial(read_traffic, self._store, range_name, catch_up_seconds))

    async def get_recent_delays(self, percents: Sequence[int]) -> list[float | None]:
        """Return the `percents` percentiles of the delay over the newest events, or Nones if those have no send."""
        return await self._read(partial(self._recent_delays.read_percentiles, percents=percents))

    @cached_property
    def _recent_delays(self) -> statistics.RecentDelays:
        return statistics.RecentDelays()

    async def count_events(self, after: int, last: int) -> dict[tuple[str, str], int]:
        """Return the number of message events from position `after` + 1 to `last`, by channel and topic."""
        to_log = (await self._look_up(read_position_map)).to_log
        return await self._read(partial(statistics.count_events, after=to_log(after), last=to_log(last)))
