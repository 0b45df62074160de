"""What a call journal proves, and what it does not."""

import errno
import os
import shutil
import signal
import stat
import tempfile
from pathlib import Path

import pytest
from msgspec.structs import replace

from sendledger.domain.failure import CRASHED_BEFORE_WRITE, Failure
from sendledger.domain.outbound.events import AttemptStarted
from sendledger.domain.receipt import ReceiptPart
from sendledger.store.call_journal import files
from sendledger.store.call_journal.reader import find_call_result, remove_obsolete_records
from sendledger.store.call_journal.writer import REOPEN_SECONDS, CallJournal
from sendledger.store.database import Database
from tests.support.processes import KILLED, Worker, kill_current_process, run_worker
from tests.support.wait import wait_until

ATTEMPT = AttemptStarted(100.0, 1, 0, 130.0, "worker", 5.0, "boot")
PARTS = (ReceiptPart("7", raw={"text": "private words"}),)


@pytest.fixture
def directory(tmp_path):
    (tmp_path / "data").mkdir()
    return tmp_path / "data"


@pytest.fixture
def backend(directory):
    return create_backend(directory)


@pytest.fixture
def journal(backend):
    journal = CallJournal(backend, "worker")
    yield journal
    journal.close()


def create_backend(directory):
    return Database(f"sqlite:///{directory}/ledger.db").backend


def get_journal_path(directory):
    return directory / "ledger.db-workers" / "worker.calls"


def find_result(backend, call=ATTEMPT, message_id="id", boot_id="boot"):
    return find_call_result(backend, message_id, call, boot_id)


def fail_with(error_number):
    def raise_error(*_, **__):
        raise OSError(error_number, os.strerror(error_number))

    return raise_error


async def crash_after_steps(directory, step_count, result):
    entry = CallJournal(create_backend(directory), "worker").create_entry("id", ATTEMPT)
    steps = [entry.try_mark_written, lambda: entry.record_result(result), lambda: entry.__exit__(None)]
    for step in steps[:step_count]:
        step()
    kill_current_process()


@pytest.mark.parametrize(
    ("step_count", "result", "expected"),
    [
        (0, PARTS, CRASHED_BEFORE_WRITE),
        (1, PARTS, None),
        (2, PARTS, PARTS),
        (2, (), ()),
        (2, Failure("rate_limit", "slow down", True, 3.0), Failure("rate_limit", "slow down", True, 3.0)),
        (3, PARTS, None),
    ],
)
async def test_last_step_survives_sigkill(directory, backend, step_count, result, expected):
    assert await run_worker(crash_after_steps, directory, step_count, result) == KILLED
    assert find_result(backend) == expected


async def stop_before_write(directory):
    CallJournal(create_backend(directory), "worker").create_entry("id", ATTEMPT)
    (directory / "ready").touch()
    os.kill(os.getpid(), signal.SIGSTOP)


async def test_stopped_process_proves_nothing_until_it_is_killed(directory, backend):
    with Worker(stop_before_write, directory):
        await wait_until((directory / "ready").exists)
        assert find_result(backend) is None
        remove_obsolete_records(Database(f"sqlite:///{directory}/ledger.db"))
    assert find_result(backend) == CRASHED_BEFORE_WRITE


def test_not_written_applies_only_to_the_same_call_and_boot(backend, journal):
    journal.create_entry("id", ATTEMPT)
    journal.close()
    assert find_result(backend) == CRASHED_BEFORE_WRITE
    assert find_result(backend, boot_id="next boot") is None
    assert find_result(backend, message_id="other") is None
    for fields in ({"number": 2}, {"worker": "other"}, {"monotonic_time": 5.5}):
        assert find_result(backend, replace(ATTEMPT, **fields)) is None


def test_result_is_valid_after_a_reboot(backend, journal):
    journal.create_entry("id", ATTEMPT).record_result(PARTS)
    journal.close()
    assert find_result(backend, boot_id="next boot") == PARTS


@pytest.mark.parametrize("restore", ["elsewhere", "over the files", "after deleting the files", "only the journal"])
async def test_copy_from_before_the_write_proves_nothing(tmp_path, directory, journal, restore):
    entry = journal.create_entry("id", ATTEMPT)
    copy = shutil.copytree(directory, tmp_path / "copy")
    assert entry.try_mark_written()
    journal.close()
    # A file system's timestamps can have the resolution of a timer tick.
    copied_at = get_journal_path(copy).stat().st_ctime_ns
    await wait_until(lambda: (tmp_path.touch(), tmp_path.stat().st_ctime_ns > copied_at)[1])
    if restore == "after deleting the files":
        shutil.rmtree(directory)
    if restore == "only the journal":
        get_journal_path(copy).replace(get_journal_path(directory))
    elif restore != "elsewhere":
        shutil.copytree(copy, directory, dirs_exist_ok=True)
    assert find_result(create_backend(copy if restore == "elsewhere" else directory)) is None


def test_torn_slot_proves_nothing(directory, backend, journal):
    journal.create_entry("id", ATTEMPT).record_result(PARTS)
    journal.close()
    path = get_journal_path(directory)
    path.write_bytes(path.read_bytes().replace(b'"7"', b'"8"'))
    assert find_result(backend) is None


@pytest.mark.parametrize(
    "result",
    [[ReceiptPart("7", raw={"a": "b" * files.SLOT_BYTES})], [ReceiptPart(7)], [ReceiptPart("\ud800")], [object()], 7],
    ids=["too large", "wrong type", "surrogate", "not a receipt", "not a sequence"],
)
def test_result_that_cannot_be_stored_is_unknown(backend, journal, result):
    journal.create_entry("id", ATTEMPT).record_result(result)
    journal.close()
    assert find_result(backend) is None


def test_slots_are_reused_and_zeroed(directory, journal):
    for _ in range(3):
        with journal.create_entry("id", ATTEMPT) as entry:
            entry.record_result(PARTS)
    data = get_journal_path(directory).read_bytes()
    assert len(data) < 2 * files.SLOT_BYTES and not any(data[files.SLOT_BYTES :])
    journal.close()
    assert list(get_journal_path(directory).parent.iterdir()) == []


def test_finished_entry_does_not_change_a_reused_slot(backend, journal):
    with journal.create_entry("old", ATTEMPT) as old_entry:
        pass
    journal.create_entry("id", ATTEMPT).record_result(PARTS)
    old_entry.mark_not_written()
    assert old_entry.try_mark_written()
    journal.close()
    assert find_result(backend) == PARTS


def test_file_size_is_bounded(directory, journal):
    entries = [journal.create_entry(str(number), ATTEMPT) for number in range(files.MAX_SLOTS + 1)]
    assert entries.count(None) == 2
    assert get_journal_path(directory).stat().st_size <= 16 << 20


def test_request_cannot_be_written_after_the_journal_is_closed(backend, journal):
    entry = journal.create_entry("id", ATTEMPT)
    journal.close()
    assert not entry.try_mark_written()
    assert journal.create_entry("other", ATTEMPT) is None
    assert find_result(backend) == CRASHED_BEFORE_WRITE


def test_full_disk_deletes_the_journal_until_it_has_space(backend, journal, monkeypatch):
    entry, later = journal.create_entry("id", ATTEMPT), replace(ATTEMPT, monotonic_time=6 + REOPEN_SECONDS)
    with monkeypatch.context() as patch:
        patch.setattr(os, "pwrite", fail_with(errno.ENOSPC))
        assert entry.try_mark_written()
        assert journal.create_entry("other", ATTEMPT) is None
    journal.create_entry("id", later)
    journal.close()
    assert (find_result(backend), find_result(backend, later)) == (None, CRASHED_BEFORE_WRITE)


def test_read_only_disk_blocks_only_the_calls_recorded_as_not_written(journal, monkeypatch):
    entry = journal.create_entry("id", ATTEMPT)
    monkeypatch.setattr(os, "pwrite", fail_with(errno.EROFS))
    monkeypatch.setattr(Path, "unlink", fail_with(errno.EROFS))
    assert not entry.try_mark_written()
    assert journal.create_entry("id", replace(ATTEMPT, number=2)).try_mark_written()


def test_unusable_directory_is_logged_once(directory, journal, caplog):
    (directory / "ledger.db-workers").touch()
    for monotonic_time in (0, 2 * REOPEN_SECONDS):
        assert journal.create_entry("id", replace(ATTEMPT, monotonic_time=monotonic_time)) is None
    assert caplog.text.count("no call journal") == 1


def test_postgres_journals_are_private_and_separate_for_each_ledger(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    first, second = (Database(f"postgresql://127.0.0.1/bots?schema={name}").backend for name in ("first", "second"))
    journal = CallJournal(first, "worker")
    journal.create_entry("id", ATTEMPT)
    journal.close()
    assert (find_result(first), find_result(second)) == (CRASHED_BEFORE_WRITE, None)
    assert {stat.S_IMODE(path.stat().st_mode) for path in tmp_path.rglob("*")} == {0o600, 0o700}

    first.get_journal_location()[0].chmod(0o777)
    assert find_result(first) is None
