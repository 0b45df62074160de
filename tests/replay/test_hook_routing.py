"""A message is processed only by a worker that has its producer's hooks."""

import json

import pytest

from sendledger import InvalidConfig, Messages
from sendledger.ops.cli import main
from sendledger.replay.cluster import hook_routing
from sendledger.replay.cluster.hook_routing import drop_dominated_workers, select_by_rotation
from tests.support.engines import create_qa, create_rejection

pytestmark = pytest.mark.both_databases


def redact(message):
    return message.body.text.replace("swordfish", "[x]")


def uppercase(message):
    return message.body.text.upper()


def create_program(database_url, channel, *before_send_hooks):
    program = Messages(database_url, {"qa": channel})
    for hook in before_send_hooks:
        program.before_send(hook)
    return program


@pytest.mark.parametrize("worker_hooks", [(), (uppercase,)], ids=["no hooks", "another hook"])
async def test_worker_skips_messages_whose_hooks_it_lacks(database_url, worker_hooks):
    channel = create_qa()
    program = create_program(database_url, channel, redact)
    worker = create_program(database_url, channel, *worker_hooks)
    await worker.enqueue("qa:ann", "1")
    await program.enqueue("qa:ann", "swordfish")
    await Messages(database_url, {"qa": channel}).enqueue("qa:ann", "2")
    await worker.enqueue("qa:ops", "3")
    async with worker:
        await worker.until_idle()
        description = (await worker.state.get_health())["qa"].problems.get("needs_hooks")
    assert sorted(channel.platform.texts()) == ["1", "3"]
    assert description == "1 waiting for a worker with the hooks before_send:redact"
    await program.run(until_idle=True)
    assert channel.platform.texts("ann") == ["1", "[x]", "2"]
    assert (await worker.state.get_health())["qa"].problems.get("needs_hooks") is None


async def test_on_failed_runs_although_a_worker_without_hooks_started_first(database_url):
    channel, failed_texts = create_qa(), []
    program = Messages(database_url, {"qa": channel})
    program.on_failed(lambda message, result: failed_texts.append(message.body.text))
    channel.platform.fail(create_rejection("permission"))
    await program.enqueue("qa:ann", "blocked")
    await Messages(database_url, {"qa": channel}).run(until_idle=True)
    await program.run(until_idle=True)
    assert failed_texts == ["blocked"]


async def test_worker_without_hooks_releases_the_channel_to_a_running_program(database_url):
    channel = create_qa()
    async with (
        Messages(database_url, {"qa": create_qa()}) as worker,
        create_program(database_url, channel, redact) as program,
    ):
        assert (await program.send("qa:ann", "swordfish")).status == "sent"
        assert (await worker.send("qa:ann", "second")).status == "sent"
    assert channel.platform.texts() == ["[x]", "second"]


@pytest.mark.usefixtures("idle_clock")
async def test_programs_with_different_hooks_share_a_channel(database_url, monkeypatch):
    monkeypatch.setattr(hook_routing, "ROTATION_SECONDS", 2.0)
    channels = create_qa(), create_qa()
    async with (
        create_program(database_url, channels[0], redact) as first,
        create_program(database_url, channels[1], uppercase) as second,
    ):
        await second.enqueue("qa:ann", "one")
        assert (await first.send("qa:ann", "swordfish")).status == "sent"
    assert [channel.platform.texts() for channel in channels] == [["[x]"], ["ONE"]]


async def test_retired_hook_lets_a_new_release_send_the_backlog(database_url):
    channel = create_qa()
    await create_program(database_url, channel, redact).enqueue("qa:ann", "one")
    new_release = create_program(database_url, channel, uppercase)
    new_release.retire_hook("before_send:redact")
    await new_release.run(until_idle=True)
    assert channel.platform.texts() == ["ONE"]
    with pytest.raises(InvalidConfig, match="got 'redact'"):
        new_release.retire_hook("redact")


def test_run_leaves_a_vetoed_message_and_status_reports_it(sqlite_url, tmp_path, capsys):
    chat, config = tmp_path / "chat.jsonl", tmp_path / "sendledger.toml"
    config.write_text(f'database = "{sqlite_url}"\nchannels.qa = {{ type = "qa", path = "{chat}" }}')
    program = Messages.from_config(config)
    program.before_send(lambda message: False)
    program.enqueue_sync("qa:ann", "opted out")
    for arguments in (["run", "--until-idle"], ["status", "--json"]):
        with pytest.raises(SystemExit, match="0"):
            main([*arguments, "--config", str(config)])
    [channel] = json.loads(capsys.readouterr().out)["channels"]
    assert channel["needs_hooks"] == "1 waiting for a worker with the hooks before_send:<lambda>"
    assert create_qa(chat).platform.texts() == []


def test_rotation_gives_each_required_hook_set_a_period():
    first, second = frozenset("a"), frozenset("b")
    workers = drop_dominated_workers({"none": frozenset(), "first": first, "second": second})
    required = [first, second, frozenset("unavailable")]
    periods = [select_by_rotation(workers, required, index * hook_routing.ROTATION_SECONDS) for index in range(3)]
    assert periods == [["first"], ["second"], ["first"]]
    assert select_by_rotation(workers, [], 0) == ["first", "second"]


async def test_send_context_without_the_hooks_does_not_render_a_key_that_requires_them(sqlite_url):
    channel = create_qa()
    producer = Messages(sqlite_url, {"qa": channel})
    producer.before_send(lambda message: "[redacted]")
    await producer.enqueue("qa:ann", "secret", key="once")
    other = Messages(sqlite_url, {"qa": channel})
    async with other, other.send_context("qa:ann", "secret", key="once") as context:
        assert await context.render() is None
    await producer.run(until_idle=True)
    assert channel.platform.texts() == ["[redacted]"]
