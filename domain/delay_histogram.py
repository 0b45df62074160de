"""A histogram of delays with logarithmic bins, as in DDSketch. Histograms are merged by adding their counts.

Bin `index` has the delays from `MIN_DELAY * GROWTH ** (index - 1)`, exclusive, to `MIN_DELAY * GROWTH ** index`.
Tombstones store bin indexes, so both constants are part of the stored format.
"""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from itertools import accumulate
from math import ceil, log

MIN_DELAY = 0.001
"""Seconds. Bin 0 also has all shorter delays."""
GROWTH = 1.1
MAX_RELATIVE_ERROR = (GROWTH - 1) / (GROWTH + 1)


def get_bin_index(delay: float) -> int:
    return ceil(log(delay, GROWTH) - log(MIN_DELAY, GROWTH)) if delay > MIN_DELAY else 0


def estimate_percentiles(histogram: Mapping[int, int], percents: Sequence[int]) -> list[float | None]:
    """Return each nearest-rank percentile in seconds, within `MAX_RELATIVE_ERROR`. An empty `histogram` has none."""
    if not histogram:
        return [None] * len(percents)
    indexes = sorted(histogram)
    ranks = list(accumulate(map(histogram.__getitem__, indexes)))
    # This value is equally far, in relative terms, from both bounds of its bin.
    scale = MIN_DELAY * (1 - MAX_RELATIVE_ERROR)
    selected = (indexes[bisect_left(ranks, percent * ranks[-1] / 100)] for percent in percents)
    return [round(scale * GROWTH**index, 6) for index in selected]
