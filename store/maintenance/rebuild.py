"""Rebuilds the projections while workers run.

It fills shadow tables from the log, applies the events written meanwhile, and swaps the tables under the write lock.
The swap invalidates every lease, so that workers reload their queues. It also empties the deferred projections.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, Literal

from sqlalchemy import bindparam, func, select, update

from ...domain.errors import StoreUnavailable
from .. import deferred, leases, recorder, schema
from ..append import find_changed_streams
from ..changeset import Changeset
from ..database import Database
from ..projection import ReadModels, TableSet, define_shadow_table, reproject
from ..schema import events, meta
from ..sql import CompiledStatement, SqlSession
from ..stream_reader import PAGE_STREAMS, iter_stream_pages, read_streams

READER_WAIT_SECONDS = 0.05

type ProgressCallback = Callable[[int, int], None]
"""Called with the number of events processed and the total."""

_in_log_order = select(events.c.position, events.c.stream).order_by(events.c.position).limit(PAGE_STREAMS * 4)
_WRITTEN_SINCE = CompiledStatement(_in_log_order.where(events.c.position > bindparam("after", 0)))
_STREAM_COUNT = CompiledStatement(select(func.count(events.c.stream.distinct())))


def iter_table_sets(session: SqlSession, models: ReadModels) -> Iterator[TableSet]:
    """Yield the live tables, and the shadow tables of each running or interrupted rebuild."""
    yield models.live_tables
    existing = session.backend.list_tables(session)
    for suffix in sorted({name.partition("__")[2] for name in existing} - {""}):
        if all(f"{name}__{suffix}" in existing for name in models.table_names):
            yield _get_shadow_tables(models, suffix)


def drop_projection_tables(session: SqlSession, models: ReadModels, keep: set[str]) -> None:
    for name in sorted(_list_projection_tables(session, models) - keep):
        session.run_text(f'DROP TABLE "{name}"')


def _list_projection_tables(session: SqlSession, models: ReadModels) -> set[str]:
    """Return the names of the live, shadow and obsolete projection tables that exist."""
    base_names = models.table_names | models.obsolete_tables
    return {name for name in session.backend.list_tables(session) if name.partition("__")[0] in base_names}


def _get_shadow_tables(models: ReadModels, suffix: str) -> TableSet:
    return [(item, define_shadow_table(item.table, suffix)) for item in models.projections]


class Rebuild:
    def __init__(self, database: Database, models: ReadModels, suffix: str) -> None:
        self._database = database
        self._models = models
        self._suffix = suffix
        self._shadow_tables = _get_shadow_tables(models, suffix)
        self._position = 0

    def run(self, progress: ProgressCallback | None = None) -> int:
        """Returns the number of streams."""
        while True:
            self._database.write(self._begin)
            try:
                return self._fill_and_swap(progress)
            except StoreUnavailable:
                if self._shadow_tables[0][1].name in self._database.read(self._database.backend.list_tables):
                    raise
            # A concurrent rebuild finished first and dropped these tables. That suffices, unless its code is older.
            version = self._models.version
            if self._database.read(partial(schema.check_versions, supported=version)) == version:
                return int(self._database.read(lambda session: session.run(_STREAM_COUNT))[0][0])

    def _fill_and_swap(self, progress: ProgressCallback | None) -> int:
        total, event_count, stream_count = self._position, 0, 0
        for page in iter_stream_pages(self._database):
            self._copy_page(page)
            stream_count += len(page)
            event_count += sum(len(changeset.positions) for changeset in page)
            if progress:
                progress(min(event_count, total), total)
        # Each page holds the write lock, which slows the writers enough for the rebuild to catch up.
        while (step := self._database.write(self._catch_up_and_swap)) != "swapped":
            if step == "locked":
                time.sleep(READER_WAIT_SECONDS)
        return stream_count

    def _begin(self, session: SqlSession) -> None:
        schema.check_versions(session, self._models.version)
        for _, table in self._shadow_tables:
            session.create_table(table)
        self._position = recorder.get_head_position(session)

    def _copy_page(self, page: Sequence[Changeset[Any]]) -> None:
        def copy_unchanged(session: SqlSession) -> None:
            # A stream that has changed since it was read may have been erased. Catching up copies it.
            changed_ids = find_changed_streams(session, [(stream.after.id, stream.after.version) for stream in page])
            reproject(session, self._shadow_tables, [stream for stream in page if stream.after.id not in changed_ids])

        self._database.write(copy_unchanged)

    def _catch_up_and_swap(self, session: SqlSession) -> Literal["behind", "locked", "swapped"]:
        if written := session.run(_WRITTEN_SINCE, after=self._position):
            reproject(session, self._shadow_tables, list(read_streams(session, [stream for _, stream in written])))
            self._position = written[-1][0]
        if self._position < recorder.get_head_position(session):
            return "behind"
        # Waiting for a backup to finish under the lock would stop every writer, and a join could deadlock.
        replaced_tables = _list_projection_tables(session, self._models) | deferred.list_table_names(self._models)
        if not session.backend.try_lock_tables(session, replaced_tables):
            return "locked"
        self._swap(session)
        return "swapped"

    def _swap(self, session: SqlSession) -> None:
        schema.check_versions(session, self._models.version)
        drop_projection_tables(session, self._models, keep={table.name for _, table in self._shadow_tables})
        for projection, table in self._shadow_tables:
            session.run_text(f'ALTER TABLE "{table.name}" RENAME TO "{projection.table.name}"')
        deferred.reset_tables(session, self._models, self._suffix)
        session.run_once(update(meta).values(projections_version=self._models.version))
        leases.invalidate_leases(session)
