"""The result of `verify`."""

from typing import Literal, NamedTuple

MAX_PROBLEMS = 1000

type ProblemKind = Literal["stream", "missing_events", "projection", "attachment", "modified", "checkpoint"]


class Problem(NamedTuple):
    """One inconsistency that `State.verify` has found."""

    kind: ProblemKind
    """`rebuild` repairs a projection. The other kinds are damage to the log itself."""
    id: str | None
    detail: str


class Verification(NamedTuple):
    """The result of `State.verify`, with the numbers of streams and events that it checked."""

    streams: int
    events: int
    problems: list[Problem]
    """No more than `MAX_PROBLEMS`."""
    removed_count: int = 0
    """The messages that were erased or pruned after the latest of the checkpoints. Zero without a checkpoint."""

    @property
    def ok(self) -> bool:
        """No problem was found."""
        return not self.problems
