"""Writes a large ledger of finished messages, through the state tables and projections but with no sending."""

from pathlib import Path
from random import Random
from time import time

from sendledger import Broadcast, Failure
from sendledger.adapters import ReceiptPart
from sendledger.domain.batch import Unit
from sendledger.domain.outbound import events as e
from sendledger.domain.outbound.state import Outbound
from sendledger.messages.validation import Draft
from sendledger.projections import READ_MODELS
from sendledger.store.changeset import Changeset
from sendledger.store.event_store import EventStore
from sendledger.store.runtime import Runtime

from . import sample_text
from .subject import CHANNEL, NoOpAdapter, create_messages

PAGE_SIZE = 4999
GROUP_SIZE = 100
"""Messages to a conversation, and to a tag."""
RARE_COUNT = 20
"""This many messages fail, and as many belong to a broadcast, whatever the size."""
RARE_WORD = "zeppelin"
"""Only the broadcast's messages have it."""
SECONDS_APART = 1.0
MEDIAN_DELAY_SECONDS = 0.2
"""Delays are log-normal, so that a larger ledger fills more bins of a report's histogram."""


def open_event_store(directory: Path, url: str | None = None) -> EventStore:
    """`url` defaults to a SQLite file in `directory`."""
    runtime = Runtime()
    return EventStore(runtime.create_database(url or f"sqlite:///{directory / 'ledger.db'}"), READ_MODELS, runtime)


def write_history(count: int, directory: Path, url: str | None = None, seconds_apart: float = SECONDS_APART) -> float:
    """Returns the time of the first message. One in ten has a key and a tag."""
    messages, log, texts = (
        create_messages(directory, NoOpAdapter()),
        open_event_store(directory, url),
        sample_text.create_texts(min(count, PAGE_SIZE)),
    )
    started_at, chats, spacing = (
        time() - count * seconds_apart,
        max(1, count // GROUP_SIZE),
        max(2, count // RARE_COUNT),
    )
    random = Random(0)
    for start in range(0, count, PAGE_SIZE):
        changesets = []
        for number, text in enumerate(texts[: count - start], start):
            options = {} if number % 10 else {"key": f"key-{number}", "tags": [f"tag-{number // (10 * GROUP_SIZE)}"]}
            relation = Broadcast() if number % spacing == 0 else None
            full_text = f"{text} {RARE_WORD}" if relation else text
            draft = messages.draft(f"{CHANNEL}:{number % chats}", full_text, relation=relation, **options)
            at, delay = started_at + number * seconds_apart, MEDIAN_DELAY_SECONDS * random.lognormvariate(0, 1)
            changesets.append(_create_history(draft, number, at, delay, is_failed=number % spacing == 1))
        log.append(changesets)
    log.database.close()
    return started_at


def _create_history(draft: Draft, number: int, at: float, delay: float, *, is_failed: bool) -> Changeset[Outbound]:
    changeset = draft.create_changeset(at).add(e.BatchRendered(at, (Unit(text=draft.intent.body.text),)))
    changeset.add(e.AttemptStarted(at, 1, 0, at + 30, "worker", 0.0, "clock"))
    at += delay
    if is_failed:
        changeset.add(e.Failed(at, Failure("permission", "blocked", not_posted=True)))
    else:
        changeset.add(e.PartRecorded(at, (ReceiptPart(f"p{number}"),))).add(e.ReceiptCommitted(at))
    changeset.add(e.Acked(at))
    return changeset
