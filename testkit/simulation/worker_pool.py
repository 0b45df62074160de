"""Starts the workers, assigns jobs to them, and replaces those that die."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from ...domain.errors import SendledgerError, StoreError
from ...messages import Messages
from ...messages.inbound.message import InboundMessage
from .environment import SimulationEnvironment
from .fake_platform import FakePlatform
from .hooks import Configuration, Deployment
from .loop import Process

LEASE_SECONDS = 1.2

type Job = Callable[[Messages], Awaitable[object]]


class Worker:
    def __init__(self, process: Process, messages: Messages) -> None:
        self.process = process
        self.messages = messages
        self.is_ready = False
        self.jobs: list[asyncio.Task[Any]] = []
        self.stop_requested = asyncio.Event()

    async def run(self) -> None:
        with suppress(StoreError):
            async with self.messages:
                self.is_ready = True
                await self.stop_requested.wait()
                self.is_ready = False
                for job in self.jobs:
                    job.cancel()
                await asyncio.gather(*self.jobs, return_exceptions=True)
        self.process.is_dead = True


@dataclass
class WorkerPool:
    env: SimulationEnvironment
    platforms: Sequence[FakePlatform]
    size: int
    handler: Callable[[InboundMessage], Awaitable[None]]
    deployment: Deployment

    def __post_init__(self) -> None:
        self.workers: list[Worker] = []
        self._rng = self.env.create_rng("pool")

    async def supervise(self) -> None:
        while True:
            self.workers = [worker for worker in self.workers if not worker.process.is_dead]
            # Keep one worker that is not frozen, so that a takeover is always possible.
            while len(self.workers) < self.size or all(worker.process.is_frozen for worker in self.workers):
                self._start_worker()
            processes = [worker.process for worker in self.workers]
            for configuration in self.deployment.list_missing_configurations(processes):
                self._start_worker(configuration)
            await asyncio.sleep(0.2)

    def choose_worker(self) -> Worker | None:
        ready = [worker for worker in self.workers if worker.is_ready]
        available = [worker for worker in ready if not (worker.process.is_dead or worker.process.is_frozen)]
        return self._rng.choice(available) if available else None

    async def run(self, job: Job, max_attempts: int = 1) -> None:
        """Run `job` on a random worker, and again if it is interrupted or raises, up to `max_attempts` times."""
        for _ in range(max_attempts):
            while (worker := self.choose_worker()) is None:
                await asyncio.sleep(0.1)
            worker.jobs.append(task := worker.process.create_task(self._run_job(job, worker.messages)))
            while not (task.done() or worker.process.is_dead):
                await asyncio.sleep(0.1)
            if task.done() and not task.cancelled() and task.result():
                return

    async def _run_job(self, job: Job, messages: Messages) -> bool:
        try:
            await job(messages)
        except SendledgerError as error:
            self.env.add_trace(self.env.current_process.name, f"a job raises {error!r}")
            return False
        return True

    def _start_worker(self, configuration: Configuration | None = None) -> None:
        process = self.env.spawn("worker")
        channels = {platform.name: platform.create_adapter() for platform in self.platforms}
        worker = Worker(process, self.env.create_messages(process, channels, lease=LEASE_SECONDS))
        worker.messages.on_message(self.handler)
        worker.messages.on_command("stop", bypass_queue=True)(_stop_turns)
        self.deployment.register_hooks(process, worker.messages, configuration)
        self.workers.append(worker)
        process.create_task(worker.run())


async def _stop_turns(inbound: InboundMessage) -> None:
    await inbound.cancel_running()
    await inbound.ack()
