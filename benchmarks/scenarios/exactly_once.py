"""Telegram with default options, under SIGKILLs and 502s. See `crash_workload`."""

from ..crash_workload import measure_workload
from ..scenario import SUBJECT_NAME, Implementation, Scenario, UpperBound

FAULTS = ("lost", "duplicated", "out of order", "wrong receipts", "placeholders left", "unexpected posts")

SCENARIO = Scenario(
    "exactly-once",
    "that many sends and as many replies on Telegram, with a SIGKILL for each 100 and 2% 502s",
    [Implementation(SUBJECT_NAME, measure_workload, 1000)],
    [UpperBound(fault, 1) for fault in (*FAULTS, "held")],
    runs=1,
)
