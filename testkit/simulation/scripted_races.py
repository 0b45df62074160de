"""Races that random timing seldom produces. Every fourth seed starts with one, in rotation.

In a `FreezeScenario`, a worker freezes after a platform call and before it records the result. Other workers take the
message over, and the frozen worker resumes exactly when the message has a chosen status.
"""

import asyncio
from collections.abc import Awaitable, Callable
from datetime import timedelta
from functools import partial
from math import inf
from typing import Literal, NamedTuple

from ...domain.inbound.incoming import Incoming
from ...domain.outbound.delivery_reports import Report
from ...domain.outbound.state import Outbound
from ...domain.outbound.transitions import STATUSES
from ...messages import Messages
from .environment import FaultSource
from .fake_platform import FakePlatform
from .inbound_workload import receive_report
from .loop import Process
from .operator import Operator
from .outbound_workload import create_text
from .worker_pool import Job, WorkerPool

SETTINGS = {
    "reconcile": False,
    "on_unknown": "hold",
    "live": "partial",
    "label_repeats": False,
}
"""The channel holds every unknown outcome, so that the script controls what happens next."""
KEY = "a0"
TIMEOUT_SECONDS = 4.0

_FAULT_BY_STATUS = {"unknown_after_send": "lost_request", "failed": "permission", "cancelled": "permission"}


async def _stream(seconds: float, to: str, messages: Messages) -> None:
    async with messages.live(to, key=KEY) as live:
        await live.append(f"{KEY}w0")
        await asyncio.sleep(seconds)


async def _send_in_context(to: str, messages: Messages) -> None:
    async with messages.send_context(to, create_text(KEY, 3), atomicity="best_effort_parts") as context:
        await context.send()


async def _fail_after_progress(to: str, messages: Messages) -> str:
    async with messages.send_context(to, create_text(KEY, 1)) as context:
        await context.preview_update("working")
        await asyncio.sleep(0.5)
        await context.fail("failed by the script")
    return context.result.id


async def _retry_during_cleanup(to: str, messages: Messages) -> None:
    await messages.state.retry(await _fail_after_progress(to, messages))


async def _cancel_scheduled_preview(to: str, messages: Messages) -> None:
    async with messages.send_context(to, create_text(KEY, 1), send_at=timedelta(seconds=2)) as context:
        await context.preview_update("working")
        await asyncio.sleep(0.5)
    await messages.state.cancel(context.result.id)


async def _finish_after_progress(to: str, messages: Messages) -> None:
    async with messages.live(to) as live:
        await live.progress("thinking")
        await asyncio.sleep(0.5)
        await live.finish(f"{KEY}w0", fresh=True)


async def _cancel_deferred_edit(to: str, messages: Messages) -> None:
    sent = await messages.send(to, create_text(KEY, 1), anchored=True)
    edit = await messages.edit(sent, create_text(f"{KEY}e1", 1), timeout=0.2)
    await messages.state.cancel(edit.id)


async def _cancel_during_attempt(to: str, messages: Messages) -> None:
    result = await messages.enqueue(to, create_text(KEY, 3))
    while (await messages.state.get(result)).status == "pending":
        await asyncio.sleep(0.001)
    await messages.enqueue_cancel(result)


async def _dismiss_undeliverable(to: str, messages: Messages) -> None:
    if (receipt := (await messages.send(to, create_text(KEY, 1))).receipt) is not None:
        report = Report("undeliverable", receipt.primary_id)
        await messages.receive(receipt.channel, Incoming("undeliverable", "other", receipt.target, report=report))
        await messages.state.cancel(receipt)


class FreezeScenario(NamedTuple):
    late_result: Literal["amendment", "duplicate", "receipt", "last receipt", "preview", "no preview"]
    """What the frozen worker's result amounts to when it is finally recorded."""
    status: str


class FaultSequence(NamedTuple):
    """A job whose platform calls meet the space-separated `faults` in order."""

    job: Callable[[str, Messages], Awaitable[object]]
    faults: str
    prepares: bool = False
    idempotency_window: float = 0


RACES: list[FreezeScenario | FaultSequence] = [
    *(
        FreezeScenario(late_result, status)
        for late_result in ("amendment", "duplicate", "preview", "no preview")
        for status in STATUSES
    ),
    *(
        FreezeScenario(late_result, status)
        for late_result in ("receipt", "last receipt")
        for status in ("pending", "sending", *_FAULT_BY_STATUS)
    ),
    FaultSequence(partial(_stream, 0.5), "ok ok permission"),
    FaultSequence(partial(_stream, 0.5), "ok ok ok ok permission", prepares=True),
    FaultSequence(partial(_stream, 0.5), "ok ok lost_request permission permission"),
    FaultSequence(_send_in_context, "permission", prepares=True),
    FaultSequence(_send_in_context, "ok ok permission", prepares=True),
    FaultSequence(_send_in_context, "ok permission"),
    FaultSequence(_send_in_context, "lost_request"),
    FaultSequence(_fail_after_progress, "lost_response", idempotency_window=inf),
    FaultSequence(_fail_after_progress, "lost_response"),
    FaultSequence(_finish_after_progress, "ok ok permission"),
    FaultSequence(_fail_after_progress, "ok transient"),
    FaultSequence(_retry_during_cleanup, "ok transient transient"),
    FaultSequence(_cancel_scheduled_preview, "ok"),
    FaultSequence(_cancel_deferred_edit, "ok lost_request"),
    FaultSequence(_dismiss_undeliverable, "ok"),
    FaultSequence(_cancel_during_attempt, "transient"),
]


def select_race(seed: int) -> FreezeScenario | FaultSequence | None:
    return RACES[seed // 4 % len(RACES)] if seed % 4 == 3 else None


def get_settings(race: FreezeScenario | FaultSequence | None) -> dict[str, object]:
    return {**SETTINGS, "idempotency_window": race.idempotency_window if isinstance(race, FaultSequence) else 0}


class RaceRunner(FaultSource):
    def __init__(self, platform: FakePlatform, pool: WorkerPool, operator: Operator) -> None:
        self._platform = platform
        self._env = platform.env
        self._pool = pool
        self._operator = operator
        self._to = f"{platform.name}:zed"
        self._frozen_process: Process | None = None

    def on_boundary(self, process: Process, name: str, stream: str) -> None:
        if name == "after send" and self._frozen_process is None:
            self._frozen_process = process
            self._env.freeze(process, name)

    def run(self, race: FreezeScenario | FaultSequence) -> None:
        self._platform.settings["prepares"] = isinstance(race, FaultSequence) and race.prepares
        if isinstance(race, FaultSequence):
            self._platform.scripted_faults = race.faults.split()
            self._start_job(partial(race.job, self._to))
            self._run_until(lambda state: state.job.is_acked and state.job.owner_worker_id is None)
        else:
            self._env.faults = self
            self._reach_status(race)
            self._resume_frozen_worker(with_report=race.late_result == "amendment")
        self._platform.scripted_faults, self._env.faults = [], FaultSource()

    def _reach_status(self, race: FreezeScenario) -> None:
        has_progressed = self._take_over_preview(race) if "preview" in race.late_result else self._take_over_send(race)
        status = "failed" if race.status == "cancelled" else race.status
        self._run_until(lambda state: state.status == status and has_progressed(state))
        if race.status == "cancelled":
            self._operator.process.create_task(self._operator.admin.cancel(self._get_state().id))
            self._run_until(lambda state: state.status == "cancelled")

    def _take_over_send(self, race: FreezeScenario) -> Callable[[Outbound], bool]:
        late_result, status = race
        text = create_text(KEY, 1 if late_result == "last receipt" else 3)
        self._start_job(lambda messages: messages.enqueue(self._to, text, key=KEY))
        self._run_until(lambda state: state.job.is_held)
        self._platform.scripted_faults = ["ok"] * (late_result == "duplicate") + [_FAULT_BY_STATUS.get(status, "ok")]
        command = self._operator.resolve(self._get_state(), resend=late_result != "amendment", omit_id=True)
        self._operator.process.create_task(command)
        self._run_until(lambda state: state.status == "pending")
        return lambda state: state.next_unit_index > 0 or "receipt" in late_result

    def _take_over_preview(self, race: FreezeScenario) -> Callable[[Outbound], bool]:
        self._platform.scripted_faults = ["ok" if race.late_result == "preview" else "permission"]
        self._start_job(partial(_stream, 0.5, self._to))
        self._run_until(lambda state: state.status == "cancelled")
        self._platform.scripted_faults = [_FAULT_BY_STATUS.get(race.status, "ok")]
        self._start_job(partial(_stream, 0, self._to))
        self._run_until(lambda state: state.status == "pending")
        return lambda state: True

    def _resume_frozen_worker(self, *, with_report: bool) -> None:
        """Freeze the other workers meanwhile, so that the message keeps its status."""
        for worker in self._pool.workers:
            worker.process.is_frozen = True
            if worker.process is self._frozen_process:
                self._env.resume(worker.process)
        self._env.scheduler.run(0.1)
        if with_report:
            self._start_job(partial(receive_report, self._platform, self._platform.effects[0]))
            self._env.scheduler.run(0.1)
        for worker in self._pool.workers:
            worker.process.resume()

    def _start_job(self, job: Job) -> None:
        self._env.external.create_task(self._pool.run(job))

    def _get_state(self) -> Outbound:
        return next(iter(self._env.log.outbound.values()))

    def _run_until(self, predicate: Callable[[Outbound], bool]) -> None:
        self._env.scheduler.run(TIMEOUT_SECONDS, lambda: bool(self._env.log.outbound) and predicate(self._get_state()))
