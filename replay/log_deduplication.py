"""A logging filter that passes a repeated warning or error once, and later reports how often it was repeated."""

import logging
import threading
import time
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from hashlib import blake2b
from textwrap import shorten

INTERVAL_SECONDS = 60.0
MAX_ENTRIES = 4096
MAX_SUMMARY_LENGTH = 300

STATE_CHANGE = frozendict(is_state_change=True)
"""The `extra` of a record that is never suppressed, because the log would then end with an outdated state."""


@dataclass(slots=True)
class _Entry:
    level: int
    summary: str
    message_id: object
    last_seen_at: float
    repeat_count: int = 0


class DeduplicationFilter(logging.Filter):
    """Thread-safe. A record is a repeat if an equal one was seen in the last `interval_seconds`.

    The counts are logged `interval_seconds` after the first unreported repeat. While `MAX_ENTRIES` records are tracked,
    any other record passes. Evicting instead would suppress nothing in a longer cycle of errors.
    """

    def __init__(
        self,
        logger: logging.Logger,
        interval_seconds: float = INTERVAL_SECONDS,
        read_clock: Callable[[], float] = time.monotonic,
    ) -> None:
        super().__init__()
        self._logger = logger
        self._interval_seconds = interval_seconds
        self._read_clock = read_clock
        self.reset()

    def reset(self) -> None:
        """Discard all state without logging, as a forked child process must."""
        self._lock = threading.RLock()  # Reentrant, because a signal handler or a finalizer can log.
        self._entries: OrderedDict[bytes, _Entry] = OrderedDict()
        """Ordered by `last_seen_at`."""
        self._timer: threading.Timer | None = None

    def filter(self, record: logging.LogRecord) -> bool:
        if record.levelno < logging.WARNING or hasattr(record, "is_state_change"):
            return True
        try:
            text, message_id = record.getMessage(), getattr(record, "message_id", None)
            identity = ascii((record.levelno, text, message_id, record.exc_info and record.exc_info[1]))
        except Exception:
            return True  # A handler reports the invalid record, without raising in the caller.
        key = blake2b(identity.encode(), digest_size=16).digest()
        with self._lock:
            now = self._read_clock()
            self._remove_expired_entries(now)
            if (entry := self._entries.get(key)) is None:
                if len(self._entries) < MAX_ENTRIES:
                    # Cut between words, because a handler cannot redact a part of a credential.
                    summary = shorten(text.partition("\n")[0], MAX_SUMMARY_LENGTH)
                    self._entries[key] = _Entry(record.levelno, summary, message_id, now)
                return True
            entry.last_seen_at, entry.repeat_count = now, entry.repeat_count + 1
            self._entries.move_to_end(key)
            return self._timer is None and not self._start_timer()

    def flush(self) -> None:
        """Log the unreported counts. The next occurrence of each record is then logged in full."""
        self._log_counts(forgets_entries=True)

    def _start_timer(self) -> bool:
        """Return False if no thread can be started, as while the interpreter exits."""
        timer = threading.Timer(self._interval_seconds, self._log_counts)
        timer.name, timer.daemon = "sendledger log deduplication", True
        try:
            timer.start()
        except RuntimeError:
            return False
        self._timer = timer
        return True

    def _remove_expired_entries(self, now: float) -> None:
        while self._entries:
            oldest = next(iter(self._entries.values()))
            if oldest.repeat_count or now - oldest.last_seen_at < self._interval_seconds:
                return
            self._entries.popitem(last=False)

    def _log_counts(self, *, forgets_entries: bool = False) -> None:
        with self._lock:
            if self._timer is not None:
                self._timer.cancel()
                self._timer = None
            records = [self._take_count(entry) for entry in tuple(self._entries.values()) if entry.repeat_count]
            if forgets_entries:
                self._entries.clear()
        for record in records:
            self._logger.callHandlers(record)

    def _take_count(self, entry: _Entry) -> logging.LogRecord:
        """Return the record that reports the repeats of `entry`, and reset its count."""
        count, entry.repeat_count = entry.repeat_count, 0
        extra = {"repeat_count": count} | ({} if entry.message_id is None else {"message_id": entry.message_id})
        text = f"{entry.summary} (repeated {count:,} more time{'' if count == 1 else 's'})"
        return self._logger.makeRecord(self._logger.name, entry.level, __file__, 0, text, (), None, extra=extra)
