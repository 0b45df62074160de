"""Races in a handler's turn that random timing seldom produces. One seed in sixteen starts with one, in rotation."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from functools import partial
from typing import Any

from ...adapters.qa import Update
from ...domain.errors import StepError
from ...domain.inbound.state import Inbound
from ...messages import Messages
from ...messages.inbound.message import InboundMessage
from ...messages.inbound.steps import NOT_RUN
from .fake_platform import FakePlatform
from .inbound_workload import Bot
from .loop import Process
from .operator import Operator
from .outbound_workload import InjectedError
from .worker_pool import WorkerPool

CHAT = "zed"
SEED_INTERVAL = 16
TIMEOUT_SECONDS = 8.0
SETTINGS = {"dispatch": "serial", "ack": "after_dispatch", "handler_attempts": 3, "handler_timeout": 3}

type TurnRace = Callable[[TurnRaceRunner], None]


class TurnRaceRunner:
    def __init__(self, platform: FakePlatform, pool: WorkerPool, bot: Bot, operator: Operator) -> None:
        self.platform = platform
        self.env = platform.env
        self.operator = operator
        self._pool = pool
        self._bot = bot

    @property
    def state(self) -> Inbound:
        return next(iter(self.env.log.inbound.values()))

    def start_turn(self, handler: Callable[[InboundMessage], Awaitable[None]]) -> None:
        self._bot.scripted_handler = handler
        self.send_text("a0 scripted")
        self.env.scheduler.run(TIMEOUT_SECONDS, lambda: bool(self.env.log.inbound))

    def start_manual_turn(self, handler: Callable[[InboundMessage], Awaitable[None]]) -> None:
        async def dispatch(messages: Messages) -> None:
            update = Update("direct-a0", CHAT, CHAT, text="a0 scripted")
            async with messages.receive_context(self.platform.name, update.raw) as context:
                await context.record()
                await context.dispatch()

        self._bot.scripted_handler = handler
        self.env.external.create_task(self._pool.run(dispatch, max_attempts=1))
        self.env.scheduler.run(TIMEOUT_SECONDS, lambda: bool(self.env.log.inbound))

    def send_text(self, text: str) -> None:
        self.platform.updates.append(self.platform.say(CHAT, text))

    def run_until(self, predicate: Callable[[Inbound], object]) -> None:
        if not predicate(self.state):
            self.env.scheduler.run(TIMEOUT_SECONDS, lambda: bool(predicate(self.state)))

    def dismiss_event(self) -> None:
        self.operator.process.create_task(self.operator.admin.cancel(self.state.id))
        self.run_until(lambda state: state.status == "dropped")


async def _start_waiting(question: Coroutine[Any, Any, object], runner: TurnRaceRunner) -> None:
    """Ask in a task, so that the rest of the handler runs in the status `waiting`."""
    task = asyncio.create_task(question)
    task.add_done_callback(lambda done: done.cancelled() or done.exception())
    while not (task.done() or runner.state.status == "waiting"):
        await asyncio.sleep(0.01)


async def _time_out_step(inbound: InboundMessage) -> None:
    """Run a step that times out, is cleared by its callback, and times out again."""
    with suppress(StepError):
        await inbound.run_step(
            "hang", asyncio.sleep, 60, idempotent=False, timeout=0.1, attempts=2, reconcile=lambda _: NOT_RUN
        )


def _work_while_waiting(runner: TurnRaceRunner) -> None:
    """Each attempt ends differently: with an error, with a held step, and with a return."""

    async def fail() -> None:
        raise InjectedError

    async def handle(inbound: InboundMessage) -> None:
        await _start_waiting(inbound.ask_text("first?", timeout=TIMEOUT_SECONDS), runner)
        await inbound.run_step("lookup", asyncio.sleep, inbound.attempt / 1000, idempotent=True)
        await (inbound.nack(InjectedError()) if inbound.attempt == 1 else inbound.ack())
        await inbound.reset_session()
        with suppress(StepError):
            await inbound.run_step("refund", fail, idempotent=False)
        if inbound.attempt == 3:
            await _time_out_step(inbound)
            await _start_waiting(inbound.ask_text("second?", timeout=TIMEOUT_SECONDS), runner)
            await asyncio.sleep(0.3)

    runner.start_turn(handle)
    runner.run_until(lambda state: state.status == "dead_letter")
    runner.operator.process.create_task(runner.operator.resolve_step(runner.state))
    runner.run_until(lambda state: state.status == "handled")


def _answer_while_waiting_for_another_question(runner: TurnRaceRunner) -> None:
    """The answer arrives between two attempts. The second attempt receives it while it waits."""

    async def handle(inbound: InboundMessage) -> None:
        if inbound.attempt == 1:
            await _start_waiting(inbound.ask("first?", name="first", timeout=TIMEOUT_SECONDS), runner)
            raise InjectedError
        await _start_waiting(inbound.ask_text("second?", name="second", timeout=TIMEOUT_SECONDS), runner)
        await inbound.ask("first?", name="first", timeout=TIMEOUT_SECONDS)

    runner.start_turn(handle)
    runner.run_until(lambda state: state.counted_failures)
    runner.platform.updates.append(runner.platform.press(runner.platform.shown(CHAT)[0], "Yes"))
    runner.run_until(lambda state: state.status == "handled")


def _complete_step_late(status: str, runner: TurnRaceRunner) -> None:
    """A worker freezes during a step, and records the result once the event has `status`."""
    frozen_processes: list[Process] = []

    async def refund() -> None:
        frozen_processes.append(runner.env.current_process)
        runner.env.freeze(frozen_processes[0], "during a step")
        await asyncio.sleep(0)

    async def handle(inbound: InboundMessage) -> None:
        if status != "handled" or inbound.attempt == 1:
            await inbound.run_step("refund", refund, idempotent=False)

    runner.start_turn(handle)
    runner.run_until(lambda state: state.counted_failures)
    runner.run_until(lambda state: state.status == ("dead_letter" if status == "dropped" else status))
    if status == "dropped":
        runner.dismiss_event()
    workers = [process for process in runner.env.processes if process.name.startswith("worker")]
    for process in workers:
        process.is_frozen = True
    runner.env.resume(frozen_processes[0])
    runner.run_until(lambda state: state.steps["refund"].completion)
    for process in workers:
        process.resume()


def _end_turn(status: str, command: str, runner: TurnRaceRunner) -> None:
    async def handle(inbound: InboundMessage) -> None:
        await inbound.reset_session()
        await _time_out_step(inbound)
        await (inbound.ask("first?", timeout=TIMEOUT_SECONDS) if status == "waiting" else asyncio.sleep(1))
        await inbound.run_step("refund", asyncio.sleep, 0, idempotent=False)

    runner.start_turn(handle)
    runner.run_until(lambda state: state.status == status and any(step.failure for step in state.steps.values()))
    if command == "dismiss":
        runner.dismiss_event()
    else:
        runner.send_text("/stop")
    runner.run_until(lambda state: state.job.state == "done")


def _interrupt_before_wait(runner: TurnRaceRunner) -> None:
    """A newer message arrives during a step, while a concurrent question is still being sent."""

    async def handle(inbound: InboundMessage) -> None:
        step = inbound.run_step("refund", asyncio.sleep, 1.5, idempotent=False)
        await asyncio.gather(step, inbound.ask("first?", timeout=TIMEOUT_SECONDS))

    runner.platform.settings["dispatch"], runner.platform.scripted_faults = "interrupt", ["rate_limit"]
    runner.start_turn(handle)
    runner.run_until(lambda state: state.questions)
    runner.send_text("never mind")
    runner.run_until(lambda state: state.job.state == "done")


def _correct_reply_while_waiting(runner: TurnRaceRunner) -> None:
    async def handle(inbound: InboundMessage) -> None:
        await _start_waiting(inbound.ask_text("first?", timeout=TIMEOUT_SECONDS), runner)
        await inbound.reply(f"a0r{inbound.attempt}")
        if inbound.attempt == 1:
            raise InjectedError
        await inbound.reply("a0r")

    runner.start_turn(handle)
    runner.run_until(lambda state: state.job.state == "done")


def _return_while_waiting(runner: TurnRaceRunner) -> None:
    """The handler returns while the next turn has the partition, so no worker can resume it first."""

    async def handle(inbound: InboundMessage) -> None:
        if inbound.id != runner.state.id:
            await asyncio.sleep(1)
            return
        await inbound.ack()
        await _start_waiting(inbound.ask("first?", timeout=TIMEOUT_SECONDS), runner)
        while not any(state.status == "handling" for state in runner.env.log.inbound.values()):
            await asyncio.sleep(0.01)

    runner.start_turn(handle)
    runner.run_until(lambda state: state.status == "waiting")
    runner.send_text("a1 scripted")
    runner.run_until(lambda state: state.job.state == "done")


def _crash_while_receive_context_waits(runner: TurnRaceRunner) -> None:
    processes: list[Process] = []

    async def handle(inbound: InboundMessage) -> None:
        if not processes:
            processes.append(runner.env.current_process)
            await inbound.ask_text("first?", timeout=TIMEOUT_SECONDS)

    runner.start_manual_turn(handle)
    runner.run_until(lambda state: state.status == "waiting")
    runner.env.kill(processes[0], "while a receive context waits")
    runner.run_until(lambda state: state.job.state != "reserved")


RACES: list[TurnRace] = [
    _interrupt_before_wait,
    _work_while_waiting,
    _answer_while_waiting_for_another_question,
    _correct_reply_while_waiting,
    *(partial(_complete_step_late, status) for status in ("received", "dead_letter", "dropped", "handled")),
    partial(_end_turn, "handling", "stop"),
    partial(_end_turn, "waiting", "stop"),
    partial(_end_turn, "waiting", "dismiss"),
    _return_while_waiting,
    _crash_while_receive_context_waits,
]


def select_race(seed: int) -> TurnRace | None:
    rotation, remainder = divmod(seed, SEED_INTERVAL)
    return RACES[rotation % len(RACES)] if remainder == 9 else None
