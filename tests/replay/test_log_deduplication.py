import logging
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from sendledger import Messages
from sendledger.replay.log_deduplication import INTERVAL_SECONDS, MAX_ENTRIES, STATE_CHANGE, DeduplicationFilter
from sendledger.replay.redacted_logging import log
from tests.support.wait import wait_until


@pytest.fixture
def clock():
    return SimpleNamespace(now=0.0)


@pytest.fixture
def logger(clock):
    logger = logging.getLogger("deduplicated")
    logger.setLevel(logging.INFO)
    logger.filters = [DeduplicationFilter(logger, read_clock=lambda: clock.now)]
    yield logger
    logger.filters[0].flush()


def test_interleaved_errors_are_logged_once_with_their_counts(logger, caplog):
    for _ in range(3):
        logger.error("%s failed at 100%%\ntraceback", "a", extra={"message_id": "m1"})
        logger.warning("b failed")
    logger.filters[0].flush()
    summaries = ["a failed at 100% (repeated 2 more times)", "b failed (repeated 2 more times)"]
    assert caplog.messages == ["a failed at 100%\ntraceback", "b failed", *summaries]
    record = caplog.records[2]
    assert (record.levelname, record.repeat_count, record.message_id) == ("ERROR", 2, "m1")


def test_distinct_informational_and_state_change_records_pass(logger, caplog):
    for index in range(2):
        logger.info("resumed")
        logger.warning("paused", extra=STATE_CHANGE)
        logger.error("failed", exc_info=ValueError(index))
        logger.error("failed", extra={"message_id": index})
    assert len(caplog.records) == 8


def test_error_is_logged_again_after_an_interval_without_it(logger, caplog, clock):
    logger.error("failed")
    clock.now = INTERVAL_SECONDS
    logger.error("failed")
    assert caplog.messages == ["failed", "failed"]


def test_records_beyond_the_capacity_are_logged_until_entries_expire(logger, caplog, clock):
    for index in [*range(MAX_ENTRIES + 1), 0, MAX_ENTRIES]:
        logger.error("error %d", index)
    assert caplog.messages[MAX_ENTRIES:] == [f"error {MAX_ENTRIES}"] * 2
    caplog.clear()
    clock.now = INTERVAL_SECONDS
    logger.error("new")
    logger.error("new")
    assert caplog.messages == ["new"]


async def test_timer_reports_every_repeat_from_concurrent_threads(logger, caplog):
    logger.filters = [DeduplicationFilter(logger, 0.01, lambda: 0.0)]
    with ThreadPoolExecutor(4) as executor:
        executor.map(logger.error, ["failed"] * 2000)
    await wait_until(lambda: sum(getattr(record, "repeat_count", 0) for record in caplog.records) == 1999)
    assert caplog.messages.count("failed") == 1


async def test_engine_stop_reports_the_count(sqlite_url, caplog):
    async with Messages(sqlite_url):
        log.error("failed")
        log.error("failed")
    assert caplog.messages == ["failed", "failed (repeated 1 more time)"]


def test_process_exit_reports_the_count():
    program = "from sendledger.replay.redacted_logging import log\nfor _ in range(5): log.error('failed')"
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert result.stderr == "failed\nfailed (repeated 4 more times)\n"
