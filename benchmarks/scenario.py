"""A scenario has implementations that return metrics, and targets for those metrics."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median
from typing import NamedTuple, Self

SUBJECT_NAME = "sendledger"
RATE = "messages/s"
QUICK_DIVISOR = 10

type Metrics = dict[str, float]
"""One measurement's values, by column heading."""
type Results = Mapping[str, Sequence[Metrics]]
"""Each implementation's measurements."""


@dataclass(frozen=True)
class Implementation:
    name: str
    measure: Callable[[int, Path], Metrics]
    """Takes a size and an empty directory. It is pickled, and raises unless every message was delivered."""
    size: int
    """Chosen to take seconds, so a slow peer gets fewer messages."""
    package: str | None = None


class TargetResult(NamedTuple):
    subject: str
    measured: str
    target: str = ""
    is_met: bool | None = None


def compute_median(runs: Sequence[Metrics], metric: str) -> float:
    return median(run[metric] for run in runs)


@dataclass(frozen=True)
class Ratio:
    """One implementation's metric divided by the highest among `peers`. With no bound it is only reported."""

    peers: Sequence[str]
    at_least: float | None = None
    metric: str = RATE
    numerator: str = SUBJECT_NAME
    at_most: float | None = None

    def evaluate(self, results: Results) -> TargetResult:
        best = max(self.peers, key=lambda peer: compute_median(results[peer], self.metric))
        ratio = compute_median(results[self.numerator], self.metric) / compute_median(results[best], self.metric)
        result = TargetResult(f"{self.numerator} / {best}", f"{ratio:.2f}x")
        if self.at_most is not None:
            return result._replace(target=f"at most {self.at_most:g}x", is_met=ratio <= self.at_most)
        if self.at_least is None:
            return result
        return result._replace(target=f"at least {self.at_least:g}x", is_met=ratio >= self.at_least)


@dataclass(frozen=True)
class UpperBound:
    metric: str
    limit: float

    def evaluate(self, results: Results) -> TargetResult:
        worst = max(run[self.metric] for run in results[SUBJECT_NAME])
        return TargetResult(self.metric, f"{worst:,.0f}", f"under {self.limit:g}", worst < self.limit)


@dataclass(frozen=True)
class LowerBound:
    metric: str
    limit: float
    implementation: str = SUBJECT_NAME

    def evaluate(self, results: Results) -> TargetResult:
        worst = min(run[self.metric] for run in results[self.implementation])
        subject = self.metric if self.implementation == SUBJECT_NAME else f"{self.metric}, {self.implementation}"
        return TargetResult(subject, f"{worst:,.0f}", f"at least {self.limit:,g}", worst >= self.limit)


@dataclass(frozen=True)
class Scenario:
    name: str
    title: str
    implementations: Sequence[Implementation]
    targets: Sequence[Ratio | UpperBound | LowerBound]
    runs: int = 3
    is_default: bool = True

    def resize(self, size: int) -> Self:
        return replace(self, implementations=[replace(entry, size=size) for entry in self.implementations])

    def scale_down(self) -> Self:
        smaller = [replace(entry, size=max(1, entry.size // QUICK_DIVISOR)) for entry in self.implementations]
        return replace(self, implementations=smaller, runs=1)
