"""Rows are bound to a `VALUES` list of a few fixed sizes."""

import sqlite3

import pytest

from sendledger.store.append import find_changed_streams
from sendledger.store.backends.sqlite.cursor import MAX_ROWS
from sendledger.store.database import Database
from sendledger.store.sql import SqlSession
from tests.store.helpers import open_store


@pytest.mark.parametrize("count", [1, 5, MAX_ROWS, MAX_ROWS + 1, 3 * MAX_ROWS - 1])
def test_every_row_and_no_padding_is_read(sqlite_url, count):
    expected = [(f"stream {number}", 1) for number in range(count)]
    changed = open_store(sqlite_url).database.read(lambda session: find_changed_streams(session, expected))
    assert changed == {stream for stream, _ in expected}


def test_a_statement_is_not_prepared_again_for_another_count_of_the_same_size(sqlite_url):
    open_store(sqlite_url)
    backend, prepared = Database(sqlite_url).backend, []
    connection = backend.engine.raw_connection()
    connection.driver_connection.set_authorizer(lambda *_: prepared.append(1) or sqlite3.SQLITE_OK)
    session = SqlSession(backend, connection)
    find_changed_streams(session, [("a", 1)] * 5)
    prepared.clear()
    find_changed_streams(session, [("a", 1)] * 6)
    connection.invalidate()
    assert prepared == []
