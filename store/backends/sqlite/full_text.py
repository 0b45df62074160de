"""The full-text index as an FTS5 table."""

import sqlite3
from collections.abc import Iterable, Mapping, Sequence

from msgspec import json

from ....domain.text_search import Phrase
from ...sql import Row, SqlSession
from ..full_text import CHECKSUM_MODULUS, ORDERED_TOKEN_COUNT, TABLE_NAME, Match
from .cursor import format_values_placeholder

CONTENTLESS_DELETE_VERSION = (3, 43)
"""An earlier SQLite must store each document's tokens to be able to delete it."""

_INSERT = f"INSERT INTO {TABLE_NAME} (rowid, words) SELECT * FROM {format_values_placeholder(2)} LIMIT :count + 0"
_HAS_ID = "rowid IN (SELECT value FROM json_each(:ids))"
_SEARCH = f"SELECT rowid FROM {TABLE_NAME} WHERE words MATCH :query"
_TOKEN_WEIGHTS = f"""SELECT term,
    sum(DISTINCT doc) + sum(doc * ("offset" + 1) % {CHECKSUM_MODULUS} * ("offset" < {ORDERED_TOKEN_COUNT}))
    FROM temp.terms WHERE term > :after GROUP BY term ORDER BY term LIMIT 5000"""


class Fts5Index:
    def create_table(self, session: SqlSession) -> None:
        is_contentless = sqlite3.sqlite_version_info >= CONTENTLESS_DELETE_VERSION
        options = ", content = '', contentless_delete = 1" if is_contentless else ""
        # This tokenizer splits at spaces, and leaves every non-ASCII character as it is.
        session.run_text(f"CREATE VIRTUAL TABLE {TABLE_NAME} USING fts5(words, tokenize = ascii{options})")

    def insert_documents(self, session: SqlSession, documents: Mapping[int, Sequence[str]]) -> None:
        # FTS5 starts a new segment whenever a rowid is lower than the previous one.
        if rows := [(id, " ".join(documents[id])) for id in sorted(documents)]:
            session.run_text(_INSERT, {"rows": rows})

    def delete_documents(self, session: SqlSession, ids: Sequence[int]) -> None:
        if ids:
            session.run_text(f"DELETE FROM {TABLE_NAME} WHERE {_HAS_ID}", {"ids": json.encode(ids).decode()})

    def search_range(
        self, session: SqlSession, phrases: Sequence[Phrase], first: int, last: int, descending: bool, limit: int
    ) -> list[Match]:
        sql = f"{_SEARCH} AND rowid BETWEEN :first AND :last ORDER BY rowid {'DESC' * descending} LIMIT :limit"
        params = {"query": _format_query(phrases), "first": first, "last": last, "limit": limit}
        return [Match(id, True) for (id,) in session.run_text(sql, params)]

    def search_ids(self, session: SqlSession, phrases: Sequence[Phrase], ids: Sequence[int]) -> list[Match]:
        params = {"query": _format_query(phrases), "ids": json.encode(ids).decode()}
        return [Match(id, True) for (id,) in session.run_text(f"{_SEARCH} AND {_HAS_ID}", params)]

    def iter_token_weights(self, session: SqlSession) -> Iterable[Row]:
        session.run_text(f"CREATE VIRTUAL TABLE IF NOT EXISTS temp.terms USING fts5vocab(main, {TABLE_NAME}, instance)")
        after = ""
        while page := session.run_text(_TOKEN_WEIGHTS, {"after": after}):
            yield from page
            after = page[-1][0]

    def purge_deleted_tokens(self, session: SqlSession) -> None:
        # A deletion only adds a marker. The tokens remain in their segments until those are merged.
        session.run_text(f"INSERT INTO {TABLE_NAME} ({TABLE_NAME}) VALUES ('optimize')")


def _format_query(phrases: Sequence[Phrase]) -> str:
    return " AND ".join(f'"{" ".join(phrase)}"' for phrase in phrases)
