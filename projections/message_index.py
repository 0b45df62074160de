"""One searchable row for each message ever recorded."""

from collections.abc import Iterable, Sequence
from typing import Any, Final, Literal, get_args

from sqlalchemy import Column, Double, Index, Text, bindparam, func, literal_column, select

from ..domain.event_registry import JOB_TYPES, Unreadable
from ..domain.inbound.state import Inbound
from ..domain.inbound.transitions import INBOUND_STATUSES
from ..domain.message import Direction
from ..domain.outbound.state import Outbound
from ..domain.outbound.transitions import STATUSES
from ..domain.search_filters import ListedRelation, ListedStatus
from ..domain.tombstone import Reason, Tombstone
from ..domain.value import Value
from ..store import stream_reader
from ..store.changeset import Changeset
from ..store.projection import Rows, define_table
from ..store.sql import CompiledStatement, Position, Row, RowStruct, SqlSession, build_partial_index

UNREADABLE: Final = "unreadable"
UNDELIVERABLE: Final = "undeliverable"
KNOWN_STATUSES: tuple[ListedStatus, ...] = (
    *STATUSES,
    UNDELIVERABLE,
    *INBOUND_STATUSES,
    *get_args(Reason.__value__),
    UNREADABLE,
)


class Summary(Value, frozen=True, omit_defaults=False):
    """One message of a listing."""

    position: int
    """The log position of its first event. Pass it as `after` or `before` to page."""
    id: str
    direction: Direction | Literal[""]
    """Empty for an unreadable message."""
    channel: str
    conversation: str
    key: str | None
    cause: str | None
    session: str
    sender: str | None
    accepted_at: float
    relation: ListedRelation | None
    """For an inbound event, its kind."""
    status: ListedStatus
    detail: str | None

    @property
    def to(self) -> str:
        """Empty for a message that is erased or unreadable."""
        return f"{self.channel}:{self.conversation}" if self.channel else ""


class _StatusRow(RowStruct):
    id: str
    relation: str
    status: str
    detail: str | None


class MessageIndex:
    table = define_table(
        "sendledger_history",
        Column("position", Position, primary_key=True, autoincrement=False),
        Column("id", Text, nullable=False),
        Column("direction", Text, nullable=False),
        Column("channel", Text, nullable=False),
        Column("conversation", Text, nullable=False),
        Column("key", Text),
        Column("cause", Text),
        Column("session", Text, nullable=False),
        Column("sender", Text),
        # Usually null, since most messages have their address as their session, and their platform id in a receipt.
        Column("routed_from", Text),
        Column("platform_id", Text),
        Column("accepted_at", Double, nullable=False),
        Column("relation", Text),
        Column("status", Text, nullable=False),
        Column("detail", Text),
        Index("id", "id", unique=True),
        Index("session", "session", "position"),
        *(
            build_partial_index(name, f"{name} IS NOT NULL", name, "position")
            for name in ("key", "routed_from", "platform_id", "cause", "sender")
        ),
        build_partial_index("status", "status != 'sent'", "status", "position"),
    )

    def apply(self, rows: Rows, changesets: Sequence[Changeset[Any]]) -> None:
        new_rows: list[Row] = []
        changed_rows: list[_StatusRow] = []
        for changeset in changesets:
            before, after = changeset.before, changeset.after
            if before is None or not isinstance(after, JOB_TYPES):
                new_rows += _build_rows(changeset)
            elif (status_columns := _build_status_columns(after)) != _build_status_columns(before):
                changed_rows.append(_StatusRow(after.id, *status_columns))
        rows.insert(new_rows)
        rows.update(("relation", "status", "detail"), changed_rows)


_SUMMARY_INDEXES = [MessageIndex.table.c.keys().index(name) for name in Summary.__struct_fields__]


def get_listed_status(state: Outbound | Inbound | Tombstone) -> ListedStatus:
    """Return the status that listings and counts show. An undeliverable message is never listed as `sent`."""
    if isinstance(state, Outbound) and state.delivery is not None and state.is_undeliverable:
        return UNDELIVERABLE if state.undeliverable_dismissed_by is None else "cancelled"
    return state.status


def summarize_stream(stream: Changeset[Any]) -> Summary:
    """Return the summary that this projection would store for a whole stream."""
    [row] = _build_rows(stream)
    return Summary(*[row[index] for index in _SUMMARY_INDEXES])


def _build_rows(changeset: Changeset[Any]) -> list[Row]:
    after = changeset.after
    if isinstance(after, JOB_TYPES):
        return [(changeset.positions[0], after.id, *_build_identity_columns(after), *_build_status_columns(after))]
    if isinstance(after, Tombstone):
        erasure = after.erasure
        status_columns = (erasure.relation, erasure.reason, f"by {erasure.by}")
        session = "" if erasure.session_boundary is None else erasure.session_boundary.session_digest
        identity = _build_empty_identity(session)
        return [(erasure.position, after.id, erasure.direction, *identity, erasure.accepted_at, *status_columns)]
    if isinstance(after, Unreadable):
        return [(changeset.positions[0], after.id, "", *_build_empty_identity(""), 0, None, UNREADABLE, after.reason)]
    return []


def _build_empty_identity(session: str) -> Row:
    return ("", "", None, None, session, None, None, None)


def _build_identity_columns(state: Outbound | Inbound) -> Row:
    if isinstance(state, Outbound):
        intent = state.intent
        session, address = intent.session_key, intent.address
        links = (intent.key, intent.cause, session, None, None if session == address else address, None)
        return ("outbound", intent.channel, intent.conversation, *links, state.accepted_at)
    envelope, incoming = state.envelope, state.envelope.incoming
    sender = incoming.sender.id if incoming.sender else None
    routed_from = None if envelope.session == envelope.address else envelope.address
    names = (envelope.session, sender, routed_from, incoming.platform_id)
    return ("inbound", envelope.channel, envelope.conversation, None, None, *names, state.accepted_at)


def _build_status_columns(state: Outbound | Inbound) -> Row:
    if isinstance(state, Inbound):
        return (state.envelope.incoming.kind, state.status, state.dropped or state.error)
    if state.delivery is not None and state.is_undeliverable:
        detail = f"{UNDELIVERABLE}: {state.undeliverable_reason or 'the platform gave no reason'}"
        return (state.intent.relation_kind, get_listed_status(state), detail)
    return (state.intent.relation_kind, state.status, None if state.failure is None else str(state.failure))


_messages = MessageIndex.table.c
# A literal, because a partial index is used only by queries that contain its condition.
UNSENT = _messages.status != literal_column("'sent'", Text)
_ids_by_cause = select(_messages.id).where(_messages.cause == bindparam("cause", "")).order_by(_messages.position)
_CAUSED_BY = CompiledStatement(_ids_by_cause)
_UNSENT_CAUSED_BY = CompiledStatement(_ids_by_cause.where(UNSENT))
_CAUSED_BY_ANY = CompiledStatement(lambda backend: select(_messages.id).where(backend.in_values(_messages.cause)))
_WITH_ANY_PLATFORM_ID = CompiledStatement(
    lambda backend: select(*_messages["id", "channel", "direction"]).where(backend.in_values(_messages.platform_id))
)
_IN_ANY_SESSION = CompiledStatement(lambda backend: select(_messages.id).where(backend.in_values(_messages.session)))
_BROADCAST_STATUSES = CompiledStatement(
    select(_messages.status, func.count())
    .where(_messages.key == bindparam("key", ""), _messages.relation == literal_column("'broadcast'", Text))
    .group_by(_messages.status)
)


def count_broadcast_statuses(session: SqlSession, key: str) -> dict[ListedStatus, int]:
    return {row[0]: row[1] for row in session.run(_BROADCAST_STATUSES, key=key)}


def list_ids_by_cause(session: SqlSession, cause: str, *, unsent: bool = False) -> list[str]:
    """Return the ids of the messages that revise, answer or follow `cause`, in the order accepted."""
    return [id for (id,) in session.run(_UNSENT_CAUSED_BY if unsent else _CAUSED_BY, cause=cause)]


def list_ids_by_causes(session: SqlSession, causes: Iterable[str]) -> list[str]:
    return [id for (id,) in session.run_batch(_CAUSED_BY_ANY, [(cause,) for cause in sorted(set(causes))])]


def list_inbound_ids(session: SqlSession, channel: str, platform_ids: Iterable[str]) -> list[str]:
    """Return the ids of the events of `channel` that have one of `platform_ids`, in any conversation."""
    rows = session.run_batch(_WITH_ANY_PLATFORM_ID, [(id,) for id in sorted(set(platform_ids))])
    return [id for id, row_channel, direction in rows if (row_channel, direction) == (channel, "inbound")]


def list_ids_by_sessions(session: SqlSession, keys: Iterable[str]) -> list[str]:
    return [id for (id,) in session.run_batch(_IN_ANY_SESSION, [(key,) for key in sorted(set(keys))])]


def load_caused_messages(session: SqlSession, cause: str) -> list[Outbound]:
    """Return the readable outbound messages of `list_ids_by_cause`, in the same order."""
    ids = list_ids_by_cause(session, cause)
    states = stream_reader.load_states(session, ids) if ids else {}
    return [state for id in ids if isinstance(state := states.get(id), Outbound)]
