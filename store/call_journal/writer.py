"""Records the progress of one worker's calls. A call that cannot be recorded is made anyway, without a record."""

import logging
from math import inf
from typing import Any, Self

import msgspec

from ...domain.failure import Failure
from ...domain.receipt import ReceiptPart
from ..backends.base import Backend
from .files import MAX_PAYLOAD_BYTES, SUFFIX, JournalFile
from .records import CallKey, CallRecord, JournaledCall, create_call_key, encode_record

REOPEN_SECONDS = 5.0

_log = logging.getLogger("sendledger")


class CallJournal:
    """Not thread-safe. The file is created by the first call."""

    def __init__(self, backend: Backend, worker_id: str) -> None:
        self.is_stopping = False
        """Set by a shutdown. The record of a call that it interrupts is kept for the next owner."""
        self._backend = backend
        self._worker_id = worker_id
        self._file: JournalFile | None = None
        self._next_open_time = -inf

    def create_entry(self, message_id: str, call: JournaledCall) -> JournalEntry | None:
        """Record that `call` is not written. This must precede the commit of `call`."""
        file = self._file
        if (file is None or file.is_deleted) and (file := self._open_file(call)) is None:
            return None
        if (index := file.allocate_slot()) is None:
            return None
        entry = JournalEntry(self, file, index, create_call_key(message_id, call))
        entry.mark_not_written()
        return entry

    def close(self) -> None:
        self._next_open_time = inf
        if (file := self._file) is not None:
            if not file.has_allocated_slots:
                file.delete()
            file.close()
            self._file = None

    def _open_file(self, call: JournaledCall) -> JournalFile | None:
        if call.monotonic_time < self._next_open_time:
            return None
        self._next_open_time = call.monotonic_time + REOPEN_SECONDS
        try:
            directory, prefix = self._backend.get_journal_location()
            directory.mkdir(mode=0o700, exist_ok=True)
            self._file = JournalFile(directory / f"{prefix}{self._worker_id}{SUFFIX}", call.boot_id)
        except OSError as error:
            _log.warning("no call journal, so a crash makes every call in flight an unknown outcome: %s", error)
            self._file = None
        return self._file


class JournalEntry:
    """One call's slot. Leaving the `with` block frees it."""

    __slots__ = ("_file", "_index", "_is_finished", "_is_marked_not_written", "_journal", "_key", "_payload")

    def __init__(self, journal: CallJournal, file: JournalFile, index: int, key: CallKey) -> None:
        self._journal = journal
        self._file = file
        self._index = index
        self._key = key
        self._payload = encode_record(CallRecord(key))
        self._is_finished = False
        """The slot has a result or is freed, so a task that outlives the adapter's call must not change it."""
        self._is_marked_not_written = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: Any) -> None:
        if error_type is None or not self._journal.is_stopping:
            self._is_finished = True
            if self._clear():
                self._file.free_slot(self._index)

    def mark_not_written(self) -> None:
        if not (self._is_finished or self._is_marked_not_written):
            self._is_marked_not_written = self._file.write_slot(self._index, self._payload)

    def try_mark_written(self) -> bool:
        """Return False if the journal may still say "not written". The request must then not be written."""
        return not self._is_marked_not_written or self._clear()

    def record_result(self, result: Any) -> None:
        """Store a `Failure`, or one or more `ReceiptPart`s. A result that is too large or invalid is not stored."""
        self._is_finished = True
        result = (result,) if isinstance(result, ReceiptPart) else result
        try:
            payload = encode_record(CallRecord(self._key, result if isinstance(result, Failure) else tuple(result)))
        except msgspec.MsgspecError, TypeError, ValueError, RecursionError:
            payload = b""
        if 0 < len(payload) <= MAX_PAYLOAD_BYTES and self._file.write_slot(self._index, payload):
            self._is_marked_not_written = False
        else:
            self._clear()

    def _clear(self) -> bool:
        if is_cleared := self._file.clear_slot(self._index):
            self._is_marked_not_written = False
        return is_cleared
