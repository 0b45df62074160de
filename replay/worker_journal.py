"""A worker's use of the call journals: it writes its own, and reads and cleans up those of other workers."""

from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial

from ..domain.errors import StoreError
from ..domain.event import Event
from ..domain.live.events import PreviewStarted
from ..domain.outbound.events import AttemptStarted
from ..store.async_event_store import AsyncEventStore
from ..store.call_journal import reader
from ..store.call_journal.records import CallResult, JournaledCall
from ..store.call_journal.writer import JournalEntry

CLEANUP_INTERVAL_SECONDS = 1.0

NO_ENTRY = nullcontext()


class WorkerJournal:
    def __init__(self, store: AsyncEventStore, worker_id: str) -> None:
        self._store = store
        self._database = store.sync_store.database
        self._journal = store.runtime.create_call_journal(self._database.backend, worker_id)

    def create_entry(self, message_id: str, start_event: Event | None) -> AbstractContextManager[JournalEntry | None]:
        """Wrap a call and both of its commits. A preview's edit gets no entry, because it is safe to repeat."""
        if isinstance(start_event, (AttemptStarted, PreviewStarted)):
            return self._journal.create_entry(message_id, start_event) or NO_ENTRY
        return NO_ENTRY

    async def find_result(self, message_id: str, call: JournaledCall) -> CallResult | None:
        boot_id = self._store.runtime.get_boot_id()
        find = partial(reader.find_call_result, self._database.backend, message_id, call, boot_id)
        return await self._store.run_in_reader(find)

    async def run_cleanup(self) -> None:
        while True:
            await self.remove_obsolete_records()
            await self._store.runtime.wait_for_next_poll(CLEANUP_INTERVAL_SECONDS)

    def begin_shutdown(self) -> None:
        self._journal.is_stopping = True

    def close(self) -> None:
        self._journal.close()

    async def remove_obsolete_records(self) -> None:
        with suppress(StoreError):
            await self._store.run_in_reader(partial(reader.remove_obsolete_records, self._database))
