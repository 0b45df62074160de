"""An acknowledged commit survives whatever happens to SQLite's files, or the ledger raises an error."""

import shutil
import signal
import sqlite3
import stat
import subprocess
import sys
from contextlib import closing, suppress
from pathlib import Path

import apsw
import pytest

from sendledger import InvalidConfig, Messages, StoreUnavailable, WriteUncertain
from sendledger.adapters.qa import QA
from sendledger.store.backends.sqlite import locks
from sendledger.store.sql import SqlSession
from tests.store.helpers import open_store, run_sql, start_python

requires_ofd_locks = pytest.mark.skipif(not locks.supports_ofd_locks(), reason="requires Linux's OFD locks")

PRELUDE = """
import os, shutil, signal, sqlite3, subprocess, sys, threading, apsw
from sendledger import Messages
from sendledger.adapters.qa import QA
path = sys.argv[1]
messages = Messages(f"sqlite:///{path}", {"qa": QA()})

def enqueue_message():
    os.write(1, f"{messages.enqueue_sync('qa:ann', 'hi').id}\\n".encode())

def copy_files():
    for suffix in ("", "-wal", "-shm"):
        shutil.copy(path + suffix, f"{path}.copy{suffix}")

def read_files():
    for suffix in ("", "-wal", "-shm"):
        with open(path + suffix, "rb") as file:
            file.read(1)

def read_with_apsw():
    connection = apsw.Connection(path)
    connection.set_busy_timeout(5000)
    connection.execute("SELECT count(*) FROM sendledger_events").fetchall()
    connection.close()
"""

READ_AND_CLOSE = """
import sqlite3, sys
connection = sqlite3.connect(sys.argv[1])
connection.execute("SELECT * FROM sqlite_master").fetchall()
connection.close()
"""

TRY_WRITE = """
import sqlite3, sys
try:
    sqlite3.connect(sys.argv[1], timeout=0).execute("BEGIN IMMEDIATE")
except sqlite3.OperationalError as error:
    print(error, end="")
"""

INSERT_ORDER = "import sqlite3, sys; sqlite3.connect(sys.argv[1]).executescript('INSERT INTO orders VALUES (1)')"
KILL_SELF = "os.kill(os.getpid(), signal.SIGKILL)"


@pytest.fixture
def path(sqlite_url):
    return Path(sqlite_url.removeprefix("sqlite:///"))


@pytest.fixture
def messages(sqlite_url):
    return Messages(sqlite_url, {"qa": QA()})


def run_script(script, path):
    return subprocess.run([sys.executable, "-c", script, path], stdout=subprocess.PIPE, text=True, check=True).stdout


def read_acknowledged_ids(killed_process):
    message_ids = set(killed_process.communicate()[0].split())
    assert killed_process.returncode == -signal.SIGKILL
    return message_ids


def read_stored_ids(path):
    with closing(sqlite3.connect(path)) as connection:
        assert connection.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
        return {stream for (stream,) in connection.execute("SELECT stream FROM sendledger_events")}


def enqueue_message(messages):
    return messages.enqueue_sync("qa:ann", "hi").id


def get_mode(path):
    return stat.S_IMODE(Path(path).stat().st_mode)


def list_open_files(directory):
    targets = []
    for link in Path("/proc/self/fd").iterdir():
        with suppress(FileNotFoundError):
            targets.append(link.readlink())
    return [target for target in targets if target.parent == directory]


@requires_ofd_locks
@pytest.mark.parametrize("function_name", ["copy_files", "read_with_apsw"])
def test_commits_survive_sigkill_after_the_process_loses_its_posix_locks(path, function_name):
    script = f"""
enqueue_message()
{function_name}()
subprocess.run([sys.executable, "-c", {READ_AND_CLOSE!r}, path], check=True)
enqueue_message()
{KILL_SELF}
"""
    acknowledged_ids = read_acknowledged_ids(start_python(PRELUDE + script, path))
    assert len(acknowledged_ids) == 2
    assert read_stored_ids(path) == acknowledged_ids


@requires_ofd_locks
@pytest.mark.parametrize("function_name", ["read_files", "read_with_apsw"])
def test_concurrent_writers_lose_nothing_while_they_repeatedly_lose_their_posix_locks(path, function_name):
    script = f"""
enqueue_message()
def drop_locks():
    while True:
        {function_name}()
sys.setswitchinterval(0.0001)
threading.Thread(target=drop_locks, daemon=True).start()
for _ in range(99):
    enqueue_message()
{KILL_SELF}
"""
    writers = [start_python(PRELUDE + script, path) for _ in range(3)]
    acknowledged_ids = set().union(*map(read_acknowledged_ids, writers))
    assert len(acknowledged_ids) == 300
    assert read_stored_ids(path) == acknowledged_ids


@requires_ofd_locks
def test_the_write_lock_survives_a_close_during_the_transaction(sqlite_url, path):
    def read_shm_and_try_write(_):
        Path(f"{path}-shm").read_bytes()
        return run_script(TRY_WRITE, path)

    assert open_store(sqlite_url).database.write(read_shm_and_try_write) == "database is locked"
    assert run_script(TRY_WRITE, path) == ""


@requires_ofd_locks
def test_a_commit_during_the_lock_exchange_restarts_the_transaction(sqlite_url, path, monkeypatch):
    database = open_store(sqlite_url).database
    database.write(lambda session: session.run_text("CREATE TABLE orders (id)"))
    set_posix_lock = locks.LockDescriptor.set_posix_lock

    def unlock_and_commit_elsewhere(*arguments):
        monkeypatch.undo()
        set_posix_lock(*arguments)
        run_script(INSERT_ORDER, path)

    monkeypatch.setattr(locks.LockDescriptor, "set_posix_lock", unlock_and_commit_elsewhere)
    database.write(lambda session: session.run_text("INSERT INTO orders VALUES (2)"))
    assert run_sql(sqlite_url, "SELECT id FROM orders") == [(1,), (2,)]


@requires_ofd_locks
def test_an_open_write_transaction_excludes_the_other_sqlite_library(sqlite_url, path):
    database = open_store(f"{sqlite_url}?timeout=0.05").database
    with closing(apsw.Connection(str(path))) as connection:
        with pytest.raises(apsw.BusyError):
            database.write(lambda _: connection.execute("BEGIN IMMEDIATE"))
        connection.execute("BEGIN IMMEDIATE")
        with pytest.raises(StoreUnavailable, match="locked"):
            database.write(lambda _: None)


@requires_ofd_locks
def test_a_forked_child_does_not_keep_a_killed_parents_write_lock(path):
    script = f"""
from sendledger.store.database import Database
database = Database(f"sqlite:///{{path}}")
enqueue_message()
host_connection = sqlite3.connect(path)
host_connection.execute("SELECT * FROM sqlite_master").fetchall()
if not os.fork():
    os.read(0, 1)
    os._exit(0)
database.write(lambda _: {KILL_SELF})
"""
    with start_python(PRELUDE + script, path) as parent:
        assert parent.wait() == -signal.SIGKILL
        assert run_script(TRY_WRITE, path) == ""


@requires_ofd_locks
def test_closing_deletes_the_wal_and_closes_every_descriptor(sqlite_url, path):
    database = open_store(sqlite_url).database
    database.read(lambda _: database.read(lambda _: None))
    assert list_open_files(path.parent)
    database.close()
    assert (list(path.parent.iterdir()), list_open_files(path.parent)) == ([path], [])


@requires_ofd_locks
def test_closing_keeps_the_locks_of_the_hosts_connection_and_reuses_descriptors(sqlite_url, path):
    open_store(sqlite_url).database.close()
    with closing(sqlite3.connect(path, isolation_level=None)) as host_connection:
        host_connection.execute("BEGIN IMMEDIATE")
        descriptor_counts = set()
        for _ in range(3):
            open_store(sqlite_url).database.close()
            descriptor_counts.add(len(list_open_files(path.parent)))
        assert len(descriptor_counts) == 1
        assert run_script(TRY_WRITE, path) == "database is locked"
        assert Path(f"{path}-wal").exists()


@pytest.mark.parametrize(
    "suffixes",
    [
        ["-shm"],
        pytest.param(["-wal"], marks=requires_ofd_locks),
        pytest.param(["-wal", "-shm"], marks=requires_ofd_locks),
    ],
)
def test_deleting_a_side_file_stops_the_ledger_and_keeps_earlier_commits(messages, sqlite_url, path, suffixes):
    message_id = enqueue_message(messages)
    for suffix in suffixes:
        Path(f"{path}{suffix}").unlink()
    for _ in range(2):
        with pytest.raises(StoreUnavailable, match=f"deleted or replaced while in use: .*ledger.db{suffixes[0]}"):
            enqueue_message(messages)
    assert read_stored_ids(path) == {message_id}
    later_id = enqueue_message(Messages(sqlite_url, {"qa": QA()}))
    assert read_stored_ids(path) == {message_id, later_id}


def test_a_stopped_ledger_does_not_modify_a_newer_wal(sqlite_url, messages, path):
    open_store(sqlite_url).database.close()
    enqueue_message(messages)
    for suffix in ("-wal", "-shm"):
        Path(f"{path}{suffix}").unlink()
    acknowledged_ids = read_acknowledged_ids(start_python(f"{PRELUDE}enqueue_message()\n{KILL_SELF}", path))
    with pytest.raises(StoreUnavailable, match="deleted or replaced"):
        enqueue_message(messages)
    assert read_stored_ids(path) == acknowledged_ids


def test_replacing_the_database_file_stops_the_ledger_and_corrupts_neither_file(sqlite_url, messages, path, tmp_path):
    open_store(sqlite_url).database.close()
    backup_path = shutil.copy(path, tmp_path / "backup.db")
    message_id = enqueue_message(messages)
    moved_path = path.rename(tmp_path / "moved.db")
    backup_path.rename(path)
    with pytest.raises(StoreUnavailable, match="deleted or replaced"):
        enqueue_message(messages)
    assert (read_stored_ids(moved_path), read_stored_ids(path)) == ({message_id}, set())


def test_a_commit_to_a_deleted_wal_is_uncertain(messages, path, monkeypatch):
    enqueue_message(messages)
    run_text = SqlSession.run_text

    def delete_wal_before_commit(session, text, params=None):
        if text == "COMMIT":
            Path(f"{path}-wal").unlink()
        return run_text(session, text, params)

    monkeypatch.setattr(SqlSession, "run_text", delete_wal_before_commit)
    with pytest.raises(WriteUncertain, match="deleted or replaced"):
        enqueue_message(messages)


def test_without_ofd_locks_a_wal_deleted_by_a_second_library_is_detected(messages, path, monkeypatch):
    monkeypatch.setattr(locks, "supports_ofd_locks", lambda: False)
    message_id = enqueue_message(messages)
    with closing(apsw.Connection(str(path))) as connection:
        connection.execute("SELECT * FROM sendledger_events").fetchall()
    with pytest.raises(StoreUnavailable, match="deleted or replaced"):
        enqueue_message(messages)
    assert read_stored_ids(path) == {message_id}


def test_a_hard_linked_database_is_rejected_before_any_write(messages, path, tmp_path):
    path.touch()
    (link_path := tmp_path / "link.db").hardlink_to(path)
    with pytest.raises(InvalidConfig, match=r"ledger\.db has 2 hard links"):
        enqueue_message(messages)
    assert (set(tmp_path.iterdir()), path.read_bytes()) == ({path, link_path}, b"")
    link_path.unlink()
    assert {enqueue_message(messages)} == read_stored_ids(path)


def test_a_symbolic_link_shares_the_targets_wal(messages, path, tmp_path):
    (link_path := tmp_path / "link.db").symlink_to(path)
    linked_messages = Messages(f"sqlite:///{link_path}", {"qa": QA()})
    assert {enqueue_message(linked_messages), enqueue_message(messages)} == read_stored_ids(path)


@pytest.fixture
def run_with_bind_mount():
    if not shutil.which("unshare") or subprocess.run(["unshare", "--mount", "true"], capture_output=True).returncode:
        pytest.skip("creating a mount namespace requires root on Linux")

    def run_writer(source, target, database_path):
        mount = ["unshare", "--mount", "sh", "-c", 'mount --bind "$1" "$2" && shift 2 && exec "$@"', "sh"]
        writer = [sys.executable, "-c", f"{PRELUDE}enqueue_message()\n{KILL_SELF}", database_path]
        return subprocess.run([*mount, source, target, *writer], capture_output=True, text=True)

    return run_writer


@pytest.mark.parametrize("name", ["my bot.db", "my bot.db-wal"])
def test_a_bind_mounted_file_is_rejected_before_any_write(run_with_bind_mount, tmp_path, name):
    source, target = tmp_path / "volume.db", tmp_path / name
    source.touch()
    target.touch()
    result = run_with_bind_mount(source, target, tmp_path / "my bot.db")
    assert f"InvalidConfig: {target} is a mount point" in result.stderr
    assert "Mount the directory" in result.stderr
    assert (set(tmp_path.iterdir()), source.read_bytes()) == ({source, target}, b"")


def test_commits_in_a_bind_mounted_directory_survive_sigkill(run_with_bind_mount, tmp_path):
    source, target = tmp_path / "volume", tmp_path / "data"
    source.mkdir()
    target.mkdir()
    result = run_with_bind_mount(source, target, target / "bot.db")
    assert result.returncode == -signal.SIGKILL
    assert read_stored_ids(source / "bot.db") == {result.stdout.strip()}


@pytest.mark.parametrize("host_connects_first", [False, True])
async def test_side_files_are_private_although_the_database_file_is_not(messages, path, host_connects_first):
    path.touch()
    path.chmod(0o644)
    (workers_directory := Path(f"{path}-workers")).mkdir()
    workers_directory.chmod(0o755)
    with closing(sqlite3.connect(path)) as host_connection:
        if host_connects_first:
            host_connection.executescript("PRAGMA journal_mode = WAL; CREATE TABLE orders (id)")
            assert get_mode(f"{path}-wal") == 0o644
        async with messages:
            await messages.send("qa:ann", "hi")
            modes = [get_mode(f"{path}{suffix}") for suffix in ("", "-wal", "-shm", "-workers")]
    assert modes == [0o644, 0o600, 0o600, 0o700]


def test_the_wal_is_private_again_before_a_write_after_another_process_resets_its_mode(sqlite_url, path):
    database = open_store(sqlite_url).database
    path.chmod(0o644)
    database.read(lambda session: session.run_text("PRAGMA wal_checkpoint(TRUNCATE)"))
    run_script(READ_AND_CLOSE, path)
    assert get_mode(f"{path}-wal") == 0o644
    assert database.write(lambda _: get_mode(f"{path}-wal")) == 0o600
