"""A journal's file: fixed-size slots with checksums, written without fsync and locked for the life of its writer.

The kernel's page cache keeps every write after the process is killed. After a machine crash, and in a copy, the file
can have any earlier contents. Its first slot therefore identifies the boot and the original files.

Slots are written with `pwrite`, because a store to a memory map raises SIGBUS on a full or read-only file system.
"""

import fcntl
import os
import struct
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from ..backends.liveness import LivenessLock

SUFFIX = ".calls"
SLOT_BYTES = 8192
MAX_SLOTS = 2048

_SLOT_HEADER = struct.Struct("<II")
"""The payload's CRC-32 and length."""
_EMPTY_SLOT = bytes(SLOT_BYTES)
MAX_PAYLOAD_BYTES = SLOT_BYTES - _SLOT_HEADER.size


class JournalFile(LivenessLock):
    """The writer's side. Only the constructor raises `OSError`."""

    def __init__(self, path: Path, boot_id: str) -> None:
        super().__init__()
        self.path = path
        self.is_deleted = False
        self._used_bytes = [0]
        """For each slot, the length of the prefix that may be non-zero."""
        self._free_slots: list[int] = []
        self._descriptor = os.open(path, os.O_CREAT | os.O_EXCL | os.O_RDWR, 0o600)
        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            _get_marker_path(path).touch(0o600, exist_ok=False)
            # Raises if another process found the file unlocked and deleted it.
            path.stat()
            if not self.write_slot(0, _compute_identity(path, self._descriptor, boot_id)):
                raise OSError(f"cannot write to {path}")
        except OSError:
            self.delete()
            raise

    def list_descriptors(self) -> Iterable[int]:
        return [self._descriptor] if self._descriptor >= 0 else []

    @property
    def has_allocated_slots(self) -> bool:
        return len(self._free_slots) < len(self._used_bytes) - 1

    def allocate_slot(self) -> int | None:
        """Return the index of an empty slot, or None if all `MAX_SLOTS` are in use."""
        if self._free_slots:
            return self._free_slots.pop()
        if len(self._used_bytes) == MAX_SLOTS:
            return None
        self._used_bytes.append(0)
        return len(self._used_bytes) - 1

    def free_slot(self, index: int) -> None:
        """Make a cleared slot available again."""
        self._free_slots.append(index)

    def write_slot(self, index: int, payload: bytes) -> bool:
        """Return whether `payload`, of at most `MAX_PAYLOAD_BYTES`, was written completely."""
        data = _SLOT_HEADER.pack(zlib.crc32(payload), len(payload)) + payload
        self._used_bytes[index] = max(self._used_bytes[index], len(data))
        return self._write(index, data)

    def clear_slot(self, index: int) -> bool:
        """Zero the slot, or else delete the file. Return False if a reader can still find the slot's contents."""
        if (size := self._used_bytes[index]) and not self._write(index, _EMPTY_SLOT[:size]):
            if self._descriptor >= 0:
                self.delete()
            return self.is_deleted
        self._used_bytes[index] = 0
        return True

    def delete(self) -> None:
        """Delete and close the file. If it cannot be deleted, it stays open and locked."""
        with suppress(OSError):
            _delete_files(self.path)
            self.is_deleted = True
            self.close()

    def close(self) -> None:
        descriptor, self._descriptor = self._descriptor, -1
        if descriptor >= 0:
            with suppress(OSError):
                os.close(descriptor)

    def _write(self, index: int, data: bytes) -> bool:
        try:
            return os.pwrite(self._descriptor, data, index * SLOT_BYTES) == len(data)
        except OSError:
            return False


class JournalSnapshot(NamedTuple):
    payloads: dict[int, bytes]
    """By slot index. Excludes empty and torn slots."""
    is_closed: bool
    """No process has the file open for calls."""
    is_original: bool
    """The file was written during this boot and is not a copy, so it has its writer's last write."""


def read_snapshot(path: Path, boot_id: str) -> JournalSnapshot:
    with path.open("rb") as file:
        # Checked first, because the writer can clear a slot and exit after the read.
        is_closed = _try_shared_lock(file.fileno())
        data = file.read(MAX_SLOTS * SLOT_BYTES)
        payloads = {}
        for offset in range(0, len(data) - _SLOT_HEADER.size, SLOT_BYTES):
            checksum, length = _SLOT_HEADER.unpack_from(data, offset)
            start = offset + _SLOT_HEADER.size
            if 0 < length <= MAX_PAYLOAD_BYTES and zlib.crc32(payload := data[start : start + length]) == checksum:
                payloads[offset // SLOT_BYTES] = payload
        identity = payloads.pop(0, None)
        try:
            return JournalSnapshot(payloads, is_closed, identity == _compute_identity(path, file.fileno(), boot_id))
        except FileNotFoundError:
            return JournalSnapshot(payloads, is_closed, is_original=False)


@contextmanager
def lock_if_closed(path: Path) -> Iterator[bool]:
    """Yield whether the journal is closed. The lock excludes a writer that has just created the file."""
    with path.open("rb") as file:
        yield _try_shared_lock(file.fileno())


def retain_slots(path: Path, indexes: set[int]) -> None:
    """Zero every other slot of a closed journal, including torn ones. Delete the journal if `indexes` is empty."""
    if not indexes:
        _delete_files(path)
        return
    with path.open("r+b") as file:
        data = file.read(MAX_SLOTS * SLOT_BYTES)
        for offset in range(SLOT_BYTES, len(data), SLOT_BYTES):
            slot = data[offset : offset + SLOT_BYTES]
            if offset // SLOT_BYTES not in indexes and not _EMPTY_SLOT.startswith(slot):
                os.pwrite(file.fileno(), _EMPTY_SLOT[: len(slot)], offset)


def _try_shared_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _get_marker_path(path: Path) -> Path:
    return path.with_suffix(".marker")


def _compute_identity(path: Path, descriptor: int, boot_id: str) -> bytes:
    """Inode numbers are reused, but no copy can preserve the ctime of the marker file, which is never modified."""
    journal, marker = os.fstat(descriptor), _get_marker_path(path).stat()
    return f"1 {boot_id} {journal.st_dev} {journal.st_ino} {marker.st_ino} {marker.st_ctime_ns}".encode()


def _delete_files(path: Path) -> None:
    _get_marker_path(path).unlink(missing_ok=True)
    path.unlink(missing_ok=True)
