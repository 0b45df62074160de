"""One database, one virtual clock, and the processes that share them."""

import asyncio
from collections import defaultdict
from collections.abc import Mapping
from concurrent.futures import Executor
from itertools import count
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory
from typing import Any, Literal

from ...adapters import Adapter
from ...messages import Messages
from ...messages.injection import MessagesWithRuntime
from ...projections import READ_MODELS
from ...store.backends.base import Backend
from ...store.call_journal.writer import CallJournal
from ...store.database import Database
from ...store.event_store import EventStore
from ...store.runtime import Runtime
from .committed_log import CommittedLog
from .database import FakeLiveness, SimulatedBackend, SimulatedDatabase
from .loop import InlineExecutor, Process, Scheduler

EPOCH = 1_800_000_000.0
DATABASE_URL = "sqlite:///-"
"""Names the simulated database."""

type CommitResult = Literal["ok", "disk_full", "uncertain_commit", "uncertain_rollback"]
"""The last two raise the same error, so the caller cannot tell whether the transaction was committed."""


class FaultSource:
    """Chooses faults. This base class injects none."""

    def on_boundary(self, process: Process, name: str, stream: str) -> None:
        """Called before and after each commit and platform call. It may kill or freeze `process`."""

    def choose_commit_result(self, process: Process) -> CommitResult:
        return "ok"


class SimulationEnvironment:
    def __init__(self, seed: int, min_timer_delay: float) -> None:
        self.seed = seed
        self.scheduler = Scheduler()
        self.faults = FaultSource()
        self.is_single_host = True
        self.clock_offset = 0.0
        self.trace: list[tuple[float, str, str]] = []
        self.processes: list[Process] = []
        self.journals: dict[Process, dict[str, CallJournal]] = defaultdict(dict)
        """Each process's call journals, by worker id. They are real files."""
        self.task_errors: list[str] = []
        """The log lines of supervised tasks that raised."""
        self.rebuild_numbers = count()
        self._min_timer_delay = min_timer_delay
        self._directory = TemporaryDirectory(prefix="sendledger-")
        self.backend = SimulatedBackend(str(Path(self._directory.name, "ledger.db")), FakeLiveness(self))
        self.log = CommittedLog(self)
        self.external = self.spawn("platform", has_exact_timers=True)
        """Runs the platforms, the workload and the fault injection. It is never killed."""
        runtime = SimulatedRuntime(self, self.external)
        EventStore(runtime.create_database(DATABASE_URL), READ_MODELS, runtime).open()

    @property
    def now(self) -> float:
        return self.scheduler.now

    @property
    def current_process(self) -> Process:
        process = asyncio.get_running_loop()
        assert isinstance(process, Process)
        return process

    def read_wall_clock(self) -> float:
        return EPOCH + self.scheduler.now + self.clock_offset

    def create_rng(self, purpose: str) -> Random:
        """Return an independent generator for `purpose`, so that an extra draw does not affect the others."""
        return Random(f"{self.seed}:{purpose}")

    def add_trace(self, source: str, description: str) -> None:
        self.trace.append((self.scheduler.now, source, description))

    def spawn(self, role: str, *, has_exact_timers: bool = False) -> Process:
        name = f"{role}{len(self.processes) or ''}"
        min_timer_delay = 0.0 if has_exact_timers else self._min_timer_delay
        self.processes.append(Process(self.scheduler, name, self.create_rng(name), min_timer_delay))
        return self.processes[-1]

    def kill(self, process: Process, when: str, *, is_machine_crash: bool = False) -> None:
        """Kill `process`. Its call journals survive, unless `is_machine_crash`."""
        self.add_trace(process.name, f"dies {when}" + (", with its machine" if is_machine_crash else ""))
        process.is_dead = process.is_killed = True
        for worker_id, journal in self.journals[process].items():
            journal.close()
            if is_machine_crash:
                for path in list(self.backend.get_journal_location()[0].glob(f"{worker_id}.*")):
                    path.unlink()

    def freeze(self, process: Process, when: str) -> None:
        self.add_trace(process.name, f"freezes {when}")
        process.is_frozen = True

    def resume(self, process: Process) -> None:
        self.add_trace(process.name, "resumes")
        process.resume()

    def create_messages(self, process: Process, channels: Mapping[str, Adapter], **options: Any) -> Messages:
        return MessagesWithRuntime(
            DATABASE_URL, channels, webhooks=None, runtime=SimulatedRuntime(self, process), **options
        )

    def format_trace(self) -> str:
        return "\n".join(f"{at:9.4f}  {source:<10} {description}" for at, source, description in self.trace)

    def close(self) -> None:
        for process in self.processes:
            process.is_dead = True
        self.scheduler.drain()
        for process in self.processes:
            process.unwind()
        for process in self.processes:
            process.close()
            for journal in self.journals[process].values():
                journal.close()
        self.backend.connection.close()
        self._directory.cleanup()


class SimulatedRuntime(Runtime):
    catches_up_eagerly = False
    is_traced = False

    def __init__(self, env: SimulationEnvironment, process: Process) -> None:
        self._env = env
        self._process = process
        self._rng = env.create_rng(f"{process.name} runtime")

    def now(self) -> float:
        return self._env.read_wall_clock()

    def read_monotonic(self) -> float:
        return self._env.scheduler.now

    def get_boot_id(self) -> str:
        return "boot" if self._env.is_single_host else self._process.name

    def random_bits(self, bit_count: int) -> int:
        return self._rng.getrandbits(bit_count)

    def create_rebuild_id(self) -> str:
        """Use the same ids in every run, because statements are compiled and cached for each table name."""
        # Consumes the same random bits as in production.
        super().create_rebuild_id()
        return f"{next(self._env.rebuild_numbers):08x}"

    def create_executor(self, thread_count: int) -> Executor:
        return InlineExecutor(self._process, thread_count)

    def create_database(self, url: str) -> Database:
        """Any URL but `DATABASE_URL` is a real database without injected faults, such as a backup's destination."""
        return SimulatedDatabase(self._env, self._process) if url == DATABASE_URL else Database(url)

    def create_call_journal(self, backend: Backend, worker_id: str) -> CallJournal:
        journal = self._env.journals[self._process][worker_id] = super().create_call_journal(backend, worker_id)
        return journal
