"""The operator commands, and their application to every match of a query, one page at a time."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from functools import partial
from itertools import compress
from typing import Any, NamedTuple, Never

from msgspec.structs import replace

from ...domain.errors import IllegalMove, InvalidInput, MessageErased
from ...domain.event import Event
from ...domain.event_registry import JOB_TYPES
from ...domain.inbound import commands, steps
from ...domain.inbound.state import Inbound
from ...domain.outbound import operator_commands
from ...domain.outbound.state import Outbound
from ...projections.listing import Pager
from ...projections.message_index import UNDELIVERABLE, Summary, get_listed_status
from ...projections.search import Search
from ...store.async_event_store import AsyncEventStore
from ...store.outbox_reader import load_streams
from ..inbound.step_codec import encode_result

PAGE_SIZE = 500
SAMPLE_SIZE = 20


class OperatorCommand(NamedTuple):
    statuses: Sequence[str]
    """The statuses that it applies to."""
    decide_outbound: Callable[[Any, float, str], list[Event]]
    decide_inbound: Callable[[Any, float, str], list[Event]]

    def decide(self, state: Outbound | Inbound, at: float, actor: str) -> list[Event]:
        return (self.decide_inbound if isinstance(state, Inbound) else self.decide_outbound)(state, at, actor)


RETRY = OperatorCommand(("failed", "dead_letter"), operator_commands.retry, commands.retry)
CANCEL = OperatorCommand(
    ("pending", "received", "waiting", "unknown_after_send", UNDELIVERABLE, *RETRY.statuses),
    operator_commands.cancel,
    commands.dismiss,
)


def create_resolve_command(
    *, sent: bool, attempt: int | None = None, platform_id: str | None = None, held_only: bool = False
) -> OperatorCommand:
    """Resolve `attempt`, by default the latest. With `held_only`, reject a message that a worker can still resolve."""
    _check_decision("sent", sent)

    def decide(state: Outbound, at: float, actor: str) -> list[Event]:
        if held_only and not state.is_held:
            raise IllegalMove(f"{state.id} is not held for an operator")
        number = state.attempts if attempt is None else attempt
        return operator_commands.resolve(state, at, actor, sent=sent, attempt=number, platform_id=platform_id)

    return OperatorCommand(("unknown_after_send",), decide, _reject_direction)


def create_step_command(*, completed: bool, result: object = None, attempt: int | None = None) -> OperatorCommand:
    """Resolve the held step of the handler's `attempt`, by default the latest."""
    _check_decision("completed", completed)
    try:
        data, _ = encode_result(result)
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidInput(f"result cannot be stored: {error}") from None

    def decide(state: Inbound, at: float, actor: str) -> list[Event]:
        number = state.attempts if attempt is None else attempt
        return steps.resolve_step(state, at, actor, has_run=completed, result=data, attempt=number)

    return OperatorCommand(("dead_letter",), _reject_direction, decide)


def _check_decision(parameter: str, value: object) -> None:
    """A missing value must not count as False, which repeats a send or a step."""
    if not isinstance(value, bool):
        raise InvalidInput(f"{parameter} must be True or False, got {value!r}")


def _reject_direction(state: Outbound | Inbound, at: float, actor: str) -> Never:
    raise IllegalMove(f"the command does not apply to {state.id}, which is an {state.message.direction} message")


class BulkResult(NamedTuple):
    """The result of `retry_all`, `cancel_all` and `resolve_all`."""

    messages: int
    """The number of messages that were changed, or that a dry run would change."""
    sample: list[Summary]
    """The first of them, before the change."""


async def iter_pages(store: AsyncEventStore, query: Search) -> AsyncIterator[list[Summary]]:
    pager = Pager(query, PAGE_SIZE)
    while page := await store.run_admin_work(partial(store.sync_store.database.read, pager.read_page)):
        yield page


async def apply_to_matches(
    store: AsyncEventStore, command: OperatorCommand, query: Search, actor: str, *, dry_run: bool = False
) -> BulkResult:
    if query.status not in (None, *command.statuses):
        raise InvalidInput(f"status must be {' or '.join(command.statuses)} for this command, got {query.status!r}")
    if not dry_run:
        await store.run_with_open_store(store.sync_store.drain_outbox)
    count, sample = 0, list[Summary]()
    for status in command.statuses if query.status is None else [query.status]:
        async for page in iter_pages(store, replace(query, status=status)):
            changed = await _apply_to_page(store, command, page, actor, dry_run)
            count += len(changed)
            sample += changed[: SAMPLE_SIZE - len(sample)]
    return BulkResult(count, sample)


async def _apply_to_page(
    store: AsyncEventStore, command: OperatorCommand, page: list[Summary], actor: str, dry_run: bool
) -> list[Summary]:
    streams = await store.read(partial(load_streams, ids=[summary.id for summary in page]))

    async def try_command(summary: Summary) -> bool:
        def decide(state: Outbound | Inbound) -> list[Event]:
            if (status := get_listed_status(state)) != summary.status:
                raise IllegalMove(f"the status of {state.id} changed from {summary.status} to {status}")
            return command.decide(state, store.runtime.now(), actor)

        if (stream := streams.get(summary.id)) is None or not isinstance(state := stream.after, JOB_TYPES):
            return False
        try:
            return bool(decide(state) if dry_run else await store.update_with_retry(state, decide))
        except IllegalMove, MessageErased:
            return False

    return list(compress(page, await asyncio.gather(*map(try_command, page))))
