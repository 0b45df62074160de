"""Chooses faults and their times. Each seed enables only a few kinds, so that each occurs often in its run."""

import asyncio
from collections.abc import Callable, Sequence
from random import Random

from .committed_log import CommittedEvent
from .environment import CommitResult, FaultSource, SimulationEnvironment
from .fake_platform import FAULTS, FakePlatform
from .loop import Process
from .worker_pool import WorkerPool

MAX_FREEZE_SECONDS = 6.0
EXPIRING_JUMP = 200_000
"""Seconds. Exceeds the default `expire_after`."""
FORWARD_JUMPS = (3, 60, EXPIRING_JUMP)
BACKWARD_JUMPS = (-3, -3600)


def call_after_events(env: SimulationEnvironment, stream: str, count: int, callback: Callable[[], object]) -> None:
    """Call `callback` once `stream` has `count` more events. This reaches states too brief for random timing."""
    expected_count = len(env.log.streams[stream]) + count

    def observe(event: CommittedEvent) -> None:
        if event.stream == stream and len(env.log.streams[stream]) >= expected_count:
            env.log.observers.remove(observe)
            callback()

    env.log.observers.append(observe)


def choose_rate(rng: Random, probability: float, *rates: float) -> float:
    """Return one of `rates` with the given `probability`, and otherwise 0."""
    return rng.choice(rates) if rng.random() < probability else 0.0


class FaultInjector(FaultSource):
    def __init__(
        self, env: SimulationEnvironment, platforms: Sequence[FakePlatform], pool: WorkerPool, *, has_restore: bool
    ) -> None:
        self.has_stepped_clock = False
        self._env = env
        self._platforms = platforms
        self._pool = pool
        self._rng = rng = env.create_rng("faults")
        self._machine_crash_rng = env.create_rng("machine crashes")
        self._kill_rate = choose_rate(rng, 0.6, 0.005, 0.02)
        self._freeze_rate = choose_rate(rng, 0.4, 0.005, 0.02)
        self._post_call_freeze_rate = choose_rate(rng, 0.5, 0.2, 0.4)
        self._commit_failure_rate = choose_rate(rng, 0.4, 0.03, 0.2)
        self._disk_full_until = self._max_clock_offset = 0.0
        faults = (self._start_outage, self._fill_disk, self._jump_clock, self._stop_worker, self._kill_worker)
        self._timed_faults = [fault for fault in faults if rng.random() < 0.35]
        env.is_single_host = rng.random() < 0.8
        # Only the wall clock spans two machines, or a backup and its restore, so there a backward step is undetectable.
        self._jumps = FORWARD_JUMPS + BACKWARD_JUMPS if env.is_single_host and not has_restore else FORWARD_JUMPS

    async def run(self) -> None:
        self._env.faults = self
        for platform in self._platforms:
            platform.fault_probabilities = {name: choose_rate(self._rng, 0.35, 0.04, 0.1, 0.3) for name in FAULTS}
            platform.fault_probabilities["auth"] /= 4
            platform.fault_probabilities["late"] = choose_rate(self._rng, 0.5, 0.1, 0.3)
        while self._timed_faults:
            await asyncio.sleep(self._rng.expovariate(0.6))
            self._rng.choice(self._timed_faults)()

    def stop(self) -> None:
        self._env.add_trace("simulator", "stops injecting faults")
        self._env.faults = FaultSource()
        self._env.clock_offset = self._max_clock_offset
        for platform in self._platforms:
            platform.fault_probabilities = {}

    def on_boundary(self, process: Process, name: str, stream: str) -> None:
        if not process.name.startswith("worker") or process.is_frozen:
            return
        freeze_rate = self._post_call_freeze_rate if name in ("after send", "after edit") else self._freeze_rate
        if self._rng.random() < self._kill_rate:
            self._kill(process, name)
        elif self._rng.random() < freeze_rate:
            self._freeze(process, name, stream)

    def choose_commit_result(self, process: Process) -> CommitResult:
        if self._env.now < self._disk_full_until:
            return "disk_full"
        results: tuple[CommitResult, ...] = ("uncertain_commit", "uncertain_commit", "uncertain_rollback", "disk_full")
        return self._rng.choice(results) if self._rng.random() < self._commit_failure_rate else "ok"

    def _kill(self, process: Process, when: str) -> None:
        self._env.kill(process, when, is_machine_crash=self._machine_crash_rng.random() < 0.5)

    def _freeze(self, process: Process, when: str, stream: str) -> None:
        env, resumed = self._env, self._env.external.create_future()
        if sum(worker.process.is_frozen for worker in self._pool.workers) >= 2:
            return

        def resume_process() -> None:
            if not resumed.done():
                resumed.set_result(None)
                env.resume(process)

        env.freeze(process, when)
        env.external.call_later(self._rng.uniform(0.3, 1) * MAX_FREEZE_SECONDS, resume_process)
        call_after_events(env, stream, self._rng.randint(1, 8), resume_process)

    def _start_outage(self) -> None:
        platform = self._rng.choice(self._platforms)
        platform.down_until = self._env.now + self._rng.uniform(0.3, 2.5)
        self._env.add_trace(platform.name, f"is down until {platform.down_until:.2f}")

    def _fill_disk(self) -> None:
        self._disk_full_until = self._env.now + self._rng.uniform(0.2, 2)
        self._env.add_trace("simulator", f"the disk is full until {self._disk_full_until:.2f}")

    def _jump_clock(self) -> None:
        self.step_clock(self._rng.choice(self._jumps))

    def step_clock(self, jump: float) -> None:
        self._env.add_trace("simulator", f"the clock jumps by {jump} s")
        self._env.clock_offset += jump
        self.has_stepped_clock, self._max_clock_offset = True, max(self._max_clock_offset, self._env.clock_offset)

    def _stop_worker(self) -> None:
        if worker := self._pool.choose_worker():
            self._env.add_trace(worker.process.name, "shuts down")
            worker.stop_requested.set()

    def _kill_worker(self) -> None:
        if worker := self._pool.choose_worker():
            self._kill(worker.process, "at a random time")
