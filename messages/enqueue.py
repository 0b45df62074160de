"""Accepts a message: records its intent once, and for a send waits for its result.

Recording is an append at version 1 of the stream `draft.id`. The store rejects it if that id exists, or if the draft
replies to an inbound message that has been erased. `find_conflict` reads the stream responsible, and
`resolve_duplicate_key` turns it into the caller's result. The entry points differ only in how they reach the store.
"""

import asyncio
from collections.abc import Sequence
from functools import partial
from itertools import batched

from ..domain.errors import InvalidConfig, InvalidMessage, KeyReused, StoreUnavailable, WriteUncertain
from ..domain.event import Aggregate
from ..domain.event_registry import Unreadable
from ..domain.outbound.deduplication import is_duplicate
from ..domain.outbound.result import SendResult, build_send_result
from ..domain.outbound.state import Outbound
from ..domain.tombstone import Tombstone
from ..replay.hooks import BEFORE_SEND_ADDRESS
from ..replay.redacted_logging import get_message_logger
from ..store import stream_reader
from ..store.append import VersionConflict
from ..store.async_event_store import AsyncEventStore
from ..store.changeset import Changeset
from ..store.database import CommitUncertain
from ..store.event_store import EventStore
from ..store.outbox_reader import load_streams
from ..store.sql import SqlSession
from .engine import Engine
from .validation import Draft, Durability, check_durability, check_timeout

PAGE_SIZE = 1000


async def send_draft(engine: Engine, draft: Draft, durability: Durability, timeout: float) -> SendResult:
    """Record `draft` as `durability` requires, and wait up to `timeout` seconds for its result."""
    replayer, intent = engine.running, draft.intent
    check_timeout(timeout)
    if (intent.target_message_id or intent.reacted_message_id) and not intent.target_parts:
        # An edit or a delete of a recorded message, or a reaction to it, needs the stored receipt.
        durability = "required"
    if durability != "required" and check_durability(durability) == "disabled":
        return await _send_directly(engine, draft, timeout)
    if (blocked_address := BEFORE_SEND_ADDRESS.get()) is not None and blocked_address == intent.address:
        timeout = 0
    try:
        state = await (record_and_start_sending(engine, draft) if timeout else record_intent(engine.store, draft))
    except StoreUnavailable as error:
        # Only this error proves that nothing was committed. After any other, a direct send could be a duplicate.
        if durability == "required" or intent.send_at is not None:
            raise
        get_message_logger(draft.id).warning("%s: sent without a record, because of %s", draft.id, error)
        return await _send_directly(engine, draft, timeout)
    return await replayer.wait_for_result(state, timeout)


async def record_intent(store: AsyncEventStore, draft: Draft, changeset: Changeset[Outbound] | None = None) -> Outbound:
    """Return the new message, or the earlier one with the same key. `changeset` replaces the draft's default one."""
    changeset = changeset or draft.create_changeset(store.runtime.now())
    conflict = await append_intent(store, draft, changeset)
    return changeset.after if conflict is None else resolve_duplicate_key(draft, conflict)


async def append_intent(store: AsyncEventStore, draft: Draft, changeset: Changeset[Outbound]) -> Aggregate | None:
    """Create the draft's stream. Returns None, or the state of the stream that prevents it."""
    while True:
        try:
            await store.append(changeset)
            return None
        except VersionConflict:
            try:
                if conflict := await store.read(partial(find_conflict, draft)):
                    return conflict
            except StoreUnavailable as error:
                # The key probably exists, and `StoreUnavailable` would tell the caller that nothing is recorded.
                raise WriteUncertain(draft.id, str(error)) from error


async def record_and_start_sending(engine: Engine, draft: Draft) -> Outbound:
    """Commit the intent together with its first attempt where possible.

    Only for a caller that waits for the result. A process that exits at once would record an attempt it never made.
    """
    store, changeset = engine.store, draft.create_changeset(engine.runtime.now())
    if (is_recorded := engine.running.try_fast_path(changeset)) is None:
        return await record_intent(store, draft, changeset)
    return changeset.after if await is_recorded else await record_intent(store, draft)


async def record_intents(store: AsyncEventStore, drafts: Sequence[Draft], *, dry_run: bool) -> list[SendResult]:
    """Record `drafts` in order, one page at a time. With `dry_run`, only return those already recorded."""
    first_drafts: dict[str, Draft] = {}
    for index, draft in enumerate(drafts):
        if not isinstance(draft, Draft):
            raise InvalidMessage(f"drafts[{index}] must be a result of draft(), not {type(draft).__name__}")
        first_draft = first_drafts.setdefault(draft.id, draft)
        if first_draft is not draft and not first_draft.intent.has_same_content(draft.intent):
            raise KeyReused(draft.intent.key, draft.id)
    results: list[SendResult] = []
    for page in batched(drafts, PAGE_SIZE, strict=False):
        keyed_ids = [draft.id for draft in page if draft.intent.key is not None]
        recorded = await load_recorded_states(store, keyed_ids, is_read_only=dry_run) if keyed_ids else {}
        states = {draft.id: resolve_duplicate_key(draft, recorded[draft.id]) for draft in page if draft.id in recorded}
        if not dry_run:
            states |= await _append_page(store, [draft for draft in page if draft.id not in states])
        results += map(build_send_result, states.values() if dry_run else (states[draft.id] for draft in page))
    return results


async def load_recorded_states(
    store: AsyncEventStore, ids: Sequence[str], *, is_read_only: bool
) -> dict[str, Aggregate]:
    """Return the states of those `ids` that are in the log or in the outbox."""
    if is_read_only:
        return {id: stream.after for id, stream in (await store.read(partial(load_streams, ids=ids))).items()}
    await store.run_with_open_store(store.sync_store.drain_outbox)
    return await store.load(ids)


async def _append_page(store: AsyncEventStore, drafts: Sequence[Draft]) -> dict[str, Outbound]:
    """Append `drafts` up to the first failed commit. Only a draft with a version conflict needs a task and a read."""
    now = store.runtime.now()
    changesets = [draft.create_changeset(now) for draft in drafts]
    conflicts = await store.append_many(changesets)
    resolved = await asyncio.gather(*(record_intent(store, draft) for draft in drafts if draft.id in conflicts))
    return {state.id: state for state in (*(changeset.after for changeset in changesets), *resolved)}


def record_intent_sync(store: EventStore, draft: Draft) -> Outbound:
    changeset = draft.create_changeset(store.runtime.now())
    try:
        while store.append([changeset]).rejections:
            if conflict := store.database.read(partial(find_conflict, draft)):
                return resolve_duplicate_key(draft, conflict)
    except CommitUncertain as error:
        raise WriteUncertain(draft.id, str(error)) from error
    return changeset.after


def find_conflict(draft: Draft, session: SqlSession) -> Aggregate | None:
    """Return the stream with the draft's id, or else the tombstone of the erased message that it replies to."""
    states = stream_reader.load_states(session, [draft.id, draft.inbound_id or draft.id])
    inbound = states.get(draft.inbound_id or "")
    is_erased = isinstance(inbound, Tombstone) and inbound.status == "erased"
    return states.get(draft.id) or (inbound if is_erased else None)


def resolve_duplicate_key(draft: Draft, existing: Aggregate) -> Outbound:
    """Return the outcome of a draft that `existing` keeps from being recorded. Raises `KeyReused` for other content."""
    if isinstance(existing, Unreadable):
        raise existing.create_error()
    is_repeat = is_duplicate(existing, draft.intent)
    if isinstance(existing, Outbound) and is_repeat:
        return existing
    # Without a digest the content cannot be compared, and a handler's rerun must not raise.
    if isinstance(existing, Tombstone) and (is_repeat or draft.inbound_id or not existing.erasure.content_digest):
        return resolve_tombstone(draft, existing)
    raise KeyReused(draft.intent.key, draft.id)


def resolve_tombstone(draft: Draft, tombstone: Tombstone) -> Outbound:
    """Return the finished, unrecorded state of a draft whose own id or whose inbound message is a tombstone."""
    state = draft.create_changeset(tombstone.erasure.at).after
    return tombstone.resolve_reuse(state) if tombstone.id == draft.id else tombstone.as_cancelled_state(state)


async def _send_directly(engine: Engine, draft: Draft, timeout: float) -> SendResult:
    intent = draft.check_encoding().intent
    if intent.send_at is not None:
        raise InvalidConfig("a send with send_at needs durability 'required' or 'best_effort', got 'disabled'")
    # An unrecorded message cannot stay queued, so it expires when the caller stops waiting.
    draft = draft.replace_intent(expire_after=min(intent.expire_after, timeout))
    state = await engine.running.send_directly(draft.create_changeset(engine.runtime.now()).after, draft.contents)
    return build_send_result(state, durable=False)
