"""Reads the journals of a ledger's workers, and removes their obsolete records. Every function blocks."""

from contextlib import suppress
from pathlib import Path

from ...domain.event import Aggregate
from ...domain.failure import CRASHED_BEFORE_WRITE
from ...domain.live.events import PreviewStarted
from ...domain.outbound.state import Outbound
from ..backends.base import Backend
from ..database import Database
from ..stream_reader import load_states
from . import files
from .records import CallKey, CallResult, JournaledCall, create_call_key, decode_records


def find_call_result(backend: Backend, message_id: str, call: JournaledCall, boot_id: str) -> CallResult | None:
    """Return the result of `call`, `CRASHED_BEFORE_WRITE`, or None if its outcome is unknown.

    An open journal is ignored: its worker can still write the request, and commits the result itself. A result never
    changes, so it is valid in a copy and after a reboot. "Not written" is valid only in the original file.
    """
    key = create_call_key(message_id, call)
    for path in _list_journals(backend):
        with suppress(OSError):
            snapshot = files.read_snapshot(path, boot_id)
            for record in decode_records(snapshot.payloads).values() if snapshot.is_closed else ():
                if record.key == key and record.result is not None:
                    return record.result
                if record.key == key and snapshot.is_original:
                    return CRASHED_BEFORE_WRITE
    return None


def remove_obsolete_records(database: Database) -> None:
    """In closed journals, keep only the records of calls whose outcome the ledger lacks. Delete empty journals."""
    for path in _list_journals(database.backend):
        with suppress(OSError), files.lock_if_closed(path) as is_closed:
            if is_closed:
                _remove_from_journal(database, path)


def _remove_from_journal(database: Database, path: Path) -> None:
    records = decode_records(files.read_snapshot(path, "").payloads)
    ids = sorted({record.key[0] for record in records.values()})
    states = database.read(lambda session: load_states(session, ids)) if ids else {}
    keys = {key for state in states.values() for key in _list_unresolved_keys(state)}
    files.retain_slots(path, {index for index, record in records.items() if record.key in keys})


def _list_unresolved_keys(state: Aggregate) -> list[CallKey]:
    if not isinstance(state, Outbound):
        return []
    calls: list[JournaledCall] = [state.attempt] if state.status == "sending" and state.attempt else []
    if (live := state.live) is not None and not live.is_restored:
        calls += [call for call in (live.in_flight_call, *live.unconfirmed_posts) if isinstance(call, PreviewStarted)]
    return [create_call_key(state.id, call) for call in calls]


def _list_journals(backend: Backend) -> list[Path]:
    try:
        directory, prefix = backend.get_journal_location()
        return sorted(
            path for path in directory.iterdir() if path.name.startswith(prefix) and path.suffix == files.SUFFIX
        )
    except OSError:
        return []
