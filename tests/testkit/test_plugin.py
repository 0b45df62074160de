import asyncio
import re
import subprocess
import sys
from datetime import timedelta
from itertools import count

import pytest

from sendledger import NotRunning


def register_greeter(messages):
    @messages.on_message
    async def greet(inbound):
        await inbound.reply(f"Hello, {inbound.text}")


def assert_greets_once(sandbox):
    sandbox.say("ada", "Ada")
    assert sandbox.platform.texts() == ["Hello, Ada"]


def test_slow_handler_takes_only_virtual_time(sendledger_sandbox):
    async def reply_slowly(inbound):
        await asyncio.sleep(90)
        await inbound.reply("42")

    sendledger_sandbox.start(lambda messages: messages.on_message(reply_slowly))
    started_at = sendledger_sandbox.now
    sendledger_sandbox.say("ada", "Well?")

    assert sendledger_sandbox.platform.texts() == ["42"]
    assert 90 <= sendledger_sandbox.now - started_at < 92


def test_scheduled_message_is_sent_on_time_after_crash(sendledger_sandbox):
    sandbox = sendledger_sandbox
    sandbox.start()
    sandbox.run(lambda messages: messages.enqueue("qa:ada", "Later", send_at=timedelta(hours=2)))
    sandbox.crash()
    sandbox.advance(7195)
    assert sandbox.platform.texts() == []
    sandbox.advance(10)
    assert sandbox.platform.texts() == ["Later"]


def test_unstarted_sandbox_raises_not_running(sendledger_sandbox):
    with pytest.raises(NotRunning, match="start"):
        sendledger_sandbox.settle()


def test_idempotent_handler_passes_at_every_boundary(crash_test):
    boundaries = crash_test(register_greeter, assert_greets_once)

    assert {"before the platform's send in 'ada'", "after the platform's send in 'ada'"} <= set(boundaries)
    assert any(boundary.startswith("after the commit of inbound.received") for boundary in boundaries)


def test_unkeyed_send_fails_at_named_boundary(crash_test, sendledger_sandbox):
    def register_unkeyed_sender(messages):
        @messages.on_message
        async def greet(inbound):
            await messages.send(inbound.address, f"Hello, {inbound.text}")

    with pytest.raises(AssertionError, match=r"a crash after .*intent_recorded.*Ada', 'Hello") as error:
        crash_test(register_unkeyed_sender, assert_greets_once)

    _, location, description, advice = str(error.value).splitlines()
    assert re.fullmatch(r"The bot was at test_plugin.py:\d+: await messages.send\(inbound.address, .*", location)
    assert description.startswith('It was killed just after the ledger recorded "Accepted"')
    sendledger_sandbox.crash_at(int(re.search(r"crash_at\((\d+)\)", advice)[1]))
    sendledger_sandbox.start(register_unkeyed_sender)
    sendledger_sandbox.say("ada", "Ada")
    assert sendledger_sandbox.platform.texts() == ["Hello, Ada"] * 2


def test_pytest_failure_outside_a_handler_is_described(crash_test):
    def fail_after_any_crash(sandbox):
        sandbox.say("ada", "Ada")
        if any(process.is_killed for process in sandbox.env.processes):
            pytest.fail("crashed")

    with pytest.raises(AssertionError, match=r"a crash before .*\nNo handler was running"):
        crash_test(register_greeter, fail_after_any_crash)


def test_nondeterministic_reply_name_is_detected(crash_test):
    names = count()

    async def greet(inbound):
        await inbound.reply("Hello, Ada", name=str(next(names)))

    with pytest.raises(AssertionError, match="a crash after"):
        crash_test(lambda messages: messages.on_message(greet), assert_greets_once)


def test_error_without_crash_propagates_unchanged(crash_test):
    with pytest.raises(ZeroDivisionError):
        crash_test(register_greeter, lambda sandbox: 1 / 0)


def test_async_scenario_is_rejected(crash_test):
    async def scenario(sandbox):
        raise AssertionError

    with pytest.raises(TypeError, match="plain function"):
        crash_test(register_greeter, scenario)


def test_plugin_does_not_import_engine():
    script = "import sys, sendledger.testkit.plugin; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"sqlalchemy", "aiohttp", "hypothesis", "sendledger.messages"} & set(loaded)
