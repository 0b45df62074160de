"""Crashes a sandbox's process at chosen boundaries: immediately before or after a commit or a platform call."""

import re

from ..simulation.environment import FaultSource, SimulationEnvironment
from ..simulation.loop import Process

_WORD_PATTERN = re.compile(r"'[^']*'|[^\s,]+")


class BoundaryCrashes(FaultSource):
    def __init__(self, env: SimulationEnvironment) -> None:
        self.names: list[str] = []
        """Each boundary that was crossed, in order."""
        self.killed_processes: dict[int, Process] = {}
        """By the number of the boundary at which each was killed, counted from 1."""
        self._env = env
        self._pending: list[int | set[str]] = []
        """For each requested crash, the boundary's number in `names` or the words of its name."""

    def add(self, boundary: int | str) -> None:
        if isinstance(boundary, str) and boundary.startswith(("before ", "after ")):
            self._pending.append(_split_words(boundary))
        elif type(boundary) is int and boundary >= 1:
            self._pending.append(len(self.names) + boundary)
        else:
            expected = "an integer of at least 1, or a name that starts with 'before' or 'after'"
            raise ValueError(f"boundary must be {expected}, got {boundary!r}")

    def on_boundary(self, process: Process, name: str, stream: str) -> None:
        self.names.append(name)
        for boundary in self._pending:
            if boundary == len(self.names) if isinstance(boundary, int) else boundary <= _split_words(name):
                self._pending.remove(boundary)
                self.killed_processes[len(self.names)] = process
                self._env.kill(process, name)
                return


def _split_words(name: str) -> set[str]:
    return set(_WORD_PATTERN.findall(name))
