"""A connection that keeps its write-ahead log (WAL) from being deleted, and detects it if that happens anyway."""

import fcntl
import os
import sqlite3
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from .locks import (
    DMS_BYTE,
    SHARED_RANGE,
    WAITER_BYTE,
    WRITE_LOCK_BYTE,
    WRITER_MUTEX_BYTE,
    WRITER_RANGE,
    ByteRange,
    LockDescriptor,
    close_idle_descriptors,
    open_descriptor,
)

_POLL_INTERVAL_SECONDS = 0.001
_POLLS_BEFORE_PRIORITY = 10
"""Each change of writer leaves the lock idle and invalidates a page cache, so it should not follow every commit."""
_WAL_INDEX_HEADER_BYTES = 48
"""At the start of the -shm file. Every commit and every WAL reset changes them."""


class FilesReplaced(sqlite3.OperationalError):
    """A file that the connection has open is no longer at its path."""


class GuardedConnection(sqlite3.Connection):
    """Behaves as a plain connection until `verify_files` finds the database in WAL mode."""

    def __init__(self, path: str, *, timeout: float = 0, **options: Any) -> None:
        self._path, self._wal_path, self._shm_path = path, f"{path}-wal", f"{path}-shm"
        self._timeout = timeout
        self._open_files: dict[str, os.stat_result | None] = {}
        self._shared_locks: dict[ByteRange, LockDescriptor] = {}
        super().__init__(path, timeout=timeout, isolation_level=None, check_same_thread=False, **options)
        self._database_status = _stat_file(path)

    def verify_files(self) -> None:
        """Raises `FilesReplaced` if a commit would be lost. Also makes the side files private."""
        if not self._open_files and self._is_in_wal_mode():
            self._guard_files()
        if replaced_paths := self._inspect_files():
            self._abandon_files(replaced_paths)
            raise FilesReplaced(
                f"deleted or replaced while in use: {', '.join(replaced_paths)}. Restart this process, "
                "and stop every process that uses the database before you move or delete its files"
            )

    def begin_write(self) -> None:
        """Starts a write transaction. It yields to connections that have waited, so that none starves."""
        if (shm := self._shared_locks.get(DMS_BYTE)) is None:
            self.execute("BEGIN IMMEDIATE")
            return
        # Only the first attempt yields to waiters, so a stopped one delays a write by one poll interval.
        blocking_range = WRITER_RANGE
        try:
            for poll_count, _ in enumerate(self._poll_until_timeout()):
                # SQLite itself would not wait for a second SQLite library in this process.
                if not shm.is_locked_elsewhere(blocking_range) and self._try_begin_write(shm):
                    return
                if poll_count >= _POLLS_BEFORE_PRIORITY:
                    shm.try_lock(fcntl.F_RDLCK, WAITER_BYTE)
                blocking_range = WRITE_LOCK_BYTE
        except BaseException:
            self.end_write()
            raise

    def _try_begin_write(self, shm: LockDescriptor) -> bool:
        """Begins the transaction, and exchanges SQLite's write lock for an OFD lock on the same byte."""
        # The loser of a race would enter SQLite's busy handler, which polls too rarely to compete with this class.
        if not shm.try_lock(fcntl.F_WRLCK, WRITER_MUTEX_BYTE):
            return False
        header = os.pread(shm.number, _WAL_INDEX_HEADER_BYTES, 0)
        self.execute("BEGIN IMMEDIATE")
        shm.set_posix_lock(fcntl.F_UNLCK, WRITE_LOCK_BYTE)
        if shm.try_lock(fcntl.F_WRLCK, WRITE_LOCK_BYTE) and header == os.pread(shm.number, len(header), 0):
            return True
        # Another writer intervened. An empty COMMIT only unlocks, whereas ROLLBACK would
        # modify the WAL index and mark the outdated page cache as current (`sqlite3WalUndo`).
        self.execute("COMMIT")
        shm.unlock(WRITER_RANGE)
        return False

    def end_write(self) -> None:
        """Releases the write lock, after rolling back a transaction whose commit failed."""
        with suppress(sqlite3.Error):
            if self.in_transaction:
                self.rollback()
        if shm := self._shared_locks.get(DMS_BYTE):
            shm.unlock(WRITER_RANGE)

    def close(self) -> None:
        if replaced_paths := self._inspect_files():
            self._abandon_files(replaced_paths)
        self._open_files = {}
        # Released first, so that the last connection can checkpoint and delete the WAL.
        while self._shared_locks:
            byte_range, descriptor = self._shared_locks.popitem()
            # The process may have lost SQLite's lock, on which the host's connections also depend.
            with suppress(OSError):
                descriptor.set_posix_lock(fcntl.F_RDLCK, byte_range)
            descriptor.release()
        super().close()
        close_idle_descriptors()

    def __del__(self) -> None:
        # A connection that was in use when its pool was disposed is never closed explicitly.
        if self._shared_locks:
            self.close()

    def _is_in_wal_mode(self) -> bool:
        # The first statement reads the database header, which opens the WAL.
        self.execute("PRAGMA schema_version").fetchall()
        return self.execute("PRAGMA journal_mode").fetchall() == [("wal",)]

    def _guard_files(self) -> None:
        self._open_files = {self._path: self._database_status}
        self._open_files |= {path: _stat_file(path) for path in (self._wal_path, self._shm_path)}
        for path, byte_range in ((self._path, SHARED_RANGE), (self._shm_path, DMS_BYTE)):
            if self._open_files[path] and (descriptor := open_descriptor(Path(path))):
                self._shared_locks[byte_range] = descriptor
                for _ in self._poll_until_timeout():
                    if descriptor.try_lock(fcntl.F_RDLCK, byte_range):
                        break

    def _inspect_files(self) -> list[str]:
        """Returns the paths that no longer refer to the open files, and restricts the mode of the side files."""
        replaced_paths = []
        for path, expected in self._open_files.items():
            actual = _stat_file(path)
            if not (actual and expected and actual.st_ino == expected.st_ino and actual.st_dev == expected.st_dev):
                replaced_paths.append(path)
            elif actual.st_mode & 0o077 and path != self._path:
                # Every connection that opens an empty side file gives it the database file's mode again.
                with suppress(OSError):
                    Path(path).chmod(0o600)
        return replaced_paths

    def _abandon_files(self, replaced_paths: list[str]) -> None:
        """Copies the WAL's commits to the open database file, unless another connection may have diverged from them."""
        # Closing would otherwise checkpoint unconditionally, and delete whichever WAL is now at the path.
        self.setconfig(sqlite3.SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, True)
        if self._wal_path in replaced_paths:
            new_wal = _stat_file(self._wal_path)
            # Without the lock, a newer WAL could have been checkpointed and deleted already.
            is_safe = SHARED_RANGE in self._shared_locks and not (new_wal and new_wal.st_size)
        else:
            is_safe = self._shm_path not in replaced_paths
        if is_safe:
            with suppress(sqlite3.Error):
                self.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()

    def _poll_until_timeout(self) -> Iterator[None]:
        deadline = time.monotonic() + self._timeout
        yield
        while time.monotonic() < deadline:
            time.sleep(_POLL_INTERVAL_SECONDS)
            yield
        raise sqlite3.OperationalError("database is locked")


def _stat_file(path: str) -> os.stat_result | None:
    try:
        return os.stat(path)  # noqa: PTH116
    except OSError:
        return None
