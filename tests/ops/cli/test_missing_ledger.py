"""Commands and methods that need an existing ledger reject a database without one."""

import psycopg
import pytest

from sendledger import InvalidConfig, Messages
from tests.store.helpers import run_sql

pytestmark = pytest.mark.both_databases

COMMANDS = (
    *("status", "list", "history key", "follow", "export", "verify", "rebuild", "retry key", "cancel key"),
    *("checkpoint", "stats"),
    *("resolve key --sent", "resume qa", "erase qa:ann --yes", "prune --before 90d --yes"),
    *("broadcast key", "backup backup.db", "mark-restored", "console --listen 127.0.0.1:0"),
)


def assert_nothing_created(database_url, directory):
    assert list(directory.glob("ledger.db*")) == []
    if database_url.startswith("postgresql"):
        with psycopg.connect(database_url.partition("?")[0]) as connection:
            schema = database_url.rpartition("=")[2]
            assert connection.execute("SELECT 1 FROM pg_namespace WHERE nspname = %s", [schema]).fetchall() == []


def test_commands_reject_a_missing_ledger(cli, database_url, tmp_path):
    cli.configure(f'database = "{database_url}"\n')
    for command in COMMANDS:
        cli(*command.split()).assert_rejected("holds no ledger")
    assert_nothing_created(database_url, tmp_path)


def test_commands_reject_a_database_with_other_tables(cli, sqlite_url):
    run_sql(sqlite_url, "CREATE TABLE orders (id INTEGER)")
    cli.configure(f'database = "{sqlite_url}"\n')
    cli("verify").assert_rejected("ledger.db", "holds no ledger")
    assert run_sql(sqlite_url, "SELECT name FROM sqlite_master") == [("orders",)]


async def test_maintenance_methods_reject_a_missing_ledger_and_counts_creates_it(database_url, tmp_path):
    state = Messages(database_url).state
    for call in (
        *(state.verify, state.rebuild, state.mark_restored),
        *(lambda: state.erase("qa:ann"), lambda: state.prune(0), lambda: state.backup(tmp_path / "ledger.db.backup")),
    ):
        with pytest.raises(InvalidConfig, match="holds no ledger"):
            await call()
    assert_nothing_created(database_url, tmp_path)
    assert await state.counts() == {}
    assert (await state.verify()).ok
