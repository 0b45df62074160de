"""The interface of a database's full-text index. A document is a list of tokens, with an integer id.

A token contains no ASCII character other than lowercase letters and digits, so it is never query syntax.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, Protocol

from ...domain.text_search import Phrase
from ..sql import Row, SqlSession

TABLE_NAME = "sendledger_words"
ORDERED_TOKEN_COUNT = 255
"""Every index knows the order of this many tokens at the start of a document."""
CHECKSUM_MODULUS = (1 << 31) - 1


class Match(NamedTuple):
    id: int
    is_exact: bool
    """False if the document has all the tokens, but the index does not know their order."""


class FullTextIndex(Protocol):
    def create_table(self, session: SqlSession) -> None: ...

    def insert_documents(self, session: SqlSession, documents: Mapping[int, Sequence[str]]) -> None: ...

    def delete_documents(self, session: SqlSession, ids: Sequence[int]) -> None: ...

    def search_range(
        self, session: SqlSession, phrases: Sequence[Phrase], first: int, last: int, descending: bool, limit: int
    ) -> list[Match]:
        """Return, in the order of ids, the first `limit` documents from `first` to `last` that have all `phrases`."""

    def search_ids(self, session: SqlSession, phrases: Sequence[Phrase], ids: Sequence[int]) -> list[Match]:
        """Return the documents among `ids` that have all `phrases`."""

    def iter_token_weights(self, session: SqlSession) -> Iterable[Row]:
        """Yield tokens with weights, modulo `CHECKSUM_MODULUS`. A token can be repeated. Needs a snapshot.

        Each document that has a token adds its id to the weight, and again its id times each of the token's positions
        from 1 to `ORDERED_TOKEN_COUNT`.
        """

    def purge_deleted_tokens(self, session: SqlSession) -> None:
        """Remove the tokens of deleted documents from the index's live rows, which a copy of the database includes."""
