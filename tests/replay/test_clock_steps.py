"""A step of the wall clock expires nothing, and elapsed time still does."""

import pytest

from sendledger import Messages
from sendledger.messages.injection import MessagesWithRuntime
from tests.support.engines import Clock, OtherMachineClock, create_qa

pytestmark = pytest.mark.both_databases

DAY_SECONDS = 86400


@pytest.mark.parametrize("is_same_machine", [True, False])
@pytest.mark.parametrize(("change_clock", "expected_status"), [(Clock.jump, "sent"), (Clock.advance, "failed")])
async def test_only_elapsed_time_expires_a_message(database_url, is_same_machine, change_clock, expected_status):
    result = await Messages(database_url, {"qa": create_qa()}).enqueue("qa:ann", "hello")
    clock = Clock() if is_same_machine else OtherMachineClock()
    if not is_same_machine:
        # Another machine's step is visible only to a process that read the clock before it.
        clock.read_clock()
    change_clock(clock, 2 * DAY_SECONDS)
    worker = MessagesWithRuntime(database_url, {"qa": create_qa()}, runtime=clock)
    await worker.run(until_idle=True)
    assert (await worker.state.get(result)).status == expected_status


async def test_message_accepted_before_the_clock_was_corrected_is_sent(database_url):
    slow_clock = Clock()
    slow_clock.jump(-2 * DAY_SECONDS)
    await MessagesWithRuntime(database_url, {"qa": create_qa()}, runtime=slow_clock).enqueue("qa:ann", "hello")
    await Messages(database_url, {"qa": (channel := create_qa())}).run(until_idle=True)
    assert channel.platform.texts() == ["hello"]
