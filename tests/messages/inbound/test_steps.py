"""Steps, on virtual time."""

import asyncio
from contextlib import closing, suppress
from dataclasses import dataclass

import pydantic
import pytest

from sendledger import NOT_RUN, Failure, InvalidInput, StepError
from sendledger.domain.inbound.events import StepCompleted
from sendledger.domain.inbound.steps import complete_step
from sendledger.testkit import Sandbox, crash_test
from sendledger.testkit.simulation.environment import FaultSource
from tests.messages.inbound.bots import NOTICE


@dataclass
class Order:
    id: int
    items: tuple[str, ...]


class Quote(pydantic.BaseModel):
    amount: int


@pytest.fixture
def run_turn():
    """Return a function that starts a bot with `handler`, sends it one message, and returns the sandbox."""
    with closing(Sandbox()) as sandbox:

        def run_turn(handler, seconds=1, faults=None, **settings):
            sandbox.env.faults = faults or FaultSource()
            sandbox.start(lambda messages: messages.on_message(handler), **settings)
            sandbox.platform.say("ada", "hello")
            sandbox.advance(seconds)
            return sandbox

        yield run_turn


def get_inbound(sandbox):
    [summary] = sandbox.run(lambda messages: messages.state.list(direction="inbound"))
    return sandbox.run(lambda messages: messages.state.inbound(summary.id))


def list_step_events(sandbox):
    id = get_inbound(sandbox).id
    history = sandbox.run(lambda messages: messages.state.history(id))
    return [entry.type.removeprefix("step_") for entry in history if entry.type.startswith("step_")]


def test_a_rerun_gets_the_typed_results_of_completed_steps(run_turn):
    calls, results = [], []

    async def load_order(id) -> Order:
        calls.append("order")
        return Order(id, ("tea",))

    def get_quote() -> Quote:
        calls.append("quote")
        return Quote(amount=len(calls))

    async def handler(inbound):
        order = await inbound.run_step("order", load_order, 42, idempotent=True)
        quotes = [await inbound.run_step("quote", get_quote, idempotent=False) for _ in range(2)]
        results.append((order, quotes))
        await asyncio.sleep(30)

    sandbox = run_turn(handler)
    sandbox.crash()
    sandbox.settle()
    assert calls == ["order", "quote", "quote"]
    assert results == [(Order(42, ("tea",)), [Quote(amount=2), Quote(amount=3)])] * 2


def test_an_interrupted_idempotent_step_runs_again_with_the_same_key(run_turn):
    keys = []

    async def charge(idempotency_key):
        keys.append(idempotency_key)
        await asyncio.sleep(10)

    async def handler(inbound):
        await inbound.run_step("first", charge, idempotent=True)
        await inbound.run_step("second", charge, idempotent=True)

    sandbox = run_turn(handler)
    sandbox.crash()
    sandbox.settle()
    assert len(keys) == 3 and keys[0] == keys[1] != keys[2]


def create_refund_handler(refunds, *, is_applied_first=True, **options):
    async def refund(amount) -> str:
        await asyncio.sleep(0 if is_applied_first else 10)
        refunds.append(amount)
        await asyncio.sleep(10)
        return "r-1"

    async def handler(inbound):
        try:
            receipt = await inbound.run_step("refund", refund, 10, idempotent=False, **options)
        except Exception as error:
            receipt = f"failed: {error}"
        await inbound.reply(receipt)

    return handler


@pytest.mark.parametrize(("has_run", "expected_refunds", "reply"), [(True, [10], "r-9"), (False, [10, 10], "r-1")])
def test_an_interrupted_step_that_is_not_idempotent_waits_for_an_operator(run_turn, has_run, expected_refunds, reply):
    sandbox = run_turn(create_refund_handler(refunds := []))
    sandbox.crash()
    sandbox.settle()
    state = get_inbound(sandbox)
    assert (state.status, state.held_step, refunds) == ("dead_letter", "refund", [10])

    sandbox.run(lambda messages: messages.state.retry(state.id))
    sandbox.settle()
    assert (get_inbound(sandbox).status, refunds) == ("dead_letter", [10])

    result = {"result": "r-9"} if has_run else {}
    sandbox.run(lambda messages: messages.state.resolve_step(state.id, completed=has_run, **result))
    sandbox.settle()
    assert (refunds, sandbox.platform.texts()) == (expected_refunds, [NOTICE, reply])


@pytest.mark.parametrize("is_applied_first", [True, False])
def test_reconcile_decides_an_interrupted_step(run_turn, is_applied_first):
    refunds = []
    handler = create_refund_handler(
        refunds, is_applied_first=is_applied_first, reconcile=lambda amount: "r-1" if amount in refunds else NOT_RUN
    )
    sandbox = run_turn(handler)
    sandbox.crash()
    sandbox.settle()
    assert (refunds, sandbox.platform.texts()) == ([10], ["r-1"])


@pytest.mark.parametrize("clock_step", [0, 3600])
def test_an_effect_within_the_timeout_of_an_interrupted_step_is_not_repeated(run_turn, clock_step):
    refunds = []
    reconcile = {"reconcile": lambda amount: "r-1" if refunds else NOT_RUN}
    sandbox = run_turn(create_refund_handler(refunds, is_applied_first=False, **reconcile))
    sandbox.env.clock_offset += clock_step
    sandbox.crash()
    sandbox.advance(290)
    refunds.append(10)
    sandbox.settle()
    assert (refunds, sandbox.platform.texts()) == ([10], ["r-1"])


@pytest.mark.parametrize("reconcile", [lambda amount: None, lambda amount: 1 / 0])
def test_a_callback_without_a_valid_verdict_holds_the_step(run_turn, reconcile):
    sandbox = run_turn(create_refund_handler(refunds := [], reconcile=reconcile))
    sandbox.crash()
    sandbox.settle()
    assert (get_inbound(sandbox).held_step, refunds) == ("refund", [10])


def test_a_timeout_of_a_step_that_is_not_idempotent_is_an_unknown_outcome(run_turn):
    sandbox = run_turn(create_refund_handler(refunds := [], timeout=5), seconds=60)
    assert (get_inbound(sandbox).held_step, refunds, sandbox.platform.texts()) == ("refund", [10], [NOTICE])


@pytest.mark.parametrize(
    ("options", "call_count"),
    [
        ({"idempotent": True}, 3),
        ({"idempotent": True, "attempts": 5}, 5),
        ({"idempotent": True, "retry_on": KeyError}, 1),
        ({"idempotent": False}, 1),
        ({"idempotent": False, "retry_on": ConnectionError}, 3),
    ],
)
def test_a_failure_follows_the_retry_policy_and_is_replayed(run_turn, options, call_count):
    calls, errors = [], []

    async def fail():
        calls.append(1)
        raise ConnectionError("refused")

    async def handler(inbound):
        try:
            await inbound.run_step("call", fail, **options)
        except StepError as error:
            errors.append((str(error), type(error.__cause__)))
        await asyncio.sleep(100)

    sandbox = run_turn(handler, seconds=30)
    sandbox.crash()
    sandbox.settle()
    message = "the step 'call' failed: ConnectionError: refused"
    assert (len(calls), errors) == (call_count, [(message, ConnectionError), (message, type(None))])


@pytest.mark.parametrize(("idempotent", "status", "call_count"), [(True, "handled", 2), (False, "dead_letter", 1)])
def test_a_handler_retry_repeats_a_failed_step_only_if_that_is_safe(run_turn, idempotent, status, call_count):
    calls = []

    async def fail_once():
        calls.append(1)
        assert len(calls) > 1

    async def handler(inbound):
        await inbound.run_step("call", fail_once, idempotent=idempotent, attempts=1)

    sandbox = run_turn(handler, seconds=300)
    assert (get_inbound(sandbox).status, len(calls)) == (status, call_count)


def test_other_arguments_in_a_rerun_are_recorded_and_run_nothing(run_turn):
    amounts = []

    async def handler(inbound):
        await inbound.run_step("refund", amounts.append, 10 * inbound.attempt, idempotent=False)
        await asyncio.sleep(30)

    sandbox = run_turn(handler)
    sandbox.crash()
    sandbox.settle()
    assert (amounts, list_step_events(sandbox)) == ([10], ["started", "completed", "diverged"])


@pytest.mark.parametrize(
    ("function", "options", "error_type", "phrase"),
    [
        (lambda: "x" * (1 << 20), {}, StepError, "over 1 MiB"),
        (object, {}, StepError, "type object cannot be stored"),
        (lambda: Order(1, ()), {}, InvalidInput, "returned a Order: annotate its function, or pass result_type"),
        (lambda: "text", {"result_type": int}, InvalidInput, "Expected `int`, got `str`"),
        ("not callable", {}, InvalidInput, "function must be callable"),
        (list, {"timeout": 0}, InvalidInput, "timeout must be a positive, finite number of seconds, got 0"),
        (list, {"timeout": float("inf")}, InvalidInput, "timeout must be a positive, finite number of seconds"),
        (list, {"attempts": 0}, InvalidInput, "attempts must be an integer, 1 or more, got 0"),
        (list, {"retry_on": "Error"}, InvalidInput, "retry_on must be an exception class"),
        (list, {"idempotent": "yes"}, InvalidInput, "idempotent must be True or False, got 'yes'"),
    ],
)
def test_an_invalid_step_names_its_cause(run_turn, function, options, error_type, phrase):
    errors = []

    async def handler(inbound):
        try:
            await inbound.run_step("step", function, **{"idempotent": True} | options)
        except Exception as error:
            errors.append(error)

    run_turn(handler)
    assert type(errors[0]) is error_type and phrase in str(errors[0])


def test_a_skipped_step_does_not_shift_the_names_that_follow_it(run_turn):
    async def handler(inbound):
        async def run_tool():
            await inbound.reply("Inside")
            await inbound.run_step("lookup", str, "inner", idempotent=True)

        await inbound.run_step("tool", run_tool, idempotent=True)
        await asyncio.sleep(30)
        await inbound.reply(await inbound.run_step("lookup", str, "outer", idempotent=True))

    sandbox = run_turn(handler)
    sandbox.crash()
    sandbox.settle()
    assert sandbox.platform.texts() == ["Inside", "outer"]


def test_a_step_that_is_not_idempotent_cannot_ask(run_turn):
    async def handler(inbound):
        with pytest.raises(StepError, match="ask before the step"):
            await inbound.run_step("step", inbound.ask, "Proceed?", idempotent=False)
        await inbound.reply("Checked")

    assert run_turn(handler).platform.texts() == ["Checked"]


def test_no_crash_repeats_a_completed_step_or_a_refund():
    calls, refunds = [], []

    def setup(messages):
        async def call_model() -> str:
            calls.append(1)
            return f"Wording {len(calls)}"

        async def refund(idempotency_key) -> bool:
            refunds.append(idempotency_key)
            return True

        async def find_refund(idempotency_key):
            return idempotency_key in refunds or NOT_RUN

        @messages.on_message
        async def handler(inbound):
            text = await inbound.run_step("model", call_model, idempotent=True)
            await inbound.run_step("refund", refund, idempotent=False, reconcile=find_refund)
            await inbound.reply(text)

    def scenario(sandbox):
        calls.clear()
        refunds.clear()
        sandbox.say("ada", "hello")
        sandbox.settle()
        assert (len(refunds), sandbox.platform.texts()) == (1, [f"Wording {len(calls)}"])

    crash_test(setup, scenario)


def test_crashes_during_the_reconciliation_of_a_reply_cost_one_attempt(run_turn):
    async def handler(inbound):
        await asyncio.sleep(2)
        await inbound.reply("Answer")

    sandbox = run_turn(handler)
    sandbox.platform.fail(Failure("conflict", "no response"))
    for _ in range(8):
        sandbox.advance(3)
        sandbox.crash()
    sandbox.settle()
    assert (sandbox.platform.texts(), get_inbound(sandbox).crashes) == (["Answer"], 1)


class FaultAtCommit(FaultSource):
    """At the first commit of `topic`, calls `action(process)`, which returns the commit's result."""

    def __init__(self, topic, action):
        self.topic, self.action, self.result = topic, action, "ok"

    def on_boundary(self, process, name, stream):
        if self.topic and name.startswith("before") and self.topic in name:
            self.topic, self.result = None, self.action(process)

    def choose_commit_result(self, process):
        result, self.result = self.result, "ok"
        return result


@pytest.mark.parametrize("result", ["uncertain_commit", "uncertain_rollback"])
def test_an_uncertain_commit_of_the_start_is_no_unknown_outcome(run_turn, result):
    faults = FaultAtCommit("step_started", lambda _: result)
    sandbox = run_turn(create_refund_handler(refunds := []), seconds=30, faults=faults)
    assert (refunds, sandbox.platform.texts(), list_step_events(sandbox)) == ([10], ["r-1"], ["started", "completed"])


def test_a_failure_is_recorded_after_a_database_error(run_turn):
    calls = []

    async def refund():
        calls.append(1)
        if len(calls) == 1:
            raise ConnectionRefusedError

    async def handler(inbound):
        await inbound.run_step("refund", refund, idempotent=False, retry_on=ConnectionRefusedError)

    sandbox = run_turn(handler, seconds=60, faults=FaultAtCommit("step_failed", lambda _: "disk_full"))
    assert list_step_events(sandbox) == ["started", "failed", "started", "completed"]


def test_a_worker_that_stalls_beyond_the_timeout_makes_no_call(run_turn):
    def freeze(process):
        process.is_frozen = True
        frozen.append(process)
        return "ok"

    frozen = []
    handler = create_refund_handler(refunds := [], timeout=12, attempts=1)
    sandbox = run_turn(handler, faults=FaultAtCommit("step_started", freeze))
    sandbox.env.scheduler.run(12.5)
    frozen[0].resume()
    sandbox.advance(1)
    assert (refunds, list_step_events(sandbox)) == ([], ["started", "failed"])


def test_not_run_for_other_arguments_does_not_clear_a_step(run_turn):
    refunds = []

    async def refund(amount):
        refunds.append(amount)
        await asyncio.sleep(10)

    async def handler(inbound):
        reconcile = {"reconcile": lambda amount: None if amount in refunds else NOT_RUN}
        await inbound.run_step("refund", refund, 10 * inbound.attempt, idempotent=False, timeout=20, **reconcile)

    sandbox = run_turn(handler)
    sandbox.crash()
    sandbox.settle()
    assert (refunds, get_inbound(sandbox).held_step) == ([10], "refund")


def test_a_step_that_is_not_idempotent_records_its_result_after_its_handler_has_ended(run_turn):
    async def handler(inbound):
        with suppress(TimeoutError):
            await asyncio.wait_for(create_refund_handler([])(inbound), 0.5)

    sandbox = run_turn(handler)
    assert get_inbound(sandbox).status == "handled"
    sandbox.env.scheduler.run(15)
    assert list_step_events(sandbox) == ["started", "completed"]


def test_a_retry_waits_for_a_step_that_its_failed_attempt_left_in_flight(run_turn):
    refund_handler = create_refund_handler(refunds := [])

    async def handler(inbound):
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(refund_handler(inbound))
            await asyncio.sleep(0.5)
            assert inbound.attempt > 1

    sandbox = run_turn(handler, seconds=60)
    assert (refunds, sandbox.platform.texts()) == ([10], ["r-1"])


@pytest.mark.parametrize("idempotent", [True, False])
def test_a_late_result_is_returned_although_the_rerun_has_not_read_it(run_turn, idempotent):
    calls = []

    async def call() -> str:
        calls.append(1)
        await asyncio.sleep(10)
        return "own"

    async def handler(inbound):
        await asyncio.sleep(0 if inbound.attempt == 1 else 20)
        await inbound.reply(await inbound.run_step("call", call, idempotent=idempotent))

    async def record_late_result(messages):
        state, completion = get_state(), StepCompleted(sandbox.now, "call", '"late"')
        await messages._engine.store.update_with_retry(state, lambda latest: complete_step(latest, completion))

    def get_state():
        return next(iter(sandbox.env.log.inbound.values()))

    sandbox = run_turn(handler)
    sandbox.crash()
    sandbox.advance(10)
    sandbox.run(record_late_result)
    sandbox.settle()
    assert (len(calls), sandbox.platform.texts(), get_state().attempts) == (1, ["late"], 2)
