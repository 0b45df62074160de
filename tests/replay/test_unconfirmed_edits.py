"""An unconfirmed edit delays only later edits of the same message. These tests run on virtual time."""

import asyncio
from datetime import timedelta

import pytest

from sendledger.adapters.qa.platform import LOST_RESPONSE
from tests.support.engines import NO_RECONCILE, create_rejection, get_event_types

WINDOW_SECONDS = 35
"""The default `timeout` plus `settle`."""


@pytest.fixture
def sandbox(sendledger_sandbox):
    sendledger_sandbox.start(preview_interval=0.1, **NO_RECONCILE)
    return sendledger_sandbox


def run_for(sandbox, seconds):
    sandbox.run(lambda _: asyncio.sleep(seconds))


def edit(sandbox, text, key="build", **options):
    return sandbox.run(lambda messages: messages.edit(key, text, **{"timeout": 5} | options))


async def lose_edit(messages, platform):
    await messages.send("qa:ann", "Building", key="build")
    platform.fail(LOST_RESPONSE, method="edit")
    return await messages.edit("build", "old", timeout=5)


async def lose_anchored_edit(messages, platform):
    platform.fail(LOST_RESPONSE, method="edit")
    return await messages.send("qa:ann", "old", key="build", anchored=True, timeout=5)


async def lose_final_edit(messages, platform):
    async with messages.live("qa:ann", key="build") as live:
        await live.append("preview")
        await asyncio.sleep(1)
        platform.fail(LOST_RESPONSE, method="edit")
        return await live.finish("old", timeout=5)


@pytest.mark.parametrize("has_crash", [False, True])
@pytest.mark.parametrize("lose_request", [lose_edit, lose_anchored_edit, lose_final_edit])
def test_only_later_edit_of_same_message_waits(sandbox, lose_request, has_crash):
    started_at = sandbox.now
    assert sandbox.run(lambda messages: lose_request(messages, sandbox.platform)).status == "sent"
    assert edit(sandbox, "new", timeout=1).status == "queued"
    if has_crash:
        sandbox.crash()
    assert sandbox.run(lambda messages: messages.send("qa:ann", "next", key="next", timeout=5)).status == "sent"
    assert edit(sandbox, "next, edited", "next").status == "sent"

    run_for(sandbox, started_at + WINDOW_SECONDS - 0.1 - sandbox.now)
    sandbox.platform.change("1", text="old")
    sandbox.settle()

    assert sandbox.platform.texts() == ["new", "next, edited"]


def test_edit_in_flight_at_crash_defers_later_edit(sandbox):
    sandbox.run(lambda messages: messages.send("qa:ann", "Building", key="build"))
    sandbox.platform.latency = 2
    interrupted = edit(sandbox, "old", timeout=1)
    sandbox.platform.latency = 0
    sandbox.crash()

    assert edit(sandbox, "new").status == "queued"
    assert sandbox.run(lambda messages: messages.state.get(interrupted.id)).status == "sent"


def test_deferred_revisions_keep_their_order(sandbox):
    """The third edit is queued ahead of the second when that one's deferral ends."""
    shown_texts, change = [], sandbox.platform.change
    sandbox.run(lambda messages: lose_edit(messages, sandbox.platform))
    sandbox.platform.change = lambda id, **fields: shown_texts.append(fields.get("text")) or change(id, **fields)
    edit(sandbox, "scheduled", send_at=timedelta(seconds=2), timeout=0)
    edit(sandbox, "first", timeout=0)
    run_for(sandbox, 25)
    sandbox.platform.fail(create_rejection("rate_limit", retry_after=20, is_chat_scoped=True))
    sandbox.run(lambda messages: messages.enqueue("qa:ann", "slow"))
    edit(sandbox, "third", timeout=0)
    sandbox.run(lambda messages: messages.delete("build", timeout=0))
    sandbox.settle()

    assert (shown_texts, sandbox.platform.texts()) == (["first", "scheduled", "third", None], ["slow"])


def test_delete_does_not_wait_and_its_failure_does_not_end_the_wait(sandbox):
    sandbox.run(lambda messages: lose_edit(messages, sandbox.platform))
    sandbox.platform.fail(create_rejection("permission"), method="delete")

    assert sandbox.run(lambda messages: messages.delete("build", timeout=1)).status == "failed"
    assert edit(sandbox, "new").status == "queued"


def test_cancelled_deferral_does_not_end_the_wait(sandbox):
    sandbox.run(lambda messages: lose_edit(messages, sandbox.platform))
    cancelled = edit(sandbox, "cancelled", timeout=1)
    edit(sandbox, "new", timeout=1)
    sandbox.run(lambda messages: messages.state.cancel(cancelled.id))
    run_for(sandbox, 20)
    assert sandbox.platform.texts() == ["old"]
    sandbox.settle()
    assert sandbox.platform.texts() == ["new"]


def test_edit_after_late_arrival_window_is_not_deferred(sandbox):
    sandbox.run(lambda messages: lose_edit(messages, sandbox.platform))
    run_for(sandbox, WINDOW_SECONDS)
    result = edit(sandbox, "new")

    assert result.status == "sent"
    assert "deferred" not in sandbox.run(lambda messages: get_event_types(messages, result.id))


def test_before_send_hook_runs_once_for_deferred_edit(sendledger_sandbox):
    sandbox, texts = sendledger_sandbox, []
    sandbox.start(lambda messages: messages.before_send(lambda message: texts.append(message.body.text)))
    sandbox.run(lambda messages: lose_edit(messages, sandbox.platform))

    assert edit(sandbox, "new", timeout=60).status == "sent"
    assert texts == ["Building", "old", "new"]


def test_wait_is_not_repeated_on_another_machine(sandbox):
    """The age of the unconfirmed edit is unknown there, and a held edit leaves the history without a baseline."""
    sandbox.env.is_single_host = False
    sandbox.crash()
    sandbox.run(lambda messages: messages.send("qa:ann", "Building", key="build"))
    sandbox.platform.fail(LOST_RESPONSE, method="edit")
    sandbox.platform.fail(create_rejection("permission"), method="edit")
    assert edit(sandbox, "held").status == "unknown"
    sandbox.crash()

    assert edit(sandbox, "first").status == "queued"
    sandbox.settle()
    assert edit(sandbox, "second").status == "sent"
