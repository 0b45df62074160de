"""Write transactions on a direct connection reuse their statements' plans."""

from math import inf

import pytest

from sendledger.store.backends.postgres import statements
from tests.store.helpers import create_changeset, open_store

PREPARED_INSERTS = """SELECT name, generic_plans + custom_plans FROM pg_prepared_statements
    WHERE starts_with(statement, 'INSERT INTO sendledger_jobs')"""


def list_prepared_inserts(store):
    return store.database.read(lambda session: session.run_text(PREPARED_INSERTS))


def append_messages(store, count):
    for index in range(count):
        assert not store.append([create_changeset(f"stream-{index}")]).rejections


def test_commits_share_one_prepared_statement(postgres_url, monkeypatch):
    monkeypatch.setattr(statements, "MAX_PLAN_AGE_SECONDS", inf)
    append_messages(store := open_store(postgres_url), 8)
    assert [execution_count for _, execution_count in list_prepared_inserts(store)] == [8]


def test_expired_statements_are_deallocated(postgres_url, monkeypatch):
    monkeypatch.setattr(statements, "MAX_PLAN_AGE_SECONDS", 0)
    append_messages(store := open_store(postgres_url), 3)
    assert store.database.read(lambda session: session.run_text("SELECT count(*) FROM pg_prepared_statements")) == [
        (1,)
    ]


def test_a_statement_that_was_skipped_after_an_error_is_prepared_again(postgres_url, monkeypatch):
    def fail_and_retry(session):
        session.run_text("DELETE FROM missing_table")
        with pytest.raises(session.backend.engine.dialect.loaded_dbapi.Error, match="missing_table"):
            session.run_text("SELECT 42")
        session.run_text("ROLLBACK")
        session.backend.begin_write(session)
        return session.run_text("SELECT 42")

    monkeypatch.setattr(statements, "MAX_PLAN_AGE_SECONDS", inf)
    assert open_store(postgres_url).database.write(fail_and_retry) == [(42,)]


def test_commits_continue_after_another_process_replaces_the_tables(postgres_url, monkeypatch):
    monkeypatch.setattr(statements, "MAX_PLAN_AGE_SECONDS", inf)
    append_messages(store := open_store(postgres_url), 8)
    open_store(postgres_url).rebuild()
    store.append([create_changeset("after-rebuild")])
    assert store.database.read(lambda session: session.run_text("SELECT count(*) FROM sendledger_jobs")) == [(9,)]
