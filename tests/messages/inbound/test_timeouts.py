"""Leases and timeouts of handlers, on virtual time."""

import asyncio

from sendledger.adapters.qa import QA
from tests.messages.inbound.bots import answer
from tests.messages.inbound.test_approvals import create_asking_handler


def test_slow_handler_keeps_lease_and_shows_typing(sendledger_sandbox):
    env, platform, second_worker_calls = sendledger_sandbox.env, sendledger_sandbox.platform, []

    async def reply_slowly(inbound):
        await asyncio.sleep(2.5)
        await answer(inbound)

    async def record_call(inbound):
        second_worker_calls.append(inbound.text)

    for handler in (reply_slowly, record_call):
        process = env.spawn("worker")
        messages = env.create_messages(process, {"qa": QA(platform=platform)}, lease=2)
        messages.on_message(handler)
        process.create_task(messages.__aenter__())
        env.scheduler.run(1)
    platform.say("ann", "hi")
    env.scheduler.run(10)
    [event] = env.log.inbound.values()
    assert (event.attempts, second_worker_calls, platform.texts()) == (1, [], ["re: hi"])
    assert platform.calls.count(("typing", "ann")) == 1


def test_question_timeout_declines_and_pauses_handler_timeout(sendledger_sandbox):
    sandbox, handler = sendledger_sandbox, create_asking_handler(timeout=7)
    sandbox.start(lambda messages: messages.on_message(handler), handler_timeout=5, handler_attempts=1)
    sandbox.say("ann", "deploy")
    [question] = sandbox.platform.shown()
    sandbox.advance(10)
    sandbox.platform.press(question, "Yes")
    sandbox.settle()
    assert [event.dropped or event.status for event in sandbox.env.log.inbound.values()] == ["handled", "stray_answer"]
    assert sandbox.platform.texts() == ["Deploy?", "declined"]
