"""A real PgBouncer on loopback, in front of a test's PostgreSQL server."""

import os
import shutil
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from sqlalchemy import make_url

from tests.support.ports import allocate_port
from tests.support.postgres import get_unprivileged_user
from tests.support.server_process import run_server_process, skip_or_fail

NOT_INSTALLED_MESSAGE = "PgBouncer is not installed: put pgbouncer on the PATH, or its path in PGBOUNCER"


@contextmanager
def start_pgbouncer(database_url, pool_mode, **settings):
    """Yields `database_url` with the pooler's port. `settings` go into the [pgbouncer] section."""
    binary = os.environ.get("PGBOUNCER") or shutil.which("pgbouncer") or shutil.which("/usr/sbin/pgbouncer")
    if binary is None:
        skip_or_fail(NOT_INSTALLED_MESSAGE)
    url, port, user = make_url(database_url), allocate_port(), get_unprivileged_user()
    with TemporaryDirectory(prefix="sendledger-pgbouncer-") as directory_name:
        directory = Path(directory_name)
        if user:
            os.chown(directory, user["user"], user["group"])
        settings |= {
            "listen_addr": "127.0.0.1",
            "listen_port": port,
            "unix_socket_dir": "",
            "auth_type": "md5",
            "auth_file": "users",
            "pool_mode": pool_mode,
        }
        lines = ["[databases]", f"* = host={url.host} port={url.port}", "[pgbouncer]"]
        lines += [f"{name} = {value}" for name, value in settings.items()]
        (directory / "pgbouncer.ini").write_text("\n".join(lines) + "\n")
        (directory / "users").write_text(f'"{url.username}" "{url.password}"\n')
        with run_server_process([binary, "pgbouncer.ini"], directory, port, **user):
            yield url.set(port=port).render_as_string(hide_password=False)
