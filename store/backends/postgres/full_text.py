"""The full-text index as a tsvector column with a GIN index.

GIN returns all its matches, in no order, so the first page for a common word would cost as much as all pages. Each
document therefore also has lexemes for the buckets of its id, and a search reads growing ranges until its page is full.
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from ....domain.text_search import MAX_VOCABULARY_BYTES, Phrase
from ...sql import Row, SqlSession
from ..full_text import CHECKSUM_MODULUS, ORDERED_TOKEN_COUNT, TABLE_NAME, Match

BUCKET_BITS = (13, 16, 19, 22)
MAX_TOKEN_COUNT = 16_383
MAX_OCCURRENCES = 255
"""A tsvector drops the positions beyond these two limits."""

_UNORDERED = "'#unordered'"
"""The lexeme of a document that exceeds a limit, and so has the positions of only its first tokens."""
_INSERT = f"""INSERT INTO {TABLE_NAME}
    SELECT (value ->> 0)::bigint, (value ->> 1)::tsvector FROM jsonb_array_elements(%(rows)s::jsonb)"""
_HAS_ID = "id = ANY(%(ids)s::bigint[])"
_SELECT = f"SELECT id, NOT words @@ $${_UNORDERED}$$::tsquery FROM {TABLE_NAME}"
# `id + 0` and `ts_match_vq`, which is the function of `@@`, each leave the planner only the other index.
_SEARCH_RANGE = f"{_SELECT} WHERE words @@ %(query)s::tsquery AND id + 0 BETWEEN %(first)s AND %(last)s ORDER BY id + 0"
_SEARCH_IDS = f"{_SELECT} WHERE {_HAS_ID} AND ts_match_vq(words, %(query)s::tsquery)"
_PAGE_END = f"SELECT max(id) FROM (SELECT id FROM {TABLE_NAME} WHERE id > %(after)s ORDER BY id LIMIT 2000) AS page"
_BUCKETS = ", ".join(f"'#{bits}.' || (id >> {bits})" for bits in BUCKET_BITS)
# A search can miss a document that lacks a bucket's lexeme, so such a document adds no weight.
_TOKEN_WEIGHTS = f"""SELECT lexeme, mod(sum(id * (
        SELECT 1 + coalesce(sum(number), 0) FROM unnest(positions) AS number WHERE number <= {ORDERED_TOKEN_COUNT}
    )), {CHECKSUM_MODULUS})::bigint
    FROM {TABLE_NAME}, unnest(words)
    WHERE id > %(after)s AND id <= %(last)s AND tsvector_to_array(words) @> ARRAY[{_BUCKETS}] AND left(lexeme, 1) <> '#'
    GROUP BY lexeme"""


class GinIndex:
    def create_table(self, session: SqlSession) -> None:
        session.run_text(f"CREATE TABLE {TABLE_NAME} (id bigint PRIMARY KEY, words tsvector NOT NULL)")
        # Every search scans the whole pending list, which has 4 MB by default.
        session.run_text(f"CREATE INDEX ON {TABLE_NAME} USING gin (words) WITH (gin_pending_list_limit = 256)")

    def insert_documents(self, session: SqlSession, documents: Mapping[int, Sequence[str]]) -> None:
        if rows := [(id, _format_vector(id, tokens)) for id, tokens in documents.items()]:
            session.run_text(_INSERT, session.backend.encode_rows(rows))

    def delete_documents(self, session: SqlSession, ids: Sequence[int]) -> None:
        if ids:
            session.run_text(f"DELETE FROM {TABLE_NAME} WHERE {_HAS_ID}", {"ids": list(ids)})

    def search_range(
        self, session: SqlSession, phrases: Sequence[Phrase], first: int, last: int, descending: bool, limit: int
    ) -> list[Match]:
        [(lowest, highest)] = session.run_text(f"SELECT coalesce(min(id), 0), coalesce(max(id), -1) FROM {TABLE_NAME}")
        first, last, matches = max(first, lowest), min(last, highest), list[Match]()
        sql = f"{_SEARCH_RANGE} {'DESC' * descending} LIMIT %(limit)s"
        for bits in (*BUCKET_BITS, None):
            if first > last or len(matches) == limit:
                break
            low, high, query = first, last, _format_query(phrases)
            if bits is not None:
                size = min(1 << bits, last - first + 1)
                low, high = (last - size + 1, last) if descending else (first, first + size - 1)
                query += f" & ({_format_bucket(low, bits)} | {_format_bucket(high, bits)})"
            params = {"query": query, "first": low, "last": high, "limit": limit - len(matches)}
            matches += map(Match._make, session.run_text(sql, params))
            first, last = (first, low - 1) if descending else (high + 1, last)
        return matches

    def search_ids(self, session: SqlSession, phrases: Sequence[Phrase], ids: Sequence[int]) -> list[Match]:
        params = {"query": _format_query(phrases), "ids": list(ids)}
        return list(map(Match._make, session.run_text(_SEARCH_IDS, params)))

    def iter_token_weights(self, session: SqlSession) -> Iterable[Row]:
        after = -1
        while (last := session.run_text(_PAGE_END, {"after": after})[0][0]) is not None:
            yield from session.run_text(_TOKEN_WEIGHTS, {"after": after, "last": last})
            after = last

    def purge_deleted_tokens(self, session: SqlSession) -> None:
        """A document's tokens are deleted with its row."""


def _format_bucket(id: int, bits: int) -> str:
    return f"'#{bits}.{id >> bits}'"


def _format_vector(id: int, tokens: Sequence[str]) -> str:
    ordered_count = len(tokens) if _fits_with_positions(tokens) else ORDERED_TOKEN_COUNT
    lexemes = [f"'{token}':{position}" for position, token in enumerate(tokens[:ordered_count], 1)]
    if ordered_count < len(tokens):
        lexemes += [_UNORDERED, *(f"'{token}'" for token in set(tokens[ordered_count:]))]
    return " ".join(lexemes + [_format_bucket(id, bits) for bits in BUCKET_BITS])


def _fits_with_positions(tokens: Sequence[str]) -> bool:
    return len(tokens) <= MAX_OCCURRENCES or (
        len(tokens) <= MAX_TOKEN_COUNT
        and max(Counter(tokens).values()) <= MAX_OCCURRENCES
        and len("".join(tokens).encode()) <= MAX_VOCABULARY_BYTES // 2
    )


def _format_query(phrases: Sequence[Phrase]) -> str:
    conditions = []
    for phrase in phrases:
        lexemes = [f"'{token}'" for token in phrase]
        ordered, unordered = " <-> ".join(lexemes), " & ".join([_UNORDERED, *lexemes])
        conditions.append(ordered if len(phrase) == 1 else f"({ordered} | {unordered})")
    return " & ".join(conditions)
