"""Fans one message out to many recipients. Each gets an ordinary message, keyed by the broadcast's key."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import batched
from typing import NamedTuple

from ..domain.broadcast import AllRecorded, BroadcastState, Cancelled, Started, get_broadcast_stream
from ..domain.errors import InvalidMessage, NotFound
from ..domain.relation import Broadcast
from ..domain.search_filters import ListedStatus
from ..projections.message_index import count_broadcast_statuses
from ..projections.search import Search
from ..store.append import VersionConflict
from ..store.async_event_store import AsyncEventStore
from ..store.changeset import Changeset
from .admin.bulk_commands import CANCEL, apply_to_matches
from .draft_spool import DraftSpool
from .enqueue import PAGE_SIZE, record_intents
from .options import SendOptions
from .validation import Draft, DraftBuilder, check_name

UNFINISHED_STATUSES: tuple[ListedStatus, ...] = ("pending", "sending", "committing")

type Recipient = str | tuple[str, str]
"""An address, or an address and its own text."""


class BroadcastProgress(NamedTuple):
    """The state of a broadcast at the time of the call."""

    key: str
    counts: dict[ListedStatus, int]
    """The number of messages in each status, excluding erased and pruned ones."""
    all_recorded: bool
    """Every recipient has a message."""
    cancelled_by: str | None
    """The actor, if the broadcast was cancelled."""

    @property
    def total(self) -> int:
        """The number of messages."""
        return sum(self.counts.values())

    @property
    def waiting(self) -> int:
        """The number of messages that have no outcome yet."""
        return sum(self.counts.get(status, 0) for status in UNFINISHED_STATUSES)


class BroadcastDraftFactory:
    def __init__(self, draft_builder: DraftBuilder, key: str, text: str, options: SendOptions) -> None:
        if not isinstance(options.get("relation") or Broadcast(), Broadcast):
            raise InvalidMessage("a broadcast's relation can only be Broadcast(reason)")
        self.key = check_name("key", key)
        self._draft_builder, self._text = draft_builder, text
        self.options = options.copy()
        self.options.update({"key": get_broadcast_stream(self.key), "relation": options.get("relation") or Broadcast()})
        self.options.update(draft_builder.materialize_options(options))

    def build_draft(self, recipient: Recipient) -> Draft:
        to, text = recipient if isinstance(recipient, tuple) and len(recipient) == 2 else (recipient, self._text)
        if text == "" and not (self.options.get("attachments") or self.options.get("poll")):
            raise InvalidMessage(f"there is no text for {to!r}")
        return self._draft_builder.build_draft(to, text, self.options)

    def build_pages(self, recipients: Iterable[Recipient]) -> Iterator[Sequence[Draft]]:
        if isinstance(recipients, str | bytes) or not isinstance(recipients, Iterable):
            raise InvalidMessage(f"recipients must be a list or other iterable, not {type(recipients).__name__}")
        drafts = map(self.build_draft, recipients.items() if isinstance(recipients, Mapping) else recipients)
        yield from batched(drafts, PAGE_SIZE, strict=False)


async def record_broadcast(
    store: AsyncEventStore,
    factory: BroadcastDraftFactory,
    recipients: Iterable[Recipient],
    by: str,
    progress: Callable[[int], None] | None,
) -> BroadcastProgress:
    pages = factory.build_pages(recipients)
    if isinstance(recipients, Iterator):
        return await record_pages(store, factory.key, pages, by, progress)
    with DraftSpool() as spool:
        await _validate_pages(store, factory.key, pages, spool)
        return await record_pages(store, factory.key, spool.iterate_pages(), by, progress)


async def record_pages(
    store: AsyncEventStore, key: str, pages: Iterable[Sequence[Draft]], by: str, progress: Callable[[int], None] | None
) -> BroadcastProgress:
    now, recorded_count = store.runtime.now, 0
    with suppress(VersionConflict):
        await store.append(Changeset.create_stream(get_broadcast_stream(key), Started(now(), by)))
    state = await _load_state(store, key)
    for page in pages:
        if state.cancelled_by is not None:
            break
        await record_intents(store, page, dry_run=False)
        recorded_count, state = recorded_count + len(page), await _load_state(store, key)
        if progress:
            progress(recorded_count)
    state = await store.update_with_retry(
        state, lambda latest: [] if latest.all_recorded or latest.cancelled_by is not None else [AllRecorded(now())]
    )
    # A concurrent cancel misses the page that was being recorded, so it is applied again.
    return await (read_progress(store, key) if state.cancelled_by is None else cancel(store, key, state.cancelled_by))


async def _validate_pages(
    store: AsyncEventStore, key: str, pages: Iterable[Sequence[Draft]], spool: DraftSpool
) -> None:
    """Reject an invalid recipient before anything is recorded, and add the pages to `spool`."""
    is_resumed = await store.load([get_broadcast_stream(key)])
    text_hashes: dict[int, int] = {}
    for page in pages:
        await store.run_in_thread(page[0].check_encoding)
        for draft in page:
            if text_hashes.setdefault(int(draft.id, 16), text_hash := hash(draft.intent.body.text)) != text_hash:
                raise InvalidMessage(f"{draft.intent.address!r} is there twice, with different texts")
        if is_resumed:
            await record_intents(store, page, dry_run=True)
        spool.add_page(page)


async def cancel(store: AsyncEventStore, key: str, by: str) -> BroadcastProgress:
    state, event = await _load_state(store, key), Cancelled(store.runtime.now(), by)
    await store.update_with_retry(state, lambda latest: [event] if latest.cancelled_by is None else [])
    # Failed messages are cancelled too, because a later retry would send them.
    for status in ("pending", "failed"):
        await apply_to_matches(store, CANCEL, Search(key=state.id, relation=Broadcast.kind, status=status), by)
    return await read_progress(store, key)


async def read_progress(store: AsyncEventStore, key: str) -> BroadcastProgress:
    state = await _load_state(store, key)
    counts = await store.read(partial(count_broadcast_statuses, key=state.id))
    return BroadcastProgress(key, counts, state.all_recorded, state.cancelled_by)


async def _load_state(store: AsyncEventStore, key: str) -> BroadcastState:
    try:
        return await store.get(get_broadcast_stream(check_name("key", key)), BroadcastState)
    except NotFound:
        raise NotFound(f"no broadcast has the key {key!r}") from None
