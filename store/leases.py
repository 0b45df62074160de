"""The worker and lease tables. They are not events, because they describe no message.

A worker renews one row for all its leases. A lease can be claimed once its owner's row has expired or its liveness lock
is released. Each change of owner raises the epoch, which rejects the previous owner's appends.

A new epoch exceeds that of every other lease, so the leases that changed since a read are those with a later epoch.
"""

import threading
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

from sqlalchemy import ClauseElement, Text, bindparam, delete, func, select, update

from .backends.liveness import LivenessDetector
from .changeset import Lease
from .projection import Rows
from .schema import leases, workers
from .sql import CompiledStatement, SqlSession
lazy from .backends.base import Backend

_WORKER = bindparam("worker_id", "", Text)
_WORKERS = CompiledStatement(select(workers))
_DELETE_WORKER = CompiledStatement(delete(workers).where(workers.c.id == _WORKER))
_LEASES = CompiledStatement(select(leases))
_NAMED_LEASES = CompiledStatement(lambda backend: select(leases).where(backend.in_values(leases.c.name)))
_states = select(leases.c.name, leases.c.handover).where(leases.c.handover != "")
_STATES = CompiledStatement(lambda backend: _states.where(backend.in_values(leases.c.name)))
_last_epoch = select(func.coalesce(func.max(leases.alias("latest").c.epoch), 0))
_LAST_EPOCH = CompiledStatement(_last_epoch)
_CHANGED = CompiledStatement(select(leases.c.name).where(leases.c.epoch > bindparam("after", 0)))
_set_epoch = update(leases).values(epoch=bindparam("new_epoch", 0))
_INVALIDATE_ALL = CompiledStatement(_set_epoch)
_INVALIDATE = CompiledStatement(_set_epoch.where(leases.c.name == bindparam("lease", "", Text)))
_CLAIM = CompiledStatement(lambda backend: _set_epoch.where(backend.in_values(leases.c.name)).values(worker=_WORKER))
_release_all = _set_epoch.where(leases.c.worker == _WORKER).values(worker=None)
_RELEASE = CompiledStatement(lambda backend: _release_all.where(backend.in_values(leases.c.name)))


def _build_save_states(backend: Backend) -> ClauseElement:
    states = backend.values_table([leases.c.name, leases.c.handover]).c
    return (
        update(leases).where(leases.c.name == states.name, leases.c.worker == _WORKER).values(handover=states.handover)
    )


_SAVE_STATES = CompiledStatement(_build_save_states)


class LeaseRecord(NamedTuple):
    worker: str | None
    epoch: int
    state: str | None
    """JSON state that the previous owner saved for the next one."""


UNOWNED = LeaseRecord(None, 0, None)


def read_leases(session: SqlSession, names: Iterable[str] | None = None) -> dict[str, LeaseRecord]:
    """Return those of the leases `names` that have ever been claimed, or all."""
    rows = session.run(_LEASES) if names is None else session.run_batch(_NAMED_LEASES, _to_rows(names))
    return {name: LeaseRecord(worker, epoch, state) for name, worker, epoch, state in rows}


def read_lease_states(session: SqlSession, names: Iterable[str]) -> dict[str, str]:
    return {row[0]: row[1] for row in session.run_batch(_STATES, _to_rows(names))}


def get_last_epoch(session: SqlSession) -> int:
    return int(session.run(_LAST_EPOCH)[0][0])


def list_changed_leases(session: SqlSession, after_epoch: int) -> list[str]:
    return [name for (name,) in session.run(_CHANGED, after=after_epoch)]


def invalidate_leases(session: SqlSession) -> None:
    """Raise every epoch, so that each owner drops its in-memory state and claims its leases again."""
    session.run(_INVALIDATE_ALL, new_epoch=get_last_epoch(session) + 1)


def invalidate_lease(session: SqlSession, name: str) -> None:
    """Reject the owner's writes until it has dropped its in-memory state and claimed the lease again."""
    session.run(_INVALIDATE, lease=name, new_epoch=get_last_epoch(session) + 1)


def _to_rows(names: Iterable[str]) -> list[tuple[str]]:
    return [(name,) for name in sorted(names)]


class Worker(NamedTuple):
    services: frozenset[str]
    """The names of the services that it offers to run."""
    hooks: frozenset[str]


@lru_cache(maxsize=32)
def _decode_worker(services: str, hooks: str | None) -> Worker:
    """Cached, because every cycle reads the same rows, and a row may name thousands of services."""
    return Worker(frozenset(services.splitlines()), frozenset((hooks or "").split()))


class WorkerRegistry:
    """One worker's operations on the worker and lease tables."""

    def __init__(self, worker: str, detector: LivenessDetector) -> None:
        self.worker = worker
        self._detector = detector
        self._is_lock_released = False
        self._lock = threading.Lock()

    def list_live_workers(self, session: SqlSession, now: float) -> dict[str, Worker]:
        """Return the workers whose rows have not expired, by id, excluding those that are known to have exited."""
        return {
            worker: _decode_worker(services, hooks)
            for worker, expires_at, services, hooks in session.run(_WORKERS)
            if expires_at > now and (worker == self.worker or not self._detector.is_dead(worker))
        }

    def list_live_worker_ids(self, session: SqlSession, now: float) -> set[str]:
        return {*self.list_live_workers(session, now), self.worker}

    def acquire_liveness_lock(self) -> None:
        """Acquire this worker's liveness lock. Reacquire it if the connection that held it was closed."""
        with self._lock:
            if not self._is_lock_released:
                self._detector.acquire(self.worker)

    def renew(self, session: SqlSession, until: float, services: Iterable[str] = (), hooks: Iterable[str] = ()) -> None:
        self.acquire_liveness_lock()
        session.run(_DELETE_WORKER, worker_id=self.worker)
        Rows(session, workers).insert([(self.worker, until, "\n".join(sorted(services)), " ".join(sorted(hooks)))])

    def remove_dead_workers(self, session: SqlSession) -> None:
        for worker, *_ in session.run(_WORKERS):
            if worker != self.worker and self._detector.is_dead(worker):
                session.run(_DELETE_WORKER, worker_id=worker)
                self._detector.release(worker)

    def claim(self, session: SqlSession, names: Sequence[str], now: float) -> list[Lease]:
        """Claim and return those of the leases `names` that no other live worker owns."""
        records, epoch = read_leases(session, names), get_last_epoch(session) + 1
        other_workers = self.list_live_worker_ids(session, now) - {self.worker}
        available = [name for name in names if records.get(name, UNOWNED).worker not in other_workers]
        Rows(session, leases).insert([(name, self.worker, epoch, None) for name in available if name not in records])
        existing = _to_rows(name for name in available if name in records)
        session.run_batch(_CLAIM, existing, worker_id=self.worker, new_epoch=epoch)
        return [Lease(name, epoch) for name in available]

    def save_lease_states(self, session: SqlSession, states: Mapping[str, str]) -> None:
        """Store `states`, by lease name, with those of the leases that this worker owns."""
        session.run_batch(_SAVE_STATES, list(states.items()), worker_id=self.worker)

    def release(self, session: SqlSession, names: Sequence[str]) -> None:
        session.run_batch(_RELEASE, _to_rows(names), worker_id=self.worker, new_epoch=get_last_epoch(session) + 1)

    def deregister(self, session: SqlSession) -> None:
        session.run(_DELETE_WORKER, worker_id=self.worker)

    def release_liveness_lock(self) -> None:
        with self._lock:
            self._is_lock_released = True
            self._detector.release(self.worker)
