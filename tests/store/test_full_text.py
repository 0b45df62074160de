"""The work for a page of a text search does not grow with the index. It is counted, since timings vary."""

import pytest

from sendledger.store.sql import SqlSession
from tests.store.helpers import open_store

pytestmark = pytest.mark.both_databases

SMALL_DOCUMENT_COUNT, LARGE_DOCUMENT_COUNT, PAGE_SIZE = 5000, 50_000, 20
ID_STEP = 10
"""As for messages of five events."""
QUERIES = [[("common",)], [("rare",)], [("common",), ("rare",)], [("common", "phrase")]]


def fill_index(database, count):
    def replace_documents(session):
        session.run_text("DROP TABLE sendledger_words")
        session.backend.full_text.create_table(session)
        session.backend.full_text.insert_documents(session, documents)

    documents = {number * ID_STEP: ["common", "phrase"] for number in range(count)}
    for number in range(0, count, count // PAGE_SIZE):
        documents[number * ID_STEP].append("rare")
    database.write(replace_documents)


def count_index_rows(plan):
    own_count = plan["Actual Rows"] * plan["Actual Loops"] + plan.get("Rows Removed by Filter", 0)
    return max([own_count, *map(count_index_rows, plan.get("Plans", []))])


def count_work(database, phrases, descending):
    """Return SQLite's virtual machine steps, which include FTS5's page reads, or the rows that PostgreSQL visits."""
    counts = []

    class ExplainingSession(SqlSession):
        def run_text(self, sql, params=None):
            [([result],)] = super().run_text(f"EXPLAIN (ANALYZE, FORMAT JSON) {sql}", params)
            counts.append(count_index_rows(result["Plan"]))
            return super().run_text(sql, params)

    def search(session):
        if database.backend.engine.name == "sqlite":
            session.connection.set_progress_handler(lambda: counts.append(1), 1)
        else:
            session = ExplainingSession(session.backend, session.connection)
        assert (
            len(session.backend.full_text.search_range(session, phrases, 0, 1 << 62, descending, PAGE_SIZE))
            == PAGE_SIZE
        )

    database.read(search)
    database.close()
    return sum(counts)


def test_work_for_a_page_does_not_grow_with_the_index(database_url):
    database, counts = open_store(database_url).database, []
    for size in (SMALL_DOCUMENT_COUNT, LARGE_DOCUMENT_COUNT):
        fill_index(database, size)
        counts.append([count_work(database, query, descending) for query in QUERIES for descending in (False, True)])
    assert max(large / small for small, large in zip(*counts, strict=True)) < 2, counts
