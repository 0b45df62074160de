"""Finds the process that blocks all writers. It reads Linux's /proc, and finds nothing on other systems.

`fcntl` reports no pid for an OFD lock, and closing a descriptor of the -shm file would release this process's locks.
"""

import os
import re
import time
from contextlib import suppress
from pathlib import Path

from .locks import WRITE_LOCK_BYTE, WRITER_MUTEX_BYTE

STALL_SECONDS = 2.0
"""How long a running process may hold the write lock without writing before it is reported."""

_POLL_INTERVAL_SECONDS = 0.02
_LOCK_LIST_READ_COUNT = 3
"""A read of /proc/locks is not atomic, so it can skip a held lock while other processes release theirs."""
_PROC = Path("/proc")


def describe_write_lock_holder(database_path: Path) -> str | None:
    """Return a sentence that names the process that holds the write lock, or None if none is known to."""
    if (shm := _stat_if_locked(database_path)) is None:
        return None
    if (pid := _find_holder_pid(shm)) is None:
        return "a process of another container or user holds the write lock"
    if _is_stopped(pid):
        return f"process {pid} is stopped and holds the write lock: resume it with `kill -CONT {pid}`, or kill it"
    return f"process {pid} holds the write lock"


def describe_stalled_writer(database_path: Path) -> str | None:
    """As `describe_write_lock_holder`, but None if within `STALL_SECONDS` the lock is released or the WAL written."""
    wal_path, deadline = Path(f"{database_path}-wal"), time.monotonic() + STALL_SECONDS
    with suppress(OSError):
        modified_at = wal_path.stat().st_mtime_ns
        while _stat_if_locked(database_path) and wal_path.stat().st_mtime_ns == modified_at:
            if time.monotonic() > deadline:
                return describe_write_lock_holder(database_path)
            time.sleep(_POLL_INTERVAL_SECONDS)
    return None


def _stat_if_locked(database_path: Path) -> os.stat_result | None:
    """Return the status of the -shm file if its write lock is held."""
    with suppress(OSError):
        shm = Path(f"{database_path}-shm").stat()
        if any(_lists_write_lock(_PROC / "locks", shm) for _ in range(_LOCK_LIST_READ_COUNT)):
            return shm
    return None


def _lists_write_lock(path: Path, shm: os.stat_result) -> bool:
    """A line is `1: OFDLCK ADVISORY WRITE PID MAJOR:MINOR:INODE START END`. On overlayfs, `stat` has another device."""
    offsets = f"{WRITE_LOCK_BYTE.start}|{WRITER_MUTEX_BYTE.start}"
    return re.search(rf" WRITE +-?\d+ \w+:\w+:{shm.st_ino} ({offsets}) ", path.read_text()) is not None


def _find_holder_pid(shm: os.stat_result) -> int | None:
    for process in _PROC.glob("[0-9]*"):
        # A process can exit, or close a descriptor, during the scan.
        with suppress(OSError):
            for descriptor in (process / "fd").iterdir():
                with suppress(OSError):
                    if (
                        descriptor.readlink().name.endswith("-shm")
                        and os.path.samestat(descriptor.stat(), shm)
                        and _lists_write_lock(process / "fdinfo" / descriptor.name, shm)
                    ):
                        return int(process.name)
    return None


def _is_stopped(pid: int) -> bool:
    """State `T` follows SIGSTOP or Ctrl-Z, and state `t` a debugger's breakpoint."""
    with suppress(OSError):
        return re.search(rb"^State:\s+[Tt]", (_PROC / str(pid) / "status").read_bytes(), re.MULTILINE) is not None
    return False
