"""Runs the store's integrity check, and adds the checks of attachments."""

from collections.abc import Iterator, Sequence
from hashlib import sha256
from itertools import islice
from typing import Any

from ...domain.outbound.state import Outbound
from ...projections.attachments import find_referring_id, list_new_digests
from ...store import blobs
from ...store.changeset import Changeset
from ...store.event_store import EventStore
from ...store.hash_chain import Checkpoint as Checkpoint
from ...store.maintenance.integrity_check import IntegrityCheck
from ...store.maintenance.problems import MAX_PROBLEMS, Problem
from ...store.maintenance.problems import Verification as Verification
from ...store.maintenance.rebuild import ProgressCallback
from ...store.sql import SqlSession


def verify_ledger(
    store: EventStore, checkpoints: Sequence[Checkpoint], progress: ProgressCallback | None
) -> Verification:
    result = IntegrityCheck(store.database, store.models, _find_missing_attachments).run(progress, checkpoints)
    has_valid_projections = all(problem.kind != "projection" for problem in result.problems)
    blob_problems = store.database.read(
        lambda session: list(islice(_iter_blob_problems(session, has_valid_projections), MAX_PROBLEMS))
    )
    return result._replace(problems=(result.problems + blob_problems)[:MAX_PROBLEMS])


def _find_missing_attachments(session: SqlSession, streams: Sequence[Changeset[Any]]) -> Iterator[Problem]:
    for stream in (stream for stream in streams if isinstance(stream.after, Outbound)):
        for digest in list_new_digests(stream):
            if not blobs.exists(session, digest):
                yield Problem("attachment", stream.after.id, f"the bytes of its attachment {digest} are missing")


def _iter_blob_problems(session: SqlSession, has_valid_projections: bool) -> Iterator[Problem]:
    for digest, data in blobs.iter_all(session):
        message_id = find_referring_id(session, digest)
        if sha256(data).hexdigest() != digest:
            yield Problem("attachment", message_id, f"the bytes of the attachment {digest} were changed")
        # The blob is read again, since a concurrent erasure removes it together with its reference.
        elif message_id is None and has_valid_projections and blobs.exists(session, digest):
            yield Problem("attachment", None, f"no message has the stored attachment {digest}")
