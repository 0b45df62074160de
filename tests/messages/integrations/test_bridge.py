import pytest

from sendledger import InvalidConfig, Messages
from sendledger.adapters import Capabilities, Incoming, Sender, Target, refused
from sendledger.adapters.callback import Callback
from sendledger.messages.bridge import DeliveryFailed
from tests.support.engines import FAST_RETRY, create_qa, create_rejection
from tests.support.wait import wait_until

EVENT = Incoming("1", "message", Target("direct", "ann"), Sender("ann"))


class Harness:
    def __init__(self, database, handler=None, durable=True, **settings):
        self.channel, self.callback_calls = create_qa(**settings), []
        self.messages = Messages(database, {"qa": self.channel})
        self.bridge = self.messages.bridge("qa", handler, deliver=self.deliver, durable=durable)

    async def deliver(self, payload):
        self.callback_calls.append((payload.text, payload.options, self.channel.platform.texts()))
        return ["own-1", "own-2"]

    async def run(self, event=EVENT):
        async with self.messages:
            return await self.bridge.run_inbound(event)


def create_reply_handler(text, **options):
    return lambda turn: turn.reply(text, **options)


def get_statuses(outcome):
    return [delivery.status for delivery in outcome.deliveries]


async def test_non_durable_bridge_uses_callback_and_returns_its_ids(sqlite_url):
    harness = Harness(sqlite_url, create_reply_handler("**Hi**", silent=True), durable=False)
    outcome = await harness.run()
    assert harness.callback_calls == [("**Hi**", {"silent": True}, [])] and harness.channel.platform.texts() == []
    assert (outcome.platform_ids, get_statuses(outcome)) == (("own-1", "own-2"), [None])
    assert (await harness.messages.state.inbound(outcome.id)).status == "handled"
    assert not (await harness.run()).ran and len(harness.callback_calls) == 1


async def test_durable_reply_is_handled_visible_with_every_id(sqlite_url):
    harness = Harness(sqlite_url, create_reply_handler("first part\n\nsecond part"), text_limit=12, caption_limit=0)
    outcome = await harness.run()
    assert get_statuses(outcome) == ["handled_visible"] and harness.callback_calls == []
    assert outcome.platform_ids == tuple(post.id for post in harness.channel.platform.shown())
    assert len(outcome.platform_ids) == 2


async def test_silent_reply_is_handled_no_send(sqlite_url):
    harness = Harness(sqlite_url, create_reply_handler("NO_REPLY"))
    assert get_statuses(await harness.run()) == ["handled_no_send"]
    assert harness.callback_calls == harness.channel.platform.texts() == []


@pytest.mark.parametrize(
    ("options", "event", "status"),
    [
        ({"buttons": ["Yes"]}, EVENT, "unsupported"),
        ({"needs": ["native_stream"]}, EVENT, "unsupported"),
        ({"final": False}, EVENT, "not_applicable"),
        ({}, Incoming("1", "message"), "not_applicable"),
    ],
)
async def test_unsupported_reply_goes_to_callback(sqlite_url, options, event, status):
    harness = Harness(sqlite_url, create_reply_handler("Hi", **options), buttons=False)
    outcome = await harness.run(event)
    assert (get_statuses(outcome), outcome.platform_ids) == ([status], ("own-1", "own-2"))
    assert harness.channel.platform.texts() == []


async def test_failed_reply_raises_without_callback(sqlite_url):
    harness = Harness(sqlite_url, create_reply_handler("Hi"))
    harness.channel.platform.fail(create_rejection("permission"))
    with pytest.raises(DeliveryFailed, match="permission") as raised:
        await harness.run()
    assert raised.value.delivery.status == "failed" and harness.callback_calls == []


@pytest.mark.parametrize(
    ("durable", "final_status", "texts"), [(True, "handled", ["One", "Two"]), (False, "dropped", [])]
)
async def test_only_durable_bridge_reruns_handler(sqlite_url, durable, final_status, texts):
    async def handler(turn):
        await turn.reply("One")
        if turn.inbound.attempt == 1:
            raise RuntimeError("once")
        await turn.reply("Two")

    harness = Harness(sqlite_url, handler, durable)
    async with harness.messages:
        with pytest.raises(RuntimeError, match="once"):
            await harness.bridge.run_inbound(EVENT)
        await wait_until(lambda: harness.messages.state.list(status=final_status))
    assert harness.channel.platform.texts() == texts and len(harness.callback_calls) == (not durable)


async def test_engine_does_not_poll_bridged_channel(sqlite_url):
    harness = Harness(sqlite_url, create_reply_handler("Hi"))

    @harness.messages.on_message
    async def for_other_channels(inbound):
        await inbound.reply("Wrong")

    harness.channel.platform.say("bob", "for the framework's own poller")
    await harness.run()
    assert harness.channel.platform.texts() == ["Hi"] and await harness.messages.state.hearing("qa") is None


async def test_prepared_dispatcher_is_durable_only_in_send_context(sqlite_url):
    async def dispatch(turn):
        async with turn.send_context("Durable"):
            pass
        return "own"

    harness = Harness(sqlite_url)
    async with harness.messages:
        outcome = await harness.bridge.run_prepared(EVENT, dispatch)
    assert get_statuses(outcome) == ["handled_visible", "not_applicable"]
    assert outcome.platform_ids == (harness.channel.platform.shown()[0].id, "own")
    assert [reply.text for reply in await harness.messages.state.replies(outcome.id)] == ["Durable"]


@pytest.mark.usefixtures("idle_clock")
async def test_callback_channel_splits_retries_and_holds_unknown_outcome(sqlite_url):
    posted, errors = [], [refused("transient", "busy")]

    async def deliver(call):
        if errors:
            raise errors.pop()
        posted.append((call.target.id, call.unit.text))
        return len(posted)

    channel = Callback(deliver, capabilities=Capabilities(text_limit=5), timeout=0.5, **FAST_RETRY)
    async with Messages(sqlite_url, {"own": channel}) as messages:
        assert (await messages.send("own:ann", "one\n\ntwo")).receipt.platform_ids == ("1", "2")
        errors.append(OSError("cut off"))
        assert (await messages.send("own:ann", "three")).status == "unknown"
    assert posted == [("ann", "one"), ("ann", "two")]


def test_callback_channel_rejects_sync_function():
    with pytest.raises(InvalidConfig, match="async"):
        Callback(print)


async def test_unknown_reply_causes_no_rerun_or_failure_notice(sqlite_url):
    async def handler(turn):
        await turn.reply("Thinking", final=False)
        await turn.reply("Answer")

    harness = Harness(sqlite_url, handler, reconcile=False)
    harness.channel.platform.lose_answer()
    async with harness.messages:
        with pytest.raises(DeliveryFailed, match="unknown"):
            await harness.bridge.run_inbound(EVENT)
        await harness.messages.until_idle()
    assert (len(harness.callback_calls), harness.channel.platform.texts()) == (1, ["Answer"])


@pytest.mark.parametrize("raises_inside", [True, False])
async def test_send_context_keeps_first_reply_on_rerun(sqlite_url, raises_inside):
    async def handler(turn):
        async with turn.send_context(f"Run {turn.inbound.attempt}"):
            assert turn.inbound.attempt > 1 or not raises_inside
        assert turn.inbound.attempt > 1

    harness = Harness(sqlite_url, handler)
    async with harness.messages:
        with pytest.raises(AssertionError):
            await harness.bridge.run_inbound(EVENT)
        await wait_until(lambda: harness.messages.state.list(status="handled"))
    assert harness.channel.platform.texts() == ["Run 1"]


async def test_non_durable_bridge_reruns_failed_event_on_redelivery(sqlite_url):
    errors = [RuntimeError("once")]

    async def handler(turn):
        if errors:
            raise errors.pop()
        await turn.reply("Hi")

    harness = Harness(sqlite_url, handler, durable=False)
    with pytest.raises(RuntimeError):
        await harness.run()
    assert ([(await harness.run()).ran for _ in range(2)], len(harness.callback_calls)) == ([True, False], 1)
