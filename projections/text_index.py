"""The deferred projections behind the `text` filter.

The message at position `p` has up to two documents in the database's full-text index: `2p` has its own text, and
`2p + 1` has the text of its latest edit. An edit is a message too, so it also has a document of its own.
"""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary
from zlib import crc32

from sqlalchemy import BigInteger, Column, Index, bindparam, delete, func, select

from ..domain.event import Aggregate
from ..domain.inbound.state import Inbound
from ..domain.outbound.state import Outbound
from ..domain.text_search import Phrase, has_phrases, tokenize_body
from ..store.backends.full_text import CHECKSUM_MODULUS, ORDERED_TOKEN_COUNT, Match
from ..store.changeset import Changeset
from ..store.projection import Keys, Rows, SummaryProjection, define_table
from ..store.sql import CompiledStatement, Position, SqlSession
from ..store.stream_reader import load_states
from .message_index import MessageIndex

_tokens_by_stream = WeakKeyDictionary[Changeset[Any], list[str]]()


class IndexedTexts:
    """One row for each message that has words."""

    table = define_table(
        "sendledger_texts",
        Column("position", Position, primary_key=True, autoincrement=False),
        # `verify` compares it with the events, and its total, weighted by document id, with the index.
        Column("checksum", BigInteger, nullable=False),
    )

    def apply(self, rows: Rows, changesets: Sequence[Changeset[Any]]) -> None:
        rows.insert(
            [
                (changeset.positions[0], _compute_checksum(tokens))
                for changeset in changesets
                if (tokens := _tokenize_stream(changeset))
            ]
        )


class TextDocuments(SummaryProjection):
    """Writes the full-text index. Its table has the latest edit of each edited message."""

    table = define_table(
        "sendledger_latest_edits",
        Column("position", Position, primary_key=True, autoincrement=False),
        Column("edit_position", BigInteger, nullable=False),
        Index("edit_position", "edit_position"),
    )
    source = IndexedTexts.table

    def apply(self, rows: Rows, changesets: Sequence[Changeset[Any]]) -> None:
        session, documents, edits = rows.session, dict[int, list[str]](), dict[int, int]()
        for changeset in sorted(changesets, key=lambda changeset: changeset.positions[0]):
            if tokens := _tokenize_stream(changeset):
                documents[2 * changeset.positions[0]] = tokens
                if (original := _find_edited_position(session, changeset.after)) is not None:
                    edits[original] = changeset.positions[0]
        stored = {row[0]: row[1] for row in session.run_batch(_EDITS_OF, [(position,) for position in edits])}
        edits = {position: edit for position, edit in edits.items() if edit > stored.get(position, 0)}
        _delete_edits(session, [edit for position, edit in stored.items() if position in edits])
        rows.insert(list(edits.items()))
        documents |= {2 * position + 1: documents[2 * edit] for position, edit in edits.items()}
        session.backend.full_text.insert_documents(session, documents)

    def subtract_streams(self, rows: Rows, source: Rows, keys: Keys) -> None:
        positions = [position for position, _ in source.select(keys)]
        rows.session.backend.full_text.delete_documents(rows.session, [2 * position for position in positions])
        _delete_edits(rows.session, positions)

    def find_mismatches(self, session: SqlSession) -> Collection[str]:
        with session.backend.read_snapshot(session):
            expected = sum(int(session.run(statement)[0][0] or 0) for statement in _CHECKSUM_TOTALS)
            weights = session.backend.full_text.iter_token_weights(session)
            actual = sum(crc32(token.encode()) * weight for token, weight in weights)
        is_mismatch = (actual - expected) % CHECKSUM_MODULUS != 0
        return ["the full-text index does not have the words of the messages"] if is_mismatch else []


_messages, _texts, _edits = MessageIndex.table.c, IndexedTexts.table.c, TextDocuments.table.c
_EDITS_OF = CompiledStatement(lambda backend: select(TextDocuments.table).where(backend.in_values(_edits.position)))
_EDITED_BY = CompiledStatement(lambda backend: select(_edits.position).where(backend.in_values(_edits.edit_position)))
_DELETE_EDITS = CompiledStatement(lambda backend: delete(TextDocuments.table).where(backend.in_values(_edits.position)))
_edited_total, _own_total = (
    select(func.sum(id % CHECKSUM_MODULUS * _texts.checksum % CHECKSUM_MODULUS))
    for id in (2 * _edits.position + 1, 2 * _texts.position)
)
_CHECKSUM_TOTALS = (
    CompiledStatement(_edited_total.where(_edits.edit_position == _texts.position)),
    CompiledStatement(_own_total),
)
_ID_AT = CompiledStatement(select(_messages.id).where(_messages.position == bindparam("position", 0)))
_POSITION_OF = CompiledStatement(select(_messages.position).where(_messages.id == bindparam("id", "")))
_FIRST_WITH_PLATFORM_ID = CompiledStatement(
    select(_messages.position)
    .where(*(_messages[name] == bindparam(name, "") for name in ("platform_id", "channel", "conversation")))
    .where((_messages.relation == "message") | (_messages.relation == "command"))
    .order_by(_messages.position)
    .limit(1)
)


class TextFilter(NamedTuple):
    session: SqlSession
    phrases: Sequence[Phrase]

    def list_positions(self, first: int, last: int, descending: bool, limit: int) -> tuple[list[int], int | None]:
        index = self.session.backend.full_text
        matches = index.search_range(self.session, self.phrases, 2 * first, 2 * last + 1, descending, limit)
        positions = {id // 2 for id, is_exact in matches if is_exact}
        positions |= self.filter_positions([id // 2 for id, is_exact in matches if not is_exact])
        return list(positions), matches[-1].id // 2 if len(matches) == limit else None

    def filter_positions(self, positions: Sequence[int]) -> set[int]:
        ids = [id for position in positions for id in (2 * position, 2 * position + 1)]
        matches = self.session.backend.full_text.search_ids(self.session, self.phrases, ids) if ids else []
        return {match.id // 2 for match in matches if self._confirm_match(match)}

    def _confirm_match(self, match: Match) -> bool:
        if match.is_exact or all(len(phrase) == 1 for phrase in self.phrases):
            return True
        session, (position, is_edit) = self.session, divmod(match.id, 2)
        sources = [edit for _, edit in session.run_batch(_EDITS_OF, [(position,)])] if is_edit else [position]
        states = load_states(session, [id for source in sources for (id,) in session.run(_ID_AT, position=source)])
        return any(has_phrases(tokenize_message(state), self.phrases) for state in states.values())


def tokenize_message(state: Aggregate) -> list[str]:
    if isinstance(state, Outbound):
        return tokenize_body(state.intent.body)
    return tokenize_body(state.envelope.incoming.body) if isinstance(state, Inbound) else []


def _tokenize_stream(stream: Changeset[Any]) -> list[str]:
    """Both projections need the tokens, so they are cached while the batch of `stream` is in memory."""
    if (tokens := _tokens_by_stream.get(stream)) is None:
        tokens = _tokens_by_stream[stream] = tokenize_message(stream.after)
    return tokens


def _compute_checksum(tokens: Sequence[str]) -> int:
    """The weights are those of `FullTextIndex.iter_token_weights`, for a document with the id 1."""
    weights = dict.fromkeys(tokens, 1)
    for position, token in enumerate(tokens[:ORDERED_TOKEN_COUNT], 1):
        weights[token] += position
    return sum(crc32(token.encode()) * weight for token, weight in weights.items()) % CHECKSUM_MODULUS


def _find_edited_position(session: SqlSession, state: Aggregate) -> int | None:
    """If `state` is an edit that took effect, return the position of the message that it changed."""
    if isinstance(state, Outbound) and state.intent.action == "edit" and state.status == "sent":
        rows = session.run(_POSITION_OF, id=state.intent.target_message_id or "")
    elif isinstance(state, Inbound) and (incoming := state.envelope.incoming).kind == "edit":
        address = {"channel": state.envelope.channel, "conversation": state.envelope.conversation}
        rows = session.run(_FIRST_WITH_PLATFORM_ID, platform_id=incoming.platform_id, **address)
    else:
        return None
    return int(rows[0][0]) if rows else None


def _delete_edits(session: SqlSession, edit_positions: Sequence[int]) -> None:
    edited = session.run_batch(_EDITED_BY, [(position,) for position in edit_positions])
    session.run_batch(_DELETE_EDITS, edited)
    session.backend.full_text.delete_documents(session, [2 * position + 1 for (position,) in edited])
