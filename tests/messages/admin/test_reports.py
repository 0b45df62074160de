"""`state.stats`, compared with a direct count of the outcomes."""

from collections import Counter, defaultdict
from datetime import UTC, datetime, timedelta
from functools import partial
from math import ceil
from random import Random

import pytest

from sendledger import InvalidInput, Messages, StoreUnavailable
from sendledger.domain.delay_histogram import estimate_percentiles, get_bin_index
from sendledger.messages.admin.reports import build_report_query, read_report
from sendledger.store.sql import SqlSession
from tests.messages.admin.random_history import DAY, START, RandomHistory
from tests.store.helpers import copy_ledger, open_store, run_sql
from tests.support.engines import NO_RECONCILE, Clock, create_qa
from tests.support.fixtures import start  # noqa: F401

DOCUMENTED_ERROR = 0.05


@pytest.fixture
def store(database_url):
    store = open_store(database_url)
    yield store
    store.database.close()


@pytest.fixture
def state(store, database_url):
    return Messages(database_url, {}).state


def get_period_start(at, period):
    time = datetime.fromtimestamp(at, UTC).replace(second=0, microsecond=0)
    day = time.replace(hour=0, minute=0)
    starts = {"minute": time, "hour": time.replace(minute=0), "day": day, "month": day.replace(day=1)}
    return (starts | {"week": day - timedelta(days=day.isoweekday() - 1)})[period].timestamp()


def assert_row_matches(row, outcomes):
    assert +Counter(row.outcomes) == Counter(outcome.name for outcome in outcomes)
    assert row.failures == Counter(outcome.failure_kind for outcome in outcomes if outcome.failure_kind)
    delays = sorted(outcome.delay for outcome in outcomes if outcome.delay is not None)
    for percent, estimate in ((50, row.delay_p50), (95, row.delay_p95), (99, row.delay_p99)):
        exact = delays[ceil(percent * len(delays) / 100) - 1] if delays else None
        assert estimate == (exact and pytest.approx(exact, rel=DOCUMENTED_ERROR))


async def assert_reports_match(state, history, seed):
    random = Random(seed)
    for by in (
        [],
        ["direction"],
        ["channel", "day"],
        ["hour"],
        ["week", "direction", "channel"],
        ["month"],
        ["minute"],
    ):
        # Each bound is in the minute of an outcome, which tests its inclusion or exclusion.
        bounds = sorted(outcome.at // 60 * 60 for outcome in random.sample(history.outcomes, 2))
        for since, until, channel in ((None, None, None), (*bounds, None), (bounds[0], None, "sms")):
            report, groups = await state.stats(since=since, until=until, channel=channel, by=by), defaultdict(list)
            for outcome in history.outcomes:
                if (since or 0) <= outcome.at < (until or float("inf")) and channel in (None, outcome.channel):
                    key = [getattr(outcome, name, None) or get_period_start(outcome.at, name) for name in by]
                    groups[tuple(key)].append(outcome)
            assert [tuple(getattr(row, name, row.start) for name in by) for row in report.rows] == sorted(groups)
            for row, key in zip(report.rows, sorted(groups), strict=True):
                assert_row_matches(row, groups[key])
            assert_row_matches(report.total, [outcome for group in groups.values() for outcome in group])
    assert (await state.verify()).problems == []


@pytest.mark.both_databases
@pytest.mark.parametrize(("seed", "day_count"), [(1, 60), (2, 0.2)])
async def test_reports_match_a_direct_count_also_after_erase_prune_and_rebuild(store, state, seed, day_count):
    (history := RandomHistory(seed, day_count)).write(store, 200)
    assert len({outcome.name for outcome in history.outcomes}) == 9
    await assert_reports_match(state, history, seed)
    assert await state.erase("qa:ann", scrub=False) > 10
    assert await state.prune(START + day_count * DAY / 2, include=["failed"], scrub=False) > 10
    await assert_reports_match(state, history, seed + 10)
    history.write(store, 50)
    await state.rebuild()
    await assert_reports_match(state, history, seed + 20)


@pytest.mark.both_databases
async def test_prune_changes_no_bucket_even_before_the_next_catch_up(store, state):
    RandomHistory(3).write(store, 30)
    query = build_report_query(None, None, None, "minute")
    expected = store.database.read(partial(read_report, query))
    assert await state.prune(START + 100 * DAY, scrub=False) > 10
    assert store.database.read(partial(read_report, query)) == expected


async def test_resolving_an_old_unknown_outcome_does_not_change_the_past(start):  # noqa: F811
    messages = await start(channel := create_qa(**NO_RECONCILE), runtime=(clock := Clock()))
    channel.platform.lose_answer()
    result = await messages.send("qa:ann", "Hello")
    [past] = (await messages.state.stats(by="day")).rows
    clock.advance(3 * DAY)
    await messages.state.resolve(result, sent=True)
    first, second = (await messages.state.stats(by="day")).rows
    assert (first, +Counter(past.outcomes), +Counter(second.outcomes)) == (past, {"unknown": 1}, {"sent": 1})
    assert second.delay_p99 < 60


async def test_live_message_is_due_at_its_final_and_reactions_are_not_counted(start):  # noqa: F811
    messages = await start(create_qa(), runtime=(clock := Clock()))

    async with messages.live("qa:ann") as live:
        await live.append("Hello")
        clock.advance(120)
        result = await live.finish()
    assert (await messages.add_reaction(result, "👍")).status == "sent"
    total = (await messages.state.stats()).total
    assert +Counter(total.outcomes) == {"sent": 1} and total.delay_p50 < 60


async def test_bounds_are_widened_to_whole_minutes(state):
    report = await state.stats(since=START + 59, until=START + 61)
    assert (report.since, report.until, report.rows, report.total.delay_p50) == (START, START + 120, [], None)
    assert (await state.stats(since=-1e300, until=1e300)).rows == []


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        ({"by": "channel,dya"}, "unknown grouping 'dya'.*day"),
        ({"by": ["day", "week"]}, "only one period, got day, week"),
        ({"by": None}, "by must be a list.*None"),
        ({"since": "30d"}, "since must be a datetime.*'30d'"),
        ({"since": START + DAY, "until": START}, r"since \(2025-12-11.*until \(2025-12-10"),
        ({"since": START + 40, "until": START + 20}, r"since \(.*00:00:40.*until \(.*00:00:20"),
        ({"channel": 1}, "channel must be text, got 1"),
    ],
)
async def test_invalid_argument_is_rejected(state, arguments, error):
    with pytest.raises(InvalidInput, match=error):
        await state.stats(**arguments)


@pytest.mark.both_databases
@pytest.mark.parametrize(
    "statement",
    [
        "UPDATE sendledger_rollup SET outcomes = '{\"sent\":99}' WHERE resolution = 86400",
        "UPDATE sendledger_rollup SET delays = 'x'",
        "UPDATE sendledger_rollup SET backlog_change = 7 WHERE resolution = 60",
        "DELETE FROM sendledger_rollup WHERE resolution = 3600",
        "UPDATE sendledger_report_facts SET facts = (SELECT facts FROM sendledger_report_facts LIMIT 1)",
        "UPDATE sendledger_report_facts SET facts = 'x'",
    ],
)
async def test_verify_reports_a_changed_row_and_rebuild_repairs_it(store, state, database_url, statement):
    RandomHistory(4).write(store, 5)
    expected = await state.stats(by="day")
    run_sql(database_url, statement)
    assert {problem.kind for problem in (await state.verify()).problems} == {"projection"}
    await state.rebuild()
    assert await state.stats(by="day") == expected


async def test_corrupt_bucket_is_an_error_that_names_the_repair(store, state, database_url):
    RandomHistory(4).write(store, 5)
    run_sql(database_url, "UPDATE sendledger_rollup SET delays = 'x'")
    with pytest.raises(StoreUnavailable, match="sendledger rebuild"):
        await state.stats()


@pytest.mark.both_databases
async def test_report_reads_one_row_for_each_day_and_channel(store, state, monkeypatch):
    history, run, row_counts = RandomHistory(5, day_count=3), SqlSession.run, []

    def run_and_count(session, query, **params):
        rows = run(session, query, **params)
        row_counts.append(len(rows))
        return rows

    monkeypatch.setattr(SqlSession, "run", run_and_count)
    totals = []
    for message_count in (60, 600):
        history.write(store, message_count)
        await state.stats()
        row_counts.clear()
        await state.stats(since=START, until=START + 3 * DAY, by="channel,day")
        totals.append(sum(row_counts))
    assert 3 * 2 <= totals[0] == totals[1] < 12


async def test_format_1_ledger_is_reported(tmp_path):
    state = Messages(copy_ledger(1, tmp_path), {}).state
    assert (await state.stats()).total.outcomes["sent"] > 0
    assert (await state.verify()).ok


def test_percentile_of_any_delay_is_within_the_documented_error():
    for delay in (0.001 * 1.003**exponent for exponent in range(8000)):
        assert estimate_percentiles({get_bin_index(delay): 1}, [50]) == [pytest.approx(delay, rel=DOCUMENTED_ERROR)]
    assert get_bin_index(-5) == get_bin_index(0) == 0
