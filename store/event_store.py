"""The event log as an eventsourcing application. Every method blocks; coroutines use `AsyncEventStore`."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, cast

from eventsourcing.application import Application
from eventsourcing.persistence import MapperDeserialisationError
from eventsourcing.utils import Environment, EnvType

from ..domain.errors import NotFound, StoreUnavailable, UnreadableStream
from ..domain.event import Aggregate
from ..domain.event_registry import Unreadable
from ..domain.outbound.events import Restored
from . import deferred, migration, outbox, schema
from .append import AppendResult, OutboxNotEmpty
from .changeset import Changeset
from .database import CommitUncertain, Database
from .maintenance.rebuild import ProgressCallback, Rebuild
from .mapper import Recorded, StructMapper
from .projection import ReadModels, reproject
from .recorder import Recorder, get_head_position
from .runtime import Runtime
from .segments import encode_changeset
from .sql import SqlSession
from .stream_reader import read_state, read_streams


class EventStore(Application[str]):
    name = "sendledger"
    recorder: Recorder

    def __init__(self, database: Database, models: ReadModels, runtime: Runtime) -> None:
        self.database = database
        self.models = models
        self.runtime = runtime
        self.restored: Restored | None = None
        """The latest restore from a backup. Read when this process claims a lease."""
        self._is_open = False
        super().__init__()

    def construct_env(self, name: str, env: EnvType | None = None) -> Environment:
        # Ignores the host application's eventsourcing variables, such as PERSISTENCE_MODULE.
        return Environment(name, {})

    def construct_mapper(self) -> StructMapper:
        return StructMapper()

    def construct_recorder(self) -> Recorder:
        return Recorder(self.database, partial(self.runtime.random_bits, 47))

    def open(self) -> None:
        """Create the ledger, or check its format and update its projections. Does nothing after one success."""
        if self._is_open:
            return
        if self.database.read(self._prepare) is None:
            self.database.write(self._create_tables)
        if self.database.read(schema.needs_migration):
            self.database.write(migration.migrate)
        if not self.database.read(self._has_current_projections):
            try:
                self._run_rebuild()
            except StoreUnavailable:
                # A process that started at the same time may have finished its rebuild first.
                if not self.database.read(self._has_current_projections):
                    raise
        self._is_open = True

    def _prepare(self, session: SqlSession) -> int | None:
        version = schema.check_versions(session, self.models.version)
        session.backend.prepare(session)
        return version

    def _create_tables(self, session: SqlSession) -> None:
        if schema.check_versions(session, self.models.version) is None:
            schema.create_tables(session, self.models.version)
            for projection in self.models.projections:
                session.create_table(projection.table)
            deferred.reset_tables(session, self.models, generation="")

    def _has_current_projections(self, session: SqlSession) -> bool:
        is_current = schema.check_versions(session, self.models.version) == self.models.version
        table_names = self.models.table_names | deferred.list_table_names(self.models)
        return is_current and table_names <= session.backend.list_tables(session)

    def append(self, changesets: Sequence[Changeset[Any]]) -> AppendResult:
        """Commit `changesets` in one transaction, after the messages in the outbox. Each is rejected separately."""
        self.open()
        try:
            return self._insert(changesets, yields_to_outbox=True)
        except OutboxNotEmpty:
            self.drain_outbox()
            return self._insert(changesets)

    def append_in_transaction(self, session: SqlSession, changesets: Sequence[Changeset[Any]]) -> None:
        """Append `changesets`, which must be based on states that were read in the transaction of `session`."""
        if rejections := self._insert(changesets, session=session).rejections:
            raise rejections[min(rejections)]

    def _insert(self, changesets: Sequence[Changeset[Any]], **options: Any) -> AppendResult:
        results: list[AppendResult] = []
        events = [event for item in changesets for event in item.encoded_events or encode_changeset(item)]
        self.recorder.insert_events(
            events, changesets=changesets, projections=self.models, on_result=results.append, **options
        )
        return results[0]

    def drain_outbox(self) -> None:
        """Move the messages and cancellations that callers committed in their own transactions into the log."""
        self.open()
        try:
            is_drained = not self.database.read(outbox.has_messages)
            while not is_drained:
                is_drained = self.database.write(self._move_outbox_batch)
        except CommitUncertain as error:
            # Each message is in either the outbox or the log, and the caller's own events were not written.
            raise StoreUnavailable(str(error)) from error

    def _move_outbox_batch(self, session: SqlSession) -> bool:
        batch = outbox.pop_batch(session)
        self.append_in_transaction(session, batch.changesets)
        if batch.unreadable_events:
            # Stored unchanged, so that they are listed as unreadable and do not block the outbox.
            self.recorder.insert_events(batch.unreadable_events, session=session)
            self._reproject([str(event.originator_id) for event in batch.unreadable_events], session)
        if batch.cancellations:
            cancellations = outbox.build_cancellations(session, batch.cancellations, self.runtime.now())
            self.append_in_transaction(session, cancellations)
        return batch.is_last

    def write[T](self, work: Callable[[SqlSession], T]) -> T:
        """Run `work` in a write transaction. Outdated code is rejected here too, so that it cannot keep a lease."""

        def run_checked(session: SqlSession) -> T:
            schema.check_versions(session, self.models.version)
            schema.check_writable(session)
            return work(session)

        self.open()
        return self.database.write(run_checked)

    def read_history(self, stream: str) -> list[Recorded]:
        """Return the events of `stream` without folding them, so an invalid transition can still be inspected."""
        try:
            return cast(list[Recorded], list(self.events.get(stream)))
        except MapperDeserialisationError as error:
            raise UnreadableStream(f"{stream} is unreadable: {error}") from None

    def read_state(self, stream: str, version: int | None = None) -> Aggregate:
        """Return the state of `stream` at `version`, by default its last. Raises `NotFound` or `UnreadableStream`."""
        if (state := self.database.read(lambda session: read_state(session, stream, version))) is None:
            raise NotFound(f"no message has the id {stream!r}")
        if isinstance(state, Unreadable):
            raise state.create_error()
        return state

    def read_deferred[T](self, read: Callable[[SqlSession], T]) -> T:
        """Run `read` once the deferred projections include every earlier commit. It may be run more than once."""
        self.open()
        while True:
            generation = self.catch_up().generation
            result = self.database.read(read)
            # A concurrent rebuild empties the tables.
            if self.database.read(deferred.read_cursor).generation == generation:
                return result

    def catch_up(self) -> deferred.Cursor:
        """Apply every earlier commit to the deferred projections."""
        catch_up = deferred.CatchUp(self.database, self.models, self.database.read(get_head_position))
        try:
            while (cursor := catch_up.apply_next_batch()) is None:
                pass
        except (StoreUnavailable, CommitUncertain) as error:
            raise StoreUnavailable(f"cannot update the search and report tables: {error}") from error
        return cursor

    def rebuild(self, progress: ProgressCallback | None = None) -> int:
        """Rebuild every projection, and return the number of streams."""
        stream_count = self._run_rebuild(progress)
        if self.runtime.catches_up_eagerly:
            self.catch_up()
        return stream_count

    def _run_rebuild(self, progress: ProgressCallback | None = None) -> int:
        return Rebuild(self.database, self.models, self.runtime.create_rebuild_id()).run(progress)

    def reproject(self, streams: Sequence[str]) -> None:
        """Recompute the projection rows of `streams`. That removes an unreadable stream from the job queue."""
        self.write(partial(self._reproject, streams))

    def _reproject(self, streams: Sequence[str], session: SqlSession) -> None:
        reproject(session, self.models.live_tables, list(read_streams(session, streams)))
