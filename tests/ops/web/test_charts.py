"""The overview's charts, and the HTTP API's reports."""

from datetime import timedelta

import pytest

from sendledger import Messages
from sendledger.messages.admin.traffic import TIME_RANGES
from sendledger.messages.injection import MessagesWithRuntime
from sendledger.ops.web import charts
from tests.messages.admin.random_history import DAY, START, RandomHistory
from tests.ops.web.clients import READ_TOKEN, build_auth_header, create_failed_message
from tests.ops.web.test_api import create_validating_client
from tests.store.helpers import open_store
from tests.support.engines import Clock, create_console_state, create_qa

pytestmark = pytest.mark.both_databases


def create_messages_at(database_url, at):
    (clock := Clock()).jump(at - clock.now())
    return MessagesWithRuntime(database_url, {"qa": create_qa()}, runtime=clock), clock


async def test_backlog_grows_and_drains(database_url):
    messages, clock = create_messages_at(database_url, START + 1)
    for count in (3, 2):
        await messages.enqueue_many([messages.draft("qa:ann", "Hello") for _ in range(count)])
        clock.advance(1200)
    async with messages:
        await messages.until_idle()
    clock.advance(60)
    traffic = await create_console_state(messages).get_traffic("1h", 30)
    assert [bucket.peak_backlog for bucket in traffic.buckets] == [0] * 18 + [3] * 20 + [5] * 21 + [0]
    assert [bucket.sent_count for bucket in traffic.buckets] == [0] * 58 + [5, 0]
    assert traffic.total.median_latency == pytest.approx(2400, rel=0.06)
    assert (await create_console_state(messages).get_traffic("24h", 30)).buckets[-1].peak_backlog == 5


async def test_backlog_has_a_message_from_its_due_time_until_it_is_erased(database_url):
    messages, clock = create_messages_at(database_url, START + 1)
    await messages.enqueue("qa:ann", "Hello", send_at=timedelta(days=2))
    await messages.state.cancel(await messages.enqueue("qa:bob", "Hello", send_at=timedelta(days=1)))
    clock.advance(100 * DAY)
    assert {
        bucket.peak_backlog for bucket in (await create_console_state(messages).get_traffic("90d", 30)).buckets
    } == {1}
    await messages.state.erase("qa:ann")
    clock.advance(2 * DAY)
    buckets = (await create_console_state(messages).get_traffic("30d", 30)).buckets
    assert [bucket.peak_backlog for bucket in buckets] == [1] * 28 + [0] * 2
    clock.jump(-99 * DAY)
    buckets = (await create_console_state(messages).get_traffic("30d", 30)).buckets
    assert [bucket.peak_backlog for bucket in buckets] == [0] * 28 + [1] * 2


async def test_each_range_counts_the_outcomes_in_its_buckets(database_url):
    history, store = RandomHistory(1, day_count=2), open_store(database_url)
    history.write(store, 300)
    store.database.close()
    messages, _ = create_messages_at(database_url, START + 1.5 * DAY + 1)
    for name, time_range in TIME_RANGES.items():
        traffic = await create_console_state(messages).get_traffic(name, 30)
        assert len(traffic.buckets) == time_range.bucket_count and traffic.total.sent_count > 0
        for bucket in traffic.buckets:
            names = [item.name for item in history.outcomes if 0 <= item.at - bucket.start < time_range.bucket_seconds]
            failed_count = sum(map(names.count, ("failed", "unknown", "undeliverable")))
            assert (bucket.sent_count, bucket.failed_count) == (names.count("sent"), failed_count)


async def test_overview_selects_a_range_and_reports_an_unfinished_catch_up(client, database_url, monkeypatch):
    await client.sign_in()
    messages = Messages(database_url, {"qa": create_qa()})
    await messages.enqueue_many([messages.draft("qa:ann", "Hello") for _ in range(2)])
    with monkeypatch.context() as patch:
        patch.setattr(charts, "CATCH_UP_SECONDS", 0)
        assert "do not include the last 2 events yet" in (await client.get("/")).text
    text = (await client.get("/?range=90d")).text
    assert "do not include" not in text and "messages per 1 d" in text and 'aria-current="true">90 days' in text
    assert (response := await client.get("/?range=1y")).status == 422 and "Unknown range" in response.text


async def test_api_returns_a_report(client, worker):
    await worker.send("qa:ann", "Hello")
    await create_failed_message(worker)
    api, parameters = await create_validating_client(client), {"since": "2020-01-01T00:00:30Z", "by": "channel,month"}
    status, report = await api.call("GET", "/api/v1/stats", token=READ_TOKEN, params=parameters)
    assert (status, report["since"], report["until"]) == (200, "2020-01-01T00:00:00Z", None)
    [row] = report["rows"]
    assert (row["channel"], row["start"][7:]) == ("qa", "-01T00:00:00Z")
    assert (row["outcomes"]["sent"], row["outcomes"]["failed"], sum(row["failures"].values())) == (1, 1, 1)
    for parameters in ({"by": "year"}, {"since": "30d"}, {"tag": "x"}):
        assert (await api.call("GET", "/api/v1/stats", params=parameters))[0] == 422


@pytest.mark.parametrize(
    ("query", "status"),
    [
        ("by=minute", 422),
        ("by=channel,hour", 422),
        ("by=minute&since=2020-01-01T00:00:00Z", 422),
        ("by=minute&since=2020-01-01T00:00:00Z&until=2020-01-08T00:01:00Z", 422),
        ("by=minute&since=2020-01-01T00:00:00Z&until=2020-01-08T00:00:00Z", 200),
        ("by=hour&since=2020-01-01T00:00:00Z&until=2021-01-01T00:00:00Z", 200),
        ("by=day", 200),
    ],
)
async def test_api_limits_the_minutes_and_hours_of_a_report(client, query, status):
    response = await client.get(f"/api/v1/stats?{query}", headers=build_auth_header())
    assert (response.status, "at most 10,080" in response.text) == (status, status == 422)
