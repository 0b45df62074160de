"""Gives a handler's steps their recorded outcomes, after their recorded durations."""

import asyncio
from collections.abc import Callable
from typing import Any

from ...domain.inbound import events as e
from ...messages.inbound.message import InboundMessage
from ...messages.inbound.step_codec import FunctionInfo
from ...messages.inbound.steps import StepRequest, StepRun, Steps
from ...replay.inbound.handler_context import HandlerContext
from .host import Host
from .timing import wait_for_interruption
from .turn import RecordedTurn
lazy from .driver import Driver


class RecordedSteps(Steps):
    def __init__(self, context: HandlerContext, turn: RecordedTurn | None, driver: Driver) -> None:
        super().__init__(context)
        self._turn, self._driver = turn, driver

    def _create_run(self, request: StepRequest) -> StepRun:
        step = None if self._turn is None else self._turn.state.steps.get(request.name)
        is_built_in = getattr(request.function, "__module__", None) == InboundMessage.__module__
        has_outcome = step is not None and (step.completion or step.failure)
        if not has_outcome and is_built_in:
            return StepRun(self._context, request)
        if not has_outcome and self._driver.runs_steps:
            return _RealStepRun(self._context, request, self._driver.host)
        return _RecordedStepRun(self._context, request, self._turn, self._driver)


class _RealStepRun(StepRun):
    """Calls the step's function in real time, so that it can wait for the network."""

    def __init__(self, context: HandlerContext, request: StepRequest, host: Host) -> None:
        super().__init__(context, request)
        self._host = host

    async def _call(self, function: Callable[..., Any], info: FunctionInfo, deadline: float) -> object:
        self._host.calling_contexts.append(self._context)
        try:
            return await super()._call(function, info, deadline)
        finally:
            self._host.calling_contexts.remove(self._context)


class _RecordedStepRun(StepRun):
    """Calls neither the step's function nor its `reconcile` callback."""

    def __init__(self, context: HandlerContext, request: StepRequest, turn: RecordedTurn | None, driver: Driver):
        super().__init__(context, request)
        self._turn, self._driver = turn, driver
        self._recorded = None if turn is None else turn.state.steps.get(request.name)

    async def _run_attempt(self) -> None:
        turn, step = self._turn, self._recorded
        is_held = turn is not None and turn.state.held_step == self._name
        if step is not None and (is_held or step.completion or step.failure):
            if step.start.arguments_digest != self._digest:
                self._driver.findings.changed_arguments[self._name.partition("#")[0]] += 1
            await super()._run_attempt()
            return
        if turn is not None and turn.is_interrupted:
            await wait_for_interruption(turn, self._driver.sleep_until)
        self._driver.findings.add_note(self._context.state, f"the step {self._name!r} has no recorded result")
        await self._driver.stop_turn(self._context)

    async def _attempt(self) -> None:
        if not await self._record_start():
            return
        assert self._recorded is not None
        if (outcome := self._recorded.completion or self._recorded.failure) is not None:
            is_resolved = isinstance(outcome, e.StepCompleted) and outcome.by is not None
            await asyncio.sleep(0 if is_resolved else outcome.at - self._recorded.start.at)
        await self._record_outcome()

    async def _reconcile(self) -> bool | None:
        return None if self._request.reconcile is None else await self._record_outcome() or None

    async def _record_outcome(self) -> bool:
        step, turn = self._recorded, self._turn
        if step is None or turn is None or turn.state.held_step == self._name:
            return False
        if step.completion is not None:
            await self._record_completion(step.completion.result, step.completion.type_name)
        elif (failure := step.failure) is not None:
            await self._record_unless_completed(lambda at: e.StepFailed(at, self._name, failure.error))
        return True
