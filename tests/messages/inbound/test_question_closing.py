"""What closes a question while its handler is suspended or evicted, on virtual time."""

import asyncio

import pytest

from sendledger import Failure
from sendledger.messages.validation import WAIT_SECONDS
from sendledger.replay.inbound.suspended_handlers import MAX_SECONDS


def start_asking(sandbox, **settings):
    results = []

    async def handler(inbound):
        results.append(await inbound.ask("Question?"))

    sandbox.start(lambda messages: messages.on_message(handler), **settings)
    sandbox.platform.say("ada", "start")
    return results


def cancel_question(sandbox):
    [summary] = sandbox.run(lambda messages: messages.state.list(direction="outbound"))
    sandbox.run(lambda messages: messages.state.cancel(summary.id))


@pytest.mark.parametrize("ending", ["failure", "cancellation"])
@pytest.mark.parametrize("handler_state", ["suspended", "evicted", "restarted"])
def test_a_question_that_cannot_be_sent_ends_the_wait(sandbox, ending, handler_state):
    results = start_asking(sandbox)
    wait_seconds = WAIT_SECONDS + (MAX_SECONDS if handler_state == "evicted" else 0) + 5
    sandbox.platform.fail(Failure("rate_limit", "slow down", not_posted=True, retry_after=wait_seconds + 30))
    sandbox.platform.fail(Failure("permission", "blocked", not_posted=True))
    sandbox.advance(wait_seconds)
    if handler_state == "restarted":
        sandbox.crash()
    assert not results
    if ending == "cancellation":
        cancel_question(sandbox)
    sandbox.advance(5 if ending == "cancellation" else 45)
    assert [(result, result.timed_out) for result in results] == [(False, False)]


def test_cancelling_a_held_question_ends_the_wait(sandbox):
    results = start_asking(sandbox, reconcile=False, on_unknown="hold")
    sandbox.platform.fail(Failure("transient", "no response"))
    sandbox.advance(600)
    assert not results
    cancel_question(sandbox)
    sandbox.advance(5)
    assert [(result, result.timed_out) for result in results] == [(False, False)]


def test_a_rerun_removes_the_buttons_of_a_closed_question_before_reaching_it(sandbox):
    async def handler(inbound):
        if inbound.attempt > 1:
            await asyncio.sleep(30)
        await asyncio.gather(inbound.ask("Kim?", to="qa:kim"), inbound.ask("Lee?", to="qa:lee"))

    sandbox.start(lambda messages: messages.on_message(handler))
    sandbox.say("ada", "start")
    sandbox.advance(MAX_SECONDS + 10)
    sandbox.platform.say("lee", "yes")
    sandbox.advance(5)
    assert {post.text: bool(post.buttons) for post in sandbox.platform.shown()} == {"Kim?": True, "Lee?": False}
