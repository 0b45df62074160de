"""A ledger of format 1 is migrated whole, wherever its process is killed."""

import sqlite3
from contextlib import closing
from itertools import count

import pytest
from sqlalchemy import MetaData, Table

from sendledger.projections import READ_MODELS
from sendledger.store import schema
from sendledger.store.database import Database
from sendledger.store.maintenance.integrity_check import IntegrityCheck
from sendledger.store.projection import Rows
from sendledger.store.sql import SqlSession
from tests.store.helpers import FORMATS, copy_ledger, open_store
from tests.support.processes import KILLED, CrashAt, run_worker

EVENTS_SQL = "SELECT position, stream, version, topic, state, token FROM sendledger_events ORDER BY position"
PRIMARY_TABLES = (schema.meta, schema.events, schema.blobs, schema.workers, schema.leases, schema.staged)


def read_fixture(sql):
    with closing(sqlite3.connect(f"file:{FORMATS / 'format-1.sqlite'}?immutable=1", uri=True)) as connection:
        cursor = connection.execute(sql)
        return [column[0] for column in cursor.description], cursor.fetchall()


def load_fixture_into_postgres(url):
    """Replace the schema of `url` by the fixture's primary tables, with only the columns of format 1."""

    def write(session):
        for name in session.backend.list_tables(session):
            session.run_text(f"DROP TABLE {name}")
        for table in PRIMARY_TABLES:
            session.create_table(table)
            names, rows = read_fixture(f"SELECT * FROM {table.name}")
            for name in set(table.c.keys()) - set(names):
                session.run_text(f"ALTER TABLE {table.name} DROP COLUMN {name}")
            Rows(session, Table(table.name, MetaData(), *(table.c[name]._copy() for name in names))).insert(rows)
        session.run_text("DROP INDEX sendledger_leases_epoch")

    with closing(Database(url)) as database:
        database.read(database.backend.prepare)
        database.write(write)


async def open_with_crash(url, step):
    """There is one step after each write whose keyword differs from the previous one's, which includes each COMMIT."""
    crash, run_text, keywords = CrashAt(step), SqlSession.run_text, ["SELECT"]

    def run_with_step(session, sql, params=None):
        rows = run_text(session, sql, params)
        if (keyword := sql.split()[0]) not in ("SELECT", "PRAGMA", keywords[-1]):
            keywords.append(keyword)
            crash.step()
        return rows

    SqlSession.run_text = run_with_step
    open_store(url)


@pytest.mark.both_databases
async def test_migration_survives_sigkill_after_each_kind_of_write(database_url, tmp_path):
    _, expected_events = read_fixture(EVENTS_SQL)
    for step in count(1):
        if database_url.startswith("sqlite"):
            (directory := tmp_path / str(step)).mkdir()
            url = copy_ledger(1, directory)
        else:
            load_fixture_into_postgres(url := database_url)
        exit_code = await run_worker(open_with_crash, url, step)
        with closing(open_store(url).database) as database:
            assert database.read(lambda session: session.run_text(EVENTS_SQL)) == expected_events
            assert IntegrityCheck(database, READ_MODELS, lambda *_: ()).run().problems == [], step
        if exit_code != KILLED:
            break
    assert exit_code == 0 and step > 15
