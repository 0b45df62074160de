import asyncio
import json
from datetime import timedelta

import pytest
from prometheus_client.parser import text_string_to_metric_families

from sendledger import Messages
from sendledger.messages.admin import statistics
from sendledger.messages.injection import MessagesWithRuntime
from sendledger.ops.web import pages
from sendledger.projections.rollup import get_facts
from sendledger.store.backends.sqlite.connection import GuardedConnection
from tests.messages.admin.test_staged import move_staged_rows, stage_messages
from tests.ops.web.clients import build_auth_header, create_failed_message
from tests.support.engines import Clock, create_qa, create_rejection, revoke_credentials
from tests.support.wait import wait_until


async def get_problems(client):
    response = await client.get("/health", headers=build_auth_header())
    (channel,) = json.loads(response.text)["channels"]
    assert response.status == (503 if channel["problems"] else 200)
    return channel["problems"]


async def scrape(client):
    families = text_string_to_metric_families((await client.get("/metrics", headers=build_auth_header())).text)
    return {(sample.name, *sample.labels.values()): sample.value for family in families for sample in family.samples}


@pytest.mark.both_databases
async def test_health_reports_a_paused_channel(client, worker, platform):
    assert await get_problems(client) == {}
    revoke_credentials(platform)
    await worker.send("qa:ann", "Hello")
    assert await get_problems(client) == {"paused": "auth: refused as auth"}
    assert (await scrape(client))["sendledger_channel_problem", "qa", "paused"] == 1


async def test_health_reports_a_failing_listener(client, database_url):
    messages = Messages(database_url, {"qa": (channel := create_qa())}, lease=1)
    channel.platform.fail(create_rejection("conflict"), method="poll", times=float("inf"))

    @messages.on_message
    async def ignore(inbound):
        pass

    async def has_listener_error():
        return (await get_problems(client)).get("deaf") == "conflict: refused as conflict"

    async with messages:
        await wait_until(has_listener_error)


async def test_health_reports_due_messages_without_a_worker(client, database_url):
    messages = Messages(database_url, {"qa": create_qa()})
    await messages.enqueue("qa:ann", "Tomorrow", send_at=timedelta(days=1))
    assert await get_problems(client) == {}
    await messages.enqueue("qa:ann", "Now")
    assert list(await get_problems(client)) == ["unattended"]
    assert (await scrape(client))["sendledger_waiting_messages", "qa"] == 1


@pytest.mark.both_databases
async def test_metrics_count_another_workers_events_once(client, worker):
    sent = ("sendledger_events_total", "qa", "outbound", "receipt_committed")
    assert (await scrape(client))[sent] == 0
    await worker.send("qa:ann", "Hello")
    await create_failed_message(worker)
    for _ in range(2):
        samples = await scrape(client)
        assert (samples[sent], samples["sendledger_messages", "failed"]) == (1, 1)
    assert samples["sendledger_recent_delay_seconds", "0.5"] > 0


async def test_a_scrape_folds_only_the_streams_that_changed(client, worker, monkeypatch):
    def record_stream(stream):
        folded_ids.append(stream.after.id)
        return get_facts(stream)

    folded_ids, median = [], ("sendledger_recent_delay_seconds", "0.5")
    monkeypatch.setattr(statistics, "get_facts", record_stream)
    first = await worker.send("qa:ann", "Hello")
    await worker.until_idle()
    assert (await scrape(client))[median] == (await scrape(client))[median]
    second = await worker.send("qa:bo", "Hello")
    assert (median in await scrape(client), folded_ids) == (True, [first.id, second.id])
    for address in ("qa:ann", "qa:bo"):
        await worker.state.erase(address, scrub=False)
    assert median not in await scrape(client)


async def test_page_cost_does_not_grow_with_the_ledger(serve, worker, monkeypatch):
    steps, initialize = [], GuardedConnection.__init__

    def initialize_with_counter(connection, *arguments, **options):
        initialize(connection, *arguments, **options)
        connection.set_progress_handler(lambda: steps.append(1), 10)

    monkeypatch.setattr(GuardedConnection, "__init__", initialize_with_counter)
    monkeypatch.setattr(pages, "MAX_MATCH_COUNT", 100)
    monkeypatch.setattr(pages, "PAGE_SIZE", 10)
    monkeypatch.setattr(
        "sendledger.store.async_event_store.AsyncEventStore.watch_external_commits", lambda _: asyncio.sleep(0)
    )
    id, browser = await create_failed_message(worker, key="old"), await (await serve()).sign_in()
    paths = ["/", "/attention", "/messages", "/conversation?to=qa:0", f"/messages/{id}", "/find?q=old", "/health"]
    paths += ["/?range=90d", "/api/v1/stats?by=channel,day"]

    async def measure_costs(count):
        await worker.enqueue_many([worker.draft(f"qa:{number // 20}", "Hello") for number in range(count)])
        await worker.until_idle()
        await worker.state.stats()
        costs = []
        for path in paths:
            steps.clear()
            assert (await browser.get(path, headers=build_auth_header())).status < 400
            costs.append(len(steps))
        return costs

    small, large = await measure_costs(100), await measure_costs(2000)
    assert all(0 < later < 2 * earlier + 100 for earlier, later in zip(small, large, strict=True)), (small, large)


async def test_health_reports_missing_hooks(client, worker, database_url):
    application = Messages(database_url, {"qa": create_qa()})
    application.on_failed(print)
    await application.enqueue("qa:ann", "Hello")
    assert await get_problems(client) == {"needs_hooks": "1 waiting for a worker with the hooks on_failed:print"}


async def test_health_counts_a_message_whose_target_starts_with_a_space(client, database_url):
    await Messages(database_url, {"qa": create_qa()}).enqueue("qa: ann", "Hello")
    assert list(await get_problems(client)) == ["unattended"]


@pytest.mark.both_databases
async def test_backlog_includes_due_staged_rows(client, database_url):
    messages = Messages(database_url, {"qa": create_qa(), "other": create_qa()})
    await messages.enqueue("qa:ann", "Logged")
    duplicate, scheduled = ("qa:ann", "Staged", {"key": "k"}), ("qa:ann", "Later", {"send_at": timedelta(days=1)})
    stage_messages(messages, database_url, [duplicate, duplicate, scheduled, ("other:ann", "Staged", {})])
    assert (await scrape(client))["sendledger_waiting_messages", "qa"] == 2
    assert list((await messages.state.get_health(["other"]))["other"].problems) == ["unattended"]
    move_staged_rows(messages)
    assert (await scrape(client))["sendledger_waiting_messages", "qa"] == 2


@pytest.mark.both_databases
async def test_backlog_includes_scheduled_message_that_became_due_without_a_worker(database_url):
    messages = MessagesWithRuntime(database_url, {"qa": create_qa()}, runtime=(clock := Clock()))
    await messages.enqueue("qa:ann", "Later", send_at=timedelta(hours=1))
    clock.advance(7200)
    health = (await messages.state.get_health(["qa"]))["qa"]
    assert (health.waiting, list(health.problems)) == (1, ["unattended"])
    assert 3600 <= health.oldest_wait_seconds < 7200


@pytest.mark.parametrize("work", [False, True])
async def test_probes_need_no_token_or_allowed_host(serve, work):
    client = await serve(work=work)
    responses = [await client.get(path, headers={"Host": "pod.example"}) for path in ("/livez", "/readyz")]
    assert [(response.status, response.text) for response in responses] == [(200, "alive"), (200, "ready")]
