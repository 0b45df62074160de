import asyncio

import pytest

from sendledger import Failure
from sendledger.domain.errors import InvalidInput
from sendledger.messages.admin.bulk_commands import CANCEL, create_resolve_command
from tests.support.engines import NO_RECONCILE, create_console_state, create_qa, defer_reconciliation
from tests.support.fixtures import start  # noqa: F401
from tests.support.wait import wait_for_status, wait_until

pytestmark = pytest.mark.both_databases

NO_RESPONSE = Failure("transient", "no response")


async def hold_message(messages, to="qa:ann", **options):
    messages.channels["qa"].platform.fail(NO_RESPONSE)
    return await messages.state.get(await messages.send(to, "Hello", **options))


@pytest.mark.parametrize(("sent", "copy_count"), [(True, 0), (False, 2)])
async def test_resolve_all_changes_only_the_matches(start, sent, copy_count):  # noqa: F811
    messages = await start(channel := create_qa(**NO_RECONCILE))
    states = [await hold_message(messages, f"qa:{tag}{index}", tags=[tag]) for index, tag in enumerate("aab")]
    assert (await messages.state.resolve_all(sent=sent, tag="a", dry_run=True)).messages == 2
    assert await messages.state.counts() == {"unknown_after_send": 3}
    result = await messages.state.resolve_all(sent=sent, tag="a")
    assert [summary.id for summary in result.sample] == [state.id for state in states[:2]]
    for state in states[:2]:
        await wait_for_status(messages, state.id, "sent")
    assert await messages.state.counts() == {"sent": 2, "unknown_after_send": 1}
    assert len(channel.platform.texts()) == copy_count


@pytest.mark.parametrize(
    ("arguments", "fragment"),
    [
        ({}, "no filter"),
        ({"tag": None}, "no filter"),
        ({"status": "failed"}, "'failed'"),
        ({"tag": "a", "sent": None}, "sent must be"),
    ],
)
async def test_resolve_all_rejects_invalid_arguments(start, arguments, fragment):  # noqa: F811
    messages = await start(create_qa())
    with pytest.raises(InvalidInput, match=fragment):
        await messages.state.resolve_all(**{"sent": True} | arguments)


@pytest.mark.parametrize("value", [None, "no"])
async def test_decision_that_is_not_a_bool_changes_nothing(start, value):  # noqa: F811
    messages = await start(create_qa(**NO_RECONCILE))
    held = await hold_message(messages)
    with pytest.raises(InvalidInput, match=f"sent must be True or False, got {value!r}"):
        await messages.state.resolve(held.id, sent=value)
    with pytest.raises(InvalidInput, match=f"completed must be True or False, got {value!r}"):
        await messages.state.resolve_step(held.id, completed=value)
    assert await messages.state.counts() == {"unknown_after_send": 1}


async def test_resolve_all_skips_a_message_that_is_being_reconciled(start):  # noqa: F811
    messages = defer_reconciliation(await start(channel := create_qa(backoff=600, max_backoff=600)))
    channel.platform.lose_answer()
    await wait_for_status(messages, (await messages.enqueue("qa:ann", "Hello")).id, "unknown_after_send")
    for dry_run in (True, False):
        assert (await messages.state.resolve_all(sent=False, channel="qa", dry_run=dry_run)).messages == 0


async def test_command_is_applied_once_to_a_version(start):  # noqa: F811
    messages = await start(channel := create_qa(**NO_RECONCILE))
    held, apply = await hold_message(messages), create_console_state(messages).apply_to_versions
    resend, versions = create_resolve_command(sent=False), {held.id: held.version}
    channel.platform.fail(NO_RESPONSE)
    assert await asyncio.gather(apply(resend, versions), apply(resend, versions)) == [{held.id: "applied"}] * 2

    async def is_held_again():
        state = await messages.state.get(held.id)
        return state.attempts == 2 and state.is_held

    await wait_until(is_held_again)
    assert await apply(resend, versions) == {held.id: "applied"}
    assert await apply(resend, versions, by="other") == await apply(CANCEL, versions) == {held.id: "stale"}
    assert await apply(resend, {held.id: 999, "none": 1}) == {held.id: "stale", "none": "stale"}
    assert await is_held_again()
