"""The result of a preview call that is recorded late, or decided on twice. These tests run on virtual time."""

import asyncio

import pytest

from sendledger import Messages
from sendledger.adapters import PlatformError, ReceiptPart, Unit
from sendledger.adapters.qa import QA
from sendledger.adapters.qa.platform import LOST_RESPONSE
from sendledger.domain.actions import Observation
from sendledger.domain.clock import ClockReading
from sendledger.domain.live import decider
from sendledger.domain.live.events import LiveInterrupted, LiveOpened
from sendledger.domain.options import ChannelOptions
from sendledger.domain.outbound.state import IntentRecorded
from sendledger.store.changeset import Changeset
from sendledger.testkit.machines.environment import create_policy
from tests.support.engines import create_rejection


@pytest.mark.parametrize("has_earlier_lost_edit", [False, True])
@pytest.mark.parametrize("late_failure", [None, LOST_RESPONSE], ids=["success", "lost response"])
def test_late_preview_edit_is_corrected_at_its_response(
    sendledger_sandbox, monkeypatch, late_failure, has_earlier_lost_edit
):
    sandbox, edit, response_texts = sendledger_sandbox, QA.edit, []

    async def edit_slowly(adapter, call, subject):
        if call.unit.text == "one two" and has_earlier_lost_edit:
            raise PlatformError(LOST_RESPONSE)
        if call.unit.text != "one two three":
            await edit(adapter, call, subject)
            return
        await asyncio.sleep(10)
        await edit(adapter, call, subject)
        response_texts.extend(sandbox.platform.texts())
        if late_failure:
            raise PlatformError(late_failure)

    async def write(messages):
        async with messages.live("qa:ann") as live:
            for chunk in ("one", " two", " three"):
                await live.append(chunk)
                await asyncio.sleep(3)
            await live.finish("the final")
        while not response_texts:
            await asyncio.sleep(0.1)
        await asyncio.sleep(3)
        return await messages.state.get(live.id)

    monkeypatch.setattr(QA, "edit", edit_slowly)
    sandbox.start(preview_interval=0.1)
    state = sandbox.run(write)
    assert (response_texts, sandbox.platform.texts()) == (["one two three"], ["the final"])

    can_arrive_late = bool(late_failure or has_earlier_lost_edit)
    assert state.job.state == ("cleanup" if can_arrive_late else "done")
    if can_arrive_late:
        sandbox.platform.change("1", text="one two")
    sandbox.settle()
    assert sandbox.platform.texts() == ["the final"]


@pytest.mark.parametrize("is_abandoned", [False, True])
@pytest.mark.parametrize(
    "result", [ReceiptPart(kind="preview"), ReceiptPart("1"), create_rejection("transient"), LOST_RESPONSE], ids=str
)
def test_result_is_recorded_once(result, is_abandoned):
    """After a commit with an unknown outcome, the executor decides on the same result with the latest state."""
    now, policy = ClockReading(0, 0, "boot"), create_policy(ChannelOptions())
    observation = Observation(now, 0.5, now, now, {})
    intent = Messages(channels={"qa": QA()}).draft("qa:ann").intent
    changeset = Changeset.create_stream("id", IntentRecorded(0, intent, "worker")).add(LiveOpened(0, "native"))
    call = decider.create_preview_call(changeset.after, decider.PreviewUpdate(0, Unit(text="a")), observation, policy)
    changeset.add(call.start_event, *[LiveInterrupted(0, "a crash")] * is_abandoned)

    events = decider.decide_on_result(changeset.after, call, result, observation, policy)
    assert len(events) == 1
    assert decider.decide_on_result(changeset.add(*events).after, call, result, observation, policy) == []


def test_edit_during_reapplication_is_not_overwritten(sendledger_sandbox, monkeypatch):
    sandbox, edit = sendledger_sandbox, QA.edit

    async def edit_slowly(adapter, call, subject):
        if call.is_preview and call.unit.text == "the final":
            await sandbox.messages.edit("answer", "revised")
        await edit(adapter, call, subject)

    async def write(messages):
        async with messages.live("qa:ann", key="answer") as live:
            await live.append("one")
            await asyncio.sleep(1)
            sandbox.platform.lose_answer(method="edit")
            await live.append(" two")
            await asyncio.sleep(1)
            await live.finish("the final")

    monkeypatch.setattr(QA, "edit", edit_slowly)
    sandbox.start(preview_interval=0.1)
    sandbox.run(write)
    sandbox.settle()

    assert sandbox.platform.texts() == ["revised"]
