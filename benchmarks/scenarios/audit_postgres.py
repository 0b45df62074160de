"""The `audit` scenario on PostgreSQL."""

from pathlib import Path

from tests.support.postgres import start_dedicated_server

from ..scenario import SUBJECT_NAME, Implementation, Metrics, Scenario
from .audit import SMALL, TARGETS, compare_ledgers


def measure_on_postgres(count: int, directory: Path) -> Metrics:
    # Only reads are timed, so fsync would only slow the seeding.
    with start_dedicated_server(fsync=False) as server:
        return compare_ledgers(count, directory, *(f"{server.url}?schema={name}" for name in ("small", "large")))


SCENARIO = Scenario(
    "audit-postgres",
    f"time taken on PostgreSQL, against a ledger of {SMALL:,}",
    [Implementation(SUBJECT_NAME, measure_on_postgres, 1_000_000)],
    TARGETS,
    runs=1,
)
