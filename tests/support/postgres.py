"""A real PostgreSQL server on loopback, in a temporary directory."""

import os
import pwd
import secrets
import shutil
import subprocess
from contextlib import contextmanager
from pathlib import Path
from tempfile import mkdtemp

from tests.support.ports import allocate_port

NOT_INSTALLED_MESSAGE = "PostgreSQL's server is not installed: `apt-get install postgresql`, or put initdb on the PATH"


def find_bin_directory():
    """Return the directory of `initdb`, or None. Debian does not put it on the PATH."""
    candidates = [*sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb")), shutil.which("initdb")]
    return next((Path(path).resolve().parent for path in reversed(candidates) if path), None)


class Postgres:
    """All state is stored in `directory`, so that several processes can control one server."""

    def __init__(self, directory=None):
        # When tests run as root, the server's user cannot access pytest's temporary directory.
        self.directory = Path(directory or mkdtemp(prefix="sendledger-postgres-"))
        self._data_directory, self._url_path = self.directory / "data", self.directory / "url"

    @property
    def url(self):
        return self._url_path.read_text() if self._url_path.exists() else None

    def create(self, *, fsync):
        port = allocate_port()
        password = secrets.token_hex(8)
        (self.directory / "password").write_text(password)
        if user := get_unprivileged_user():
            for path in (self.directory, self.directory / "password"):
                os.chown(path, user["user"], user["group"])
        auth_options = ["--username=ledger", "--pwfile=password", "--auth=md5"]
        self._run_program("initdb", *auth_options, "--encoding=UTF8", "--no-locale", "--no-sync")
        with (self._data_directory / "postgresql.conf").open("a") as settings:
            settings.write(f"listen_addresses = '127.0.0.1'\nport = {port}\nunix_socket_directories = ''\n")
            settings.write(f"max_connections = 300\nfsync = {'on' if fsync else 'off'}\n")
        self.start()
        self._url_path.write_text(f"postgresql://ledger:{password}@127.0.0.1:{port}/postgres")

    def start(self):
        self._run_program("pg_ctl", "start", "--wait", "--log=log")

    def crash(self):
        """Stop without a checkpoint, so that the next start runs crash recovery."""
        self._run_program("pg_ctl", "stop", "--wait", "--mode=immediate")

    def remove(self):
        if (self._data_directory / "postmaster.pid").exists():
            self.crash()
        shutil.rmtree(self.directory)

    def _run_program(self, program, *arguments):
        command = [find_bin_directory() / program, "--pgdata", self._data_directory, *arguments]
        result = subprocess.run(command, cwd=self.directory, capture_output=True, text=True, **get_unprivileged_user())
        assert result.returncode == 0, result.stderr


@contextmanager
def start_dedicated_server(*, fsync=True):
    """Yield a dedicated server, which the caller may crash and restart."""
    server = Postgres()
    try:
        server.create(fsync=fsync)
        yield server
    finally:
        server.remove()


def get_unprivileged_user():
    """Return the `subprocess` arguments to run as `nobody` if this is root, since PostgreSQL rejects root."""
    if os.geteuid() != 0:
        return {}
    nobody = pwd.getpwnam("nobody")
    return {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
