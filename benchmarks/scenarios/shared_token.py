"""The `exactly-once` scenario while a second program posts to the same chats with the same token."""

from functools import partial

from ..crash_workload import measure_workload
from ..scenario import SUBJECT_NAME, Implementation, Scenario, UpperBound
from .exactly_once import FAULTS

SCENARIO = Scenario(
    "shared-token",
    "exactly-once, while a second program posts with the same token",
    [Implementation(SUBJECT_NAME, partial(measure_workload, has_other_program=True), 1000)],
    [UpperBound(fault, 1) for fault in (*FAULTS, "others changed")],
    runs=1,
)
