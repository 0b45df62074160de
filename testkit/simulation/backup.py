"""Backs up the simulated database with the engine's own code, and later restores it in place."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager

from ...projections import READ_MODELS
from ...store.event_store import EventStore
from ...store.maintenance.database_copy import back_up
from .database import SimulatedDatabase
from .environment import SimulatedRuntime, SimulationEnvironment


@contextmanager
def restore_backup_on_exit(env: SimulationEnvironment) -> Iterator[None]:
    """Take a backup. On exit, kill every process and restore it. Requests in flight still reach the platform."""
    path = env.backend.path.with_name("backup.db")
    store = EventStore(SimulatedDatabase(env, env.external), READ_MODELS, SimulatedRuntime(env, env.external))
    position = back_up(store, path)
    env.add_trace("simulator", f"takes a backup at position {position}")
    yield
    for process in env.processes:
        if process is not env.external and not process.is_dead:
            env.kill(process, "for the restore")
    with closing(sqlite3.connect(path)) as source:
        source.backup(env.backend.connection)
    env.log.roll_back(position)
    env.add_trace("simulator", "restores the backup")
