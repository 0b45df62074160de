"""Checks the hash chain, every stream against the state machines, and every projection against the streams.

Pages are read without a lock, so a concurrent write can look like a mismatch. Each suspect stream is therefore
compared again under the write lock before it is reported.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import batched
from typing import Any

from msgspec.structs import astuple
from sqlalchemy import ClauseElement, Table, bindparam, exists, func, select

from ...domain.errors import StoreUnavailable
from ...domain.event_registry import Unreadable, fold
from ...domain.transition_oracle import find_transition_error
from .. import deferred, recorder, schema
from ..changeset import Changeset
from ..database import Database
from ..hash_chain import Checkpoint
from ..projection import Keys, ReadModels, Rows, SummaryProjection, get_key_column, list_keys
from ..schema import events
from ..sql import CompiledStatement, Row, RowBatch, RowStruct, SqlSession, cached_statement
from ..stream_reader import PAGE_STREAMS, iter_stream_pages, read_streams
from .chain_check import count_tombstones, find_chain_problems
from .problems import MAX_PROBLEMS, Problem, Verification
from .rebuild import ProgressCallback
from .type_check import find_type_mismatches

type _Page = Sequence[Changeset[Any]]
type StreamCheck = Callable[[SqlSession, _Page], Iterable[Problem]]

_STREAM_KEY = (events.c.stream, events.c.version)
_heads = select(func.max(events.c.version).label("version")).group_by(events.c.stream).subquery()
_MISSING_EVENT_COUNT = CompiledStatement(
    select(schema.head_position - select(func.coalesce(func.sum(_heads.c.version), 0)).scalar_subquery())
)


class _ExpectedRows(Rows):
    """Collects a projection's rows instead of writing them to its table."""

    def __init__(self) -> None:
        self.rows: set[Row] = set()

    def insert(self, rows: RowBatch) -> None:
        self.rows.update(astuple(row) if isinstance(row, RowStruct) else tuple(row) for row in rows)

    def update(self, columns: tuple[str, ...], rows: RowBatch) -> None:
        assert not rows

    def delete(self, keys: Keys) -> None:
        """A whole stream has no earlier rows."""


class IntegrityCheck:
    def __init__(self, database: Database, models: ReadModels, check: StreamCheck) -> None:
        self._database = database
        self._projections = [*models.projections, *models.deferred]
        self._deferred = models.deferred
        self._message_positions = models.message_positions
        self._check = check

    def run(self, progress: ProgressCallback | None = None, checkpoints: Sequence[Checkpoint] = ()) -> Verification:
        problems = find_chain_problems(self._database, checkpoints)
        if details := self._database.read(partial(find_type_mismatches, table=events, columns=_STREAM_KEY)):
            return Verification(0, 0, [Problem("modified", None, details[0]), *problems][:MAX_PROBLEMS])
        problems[:0] = self._database.read(self._find_missing_events)
        if details := self._database.read(self._find_unreadable_projections):
            problems += [Problem("projection", None, detail) for detail in details]
            self._projections = []
        total, event_count, stream_count, after = self._database.read(recorder.get_head_position), 0, 0, ""
        for page in iter_stream_pages(self._database):
            last = page[-1].after.id
            problems += self._verify_page(page, after, last, MAX_PROBLEMS - len(problems))
            after, stream_count = last, stream_count + len(page)
            event_count += sum(len(changeset.positions) for changeset in page)
            if progress:
                progress(min(event_count, total), total)
        problems += self._verify_page([], after, None, MAX_PROBLEMS - len(problems))
        for summary in (item for item in self._projections if isinstance(item, SummaryProjection)):
            problems += [Problem("projection", None, detail) for detail in self._database.read(summary.find_mismatches)]
        problems += [Problem("projection", None, detail) for detail in self._database.read(self._find_orphaned_rows)]
        removed_count = 0
        if checkpoints:
            removed_count = self._database.read(partial(count_tombstones, after=max(checkpoints).position))
        return Verification(stream_count, event_count, problems[:MAX_PROBLEMS], removed_count)

    def _find_missing_events(self, session: SqlSession) -> list[Problem]:
        """The head position equals the sum of the streams' last versions, since a tombstone continues its stream's."""
        if not (missing := int(session.run(_MISSING_EVENT_COUNT)[0][0])):
            return []
        cause = "are gone from the ends of streams, or with whole streams" if missing > 0 else "are lost from its end"
        return [Problem("missing_events", None, f"{abs(missing):,} of the log's events {cause}")]

    def _find_unreadable_projections(self, session: SqlSession) -> list[str]:
        tables = (deferred.cursor_table, *(projection.table for projection in self._projections))
        type_mismatches = [detail for table in tables for detail in find_type_mismatches(session, table, table.c)]
        return type_mismatches or deferred.find_cursor_mismatches(session)

    def _find_orphaned_rows(self, session: SqlSession) -> list[str]:
        """Tables without an `id` column are compared only at the positions of streams, which misses extra rows."""
        details = []
        for table in (item.table for item in self._projections if not isinstance(item, SummaryProjection)):
            if "id" not in table.c:
                has_message = exists().where(table.c.position == self._message_positions)
                if row_count := session.run_once(select(func.count()).select_from(table).where(~has_message))[0][0]:
                    details.append(f"{row_count:,} of the rows of {table.name} belong to no message")
        return details

    def _verify_page(self, page: _Page, after: str, last: str | None, max_problems: int) -> list[Problem]:
        """Select projection rows by id range, which also finds rows whose stream is missing."""

        def read_rows(rows: Rows) -> Sequence[Row]:
            return rows.session.run(
                _build_range_select(rows.table, bool(after), last is not None), after=after, last=last
            )

        if max_problems <= 0:
            return []
        candidates = self._database.read(lambda session: list(self._compare(session, page, read_rows)))
        problems: list[Problem] = []
        for ids in batched(sorted({problem.id or "" for problem in candidates}), PAGE_STREAMS, strict=False):
            if len(problems) < max_problems:
                problems += self._run_isolated(partial(self._confirm, ids))
        return problems

    def _run_isolated(self, work: Callable[[SqlSession], list[Problem]]) -> list[Problem]:
        """Prefer the write lock, which also excludes a rebuild's swap. A read-only database offers only a snapshot."""

        def run_in_snapshot(session: SqlSession) -> list[Problem]:
            with session.backend.read_snapshot(session):
                return work(session)

        try:
            return self._database.write(work)
        except StoreUnavailable:
            return self._database.read(run_in_snapshot)

    def _confirm(self, ids: Sequence[str], session: SqlSession) -> list[Problem]:
        return list(
            self._compare(session, list(read_streams(session, ids)), lambda rows: rows.select(ids), normalize=True)
        )

    def _compare(
        self, session: SqlSession, page: _Page, read_rows: Callable[[Rows], Sequence[Row]], *, normalize: bool = False
    ) -> Iterator[Problem]:
        ids = {changeset.after.id for changeset in page}
        stream_errors = {stream.after.id: error for stream in page if (error := _find_stream_error(stream))}
        yield from (Problem("stream", id, reason) for id, reason in stream_errors.items())
        yield from self._check(session, page)
        mismatched_tables: defaultdict[str, list[str]] = defaultdict(list)
        position = deferred.read_cursor(session).position if self._projections else 0
        unapplied_ids = {stream.after.id for stream in page if stream.positions[-1] > position}
        for projection in (item for item in self._projections if not isinstance(item, SummaryProjection)):
            expected, table = _ExpectedRows(), projection.table
            projection.apply(expected, page)
            if normalize:
                # PostgreSQL alters a value that it cannot store or index.
                expected.rows = set(session.run_batch(_build_normalizing_select(table), list(expected.rows)))
            keys, rows = list_keys(table, page), Rows(session, table)
            ids_by_key = dict(zip(keys, (stream.after.id for stream in page), strict=True))
            stored_rows = read_rows(rows) if "id" in table.c else rows.select(keys)
            key_index = table.c.keys().index(get_key_column(table).name)
            for key in {row[key_index] for row in expected.rows ^ set(map(tuple, stored_rows))}:
                id = ids_by_key.get(key, key)
                if not (id in unapplied_ids and projection in self._deferred):
                    mismatched_tables[id].append(table.name)
        for id, tables in mismatched_tables.items():
            if id not in ids:
                yield Problem("missing_events", id, f"it has rows in {', '.join(tables)}, and no events")
            elif id not in stream_errors:
                yield Problem("projection", id, f"its events do not match its rows in {', '.join(tables)}")


def _find_stream_error(stream: Changeset[Any]) -> str | None:
    """Return why `stream` cannot be folded, or its first transition that the `transitions.Machine` does not make."""
    if isinstance(stream.after, Unreadable):
        return stream.after.reason
    state = fold(stream.after.id, None, stream.events[:1], stream.after.version - len(stream.events) + 1)
    for event in stream.events[1:]:
        if error := find_transition_error(state, event, state := state.apply(event)):
            return f"version {state.version}: {error}"
    return None


_build_normalizing_select = cached_statement(lambda backend, table: backend.values_table(list(table.c)).select())


@cached_statement
def _build_range_select(_: object, table: Table, has_lower_bound: bool, has_upper_bound: bool) -> ClauseElement:
    rows = select(table).where(table.c.id > bindparam("after", "")) if has_lower_bound else select(table)
    return rows.where(table.c.id <= bindparam("last", "")) if has_upper_bound else rows.limit(100 * MAX_PROBLEMS)
