"""Looks at the events queued behind the head of a partition, for albums, `collect` and `interrupt`."""

import asyncio
from contextlib import suppress
from functools import partial

from ...domain.errors import StoreError
from ...domain.inbound import filters
from ...domain.inbound.decider import Batch
from ...domain.inbound.state import Inbound
from ...domain.options import ChannelOptions
from ...projections import job_queue
from ...store.async_event_store import AsyncEventStore
from ...store.sql import SqlSession
from ..channel.runtime import ChannelRuntime
from ..queue.job_context import JobContext
from ..retry import STORE_RETRY_SECONDS
from ..state_queries import load_inbound_states
from . import albums
from .echo_detection import detect_echo

MAX_BATCH_SIZE = 50
MAX_WINDOWS = 10
"""A sender who never pauses is still answered after this many collect windows."""


async def collect_batch(store: AsyncEventStore, channel: ChannelRuntime, head: Inbound, job: JobContext) -> Batch:
    """Return the events that join the turn of `head`, once none has arrived for the collect window."""
    members = await _wait_for_members(store, channel, head, job)
    items, asker_id = list[Inbound](), None
    if head.envelope.incoming.is_album_item:
        items = await store.read(partial(albums.list_other_items, item=head))
        asker_id = await store.read(partial(albums.find_asker_id, items=items))
    is_addressed = any(filters.is_addressed(event.envelope.incoming) for event in (*members, *items))
    has_command = head.select_handled_event(members) is not head
    return Batch(tuple(member.id for member in members), is_addressed, has_command, asker_id)


async def _wait_for_members(
    store: AsyncEventStore, channel: ChannelRuntime, head: Inbound, job: JobContext
) -> list[Inbound]:
    window, loop = channel.options.collect_window, asyncio.get_running_loop()
    deadline = loop.time() + MAX_WINDOWS * window
    while True:
        job.job_added = job_added = asyncio.Event()
        members, is_complete = _select_members(head, await _list_queued_events(store, channel, head), channel.options)
        last_accepted_at = [head, *members][-1].accepted_at
        timeout = min(window - max(0.0, store.runtime.now() - last_accepted_at), deadline - loop.time())
        if is_complete or timeout <= 0 or len(members) + 1 >= MAX_BATCH_SIZE:
            return members
        with suppress(TimeoutError):
            await asyncio.wait_for(job_added.wait(), timeout)
        if not job_added.is_set():
            return members


def _select_members(head: Inbound, queued: list[Inbound], options: ChannelOptions) -> tuple[list[Inbound], bool]:
    """Return the `queued` events that join `head`, and whether no later event can."""
    first, members = head.envelope.incoming, list[Inbound]()
    is_burst_open = options.dispatch == "collect" and first.kind == "message"
    for state in queued:
        incoming = state.envelope.incoming
        is_new_from_sender = incoming.sender == first.sender and not state.attempts
        is_burst_open = is_burst_open and is_new_from_sender and incoming.kind == "message"
        # Other people's messages can arrive between the items of an album.
        if is_burst_open or (is_new_from_sender and any(map(state.is_in_album_of, (head, *members)))):
            members.append(state)
    return members, not (is_burst_open or [head, *members][-1].envelope.incoming.is_album_item)


async def find_newer_message_id(store: AsyncEventStore, channel: ChannelRuntime, head: Inbound) -> str | None:
    """Find a later message in the same session. In a group, another person's session does not count."""
    for state in await _list_queued_events(store, channel, head):
        incoming = state.envelope.incoming
        # An event that has had an attempt is an older one, which resumes after its question.
        is_new_message = incoming.is_message_or_command and not incoming.from_bot and not state.attempts
        is_new_turn = not (state.is_in_album_of(head) or filters.lacks_mention(incoming, channel.options))
        is_newer = is_new_message and is_new_turn and state.envelope.session == head.envelope.session
        if is_newer and not await _is_part_of_answer(store, state, head):
            return state.id
    return None


async def _is_part_of_answer(store: AsyncEventStore, event: Inbound, asker: Inbound) -> bool:
    if not (event.envelope.incoming.is_album_item and asker.questions):
        return False
    return any(map(event.is_in_album_of, await store.read(partial(albums.load_answers, asker=asker))))


async def wait_for_newer_message_id(
    store: AsyncEventStore, channel: ChannelRuntime, head: Inbound, job: JobContext
) -> str:
    while True:
        job.job_added = job_added = asyncio.Event()
        try:
            if newer_id := await find_newer_message_id(store, channel, head):
                return newer_id
            await job_added.wait()
        except StoreError:
            await asyncio.sleep(STORE_RETRY_SECONDS)


async def _list_queued_events(store: AsyncEventStore, channel: ChannelRuntime, head: Inbound) -> list[Inbound]:
    """Omit echoes that arrived before their receipts, which must neither join a batch nor interrupt a handler."""
    placement = head.get_queue_placement()

    def read(session: SqlSession) -> list[Inbound]:
        rows = job_queue.list_first_partition_jobs(session, placement.queue, placement.partition, MAX_BATCH_SIZE)
        return load_inbound_states(session, [row.id for row in rows if row.id != head.id])

    return [state for state in await store.read(read) if not await detect_echo(store, channel, state)]
