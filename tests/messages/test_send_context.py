import pytest

from sendledger import Body, Incoming, InvalidInput, Messages, Sender, Target
from tests.support.engines import MULTIPART_TEXT, PARTS, SMALL_TEXT_LIMIT, create_qa, list_calls
from tests.support.wait import wait_for_status

pytestmark = pytest.mark.both_databases

EVENT = Incoming("1", "message", Target("direct", "ann"), Sender("ann"), Body("hi"))


async def test_each_step_runs_only_when_called(start):
    channel = create_qa(**SMALL_TEXT_LIMIT)
    messages = await start(channel)
    async with messages.send_context("qa:ann", MULTIPART_TEXT) as context:
        assert [unit.text for unit in (await context.render()).units] == PARTS
        await messages.send("qa:ann", "not blocked")
        assert (context.attempt, channel.platform.texts()) == (0, ["not blocked"])
        await context.send()
        assert ((await messages.state.get(context.id)).status, context.attempt) == ("committing", 3)
        assert (await context.commit()).status == "sent"
    assert channel.platform.texts() == ["not blocked", *PARTS]


async def test_engine_finishes_early_exit_and_rerun_sees_receipt(start):
    channel = create_qa()
    messages = await start(channel)
    async with messages.send_context("qa:ann", "hello", key="k"):
        pass
    await wait_for_status(messages, "k", "sent")
    async with messages.send_context("qa:ann", "hello", key="k") as rerun:
        assert (rerun.attempt, rerun.previous_receipt.primary_id) == (1, "1")
        assert (await rerun.send()).status == "sent"
    assert len(list_calls(channel)) == 1


@pytest.mark.parametrize(("sent_first", "status"), [(False, "failed"), (True, "sent")])
async def test_exception_fails_message_unless_sent(start, sent_first, status):
    channel = create_qa()
    messages = await start(channel)
    with pytest.raises(ZeroDivisionError):
        async with messages.send_context("qa:ann", "hello") as context:
            await (context.send() if sent_first else context.render())
            raise ZeroDivisionError
    await wait_for_status(messages, context.id, status)
    assert len(list_calls(channel)) == sent_first


async def test_failed_context_can_be_retried(start):
    channel = create_qa()
    messages = await start(channel)
    async with messages.send_context("qa:ann", "hello") as context:
        assert (await context.fail("not ready")).failure.detail == "not ready"
    await messages.until_idle()
    assert list_calls(channel) == []
    await messages.state.retry(context.id)
    await wait_for_status(messages, context.id, "sent")


async def test_context_sends_nothing_after_operator_cancel(start):
    channel = create_qa()
    messages = await start(channel)
    async with messages.send_context("qa:ann", "hello") as context:
        await messages.state.cancel(context.id)
        assert ((await context.send()).status, context.cancelled, list_calls(channel)) == ("failed", True, [])


async def test_context_edits_and_deletes_its_message(start):
    channel = create_qa()
    async with (await start(channel)).send_context("qa:ann", "old") as context:
        await context.edit("new")
        assert channel.platform.texts() == ["new"]
        await context.delete()
        assert channel.platform.texts() == []


@pytest.mark.parametrize("step", ["send", "commit"])
async def test_invalid_timeout_is_rejected_before_the_step(start, step):
    async with (await start(channel := create_qa())).send_context("qa:ann", "hello") as context:
        with pytest.raises(InvalidInput, match=r"timeout .* got '5'"):
            await getattr(context, step)("5")
        await context.cancel()
    assert list_calls(channel) == []


async def test_reply_of_a_turn_is_in_the_session_of_its_event(database_url):
    async def handle(turn):
        async with turn.send_context("hello"):
            pass

    messages = Messages(database_url, {"qa": create_qa()}, webhooks=None)
    messages.route(lambda envelope: "ticket-7")
    bridge = messages.bridge("qa", handle, durable=True)
    async with messages:
        await bridge.run_inbound(EVENT)
    assert [message.body.text for message in await messages.state.transcript("ticket-7")] == ["hi", "hello"]


@pytest.mark.parametrize(("has_preview", "status"), [(False, "sent"), (True, "unknown_after_send")])
@pytest.mark.usefixtures("idle_clock")
async def test_reply_of_a_turn_is_not_repeated_after_a_restore(database_url, tmp_path, has_preview, status):
    channel, backup_path = create_qa(timeout=1.0), tmp_path / "backup.db"

    async def handle(turn):
        if not backup_path.exists():
            await original.state.backup(backup_path)
        async with turn.send_context("hello") as context:
            if has_preview:
                await context.preview_update("working")

    original, restored = (
        Messages(url, {"qa": channel}, webhooks=None) for url in (database_url, f"sqlite:///{backup_path}")
    )
    bridge, _ = (messages.bridge("qa", handle, durable=True) for messages in (original, restored))
    async with original:
        await bridge.run_inbound(EVENT)
    await restored.run(until_idle=True)
    [reply] = await restored.state.list(direction="outbound")
    assert (channel.platform.texts(), reply.status) == (["hello"], status)
