"""`Sandbox.crash_at`, `on_start` and `check_invariants`."""

import asyncio

import pytest
from msgspec.structs import replace

from sendledger import Failure
from sendledger.adapters import Body, Incoming, Target
from sendledger.adapters.qa import QA
from sendledger.domain.inbound.state import Inbound
from sendledger.domain.message import Sender
from sendledger.domain.receipt import ReceiptPart
from sendledger.messages.client import get_engine
from tests.testkit.test_deliberate_bugs import use_one_partition_per_message


@pytest.fixture
def sandbox(sendledger_sandbox):
    return sendledger_sandbox


def setup_echo(messages):
    @messages.on_message
    async def echo(inbound):
        await inbound.reply(inbound.text, timeout=0)


def create_sender_setup(get_key, count=1):
    def setup(messages):
        @messages.on_message
        async def notify(inbound):
            for index in range(count):
                await messages.send("qa:#staff", "New order", key=get_key(inbound, index))

    return setup


def list_crashes(sandbox):
    return [text.removeprefix("dies ") for _, _, text in sandbox.env.trace if text.startswith("dies ")]


def test_crash_at_selects_boundary_by_words_once(sandbox):
    sandbox.start(setup_echo)
    sandbox.crash_at("after send 'bob'")
    for chat in ("ada", "bob", "bob"):
        sandbox.say(chat, "hi")

    assert list_crashes(sandbox) == ["after the platform's send in 'bob'"]
    assert sandbox.platform.texts() == ["hi"] * 3


def test_crash_at_counts_from_the_next_boundary(sandbox):
    sandbox.start(setup_echo)
    sandbox.say("ada", "hi")
    count = len(sandbox.boundaries)
    sandbox.crash_at(3)
    sandbox.say("ada", "hi")

    assert list_crashes(sandbox) == [sandbox.boundaries[count + 2]]


@pytest.mark.parametrize("boundary", [0, True, 1.5, "send", None])
def test_crash_at_rejects_invalid_boundary(sandbox, boundary):
    with pytest.raises(ValueError, match=f"boundary must be .*, got {boundary!r}"):
        sandbox.crash_at(boundary)


def test_on_start_runs_before_each_process(sandbox):
    calls = []
    sandbox.start(lambda messages: calls.append("setup"), on_start=lambda: calls.append("on_start"))
    sandbox.crash()

    assert calls == ["on_start", "setup"] * 2


@pytest.mark.parametrize("on_start", [1, asyncio.sleep])
def test_invalid_on_start_is_rejected(sandbox, on_start):
    with pytest.raises(TypeError, match="on_start must be a plain function"):
        sandbox.start(setup_echo, on_start=on_start)


@pytest.mark.parametrize("get_key", [lambda *_: None, lambda inbound, _: f"{inbound.id}:{inbound.attempt}"])
def test_send_that_a_rerun_repeats_is_a_duplicate(sandbox, get_key):
    sandbox.start(create_sender_setup(get_key))
    sandbox.crash_at("before inbound.handled")
    sandbox.platform.say("ada", "buy")

    with pytest.raises(AssertionError, match="duplicate: 'New order' appears 2 times in qa:#staff"):
        sandbox.check_invariants()


def test_equal_sends_of_one_run_or_of_two_events_are_not_duplicates(sandbox):
    sandbox.start(create_sender_setup(lambda inbound, index: f"{inbound.id}:{index}", count=2))
    sandbox.crash_at("before inbound.handled")
    sandbox.platform.say("ada", "buy")
    sandbox.platform.say("bob", "buy")
    sandbox.check_invariants()

    assert sandbox.platform.texts() == ["New order"] * 4


def test_dead_letter_is_lost(sandbox):
    async def hang(inbound):
        await asyncio.sleep(10)

    sandbox.start(lambda messages: messages.on_message(hang), handler_timeout=1, handler_attempts=1)
    sandbox.platform.say("ada", "hi")

    with pytest.raises(AssertionError, match="lost: the event 'hi' in qa:ada is a dead letter"):
        sandbox.check_invariants()


def test_injected_rejection_is_not_a_violation(sandbox):
    sandbox.start(setup_echo)
    sandbox.platform.fail(Failure("invalid_payload", "rejected", not_posted=True), times=5)
    sandbox.platform.say("ada", "hi")
    sandbox.check_invariants()

    assert [state.status for state in sandbox.env.log.outbound.values()] == ["failed"]


def test_message_that_cannot_be_rendered_is_lost(sandbox, monkeypatch):
    monkeypatch.setattr(QA, "render", lambda *_, **__: 1 / 0)
    sandbox.start(setup_echo)
    sandbox.platform.say("ada", "hi")

    with pytest.raises(AssertionError, match="lost: 'hi' in qa:ada has failed"):
        sandbox.check_invariants()


def test_sent_message_that_never_appears_is_lost(sandbox, monkeypatch):
    monkeypatch.setattr(QA, "send", lambda *_: asyncio.sleep(0, ReceiptPart("1")))
    sandbox.start(setup_echo)
    sandbox.platform.say("ada", "hi")

    with pytest.raises(AssertionError, match="lost: 'hi' in qa:ada is recorded as sent"):
        sandbox.check_invariants()


def test_second_post_of_one_message_is_a_duplicate(sandbox):
    sandbox.start(setup_echo)
    sandbox.platform.fail(Failure("transient", "a false claim", not_posted=True), after=True)
    sandbox.platform.say("ada", "hi")

    with pytest.raises(AssertionError, match="duplicate: 'hi' in qa:ada appears more than once"):
        sandbox.check_invariants()


def test_overtaking_post_is_out_of_order(sandbox, monkeypatch):
    use_one_partition_per_message(monkeypatch)
    sandbox.start(setup_echo)
    sandbox.platform.fail(Failure("transient", "busy", not_posted=True))
    sandbox.platform.say("ada", "first")
    sandbox.platform.say("ada", "second")

    with pytest.raises(AssertionError, match="order: 'second' overtakes 'first' in qa:ada"):
        sandbox.check_invariants()


def test_overtaking_handler_is_out_of_order(sandbox, monkeypatch):
    get_placement = Inbound.get_queue_placement

    def get_placement_by_text(state):
        return replace(get_placement(state), partition=state.envelope.incoming.body.text)

    async def wait(inbound):
        await asyncio.sleep(1)

    monkeypatch.setattr(Inbound, "get_queue_placement", get_placement_by_text)
    sandbox.start(lambda messages: messages.on_message(wait))
    for text in ("a", "a", "b"):
        sandbox.platform.say("ada", text)

    with pytest.raises(AssertionError, match="order: the handlers in qa:ada"):
        sandbox.check_invariants()


@pytest.mark.parametrize("is_crashed", [False, True])
def test_start_whose_handler_was_not_called_is_not_out_of_order(sandbox, is_crashed):
    texts = []

    async def record_text(inbound):
        texts.append(inbound.text)

    async def receive_together(messages):
        # A message waits for its burst, so only the command is committed with the start of its handler.
        events = [
            Incoming(kind, kind, target=Target("direct", "ada"), sender=Sender("ada"), body=Body(kind))
            for kind in ("message", "command")
        ]
        ingestor = get_engine(messages).running.get_inbound_channel("qa").ingress.ingestor
        decisions = [await ingestor.resolve("bot", event) for event in events]
        await asyncio.gather(*(ingestor.record(decision, fast_path=ingestor.fast_path) for decision in decisions))

    sandbox.start(lambda messages: messages.on_message(record_text), dispatch="collect")
    sandbox.advance(1)
    if is_crashed:
        sandbox.crash_at("before inbound.handed_over")
    sandbox.run(receive_together)
    sandbox.check_invariants()

    assert texts == ["message", "command"]
    command_id = list(sandbox.env.log.inbound)[-1]
    assert len(sandbox.env.log.list_events(command_id, "handler_failed" if is_crashed else "handed_over")) == 1
