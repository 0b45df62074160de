"""Detects a dead worker immediately, by a lock that is released when it exits. A hung worker's lease must expire."""

import fcntl
import os
from abc import ABC, abstractmethod
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Protocol
from weakref import WeakSet


class LivenessDetector(Protocol):
    def acquire(self, worker_id: str) -> None: ...

    def release(self, worker_id: str) -> None: ...

    def is_dead(self, worker_id: str) -> bool: ...


class LivenessLock(ABC):
    """Descriptors that must close with this process. In a forked child they would keep a dead worker looking alive."""

    def __init__(self) -> None:
        _LOCKS.add(self)

    @abstractmethod
    def list_descriptors(self) -> Iterable[int]: ...


_LOCKS: WeakSet[LivenessLock] = WeakSet()


def _detach_locks_after_fork() -> None:
    for descriptor in [descriptor for lock in _LOCKS for descriptor in lock.list_descriptors()]:
        # Replaced rather than closed, since the child's copy of its owner may yet close it.
        with Path(os.devnull).open("rb") as null_file:
            os.dup2(null_file.fileno(), descriptor, inheritable=False)
    _LOCKS.clear()


os.register_at_fork(after_in_child=_detach_locks_after_fork)


class LockFiles(LivenessLock):
    """Each worker holds a lock on a file of its own, which the kernel drops when the process ends."""

    def __init__(self, directory: Path) -> None:
        super().__init__()
        self._directory = directory
        self._descriptors: dict[str, int] = {}

    def list_descriptors(self) -> Iterable[int]:
        return self._descriptors.values()

    def acquire(self, worker_id: str) -> None:
        if worker_id not in self._descriptors:
            self._directory.mkdir(mode=0o700, exist_ok=True)
            with suppress(PermissionError):
                self._directory.chmod(0o700)
            descriptor = os.open(self._directory / worker_id, os.O_CREAT | os.O_RDWR, 0o600)
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            self._descriptors[worker_id] = descriptor

    def release(self, worker_id: str) -> None:
        (self._directory / worker_id).unlink(missing_ok=True)
        if (descriptor := self._descriptors.pop(worker_id, None)) is not None:
            os.close(descriptor)

    def is_dead(self, worker_id: str) -> bool:
        try:
            with (self._directory / worker_id).open("rb") as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError:
            # Locked; or missing, which does not prove that the worker has exited.
            return False
        return True
