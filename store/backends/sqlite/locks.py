"""Open file description (OFD) locks on the bytes that SQLite locks.

SQLite uses POSIX locks, which belong to the process: closing any descriptor of a file releases all of them, and two
SQLite libraries in one process do not exclude each other. An OFD lock belongs to one descriptor, and conflicts with
every POSIX lock, including this process's.
"""

import errno
import fcntl
import os
import struct
import sys
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

from ..liveness import LivenessLock


class ByteRange(NamedTuple):
    start: int
    length: int


# The offsets are part of SQLite's file format: https://sqlite.org/walformat.html
SHARED_RANGE = ByteRange(0x40000002, 510)
"""In the database file. A closing connection deletes the WAL if it can lock this range exclusively."""
WRITE_LOCK_BYTE = ByteRange(120, 1)
"""In the -shm file. Locked exclusively for the duration of a write transaction."""
DMS_BYTE = ByteRange(128, 1)
"""In the -shm file. An opening connection truncates that file if this byte is unlocked."""

# SQLite locks no byte of the -shm file below its write lock, so the ledger's connections use two among themselves.
WRITER_MUTEX_BYTE = ByteRange(118, 1)
"""Locked exclusively from before a write transaction begins until it ends."""
WAITER_BYTE = ByteRange(119, 1)
"""Locked in shared mode by each connection that has waited long enough for priority."""
WRITER_RANGE = ByteRange(118, 3)
"""`WRITER_MUTEX_BYTE`, `WAITER_BYTE` and `WRITE_LOCK_BYTE`."""
_WHOLE_FILE = ByteRange(0, 0)

_FLOCK = struct.Struct("hhqqi0q")
"""Linux's `struct flock`: type, whence, start, length and pid."""


class LockDescriptor(LivenessLock):
    """A descriptor for OFD locks. Get one from `open_descriptor`, and return it with `release`."""

    def __init__(self, number: int) -> None:
        super().__init__()
        self.number = number

    def list_descriptors(self) -> Iterable[int]:
        return [self.number] if self.number >= 0 else []

    def try_lock(self, lock_type: int, byte_range: ByteRange) -> bool:
        try:
            _run_lock_command(self.number, fcntl.F_OFD_SETLK, lock_type, byte_range)
        except BlockingIOError:
            return False
        return True

    def unlock(self, byte_range: ByteRange) -> None:
        _run_lock_command(self.number, fcntl.F_OFD_SETLK, fcntl.F_UNLCK, byte_range)

    def is_locked_elsewhere(self, byte_range: ByteRange) -> bool:
        conflict = _run_lock_command(self.number, fcntl.F_OFD_GETLK, fcntl.F_WRLCK, byte_range)
        return bool(_FLOCK.unpack(conflict)[0] != fcntl.F_UNLCK)

    def set_posix_lock(self, lock_type: int, byte_range: ByteRange) -> None:
        """Changes the lock that SQLite holds for this process."""
        _run_lock_command(self.number, fcntl.F_SETLK, lock_type, byte_range)

    def release(self) -> None:
        """Unlocks the file. Closing is left to `close_idle_descriptors`."""
        self.unlock(_WHOLE_FILE)
        _IDLE_DESCRIPTORS.append(self)


_IDLE_DESCRIPTORS: list[LockDescriptor] = []


def open_descriptor(path: Path) -> LockDescriptor | None:
    """None without OFD locks, and for a read-only file, to which nothing can be committed."""
    if not supports_ofd_locks():
        return None
    status = path.stat()
    for descriptor in _pop_idle_descriptors():
        if os.path.samestat(status, os.fstat(descriptor.number)):
            return descriptor
        _IDLE_DESCRIPTORS.append(descriptor)
    try:
        return LockDescriptor(os.open(path, os.O_RDWR))
    except OSError as error:
        if error.errno in (errno.EACCES, errno.EROFS):
            return None
        raise


def close_idle_descriptors() -> None:
    """Closes only descriptors of unlocked files, since closing releases the POSIX locks of the host's connections."""
    for descriptor in _pop_idle_descriptors():
        # In a forked child the descriptor refers to /dev/null, and cannot be locked.
        with suppress(OSError):
            if not descriptor.try_lock(fcntl.F_WRLCK, _WHOLE_FILE):
                _IDLE_DESCRIPTORS.append(descriptor)
                continue
        number, descriptor.number = descriptor.number, -1
        os.close(number)


@cache
def supports_ofd_locks() -> bool:
    if sys.platform != "linux":
        return False
    number = os.open(os.devnull, os.O_RDONLY)
    try:
        _run_lock_command(number, fcntl.F_OFD_GETLK, fcntl.F_RDLCK, _WHOLE_FILE)
    except OSError:
        # Sandboxes that emulate Linux may not implement the command.
        return False
    finally:
        os.close(number)
    return True


def _pop_idle_descriptors() -> Iterable[LockDescriptor]:
    """Uses no mutex, because a finalizer can call it at any time. `pop` gives each descriptor to one thread."""
    with suppress(IndexError):
        for _ in range(len(_IDLE_DESCRIPTORS)):
            yield _IDLE_DESCRIPTORS.pop(0)


def _run_lock_command(number: int, command: int, lock_type: int, byte_range: ByteRange) -> bytes:
    return fcntl.fcntl(number, command, _pack_flock(lock_type, byte_range))


@cache
def _pack_flock(lock_type: int, byte_range: ByteRange) -> bytes:
    return _FLOCK.pack(lock_type, os.SEEK_SET, *byte_range, 0)
