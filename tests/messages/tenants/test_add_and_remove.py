"""`add_channel` and `remove_channel`."""

import asyncio
from contextlib import closing
from datetime import timedelta
from sqlite3 import connect

import pytest

from sendledger import Failure, InvalidConfig, InvalidInput, InvalidMessage, Messages, NotRunning
from sendledger.adapters.qa import QAPlatform
from sendledger.domain.outbound.state import get_send_queue
from sendledger.messages.client import get_engine
from sendledger.messages.inbound.invocation import current_invocation
from sendledger.projections import job_queue
from sendledger.replay import channel_pool, replayer
from sendledger.replay.channel_worker import ChannelWorker
from tests.messages.tenants.bots import create_echo_bot, start_task
from tests.support.engines import BlockingAdapter, create_qa, revoke_credentials
from tests.support.wait import wait_for_status, wait_until
from tests.support.webhook_client import ignore


async def test_channels_change_while_stopped(database_url):
    messages, adapter = Messages(database_url, {"old": create_qa()}), create_qa()
    await messages.add_channel("new", adapter)
    for name in messages.channels:
        if name == "old":
            await messages.remove_channel(name)
    assert messages.channels == {"new": adapter}
    async with messages:
        assert (await messages.send("new:ann", "hi")).status == "sent"
        await messages.add_channel("later", create_qa())
    async with messages:
        assert (await messages.send("later:ann", "hi")).status == "sent"


async def test_invalid_changes_are_rejected(database_url):
    async with Messages(database_url, {"a": (adapter := create_qa())}) as messages:
        with pytest.raises(InvalidConfig, match=r"'a' exists already.*replace=True"):
            await messages.add_channel("a", create_qa())
        with pytest.raises(InvalidConfig, match="no colon, got 'b:c'"):
            await messages.add_channel("b:c", create_qa())
        with pytest.raises(InvalidConfig, match="must be an adapter"):
            await messages.add_channel("b", "token")
        with pytest.raises(InvalidInput, match="unknown channel 'b'"):
            await messages.remove_channel("b")
        with pytest.raises(NotRunning, match="another event loop"):
            await asyncio.to_thread(asyncio.run, messages.remove_channel("a"))
        assert messages.channels == {"a": adapter}


@pytest.mark.both_databases
async def test_added_channel_receives_until_it_is_removed(database_url):
    first, second = create_qa(), create_qa()
    async with create_echo_bot(database_url, {"a": first}) as messages:
        await messages.add_channel("b", second)
        second.platform.say("ann", "one")
        await wait_until(lambda: second.platform.texts() == ["b: one"])
        await wait_until(lambda: ("register_commands", "") in second.platform.calls)

        await messages.remove_channel("b")
        call_count = len(second.platform.calls)
        second.platform.say("ann", "two")
        first.platform.say("ann", "other")
        await wait_until(lambda: first.platform.texts() == ["a: other"])
        assert len(second.platform.calls) == call_count
        with pytest.raises(InvalidMessage, match="unknown channel 'b'"):
            await messages.send("b:ann", "hi")

        await messages.add_channel("b", second)
        await wait_until(lambda: second.platform.texts() == ["b: one", "b: two"])


@pytest.mark.both_databases
async def test_removal_finishes_the_call_in_flight_and_keeps_the_queue(database_url):
    adapter = BlockingAdapter("first")
    async with Messages(database_url, {"a": adapter, "b": create_qa()}) as messages:
        first = asyncio.create_task(messages.send("a:ann", "first", timeout=600))
        await adapter.blocked.wait()
        second = asyncio.create_task(messages.send("a:ann", "second", timeout=600))
        await wait_until(lambda: messages.state.list(status="pending"))
        removal = await start_task(messages.remove_channel("a"))
        await messages.add_channel("c", create_qa())
        assert [(await messages.send(f"{name}:ann", "hi")).status for name in "bc"] == ["sent", "sent"]
        assert not removal.done()

        adapter.proceed.set()
        await removal
        assert [(await first).status, (await second).status] == ["sent", "queued"]
        assert adapter.platform.texts() == ["first"]

        await messages.add_channel("a", adapter)
        await wait_for_status(messages, second.result().id, "sent")
        assert adapter.platform.texts() == ["first", "second"]


async def test_removal_lets_a_running_handler_reply(database_url):
    messages, started, proceed = Messages(database_url, {"a": (qa := create_qa())}), asyncio.Event(), asyncio.Event()

    @messages.on_message
    async def answer(inbound):
        started.set()
        await proceed.wait()
        await inbound.reply("done")

    async with messages:
        qa.platform.say("ann", "hi")
        await started.wait()
        removal = await start_task(messages.remove_channel("a"))
        await wait_until(lambda: is_not_listening(messages))
        proceed.set()
        await removal
        assert qa.platform.texts() == ["done"]
        assert [summary.status for summary in await messages.state.list(direction="inbound")] == ["handled"]


async def is_not_listening(messages):
    return not (await messages.state.get_health(["a"]))["a"].listening


@pytest.mark.parametrize("is_suspended", [False, True])
async def test_unfinished_handler_runs_again_when_the_channel_returns(database_url, is_suspended):
    messages, runs = Messages(database_url, {"a": (qa := create_qa(grace=0))}), []

    @messages.on_message
    async def answer(inbound):
        runs.append(asyncio.current_task())
        if is_suspended:
            await inbound.ask("Proceed?")
        elif len(runs) == 1:
            await asyncio.Event().wait()
        await inbound.reply("done")

    async with messages:
        qa.platform.say("ann", "hi")
        await wait_until(lambda: messages.state.list(status="waiting") if is_suspended else runs)
        await messages.remove_channel("a")
        assert runs[0].cancelled()
        if is_suspended:
            qa.platform.press(qa.platform.shown()[0], "Yes")
        await messages.add_channel("a", qa)
        await wait_until(lambda: "done" in qa.platform.texts())
        assert len(runs) == 2


async def test_handler_adds_a_channel_and_removes_its_own(database_url):
    messages, added, invocations = Messages(database_url, {"a": (qa := create_qa())}), create_qa(), []
    messages.after_commit(lambda message, _: invocations.append((message.channel, current_invocation.get())))

    @messages.on_message
    async def move(inbound):
        await messages.add_channel("b", added)
        await messages.remove_channel("a")
        await inbound.reply("moved")

    async with messages:
        qa.platform.say("ann", "hi")
        await wait_until(lambda: list(messages.channels) == ["b"])
        assert qa.platform.texts() == ["moved"]
        assert [summary.status for summary in await messages.state.list(direction="inbound")] == ["handled"]
        await messages.enqueue("b:ann", "hi")
        await wait_until(lambda: ("b", None) in invocations)


async def test_handler_rotates_its_own_adapter_while_it_removes_another(database_url):
    messages = Messages(database_url, {"a": (old := create_qa(grace=600)), "b": create_qa()})
    new = create_qa(platform=old.platform)

    @messages.on_message
    async def rotate(inbound):
        await asyncio.gather(messages.remove_channel("a"), messages.remove_channel("b"))
        await messages.add_channel("a", new)

    async with messages:
        old.platform.say("ann", "hi")
        await wait_until(lambda: messages.channels == {"a": new})


async def test_hook_removes_its_channel(database_url):
    messages = Messages(database_url, {"a": create_qa()})

    @messages.after_send_success
    async def remove(message, _):
        await messages.remove_channel(message.channel)

    async with messages:
        assert (await messages.send("a:ann", "hi")).status == "sent"
        await wait_until(lambda: not messages.channels)


async def test_replacement_keeps_callers_waiting_for_the_new_adapter(database_url):
    old = BlockingAdapter("first")
    new = create_qa(platform=old.platform)
    async with Messages(database_url, {"a": old}) as messages:
        await messages.enqueue("a:ann", "first")
        await old.blocked.wait()
        replacement = await start_task(messages.add_channel("a", new, replace=True))
        second = asyncio.create_task(messages.send("a:ann", "second", timeout=600))
        await wait_until(lambda: messages.state.list(status="pending"))
        old.proceed.set()
        await replacement
        assert ((await second).status, messages.channels["a"]) == ("sent", new)
        assert old.platform.texts() == ["first", "second"]


@pytest.mark.parametrize("blocked_in", ["call", "handler"])
async def test_busy_channel_delays_no_concurrent_replacement(database_url, blocked_in):
    busy = BlockingAdapter("slow")
    messages = Messages(database_url, {"busy": busy, "idle": create_qa()})

    @messages.on_message
    async def block(_inbound):
        busy.blocked.set()
        await busy.proceed.wait()

    async with messages:
        if blocked_in == "call":
            await messages.enqueue("busy:ann", "slow")
        else:
            busy.platform.say("ann", "hi")
        await busy.blocked.wait()
        slow, fast = (
            asyncio.create_task(messages.add_channel(name, create_qa(), replace=True)) for name in ("busy", "idle")
        )
        await fast
        assert ((await messages.send("idle:ann", "hi")).status, slow.done()) == ("sent", False)
        busy.proceed.set()
        await slow


@pytest.mark.parametrize("replace", [False, True])
async def test_rotation_ends_the_pause_and_stores_no_token(sqlite_url, replace):
    tokens = ["revoked-5f3a9c1e7b", "current-8d2b6e4a0c"]
    old, new = (create_qa(secrets=[token], connection=[token]) for token in tokens)
    revoke_credentials(old.platform, create_auth_failure(tokens[0]))
    async with Messages(sqlite_url, {"b": create_qa()}) as messages:
        await messages.add_channel("a", old)
        queued = await messages.send("a:ann", "hi")
        assert await messages.state.list_paused_channels() == ["a"]
        assert (await messages.send("b:ann", "hi")).status == "sent"
        if not replace:
            await messages.remove_channel("a")
        await messages.add_channel("a", new, replace=replace)
        await wait_for_status(messages, queued.id, "sent")
        assert (new.platform.texts(), await messages.state.list_paused_channels()) == (["hi"], [])
    with closing(connect(sqlite_url.removeprefix("sqlite:///"))) as connection:
        dump = "\n".join(connection.iterdump())
    assert "the token [redacted] is revoked" in dump
    assert [token for token in tokens if token in dump] == []


async def test_pause_of_a_removed_channel_is_not_a_health_problem(database_url):
    revoke_credentials((adapter := create_qa()).platform)
    async with Messages(database_url, {"a": adapter}) as messages:
        queued = await messages.send("a:ann", "hi")
        await messages.remove_channel("a")
        assert list((await messages.state.get_health())["a"].problems) == ["paused", "unattended"]
        await messages.state.cancel(queued.id)
        assert (await messages.state.get_health())["a"].problems == {}


def create_auth_failure(token):
    return Failure("auth", f"the token {token} is revoked", not_posted=True)


async def test_live_message_ends_through_the_replacement(database_url):
    old = create_qa(preview_interval=0.01)
    async with Messages(database_url, {"a": old}) as messages, messages.live("a:ann") as live:
        await live.append("one ")
        await wait_until(old.platform.texts)
        await messages.add_channel("a", create_qa(platform=old.platform), replace=True)
        await live.append("two")
        assert (await live.finish()).status == "sent"
    assert old.platform.texts() == ["one two"]


async def test_live_message_of_a_removed_channel_is_interrupted(database_url):
    adapter = create_qa(preview_interval=0.01)
    async with Messages(database_url, {"a": adapter}) as messages:

        async def stream_during_removal():
            async with messages.live("a:ann", key="answer") as live:
                await live.append("one ")
                await wait_until(adapter.platform.texts)
                await messages.remove_channel("a")
                await live.append("two")

        with pytest.raises(InvalidMessage, match="unknown channel 'a'"):
            await stream_during_removal()
        await messages.add_channel("a", adapter)
        await messages.until_idle()
        [text] = adapter.platform.texts()
        assert (text.startswith("one"), "two" in text, "interrupted" in text) == (True, False, True)


@pytest.mark.parametrize("hangs", [False, True])
@pytest.mark.usefixtures("idle_clock")
async def test_failing_adapter_affects_only_its_channel_and_is_reported(database_url, hangs):
    async def fail():
        if hangs:
            await asyncio.Event().wait()
        raise RuntimeError("no connection")

    broken, healthy = [create_qa(timeout=0.05) for _ in range(2)], create_qa()
    for adapter in broken:
        adapter.receiver.account = fail
        if not hangs:
            adapter.close = fail

    async def list_deaf_channels():
        return [name for name, health in (await messages.state.get_health()).items() if "deaf" in health.problems]

    async def has_reported_both():
        return await list_deaf_channels() == ["a", "b"]

    async with create_echo_bot(database_url, {"a": broken[0], "c": healthy}, lease=2) as messages:
        await messages.add_channel("b", broken[1])
        healthy.platform.say("ann", "hi")
        await wait_until(lambda: healthy.platform.texts() == ["c: hi"])
        await wait_until(has_reported_both)
        await messages.remove_channel("b")


async def test_concurrent_changes_of_one_name_apply_in_order(database_url):
    adapters = [create_qa() for _ in range(3)]
    async with Messages(database_url) as messages:
        await asyncio.gather(
            messages.add_channel("a", adapters[0]),
            messages.remove_channel("a"),
            messages.add_channel("a", adapters[1]),
            messages.add_channel("a", adapters[2], replace=True),
        )
        await messages.send("a:ann", "hi")
    assert [adapter.platform.texts() for adapter in adapters] == [[], [], ["hi"]]


@pytest.mark.parametrize("iteration_count", [0, 1, 3, 10, 30])
async def test_changes_during_start_and_stop_take_effect(database_url, iteration_count):
    messages, tasks = create_echo_bot(database_url, {"a": create_qa(), "b": create_qa()}), asyncio.all_tasks()
    await asyncio.gather(messages.__aenter__(), messages.add_channel("c", create_qa()))
    assert (await messages.send("c:ann", "hi")).status == "sent"
    changes = asyncio.gather(
        messages.remove_channel("a"),
        messages.add_channel("b", replacement := create_qa(), replace=True),
        messages.add_channel("d", create_qa(webhook_secret="s")),
    )
    for _ in range(iteration_count):
        await asyncio.sleep(0)
    await messages.__aexit__()
    await changes
    assert (sorted(messages.channels), messages.channels["b"]) == (["b", "c", "d"], replacement)
    await wait_until(lambda: asyncio.all_tasks() <= tasks)
    assert not any(health.has_worker for health in (await messages.state.get_health()).values())


async def test_cancelled_removal_completes(database_url):
    async with Messages(database_url, {"a": create_qa()}) as messages:
        (await start_task(messages.remove_channel("a"))).cancel()
        await wait_until(lambda: not messages.channels)


@pytest.mark.both_databases
async def test_another_worker_takes_over_a_removed_channel(database_url):
    platform, other = QAPlatform(), create_qa()
    async with (
        create_echo_bot(database_url, {"a": create_qa(platform=platform), "b": other}) as first,
        create_echo_bot(database_url) as second,
    ):
        await second.add_channel("a", create_qa(platform=platform))
        await first.remove_channel("a")
        platform.say("ann", "one")
        other.platform.say("ann", "two")
        await wait_until(lambda: (platform.texts(), other.platform.texts()) == (["a: one"], ["b: two"]))


@pytest.mark.parametrize("listens", [False, True])
async def test_channel_costs_no_query_and_no_task_besides_its_listener(database_url, monkeypatch, listens):
    messages = Messages(database_url)
    if listens:
        messages.on_message(ignore)
    adapters, reads = {f"tenant{index}": create_qa() for index in range(300)}, []
    database = get_engine(messages).sync_store.database
    read = database.read
    async with messages:
        task_count = len(asyncio.all_tasks())
        monkeypatch.setattr(database, "read", lambda work: reads.append(work) or read(work))
        await asyncio.gather(*(messages.add_channel(name, adapter) for name, adapter in adapters.items()))
        await wait_until(lambda: not listens or all(adapter.platform.calls for adapter in adapters.values()))
        assert len(asyncio.all_tasks()) - task_count < len(adapters) * (listens + 0.1)
        await asyncio.gather(*map(messages.remove_channel, adapters))
        assert len(reads) < len(adapters) / 2


async def test_until_idle_queries_only_the_queues_with_due_jobs(database_url, monkeypatch):
    def record_query(session, queue, *arguments):
        queried_queues.add(queue)
        return has_work(session, queue, *arguments)

    has_work, queried_queues = job_queue.has_work, set()
    monkeypatch.setattr(job_queue, "has_work", record_query)
    blocking_adapter = BlockingAdapter("hi")
    async with Messages(
        database_url, {"idle": create_qa(), "later": create_qa(), "busy": blocking_adapter}
    ) as messages:
        await messages.enqueue("later:ann", "hi", send_at=timedelta(hours=1))
        await messages.enqueue("busy:ann", "hi")
        idle_task = asyncio.create_task(messages.until_idle())
        await wait_until(lambda: queried_queues)
        blocking_adapter.proceed.set()
        await idle_task
    assert queried_queues == {get_send_queue("busy")}


async def test_until_idle_skips_queries_while_a_call_is_in_flight(sqlite_url, monkeypatch):
    def record_query(session):
        checks_at_query.append(len(checks))
        return read_due_times(session)

    read_due_times, is_busy, checks, checks_at_query = job_queue.read_due_times, ChannelWorker.is_busy.fget, [], []
    monkeypatch.setattr(replayer, "MAX_CHECKS_PER_IDLE_QUERY", 3)
    async with Messages(sqlite_url, {"busy": (adapter := BlockingAdapter("hi"))}) as messages:
        await messages.enqueue("busy:ann", "hi")
        await adapter.blocked.wait()
        monkeypatch.setattr(job_queue, "read_due_times", record_query)
        monkeypatch.setattr(ChannelWorker, "is_busy", property(lambda worker: checks.append(1) or is_busy(worker)))
        idle_task = asyncio.create_task(messages.until_idle())
        await wait_until(lambda: len(checks_at_query) >= 3)
        adapter.proceed.set()
        await idle_task
    assert checks_at_query[:3] == [0, 3, 6]


async def test_removed_names_are_bounded(sqlite_url, monkeypatch):
    monkeypatch.setattr(channel_pool, "MAX_REMOVED_NAMES", 1)
    async with Messages(sqlite_url, {name: create_qa() for name in "abcd"}) as messages:
        results = {name: await messages.send(f"{name}:ann", "hi") for name in "abcd"}
        for name in results:
            await messages.remove_channel(name)
        assert [(await messages.wait(results[name])).status for name in "cd"] == ["sent", "sent"]
        with pytest.raises(InvalidInput, match="'b', which is not configured"):
            await messages.wait(results["b"])
