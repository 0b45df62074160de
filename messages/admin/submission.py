"""The send operations that the command line and the web server need beyond the public methods of `Messages`."""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice
from unicodedata import normalize

from msgspec.structs import replace

from ...domain.errors import KeyReused
from ...domain.event import Aggregate
from ...domain.outbound.result import SendResult, build_send_result, is_finished
from ...domain.outbound.state import Outbound
from ...store.existence import ledger_exists
from ..broadcast import BroadcastDraftFactory, record_pages
from ..client import Messages, get_engine
from ..enqueue import load_recorded_states, record_intent, resolve_duplicate_key, send_draft
from ..options import SendOptions
from ..validation import Draft, Durability
from .queries import Queries

WINDOW_SIZE = 200
POLL_SECONDS = 0.03
SLEEP_FACTOR = 3
"""The sleep after a poll is at least this multiple of the poll's duration, so that polling cannot starve sending."""
PENDING_STATUSES = ("queued", "unknown")
"""The statuses of a result that may still change."""


class Submitter:
    def __init__(self, messages: Messages) -> None:
        self._engine = get_engine(messages)
        self._state = messages.state

    async def has_ledger(self) -> bool:
        """Return whether the database holds a ledger, without creating one."""
        return await self._engine.run_in_thread(partial(ledger_exists, self._engine.sync_store.database))

    def materialize_options(self, options: SendOptions) -> SendOptions:
        """Validate `options` and read their files, so that many drafts can share them."""
        return options | self._engine.draft_builder.materialize_options(options)

    def build_broadcast_options(self, key: str, text: str, options: SendOptions) -> SendOptions:
        """Validate `options`, and add those that every message of the broadcast `key` has."""
        return BroadcastDraftFactory(self._engine.draft_builder, key, text, options).options

    async def find_recorded(self, drafts: Sequence[Draft]) -> list[Draft | KeyReused | None]:
        """For each of `drafts`, return None if it is not in the ledger, or an error if its content differs.

        Otherwise return the draft with its text in the recorded Unicode normalisation form, so that it is a duplicate.
        """
        async with self._engine.open_store() as store:
            states = await load_recorded_states(store, list({draft.id for draft in drafts}), is_read_only=True)
        return [_match_recorded(draft, states[draft.id]) if draft.id in states else None for draft in drafts]

    async def send(self, draft: Draft, durability: Durability, timeout: float) -> SendResult:
        """Send `draft` through the running engine, as `Messages.send` does."""
        return await send_draft(self._engine, draft, durability, timeout)

    async def enqueue_and_wait(self, draft: Draft, timeout: float) -> SendResult:
        """Record `draft`, and wait up to `timeout` seconds for any worker to send it."""
        async with self._engine.open_store() as store:
            state = await record_intent(store, draft)
        if self._engine.replayer is not None:
            return await self._engine.replayer.wait_for_result(state, timeout)
        results = {state.id: build_send_result(state)}
        if timeout and results[state.id].status in PENDING_STATUSES:
            await ResultPoller(self._state, [state.id], lambda result: results.update({state.id: result})).wait(timeout)
        return results[state.id]

    async def record_broadcast(
        self, key: str, pages: Iterable[list[Draft]], actor: str, on_progress: Callable[[int], None]
    ) -> None:
        async with self._engine.open_store() as store:
            await record_pages(store, key, pages, actor, on_progress)


def list_unicode_forms(text: str) -> list[str]:
    """Return `text`, and its NFC and NFD forms if they differ."""
    return list(dict.fromkeys((text, normalize("NFC", text), normalize("NFD", text))))


def _match_recorded(draft: Draft, existing: Aggregate) -> Draft | KeyReused:
    body = draft.intent.body
    # A tombstone has only a digest of its text, so each form is tried.
    texts = list_unicode_forms(body.text)
    if isinstance(existing, Outbound) and normalize("NFC", existing.intent.body.text) in texts:
        texts = [existing.intent.body.text]
    for text in texts:
        candidate = draft if text == body.text else draft.replace_intent(body=replace(body, text=text))
        with suppress(KeyReused):
            resolve_duplicate_key(candidate, existing)
            return candidate
    return KeyReused(draft.intent.key, draft.id)


class ResultPoller:
    """Polls the ledger, so any process may send the messages. Passes each result that it reads to `on_result`."""

    def __init__(self, state: Queries, ids: Iterable[str], on_result: Callable[[SendResult], object]) -> None:
        self.pending_ids = deque(ids)
        self._state = state
        self._on_result = on_result

    async def wait(self, timeout: float, on_poll: Callable[[], object] = lambda: None) -> None:
        """Poll until every message has finished, or until none has finished for `timeout` seconds."""
        deadline = time.monotonic() + timeout
        while self.pending_ids:
            started_at = time.monotonic()
            is_overdue = started_at >= deadline
            if await self.poll(all_windows=is_overdue):
                deadline = time.monotonic() + timeout
            elif is_overdue:
                return
            on_poll()
            if self.pending_ids:
                await asyncio.sleep(max(POLL_SECONDS, SLEEP_FACTOR * (time.monotonic() - started_at)))

    async def poll(self, *, all_windows: bool) -> bool:
        """Return whether any message has finished since the last poll. Safe to cancel.

        Messages finish roughly in order, so without `all_windows` it stops at the first unchanged window.
        Its cost then depends on the progress, not on the number of pending messages.
        """
        initial_count, polled_ids = len(self.pending_ids), list[str]()
        try:
            while window := list(islice(self.pending_ids, WINDOW_SIZE)):
                pending = [result.id for result in await self._state.results(window) if await self._is_pending(result)]
                for _ in window:
                    self.pending_ids.popleft()
                polled_ids += pending
                if len(pending) == len(window) and not all_windows:
                    break
        finally:
            self.pending_ids.extendleft(reversed(polled_ids))
        return len(self.pending_ids) < initial_count

    async def _is_pending(self, result: SendResult) -> bool:
        if result.status != "unknown":
            self._on_result(result)
            return result.status == "queued"
        # Recovery may still be in progress. The result is final only once the message awaits an operator.
        state = await self._state.get(result.id)
        self._on_result(build_send_result(state))
        return not is_finished(state)
