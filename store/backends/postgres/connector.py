"""Parses a postgresql:// URL, opens connections, and detects the default schema and a pooler's mode."""

import re
import threading
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import psycopg
from psycopg.conninfo import make_conninfo
from sqlalchemy import URL

from ....domain.errors import IncompatibleStore, InvalidConfig
from ..base import parse_lock_timeout
from .cursor import BatchingCursor, Connection, build_local_settings
from .statements import Statement, StatementCache

type PoolMode = Literal["session", "transaction"]

LOCK_TIMEOUT_SECONDS = 10.0
PROBE_ROUND_COUNT = 16

# The only session settings. They are made on direct connections alone, where the server's peer is this process.
_KEEPALIVES = """SET tcp_user_timeout = 10000;
    SET tcp_keepalives_idle = 5; SET tcp_keepalives_interval = 2; SET tcp_keepalives_count = 3"""
_LOCAL_SETTINGS = {
    # A write transaction sets its own. A read snapshot may stay open for as long as a backup takes.
    "idle_in_transaction_session_timeout": 0,
    "log_parameter_max_length_on_error": 0,
    # The job table's size changes faster than its statistics, and every query has a matching index.
    "enable_seqscan": "off",
    "enable_hashjoin": "off",
    "enable_mergejoin": "off",
    "jit": "off",
}


# With the system's defaults, a connection to an unreachable host hangs for about 15 minutes.
_DEFAULTS: dict[str, Any] = {
    "connect_timeout": 5,
    "keepalives_idle": 5,
    "keepalives_interval": 2,
    "keepalives_count": 3,
    "tcp_user_timeout": 10_000,
    "fallback_application_name": "sendledger",
}


class Settings(NamedTuple):
    name: str
    conninfo: str
    schema: str | None
    lock_timeout: float


def parse_url(url: URL) -> Settings:
    """No error message repeats a part of `url` that could be a password."""
    if "@" in f"{url.host}{url.database}{dict(url.query).keys()}":
        raise InvalidConfig("write an @ in the database's password as %40")
    options: dict[str, Any] = {name: ",".join(values) for name, values in url.normalized_query.items()}
    options.pop("timeout", None)
    schema = options.pop("schema", None)
    if schema is not None and not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]{0,62}", schema):
        raise InvalidConfig("the schema in the database URL must be up to 63 letters, digits and underscores")
    url_fields = {
        "host": url.host,
        "port": url.port,
        "dbname": url.database,
        "user": url.username,
        "password": url.password,
    }
    parameters: dict[str, Any] = {name: value for name, value in url_fields.items() if value} | options
    try:
        conninfo = make_conninfo(**_DEFAULTS | parameters | {"client_encoding": "UTF8"})
    except psycopg.Error, TypeError, ValueError:
        known = {option.keyword.decode() for option in psycopg.pq.Conninfo.get_defaults()}
        unknown = sorted(options.keys() - known)
        problem = f"unknown option {unknown[0]!r}" if unknown else "a character that cannot be sent"
        raise InvalidConfig(f"{problem} in the database URL") from None
    server = ":".join(str(parameters[part]) for part in ("host", "port") if part in parameters)
    name = f"postgresql://{server}/{parameters.get('dbname', '')}" + (f"?schema={schema}" if schema else "")
    return Settings(name, conninfo, schema, parse_lock_timeout(url, LOCK_TIMEOUT_SECONDS))


class Connector:
    def __init__(self, settings: Settings) -> None:
        self.schema = settings.schema
        self.pool_mode: PoolMode | None = None
        """None until a connection has reached a pooler."""
        self.lock_timeout_milliseconds = max(1, round(settings.lock_timeout * 1000))
        self.write_cursors = threading.local()
        """Its attribute `current` is the cursor of this thread's latest write transaction."""
        self._settings = settings
        self._local_settings: Statement | None = None

    def connect(self, *, recheck_pool_mode: bool = False) -> Connection:
        """`recheck_pool_mode` is for after a lost connection, since a pooler can restart in another mode."""
        connection = self._open_connection()
        try:
            if connection.info.parameter_status("server_encoding") != "UTF8":
                raise IncompatibleStore(
                    f"{self._settings.name} cannot store all of Unicode: create it with ENCODING 'UTF8'"
                )
            if is_direct(connection):
                connection.execute(_KEEPALIVES)
                connection.statement_cache = StatementCache()
            elif self.pool_mode is None or (recheck_pool_mode and self.pool_mode == "session"):
                self.pool_mode = detect_pool_mode(connection, self._open_connection, self._settings.name)
            if self.schema is None:
                [(self.schema,)] = connection.execute("SELECT current_schema()")
                self._local_settings = None
        except BaseException:
            connection.close()
            raise
        return connection

    def create_cursor(self, connection: Connection) -> BatchingCursor:
        if (local_settings := self._local_settings) is None:
            settings = _LOCAL_SETTINGS | {"lock_timeout": self.lock_timeout_milliseconds}
            if self.schema is not None:
                settings["search_path"] = '"{}"'.format(self.schema.replace('"', '""'))
            local_settings = self._local_settings = build_local_settings(settings)
        return BatchingCursor(connection, local_settings)

    def _open_connection(self) -> Connection:
        # psycopg must prepare no statement of its own, since the peer may be a pooler.
        return Connection.connect(self._settings.conninfo, autocommit=True, prepare_threshold=None)


def is_direct(connection: Connection) -> bool:
    """A pooler handles cancel requests itself, so the process id that it reports at startup is not the server's."""
    return connection.info.backend_pid == _query_backend_pid(connection)


def detect_pool_mode(connection: Connection, connect: Callable[[], Connection], database_name: str) -> PoolMode:
    """Detect a pooler's mode without changing session state. Raises `IncompatibleStore` in statement mode.

    In session mode two clients keep two different server processes. In transaction mode, clients that alternate get
    the same process if the pool is LIFO, and changing ones if it is round-robin or busy.
    """
    try:
        with connection.transaction():
            first_pid = _query_backend_pid(connection)
    except psycopg.Error as error:
        if "statement pooling" not in str(error):
            raise
        raise IncompatibleStore(
            f"{database_name} is a pooler with pool_mode = statement, which allows no transactions: "
            "set pool_mode to transaction or session, or connect to the server directly"
        ) from None
    with connect() as second_connection:
        second_pid = _query_backend_pid(second_connection)
        # Two queries in a row on one client expose a round-robin pool of two.
        expected_pids = [(connection, first_pid), (connection, first_pid), (second_connection, second_pid)]
        is_stable = first_pid != second_pid and all(
            _query_backend_pid(client) == pid for client, pid in expected_pids * PROBE_ROUND_COUNT
        )
    return "session" if is_stable else "transaction"


def _query_backend_pid(connection: Connection) -> int:
    [(pid,)] = connection.execute("SELECT pg_backend_pid()")
    return int(pid)
