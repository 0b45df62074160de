"""Each worker holds an advisory lock on a connection of its own, which the server drops when the process ends.

Behind a pooler in transaction mode a worker has no session, and so no lock. It writes a marker row beside its own in
the workers table, so that every process, however connected, waits for its lease to expire.
"""

import threading
import time
from collections.abc import Iterable

from ..liveness import LivenessLock
from .connector import Connector
from .cursor import Connection, is_disconnected
from .write_lock import hash_lock_key

RECONNECT_GRACE_SECONDS = 1.0
"""A server restart releases every lock. For this long afterwards, a missing lock does not prove a crash."""
MARKER_PREFIX = "pooled:"
"""Starts the id of a marker row. Its `expires_at` is 0, so it never counts as a worker."""

_INSERT_MARKER = """INSERT INTO sendledger_workers (id, expires_at, duties) VALUES (%(marker)s, 0, '')
    ON CONFLICT DO NOTHING"""
# No lock reveals that a pooled worker has crashed, so its row is deleted a day after it expired.
_DELETE_STALE_ROWS = f"""DELETE FROM sendledger_workers AS stale WHERE CASE WHEN starts_with(id, '{MARKER_PREFIX}')
    THEN NOT EXISTS (SELECT FROM sendledger_workers WHERE '{MARKER_PREFIX}' || id = stale.id)
    ELSE expires_at < date_part('epoch', now() - interval '1 day') END"""
# Reads pg_locks, because two workers that tried to acquire the lock at once would each find it held.
_MAY_BE_ALIVE = """EXISTS (
    SELECT FROM pg_locks WHERE locktype = 'advisory' AND (classid::int8 << 32 | objid::int8) = %(key)s
) OR EXISTS (SELECT FROM sendledger_workers WHERE id = %(marker)s)"""


class SessionLocks(LivenessLock):
    def __init__(self, connector: Connector) -> None:
        super().__init__()
        self._connector = connector
        self._connection: Connection | None = None
        self._locked_workers: set[str] = set()
        self._trusted_from = 0.0
        self._lock = threading.Lock()

    def list_descriptors(self) -> Iterable[int]:
        return [] if self._connection is None or self._connection.closed else [self._connection.fileno()]

    def acquire(self, worker_id: str) -> None:
        with self._lock:
            if not self._ensure_session():
                self._write_marker(worker_id)
            elif worker_id not in self._locked_workers:
                self._query_scalar("pg_advisory_lock_shared(%(key)s)", worker_id)
                self._locked_workers.add(worker_id)

    def release(self, worker_id: str) -> None:
        with self._lock:
            if worker_id in self._locked_workers and self._connection is not None:
                self._locked_workers.clear()
                self._connection.close()

    def is_dead(self, worker_id: str) -> bool:
        if worker_id.startswith(MARKER_PREFIX):
            return False
        with self._lock:
            is_conclusive = self._ensure_session() and time.monotonic() >= self._trusted_from
            return is_conclusive and not self._query_scalar(_MAY_BE_ALIVE, worker_id)

    def _write_marker(self, worker_id: str) -> None:
        """Joins the transaction that writes the worker's row, so that the row is never visible without its marker."""
        cursor = getattr(self._connector.write_cursors, "current", None)
        if cursor is not None and cursor.in_transaction:
            cursor.run(_DELETE_STALE_ROWS, {})
            cursor.run(_INSERT_MARKER, {"marker": MARKER_PREFIX + worker_id})

    def _ensure_session(self) -> bool:
        """False in transaction mode, where a second connection inside a transaction could deadlock a full pool."""
        if self._connector.pool_mode != "transaction" and (
            self._connection is None or is_disconnected(self._connection)
        ):
            self._reconnect()
        return self._connector.pool_mode != "transaction"

    def _reconnect(self) -> None:
        if (previous := self._connection) is not None:
            previous.close()
        self._connection = self._connector.connect(recheck_pool_mode=previous is not None)
        self._locked_workers.clear()
        uptime = self._query_scalar("date_part('epoch', now() - pg_postmaster_start_time())")
        if previous is not None or uptime < RECONNECT_GRACE_SECONDS:
            self._trusted_from = time.monotonic() + RECONNECT_GRACE_SECONDS

    def _query_scalar(self, expression: str, worker_id: str = "") -> float:
        assert self._connection is not None
        params = {"key": hash_lock_key(worker_id), "marker": MARKER_PREFIX + worker_id}
        [(value,)] = self._connector.create_cursor(self._connection).run(f"SELECT {expression}", params)
        return float(value or 0)
