"""The simulated processes' database: real SQLite in memory, with faults injected at each commit."""

import sqlite3
from typing import Any

from sqlalchemy import URL

from ...domain.errors import StoreUnavailable
from ...store.backends.liveness import LivenessDetector
from ...store.backends.sqlite import SQLite
from ...store.backends.sqlite.connection import GuardedConnection
from ...store.backends.sqlite.cursor import CACHED_STATEMENTS
from ...store.database import CommitUncertain, Database
from ...store.sql import SqlSession
from .loop import Process, ProcessKilled
lazy from .environment import SimulationEnvironment


class FakeLiveness:
    """Replaces the lock files. Across hosts, a dead worker is detected only when its lease expires."""

    def __init__(self, env: SimulationEnvironment) -> None:
        self._env = env
        self._processes: dict[str, Process] = {}

    def acquire(self, worker: str) -> None:
        self._processes[worker] = self._env.current_process

    def release(self, worker: str) -> None:
        self._processes.pop(worker, None)

    def is_dead(self, worker: str) -> bool:
        return self._env.is_single_host and worker in self._processes and self._processes[worker].is_dead


class SimulatedBackend(SQLite):
    """Blocking calls never overlap, so all processes share one connection. `path` locates the call journals."""

    def __init__(self, path: str, liveness: LivenessDetector) -> None:
        super().__init__(URL.create("sqlite", database=path))
        self._liveness = liveness
        self.connection: Any = GuardedConnection(":memory:", cached_statements=CACHED_STATEMENTS)
        self.connection.executescript("PRAGMA temp_store = MEMORY")

    def exists(self) -> bool:
        return True

    def verify_storage(self, session: SqlSession) -> None:
        """There is no file that could be replaced."""

    def create_liveness_detector(self) -> LivenessDetector:
        return self._liveness

    def execute_sql(self, sql: str, *params: object) -> list[Any]:
        return list(self.connection.execute(sql, params))


class SimulatedDatabase(Database):
    def __init__(self, env: SimulationEnvironment, process: Process) -> None:
        self.backend = env.backend
        self._driver_error = sqlite3.Error
        self._env = env
        self._process = process

    def read(self, work: Any) -> Any:
        if self._process.is_dead:
            raise ProcessKilled
        try:
            return work(SqlSession(self.backend, self._env.backend.connection))
        except sqlite3.Error as error:
            raise StoreUnavailable(f"the simulated database failed: {error}") from error

    def _commit(self, session: SqlSession) -> None:
        env, process = self._env, self._process
        rows = env.log.read_new_rows()
        description = f"the commit of {', '.join(row[3] for row in rows)}"
        if rows:
            env.faults.on_boundary(process, f"before {description}", rows[0][1])
        result = env.faults.choose_commit_result(process)
        if process.is_dead or result in ("disk_full", "uncertain_rollback"):
            session.run_text("ROLLBACK")
        else:
            super()._commit(session)
            env.log.add_rows(process, rows)
            if rows:
                env.faults.on_boundary(process, f"after {description}", rows[0][1])
        if process.is_dead:
            raise ProcessKilled
        if result != "ok":
            env.add_trace(process.name, f"a commit reports failure: {result}")
            raise sqlite3.OperationalError("disk is full") if result == "disk_full" else CommitUncertain("I/O")

    def close(self) -> None:
        """The environment owns the connection."""
