"""Runs one seed.

The seed chooses the channels' settings, a workload and some kinds of fault. In the fault phase the workload runs under
those faults. In the recovery phase no fault is injected, and every job must finish. `runtime_invariants` checks each
commit and request as it happens, and `final_invariants` checks the chats at the end.
"""

import asyncio
import logging
from collections import Counter
from collections.abc import Coroutine, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from hashlib import sha256
from random import Random
from traceback import format_exception
from typing import Any, NamedTuple
from unittest.mock import patch

from ...projections import READ_MODELS
from ...replay.inbound import suspended_handlers
from ...replay.redacted_logging import log
from . import id_scenarios, scripted_races, turn_races
from .agent_invariants import TurnChecker
from .agent_workload import run_customer
from .backup import restore_backup_on_exit
from .environment import SimulationEnvironment
from .fake_platform import SECRET, FakePlatform
from .fault_injector import EXPIRING_JUMP, FaultInjector
from .faulty_chat import FaultyChatCheck
from .final_invariants import FinalChecker
from .hooks import AUDIT, MIXED_CONFIGURATIONS, Configuration, Deployment
from .id_invariants import IdChecker
from .id_platform import IdPlatform
from .inbound_workload import WORKING_REACTION, Bot, User, enable_delivery_reports
from .operator import Operator
from .outbound_workload import TEXT_LIMIT, AcceptedSend, Sender
from .runtime_invariants import InvariantMonitor
from .transition_coverage import EdgeName
from .worker_pool import WorkerPool

FAULT_PHASE_SECONDS = 6.0
RECOVERY_TIMEOUT_SECONDS = 120.0
ID_PLATFORM_PROBABILITY = 0.15
AGENT_PROBABILITY = 0.4
REACTION_PROBABILITY = 0.1
REPLY_RESTORE_SEED_INTERVAL = 80
"""One seed in this many starts with a backup that has an inbound event, but not yet the reply to it."""
CHANNELS = (("one",), ("one",), ("one",), ("one", "two"))


class Outcome(NamedTuple):
    """The result of `simulate`."""

    seed: int
    broken: list[str]
    """Each violation, prefixed with its invariant's number. Empty if there is none."""
    edges: Counter[EdgeName]
    """How often the run took each transition."""
    digest: str
    """A hash of `trace`, which lists every event, call and fault, with its time."""
    trace: str


def simulate(seed: int) -> Outcome:
    """Run the simulation that `seed` determines. A violated invariant is reported in the `Outcome`, not raised."""
    env = SimulationEnvironment(seed, min_timer_delay=0.1)
    with _capture_log(env), _scale_eviction(env), closing(env):
        violations = Simulation(env).run()
        trace = env.format_trace()
    return Outcome(seed, violations, env.log.edges, sha256(trace.encode()).hexdigest(), trace)


def _scale_eviction(env: SimulationEnvironment) -> AbstractContextManager[object]:
    """Make the limits on waiting handlers small enough for a run to reach them."""
    rng = env.create_rng("eviction")
    if turn_races.select_race(env.seed) is not None:
        return nullcontext()
    return patch.multiple(suspended_handlers, MAX_SECONDS=rng.choice((0.15, 0.6, 60)), MAX_HANDLERS=rng.choice((1, 32)))


def _choose_channel_settings(rng: Random) -> dict[str, Any]:
    reconcile, window = rng.choice(((True, 0), (False, float("inf")), (False, 2.2), (False, 0), (True, 3.0)))
    live = rng.choice(("partial", "partial", "partial", "native", "block", "progress"))
    return {
        "reconcile": reconcile,
        "idempotency_window": window,
        "on_unknown": rng.choice(("hold", "hold", "resend")),
        "dispatch": rng.choice(("serial", "collect", "interrupt", "concurrent")),
        "ack": rng.choice(("after_record", "after_dispatch", "after_durable_send", "manual", "immediate")),
        "live": live,
        "native_stream": live == "native",
        "prepares": rng.random() < 0.25,
        "concurrency": rng.choice((1, 100, 100)),
        "chat_rate": rng.choice((None, None, 10)),
        "max_attempts": rng.choice((2, 5)),
        "max_checks": 3,
        "text_limit": TEXT_LIMIT,
        "caption_limit": 0,
        "block_size": 20,
        "backoff": 0.15,
        "max_backoff": 0.6,
        "preview_interval": 0.15,
        "collect_window": 0.3,
        "handler_timeout": rng.choice((1, 3)),
        "handler_attempts": rng.choice((2, 3)),
        "grace": 0.3,
    }


class Simulation:
    def __init__(self, env: SimulationEnvironment) -> None:
        self.env = env
        self.rng = rng = env.create_rng("run")
        self.race = scripted_races.select_race(env.seed)
        self.id_scenario = id_scenarios.select_scenario(env.seed)
        self.turn_race = turn_races.select_race(env.seed)
        self.restores_reply = env.seed % REPLY_RESTORE_SEED_INTERVAL == 5
        has_id_platform = self.id_scenario is not None or self._is_selected("id platform", ID_PLATFORM_PROBABILITY)
        platform_type = IdPlatform if has_id_platform else FakePlatform
        self.platforms = [platform_type(env, name, _choose_channel_settings(rng)) for name in rng.choice(CHANNELS)]
        if self.id_scenario is not None:
            self.platforms[0].settings |= {"on_unknown": "hold", "live": "partial"}
        elif self.race is not None or self.restores_reply:
            self.platforms[0].settings |= scripted_races.get_settings(self.race)
        elif self.turn_race is not None:
            self.platforms[0].settings |= turn_races.SETTINGS
        elif rng.random() < 0.3:
            # As on a database server, where a channel's chats are sharded across workers.
            env.backend.shards = 4
        self.accepted_sends: list[AcceptedSend] = []
        self._has_mixed_hooks = self._is_selected("mixed hooks", 0.25)
        self.deployment = Deployment(env, self._choose_hook_configurations())
        self.monitor = InvariantMonitor(env, self.platforms, self.deployment)
        self.id_platforms = [platform for platform in self.platforms if isinstance(platform, IdPlatform)]
        self.id_checkers = [IdChecker(platform, self.monitor.add_violation) for platform in self.id_platforms]
        self.bot = bot = Bot(env, self.accepted_sends)
        if not has_id_platform and self._is_selected("reactions", REACTION_PROBABILITY):
            bot.adds_reactions, self.platforms[0].settings["working_reaction"] = True, WORKING_REACTION
        self.pool = WorkerPool(env, self.platforms, rng.choice((1, 2, 2, 3)), bot.handle, self.deployment)
        self.operator = Operator(env, self.platforms, bot.agent.turns)
        self.has_restore = self.restores_reply or self._is_selected("restore", 0.3)
        self.injector = FaultInjector(env, self.platforms, self.pool, has_restore=self.has_restore)
        for platform in self.platforms:
            env.add_trace(platform.name, f"has {platform.settings}")

    def run(self) -> list[str]:
        env, external = self.env, self.env.external
        external.create_task(self.pool.supervise())
        if self.race is not None:
            scripted_races.RaceRunner(self.platforms[0], self.pool, self.operator).run(self.race)
        if self.id_scenario is not None:
            id_scenarios.run_scenario(self.id_scenario, self.id_platforms[0], self.pool)
        if self.turn_race is not None:
            self.turn_race(turn_races.TurnRaceRunner(self.platforms[0], self.pool, self.bot, self.operator))
        if self.restores_reply:
            self._restore_before_reply()
        enable_delivery_reports(env, self.platforms, self.pool)
        injector_task = external.create_task(self.injector.run())
        jobs = [external.create_task(self._run_job(number)) for number in range(self.rng.randint(6, 14))]
        jobs += self._start_id_workload()
        jobs += self._start_agent_workload()
        operator_job = self.operator.process.create_task(self.operator.run())
        fault_phase_end = env.now + FAULT_PHASE_SECONDS
        if self._is_selected("clock step", 0.15):
            delay = env.create_rng("clock step time").uniform(0.3, FAULT_PHASE_SECONDS / 2)
            external.call_later(delay, self.injector.step_clock, EXPIRING_JUMP)
        if self.has_restore and not self.restores_reply:
            self._back_up_and_restore(jobs)
        else:
            jobs.append(operator_job)
        env.scheduler.run(fault_phase_end - env.now)
        injector_task.cancel()
        self.deployment.requires_every_configuration = True
        self.injector.stop()
        if self._run_until_idle(jobs):
            for state in [state for state in env.log.outbound.values() if state.status == "unknown_after_send"]:
                self._run_operator_command(self.operator.resolve(state))
            for inbound in [inbound for inbound in env.log.inbound.values() if inbound.held_step]:
                self._run_operator_command(self.operator.resolve_step(inbound))
            if self._run_until_idle(jobs):
                self._check_final_invariants()
                self._check_fault_isolation()
        self._check_errors()
        return self.monitor.violations

    def _is_selected(self, scenario: str, probability: float) -> bool:
        is_scripted = self.race or self.id_scenario or self.turn_race or self.restores_reply
        return not is_scripted and self.env.create_rng(scenario).random() < probability

    def _start_id_workload(self) -> Iterator[asyncio.Task[None]]:
        rng, create_task = self.env.create_rng("id workload"), self.env.external.create_task
        for platform in self.id_platforms:
            if rng.random() < 0.1:
                platform.unprobeable_chats.add(rng.choice(platform.chats))
            if rng.random() < 0.3:
                yield create_task(platform.run_other_program(FAULT_PHASE_SECONDS))
            if rng.random() < 0.5:
                yield create_task(id_scenarios.send_equal_texts(platform, self.pool, rng))

    def _start_agent_workload(self) -> Iterator[asyncio.Task[None]]:
        if not self.id_platforms and self._is_selected("agent", AGENT_PROBABILITY):
            for name in ("g0", "g1", "g2"):
                rng = self.env.create_rng(f"customer {name}")
                turn = self.bot.agent.create_turn(name, self.platforms[0], rng)
                yield self.env.external.create_task(run_customer(turn, rng))

    def _choose_hook_configurations(self) -> Sequence[Configuration]:
        has_hooks = self.race is not None or self.rng.random() < 0.5
        if self._has_mixed_hooks:
            return self.env.create_rng("hook configurations").choice(MIXED_CONFIGURATIONS)
        return [(AUDIT,) if has_hooks else ()]

    def _back_up_and_restore(self, jobs: list[asyncio.Task[None]]) -> None:
        env, rng = self.env, self.env.create_rng("restore time")
        env.scheduler.run(rng.uniform(0.3, FAULT_PHASE_SECONDS / 2))
        # A burst of jobs leaves a backlog in the backup.
        first_number = len(jobs)
        jobs += [env.external.create_task(self._run_job(first_number + index, max_delay=0)) for index in range(4)]
        position = env.log.head + rng.randint(1, 16)
        env.scheduler.run(1, lambda: env.log.head >= position)
        with restore_backup_on_exit(env):
            for platform in self.platforms:
                # After a rejection, the platform has a fallback, or a later unit without an earlier one.
                platform.scripted_faults = rng.choice(("", "", "invalid_payload", "permission")).split()
            env.scheduler.run(rng.choice((0.05, 0.3, 1, 2)))
        self._continue_after_restore()

    def _restore_before_reply(self) -> None:
        env, platform = self.env, self.platforms[0]
        platform.updates.append(platform.say("zed", "a0 reply"))
        env.scheduler.run(RECOVERY_TIMEOUT_SECONDS, lambda: bool(env.log.inbound))
        with restore_backup_on_exit(env):
            env.scheduler.run(1)
        self._continue_after_restore()

    def _continue_after_restore(self) -> None:
        for platform in self.platforms:
            platform.repeat_payload_rejections()
        self.monitor.forget_lost_requests()
        is_lost = self.env.log.is_stream_lost
        self.accepted_sends[:] = [send for send in self.accepted_sends if not is_lost(send.result.id)]
        self.operator.start_process()

    async def _run_job(self, number: int, max_delay: float = FAULT_PHASE_SECONDS / 2) -> None:
        rng = self.env.create_rng(f"job {number}")
        platform, chat = rng.choice(self.platforms), rng.choice(self.platforms[0].chats)
        await asyncio.sleep(rng.uniform(0, max_delay))
        if rng.random() < 0.4:
            await User(platform, self.pool, f"u{number}", chat, rng).run()
        else:
            sender = Sender(f"m{number}", f"{platform.name}:{chat}", rng, self.accepted_sends)
            await self.pool.run(sender, max_attempts=rng.randint(1, 3))

    def _run_operator_command(self, command: Coroutine[Any, Any, object]) -> None:
        self.env.scheduler.run(RECOVERY_TIMEOUT_SECONDS, self.operator.process.create_task(command).done)

    def _run_until_idle(self, jobs: list[asyncio.Task[None]]) -> bool:
        started_at, is_idle = self.env.now, False
        while self.env.now < started_at + RECOVERY_TIMEOUT_SECONDS and not self.monitor.violations:
            head = self.env.log.head
            self._run_operator_command(self.operator.resume())
            self.env.scheduler.run(0.3)
            if self.env.now > started_at + FAULT_PHASE_SECONDS or is_idle:
                self.operator.intervention_probability = 0
            if (is_idle := not any(self._iter_unfinished_work(jobs))) and head == self.env.log.head:
                return True
        if not self.monitor.violations:
            description = next(self._iter_unfinished_work(jobs), "the log never stops growing")
            self.monitor.add_violation("P2", f"without faults, {description}")
        return False

    def _iter_unfinished_work(self, jobs: list[asyncio.Task[None]]) -> Iterator[str]:
        event_log = self.env.log
        for id, state in event_log.outbound.items():
            if not state.job.is_acked or state.job.state != "done":
                yield f"{id} stays {state.status} ({state.job.state})"
        for id, inbound in event_log.inbound.items():
            if inbound.status not in ("handled", "dropped", "dead_letter"):
                yield f"{id} stays {inbound.status} ({inbound.job.state})"
        for platform in self.platforms:
            for update in platform.updates:
                if not self.monitor.get_stream_id(platform, update) or not platform.is_confirmed(update):
                    yield f"{update.id} is never both recorded and confirmed"
            if platform.in_flight_count:
                yield "requests never stop"
        if not all(job.done() for job in jobs) or any(worker.process.is_frozen for worker in self.pool.workers):
            yield "a workload job never returns"

    def _check_final_invariants(self) -> None:
        event_log, add_violation = self.env.log, self.monitor.add_violation
        is_clock_steady = not self.injector.has_stepped_clock
        for platform in self.platforms:
            checker = FinalChecker(platform, event_log, self.operator.resend_counts, is_clock_steady=is_clock_steady)
            for violation in checker.iter_violations(self.accepted_sends):
                add_violation(*violation)
        turns = list(self.bot.agent.turns.values())
        for turn in turns:
            for violation in TurnChecker(turn, turns, event_log, is_clock_steady=is_clock_steady).iter_violations():
                add_violation(*violation)
        for id_checker in self.id_checkers:
            for violation in id_checker.iter_final_violations():
                add_violation(*violation)
        for result, _ in self.accepted_sends:
            if result.id not in event_log.outbound:
                add_violation("P2", f"{result.id} was accepted, but is not in the database")
        for violation in self.deployment.check_after_hooks():
            add_violation(*violation)
        before = self._read_projections()
        for table in before:
            self.env.backend.execute_sql(f"DELETE FROM {table}")
        self._run_operator_command(self.operator.admin.rebuild())
        for table, rows in self._read_projections().items():
            if differing := rows ^ before[table]:
                add_violation("P8", f"rebuilding changes {table}: {min(differing, key=repr)}")

    def _check_fault_isolation(self) -> None:
        platform = self.platforms[0]
        # A single slot cannot be shared with a call that hangs, and workers with different hooks take turns.
        can_isolate = platform.settings["concurrency"] > 1 and not self._has_mixed_hooks
        if can_isolate and platform not in self.id_platforms and self._is_selected("faulty chat", 0.5):
            self.operator.intervention_probability = 0
            for description in FaultyChatCheck(platform, self.pool).run():
                self.monitor.add_violation("P11", description)

    def _read_projections(self) -> dict[str, set[Any]]:
        names = [projection.table.name for projection in READ_MODELS.projections]
        return {name: set(self.env.backend.execute_sql(f"SELECT * FROM {name}")) for name in names}

    def _check_errors(self) -> None:
        for process in self.env.processes:
            # `_log_traceback` is set until a task's exception is retrieved, which a killed process may not have done.
            unretrieved = [task.exception() for task in process.tasks if getattr(task, "_log_traceback", False)]
            for error in [*process.errors, *([] if process.is_killed else unretrieved)]:
                if error is not None:
                    self.env.add_trace(process.name, "".join(format_exception(error)))
                    self.monitor.add_violation("error", f"{error!r} escapes in {process.name}")
        for description in self.env.task_errors:
            self.monitor.add_violation("error", description)
        if leak := next((line for _, _, line in self.env.trace if SECRET in line), None):
            self.monitor.add_violation("P9", f"the credential is in: {leak[:200]}")


@contextmanager
def _capture_log(env: SimulationEnvironment) -> Iterator[None]:
    """Redirect the engine's log records to the trace, and collect those that report a failed task."""

    def add_to_trace(record: logging.LogRecord) -> bool:
        # A traceback's frames differ between installations, and the trace must not.
        lines = [line for line in record.getMessage().splitlines() if not line.startswith(" ") or SECRET in line]
        env.add_trace("log", " | ".join(lines))
        if hasattr(record, "failed_task"):
            env.task_errors.append(" | ".join(lines))
        return False

    level = log.level
    log.filters.insert(0, add_to_trace)  # Before the deduplication filter, which depends on real time.
    log.setLevel(logging.INFO)
    try:
        yield
    finally:
        log.removeFilter(add_to_trace)
        log.setLevel(level)
