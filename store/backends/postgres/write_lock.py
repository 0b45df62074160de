"""The advisory lock that serialises a ledger's commits, and the timeouts that release it from a hung holder."""

from hashlib import blake2b
from math import ceil
from zlib import crc32

FORMAT_1_LOCK_CLASS = crc32(b"sendledger") >> 1

# idle_in_transaction_session_timeout is not armed between a pipeline's first message and its Sync. So a waiter
# checks every second for a holder that stopped sending in that interval, and terminates it.
# Writers of format 1 lock a 31-bit key, which two schemas can share. Holding it in shared mode excludes only them.
_ACQUIRE = """DO $$ BEGIN
    SET LOCAL idle_in_transaction_session_timeout = {idle_timeout};
    IF current_setting('synchronous_commit') = 'off' THEN SET LOCAL synchronous_commit = on; END IF;
    IF pg_try_advisory_xact_lock_shared({format_1_key}) THEN
        IF pg_try_advisory_xact_lock({key}) THEN RETURN; END IF;
    END IF;
    SET LOCAL lock_timeout = {attempt_timeout};
    FOR attempt IN 1..{attempt_count} LOOP
        BEGIN
            PERFORM pg_advisory_xact_lock_shared({format_1_key}), pg_advisory_xact_lock({key});
            EXIT;
        EXCEPTION WHEN lock_not_available THEN
            PERFORM pg_stat_clear_snapshot();
            PERFORM pg_terminate_backend(pid) FROM pg_locks JOIN pg_stat_activity USING (pid)
                WHERE locktype = 'advisory' AND granted AND (classid::int8 << 32 | objid::int8) = {key}
                AND datname = current_database() AND usename = current_user
                AND state = 'active' AND wait_event_type = 'Client'
                AND state_change < clock_timestamp() - interval '{idle_timeout} ms';
            IF attempt = {attempt_count} THEN RAISE; END IF;
        END;
    END LOOP;
    SET LOCAL lock_timeout = {lock_timeout};
END $$"""


def hash_lock_key(name: str) -> int:
    """A 56-bit key for an advisory lock."""
    return int.from_bytes(blake2b(name.encode(), digest_size=7).digest())


def compute_schema_checksum(schema: str | None) -> int:
    return crc32(str(schema).encode()) >> 1


def build_lock_statement(schema: str | None, lock_timeout_milliseconds: int, idle_timeout_seconds: float) -> str:
    attempt_count = ceil(lock_timeout_milliseconds / 1000)
    return _ACQUIRE.format(
        key=hash_lock_key(f"sendledger schema {schema}"),
        format_1_key=f"{FORMAT_1_LOCK_CLASS}, {compute_schema_checksum(schema)}",
        idle_timeout=round(idle_timeout_seconds * 1000),
        lock_timeout=lock_timeout_milliseconds,
        attempt_count=attempt_count,
        attempt_timeout=lock_timeout_milliseconds // attempt_count,
    )
