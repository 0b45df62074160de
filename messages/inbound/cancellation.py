"""Cancels the turns that precede an event in its conversation and session."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from msgspec.structs import replace

from ...domain.errors import MessageErased
from ...domain.inbound import commands
from ...domain.inbound.state import Inbound
from ...projections.search import Search, search
from ...replay.inbound.handler_supervisor import CANCELLATION_TIMEOUT_SECONDS
from ...store import stream_reader
from ...store.async_event_store import AsyncEventStore
from ...store.sql import SqlSession
from ...store.subscriptions import Subscription

MAX_TURNS = 10_000
"""For each status."""


def list_earlier_turn_ids(session: SqlSession, event: Inbound) -> list[str]:
    """Return the unfinished turns before `event`, newest first."""
    envelope, position = event.envelope, _read_position(session, event.id)
    query = Search(session=envelope.session, channel=envelope.channel, conversation=envelope.conversation)
    query = replace(query, before=position, limit=MAX_TURNS)
    # In one snapshot, a turn that changes its status is listed exactly once.
    with session.backend.read_snapshot(session):
        statuses = ("received", "handling", "waiting")
        rows = [row for status in statuses for row in search(session, replace(query, status=status))]
    ids = [row.id for row in sorted(rows, key=lambda row: -row.position)]

    def is_cancellable(turn: object) -> bool:
        if not isinstance(turn, Inbound) or turn.envelope.bypasses_queue or turn.cancelled_by is not None:
            return False
        # A batch that includes a later message belongs after `event`.
        return not turn.collected or _read_position(session, turn.collected[-1]) < position

    states = stream_reader.load_states(session, ids)
    return [id for id in ids if is_cancellable(states.get(id))]


async def cancel_turns(store: AsyncEventStore, ids: Sequence[str], by: str) -> int:
    """Return how many of the turns `ids` the message `by` has cancelled, in this call or an earlier one."""

    async def cancel_turn(turn: Inbound) -> bool:
        with suppress(MessageErased):
            turn = await store.update_with_retry(
                turn, partial(commands.request_cancellation, at=store.runtime.now(), by=by)
            )
            if _can_still_reply(turn):
                subscription = Subscription(turn, lambda latest: not _can_still_reply(latest))
                await store.wait(subscription, CANCELLATION_TIMEOUT_SECONDS)
        return turn.cancelled_by == by

    states = await store.load(ids)
    return sum(await asyncio.gather(*(cancel_turn(turn) for id in ids if isinstance(turn := states.get(id), Inbound))))


def _can_still_reply(turn: Inbound) -> bool:
    """A handler that is in a step which is not idempotent ends with that step, however long that takes."""
    is_in_step = any(step.status == "started" and not step.start.is_idempotent for step in turn.steps.values())
    return turn.status == "handling" and not is_in_step


def _read_position(session: SqlSession, id: str) -> int:
    return search(session, Search(id=id))[0].position
