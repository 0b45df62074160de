"""Stores a device's keys on disk, with exclusive access across tasks and processes."""

import asyncio
import sqlite3
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing
from hashlib import sha256
from pathlib import Path

from nio.crypto import Olm
from nio.store import SqliteStore

from ..call import refused
from .api import Identity

_LOCK_POLL_SECONDS = 0.02


class KeyStore:
    """One process can send while another syncs. If both advanced a ratchet in memory, it would fork."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._task_lock = asyncio.Lock()
        self._olm: Olm | None = None
        self._version: int | None = None

    @asynccontextmanager
    async def acquire(self, identity: Identity) -> AsyncIterator[Olm]:
        if identity.device_id is None:
            raise refused("permission", "encryption needs a token from a login, which has a device")
        directory = self._directory / sha256(f"{identity.user_id} {identity.device_id}".encode()).hexdigest()[:16]
        async with self._task_lock:
            try:
                directory.mkdir(0o700, parents=True, exist_ok=True)
            except OSError as error:
                raise refused("permission", f"cannot use encryption_store: {error}") from None
            # SQLite's file lock is portable, and is released when its process exits.
            with closing(sqlite3.connect(directory / "lock", timeout=0)) as lock:
                while not _try_lock(lock):
                    await asyncio.sleep(_LOCK_POLL_SECONDS)
                yield self._load_olm(identity, directory)

    def close(self) -> None:
        if self._olm is not None:
            self._olm.store.database.close()
        self._olm, self._version, self._task_lock = None, None, asyncio.Lock()

    def _load_olm(self, identity: Identity, directory: Path) -> Olm:
        if self._olm is None:
            store = SqliteStore(identity.user_id, identity.device_id, str(directory), database_name="keys.db")
            self._olm = Olm(identity.user_id, identity.device_id, store)
        # `data_version` changes only when another connection writes.
        (version,) = self._olm.store.database.execute_sql("PRAGMA data_version").fetchone()
        if self._version not in (None, version):
            self._olm.account = self._olm.store.load_account()
            self._olm.load()
        self._version = version
        return self._olm


def _try_lock(lock: sqlite3.Connection) -> bool:
    try:
        lock.execute("BEGIN EXCLUSIVE")
    except sqlite3.OperationalError as error:
        if error.sqlite_errorcode != sqlite3.SQLITE_BUSY:
            raise
        return False
    return True
