"""The positions that external consumers see. Unlike log positions, a restore never reuses them.

A public position is a log position plus its epoch's offset, so the two are equal until the first restore.
"""

from typing import NamedTuple

from .errors import InvalidInput
from .value import Value


class UnknownPosition(InvalidInput):
    """The position is after the end of the log, or a restore has discarded it."""


class Epoch(Value, frozen=True):
    """The events from one restore to the next. They reuse the log positions of the events that the restore lost."""

    after: int
    """The last position before the epoch."""
    offset: int
    """Makes a position of the epoch unique when added to it: the Unix time of the restore in microseconds."""


class PositionMap(NamedTuple):
    head: int
    """The last log position that has a public position."""
    epochs: tuple[Epoch, ...] = ()

    @property
    def public_head(self) -> int:
        return self.to_public(self.head)

    def to_public(self, log_position: int) -> int:
        return log_position + next((epoch.offset for epoch in reversed(self.epochs) if epoch.after < log_position), 0)

    def to_log(self, public_position: int) -> int:
        """Return the last log position whose public position is at most `public_position`."""
        last = self.head
        for epoch in reversed(self.epochs):
            if (log_position := min(public_position - epoch.offset, last)) > epoch.after:
                return log_position
            last = min(last, epoch.after)
        return min(public_position, last)

    def round_down(self, public_position: int) -> int:
        """Return `public_position` if this log has it, and otherwise the last one before it."""
        return self.to_public(self.to_log(public_position))


def check_position(after: int, last_valid: int) -> None:
    """Reject a position that the log does not have. `last_valid` is then the last position before it."""
    if after > last_valid:
        detail = f"if it was restored from a backup, resume with after={last_valid}"
        raise UnknownPosition(f"the ledger does not have the position {after}: {detail}")
