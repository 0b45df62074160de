"""Finds the handler that crashes the process, by rerunning crashed handlers in ever smaller groups.

A crash does not show which of the running handlers caused it, if any did. One group of crashed handlers runs at a
time, so a further crash counts against that group only. A handler that has never crashed does not take this lock.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import NamedTuple
from zlib import crc32

from ...domain.inbound.state import Inbound

MAX_CRASHES_IN_ONE_GROUP = 2
SPLIT_FACTOR = 4
"""The number of groups into which each further crash splits the group that was running."""


class RerunGroup(NamedTuple):
    suspicion: int
    """The number of crashes beyond `MAX_CRASHES_IN_ONE_GROUP`. Of the waiting groups, the lowest runs first."""
    key: int | str


def get_rerun_group(state: Inbound, *, is_isolated: bool) -> RerunGroup | None:
    if not state.crashes:
        return None
    suspicion = max(0, state.crashes - MAX_CRASHES_IN_ONE_GROUP)
    return RerunGroup(suspicion, state.id if is_isolated else crc32(state.id.encode()) % SPLIT_FACTOR**suspicion)


class RerunLock:
    """A lock that the members of one group share. A worker has one, for all of its channels."""

    def __init__(self) -> None:
        self._members: dict[RerunGroup, set[object]] = {}
        """The holders and the waiters, in order of their group's arrival."""
        self._granted: dict[RerunGroup, asyncio.Event] = {}

    @asynccontextmanager
    async def hold(self, group: RerunGroup | None) -> AsyncIterator[None]:
        """Wait until `group` has the lock, unless it is None."""
        if group is None:
            yield
            return
        member, members = object(), self._members.setdefault(group, set())
        members.add(member)
        granted = self._granted.setdefault(group, asyncio.Event())
        self._grant_next()
        try:
            await granted.wait()
            yield
        finally:
            members.remove(member)
            if not members:
                del self._members[group], self._granted[group]
                self._grant_next()

    def _grant_next(self) -> None:
        if self._members and not any(granted.is_set() for granted in self._granted.values()):
            self._granted[min(self._members, key=lambda group: group.suspicion)].set()
