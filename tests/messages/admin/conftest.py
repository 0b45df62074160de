import subprocess

import pytest

from tests.projections.test_query_plans import plans  # noqa: F401
from tests.support import postgres


@pytest.fixture
def read_stored_bytes(database_url, tmp_path):
    def read_bytes():
        # In a child process, since closing the file here would drop this process's SQLite locks.
        command = ["cat", *(path for path in tmp_path.glob("ledger.db*") if path.is_file())]
        if database_url.startswith("postgresql"):
            schema = database_url.rpartition("=")[2]
            command = [postgres.find_bin_directory() / "pg_dump", f"--schema={schema}", database_url.partition("?")[0]]
        return subprocess.check_output(command)

    return read_bytes
