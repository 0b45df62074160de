import shutil
import subprocess
import sys
import threading
from contextlib import asynccontextmanager
from pathlib import Path

from sendledger.domain.content import Body
from sendledger.domain.outbound.intent import Intent
from sendledger.domain.outbound.state import IntentRecorded
from sendledger.domain.target import Target
from sendledger.projections import READ_MODELS
from sendledger.store.append import AppendTransaction
from sendledger.store.async_event_store import AsyncEventStore
from sendledger.store.changeset import Changeset
from sendledger.store.database import Database
from sendledger.store.event_store import EventStore
from sendledger.store.runtime import Runtime
from sendledger.store.sql import SqlSession

FORMATS = Path(__file__).parent / "formats"


def copy_ledger(version, directory):
    return f"sqlite:///{shutil.copyfile(FORMATS / f'format-{version}.sqlite', directory / 'ledger.db')}"


def open_store(url, models=READ_MODELS):
    store = EventStore(Database(url), models, Runtime())
    store.open()
    return store


@asynccontextmanager
async def open_async_store(url):
    store = AsyncEventStore(open_store(url))
    try:
        yield store
    finally:
        await store.close()
        store.sync_store.database.close()


def create_changeset(stream, text="hi", blobs=None):
    intent = Intent("qa", "ann", Target("direct", "ann"), Body(text), 600.0)
    return Changeset.create_stream(stream, IntentRecorded(1.0, intent), blobs)


def run_sql(url, statement):
    """Run `statement` on a separate connection, bypassing the engine."""
    database = Database(url)
    try:
        return database.write(lambda session: session.run_text(statement))
    finally:
        database.close()


def start_python(script, *arguments):
    command = [sys.executable, "-c", script, *map(str, arguments)]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def break_commits(monkeypatch, *outcomes):
    """Make the next event commits raise an I/O error. Each of `outcomes` is "committed" or "rolled back"."""

    remaining, append_context, run_text, commit = (
        list(outcomes),
        threading.local(),
        SqlSession.run_text,
        AppendTransaction.commit,
    )

    def commit_with_error(self, database, commit_id):
        append_context.error = database.backend.engine.dialect.loaded_dbapi.OperationalError("disk I/O error")
        try:
            return commit(self, database, commit_id)
        finally:
            append_context.error = None

    def run_or_fail(session, text, params=None):
        if text == "COMMIT" and remaining and getattr(append_context, "error", None):
            run_text(session, "COMMIT" if remaining.pop(0) == "committed" else "ROLLBACK")
            raise append_context.error
        return run_text(session, text, params)

    monkeypatch.setattr(AppendTransaction, "commit", commit_with_error)
    monkeypatch.setattr(SqlSession, "run_text", run_or_fail)
    return remaining
