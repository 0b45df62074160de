"""What listings, counts and timelines report about a message after it was sent."""

import pytest

from sendledger import Failure, Messages
from sendledger.domain.errors import IllegalMove
from tests.support.engines import NO_RECONCILE, create_qa, create_rejection, report_delivery
from tests.support.fixtures import start  # noqa: F401
from tests.support.wait import wait_for_status, wait_until

pytestmark = pytest.mark.both_databases


@pytest.fixture
async def messages(start):  # noqa: F811
    return await start(create_qa(**NO_RECONCILE))


@pytest.fixture
def platform(messages):
    return messages.channels["qa"].platform


async def list_outcomes(messages, **filters):
    return [(summary.status, summary.detail) for summary in await messages.state.list(direction="outbound", **filters)]


async def test_undeliverable_message_is_never_listed_as_sent(messages):
    result, state = await messages.send("qa:ann", "Hello"), messages.state
    await report_delivery(messages, result, "undeliverable", "no such user")
    assert await list_outcomes(messages, status="undeliverable") == [("undeliverable", "undeliverable: no such user")]
    assert await list_outcomes(messages, status="sent") == []
    counts = await state.counts()
    assert (counts["undeliverable"], counts.get("sent")) == (1, None)
    assert [step.status for step in (await state.timeline(result)).steps if step.tone == "bad"] == ["undeliverable"]

    assert (await state.cancel_all(status="undeliverable", by="ops")).messages == 1
    assert await list_outcomes(messages) == [("cancelled", "undeliverable: no such user")]
    assert (await state.timeline(result)).steps[-1].by == "ops"
    assert (await state.verify()).ok


async def test_later_delivery_overrides_an_undeliverable_report(messages):
    result = await messages.send("qa:ann", "Hello")
    for delivery in ("undeliverable", "delivered"):
        await report_delivery(messages, result, delivery)
    assert await list_outcomes(messages) == [("sent", None)]
    with pytest.raises(IllegalMove, match="is sent"):
        await messages.state.cancel(result)


async def test_message_resolved_as_sent_is_dated_by_its_attempt(messages, platform):
    platform.lose_answer()
    result = await messages.send("qa:ann", "Hello")
    resolved = await messages.state.resolve(result, sent=True)
    [attempt] = (await messages.state.timeline(result)).attempts
    assert resolved.receipt.sent_at == attempt.started_at < resolved.updated_at


async def test_attempts_have_the_platform_responses(messages, platform):
    platform.fail(busy := create_rejection("transient"))
    platform.fail(lost := Failure("transient", "no response"))
    result = await messages.send("qa:ann", "Hello")
    await messages.state.resolve(result, sent=False)
    state = await wait_for_status(messages, result.id, "sent")
    attempts = (await messages.state.timeline(result)).attempts
    assert [(item.number, item.failure, item.parts) for item in attempts] == [
        (1, busy, ()),
        (2, lost, ()),
        (3, None, state.parts),
    ]


async def test_current_revision_is_the_last_that_took_effect(messages, platform):
    async def read_current():
        revision = (await messages.state.timeline(sent)).current_revision
        assert (await messages.state.get_current_revisions([await messages.state.get(sent)])).get(sent.id) == revision
        return revision and (revision.action, revision.body.text)

    sent = await messages.send("qa:ann", "100 EUR")
    assert await read_current() is None
    await messages.edit(sent, "200 EUR")
    platform.fail(create_rejection("permission"), method="edit", times=9)
    for number in range(9):
        await messages.edit(sent, f"{number} EUR")
    assert await read_current() == ("edit", platform.texts()[0]) == ("edit", "200 EUR")
    await messages.delete(sent)
    assert await read_current() == ("delete", "")


async def test_inbound_edit_is_a_revision_of_its_message(database_url):
    messages = Messages(database_url, {"qa": (channel := create_qa())})

    @messages.on_message
    async def ignore(inbound):
        pass

    async with messages:
        update = channel.platform.say("ann", "Helo")
        channel.platform.say("ann", "Other")
        channel.platform.edit(update, "Hello")
        await wait_until(lambda: messages.state.list(relation="edit"))
    timelines = [await messages.state.timeline(summary.id) for summary in await messages.state.list()]
    assert [item.current_revision and item.current_revision.body.text for item in timelines] == ["Hello", None, None]
