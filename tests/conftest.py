import fcntl
import gc
import secrets

import psycopg
import pytest

from sendledger.replay import redacted_logging
from tests.support import postgres
from tests.support.idle_clock import IdleClock
from tests.support.server_process import skip_or_fail

_SERVER = pytest.StashKey[postgres.Postgres]()


def pytest_configure(config):
    config.addinivalue_line(
        "markers", "both_databases: `database_url` is SQLite, then PostgreSQL (default: only SQLite)"
    )
    config.addinivalue_line("markers", "sqlite_only: exempts a slow test from its module's `both_databases`")
    config.addinivalue_line("markers", "postgres: needs PostgreSQL; added to every test that uses a PostgreSQL fixture")
    # xdist's workers share the server of the process that starts them.
    shared_directory = getattr(config, "workerinput", {}).get("postgres")
    config.stash[_SERVER] = postgres.Postgres(shared_directory)
    if shared_directory is None:
        config.add_cleanup(config.stash[_SERVER].remove)


@pytest.hookimpl(optionalhook=True)
def pytest_configure_node(node):
    node.workerinput["postgres"] = str(node.config.stash[_SERVER].directory)


def pytest_generate_tests(metafunc):
    if "database_url" in metafunc.fixturenames:
        test = metafunc.definition
        backends = ["sqlite"]
        if test.get_closest_marker("both_databases") and not test.get_closest_marker("sqlite_only"):
            backends.append(pytest.param("postgres", marks=pytest.mark.postgres))
        metafunc.parametrize("database_url", backends, indirect=True)


def pytest_collection_modifyitems(items):
    # The simulations take longest, so at the end they would leave the other workers idle.
    items.sort(key=lambda item: not item.nodeid.startswith("tests/testkit/test_simulation.py"))


def pytest_itemcollected(item):
    if "postgres_installed" in getattr(item, "fixturenames", ()):
        item.add_marker(pytest.mark.postgres)


def pytest_runtest_logstart():
    """Free the previous test's garbage, and exclude every surviving object from later collections.

    A collection during a test then visits only that test's objects. One over the whole heap takes seconds, which
    exceeds the timeouts of tests and of PostgreSQL write transactions.
    """
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def reset_logging():
    """Prevent an earlier test from suppressing a log record as a repeat, or from redacting text with its secrets."""
    redacted_logging.flush_repeat_counts()
    redacted_logging._REGISTERED_SECRETS.clear()


@pytest.fixture
def idle_clock():
    """Run the test on an `IdleClock`. Request it before any fixture that starts an engine, as `usefixtures` does."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        IdleClock().install(monkeypatch)
        yield


@pytest.fixture
def sqlite_url(tmp_path):
    """The URL of an empty SQLite database, for SQLite-specific tests."""
    return f"sqlite:///{tmp_path / 'ledger.db'}"


@pytest.fixture(scope="session")
def postgres_installed():
    if postgres.find_bin_directory() is None:
        skip_or_fail(postgres.NOT_INSTALLED_MESSAGE)


@pytest.fixture(scope="session")
def postgres_server(request, postgres_installed):
    server = request.config.stash[_SERVER]
    with (server.directory / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if server.url is None:
            server.create(fsync=False)
    return server


@pytest.fixture
def postgres_url(postgres_server):
    """The URL of a PostgreSQL schema that does not exist yet."""
    schema = f"test_{secrets.token_hex(6)}"
    yield f"{postgres_server.url}?schema={schema}&application_name={schema}"
    with psycopg.connect(postgres_server.url, autocommit=True) as connection:
        terminate_sessions = "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE application_name = %s"
        connection.execute(terminate_sessions, [schema])
        connection.execute(f"DROP SCHEMA IF EXISTS {schema} CASCADE")


@pytest.fixture
def database_url(request):
    """The URL of an empty database, parametrized by backend: see `pytest_generate_tests`."""
    return request.getfixturevalue(f"{request.param}_url")
