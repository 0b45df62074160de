"""Clock readings that pair wall time with monotonic time, so that a step of the wall clock is detectable."""

from .value import Value

MIN_STEP_SECONDS = 1.0
"""A smaller difference between the two clocks is measurement error, not a step."""


class ClockAnchor(Value, frozen=True, array_like=True):
    """How the wall clock related to one monotonic clock. A later change of `offset` is a step of the wall clock."""

    boot_id: str
    offset: float
    """Wall time minus monotonic time."""


class ClockReading(Value, frozen=True):
    wall: float
    """Unix time in seconds. It can step in either direction."""
    monotonic_time: float
    boot_id: str
    """Identifies the monotonic clock. Monotonic times are comparable only if their `boot_id` is equal."""
    step: float = 0.0
    """Seconds by which the wall clock has been set forward since this process first read it."""

    @property
    def anchor(self) -> ClockAnchor:
        return ClockAnchor(self.boot_id, round(self.wall - self.monotonic_time, 1))

    def get_steady_time(self, anchor: ClockAnchor | None = None) -> float:
        """Return the wall time without forward steps, for comparison with an expiry time.

        Steps count from `anchor` if it was taken on this monotonic clock, and otherwise from this process's start.
        """
        is_comparable = anchor is not None and anchor.boot_id == self.boot_id
        step = self.wall - self.monotonic_time - anchor.offset if anchor and is_comparable else self.step
        return self.wall - step if step >= MIN_STEP_SECONDS else self.wall

    def max_elapsed_since(self, earlier: ClockReading) -> float:
        """Return an upper bound on the elapsed time, to decide that a window is still open."""
        if self.boot_id == earlier.boot_id:
            return self.monotonic_time - earlier.monotonic_time
        elapsed = self.wall - earlier.wall
        return elapsed if elapsed >= 0 else float("inf")

    def min_elapsed_since(self, earlier: ClockReading, first_seen_at: ClockReading) -> float:
        """Return a lower bound on the elapsed time. `first_seen_at` is when this process first read `earlier`."""
        return self.monotonic_time - (earlier if self.boot_id == earlier.boot_id else first_seen_at).monotonic_time


class Backoff(Value, frozen=True):
    started_at: float
    seconds: float

    def get_remaining_seconds(self, now: float) -> float:
        """Return the rest of the delay, at most `seconds` even if the wall clock was set back."""
        return self.seconds - max(0.0, now - self.started_at)
