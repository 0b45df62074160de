"""`FUZZ_SCALE=30 pytest tests/system/fuzz` runs thirty times as many examples."""

import os

from hypothesis import HealthCheck, settings

SCALE = int(os.environ.get("FUZZ_SCALE", "1"))


def fuzz_settings(example_count):
    return settings(
        max_examples=example_count * SCALE,
        derandomize=True,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
