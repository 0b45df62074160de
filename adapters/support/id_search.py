"""Reconciliation on a platform that has no history, but issues message ids in increasing order.

The unit's message, if it exists, has an id between one that the ledger knew before the attempt and one issued after
the late-arrival window. A read-only probe tells whether an id in that range is one of the account's own messages.

    candidate    an own message that the ledger does not account for
    sent         a candidate has the unit's content, and no other call without a receipt may have posted that content
    not_sent     the range is bounded at both ends, the probe has passed a positive control, and no candidate is left

A probe returns no content, and another program can post with the same credentials. So a candidate is read before it
is accepted: a silent placeholder replies to it, the response quotes it, and the placeholder is deleted. A placeholder
also bounds the range if no later id does, and serves as the positive control.

An album is posted as consecutive candidates. Its last and first items are read, so it needs two placeholders.

The progress of a search stays in memory, only to save requests. After a crash it starts again.
"""

import re
from collections.abc import Awaitable, Callable, Collection, Sequence
from dataclasses import dataclass, field
from hashlib import sha256
from typing import Literal, NamedTuple, Protocol

from msgspec.structs import replace

from ...domain.actions import RecordedCall
from ...domain.receipt import ReceiptPart, Verdict
from ..call import Call, KnownId, PlatformError, UnconfirmedPost
from .previews import PLACEHOLDER

MAX_PROBES_PER_CHECK = 250
MAX_RANGE_SIZE = 2000
"""With more unaccounted ids than this, a search ends after one check, which covers the newest of them."""
LOOKAHEAD_ID_COUNT = 5
"""An unbounded search stops after this many consecutive absent ids."""
MAX_TRIES = 3
"""For a probe or a deletion, so that one transient error does not end a check of many requests."""
MAX_FOREIGN_READS = 2
"""Where a candidate may be someone else's message, since that person sees the reply."""
DATE_TOLERANCE_SECONDS = 2.0
MAX_WALL_CLOCK_ERROR_SECONDS = 86400.0
"""Between two boots or machines. It covers a hardware clock that is set to the wrong time zone."""
_CACHE_SIZE = 1000
_PLACEHOLDER_PATTERN = re.compile(f"{PLACEHOLDER}( [0-9a-f]{{8}})?")

type Presence = Literal["absent", "own", "foreign"]
type Attribution = Literal["unit", "placeholder", "unrelated", "older", "ambiguous"]


class QuotedAlbum(NamedTuple):
    id: str
    build_receipt: Callable[[int], ReceiptPart]
    """Returns the receipt of the item with the given id, without reading it."""


class QuotedMessage(NamedTuple):
    receipt: ReceiptPart
    text: str | None = None
    """None if the platform did not return the content."""
    age_seconds: float = 0.0
    """By the platform's clock, when the placeholder was posted."""
    is_unrelated: bool = False
    """Its author is someone else."""
    album: QuotedAlbum | None = None


class IdProbe(Protocol):
    """The platform's side of one search. Each request may raise `PlatformError`."""

    is_reported_as_own: bool
    """False if the probe reports the unit's kind of message as foreign."""
    is_posted_promptly: bool
    """False if the platform may post the unit after its late-arrival window, so that absence proves nothing."""
    thread: str | None

    def get_sequence_number(self, known_id: KnownId) -> int | None:
        """Return the id as a number, or None if it is not from the sequence of the call's chat."""

    def has_unit_content(self, message: QuotedMessage) -> bool: ...

    async def probe(self, message_id: int) -> Presence | None:
        """Return None for a response that is not recognised."""

    async def post_placeholder(self, text: str, reply_to: int | None) -> tuple[int, QuotedMessage | None]:
        """Return the placeholder's id and, given `reply_to`, that message."""

    async def delete(self, message_id: int) -> None: ...


@dataclass(slots=True)
class _Progress:
    excluded_ids: set[int] = field(default_factory=set)
    quotes: dict[int, tuple[QuotedMessage, Attribution]] = field(default_factory=dict)
    lower_bound: int = 0
    upper_bound: int | None = None
    last_call: RecordedCall | None = None
    """The call whose late-arrival window `upper_bound` follows."""
    highest_id: int = 0
    """The highest id that is known to have been issued. An absent id below it stays absent."""
    has_passed_control: bool = False
    control_id: int | None = None
    """The message that passed the control, unless that was a placeholder."""


class _SearchEnded(Exception):
    def __init__(self, detail: str, *, is_final: bool = False, needs_placeholder: bool = False) -> None:
        self.verdict = Verdict("unresolved", detail=detail, is_final=is_final, needs_placeholder=needs_placeholder)


class IdSearcher:
    """The searches of one adapter."""

    def __init__(self) -> None:
        self._progress_by_search: dict[object, _Progress] = {}

    async def reconcile(self, call: Call, probe: IdProbe, message_count: int = 1) -> Verdict:
        """`message_count` is the number of messages that the unit posts: more than 1 for an album."""
        assert call.check is not None
        key = (call.key, call.check.first_call)
        progress = self._progress_by_search.setdefault(key, _Progress())
        if progress.last_call != call.check.last_call:  # A lost placeholder can lie above the previous bound.
            progress.last_call, progress.upper_bound = call.check.last_call, None
        if len(self._progress_by_search) > _CACHE_SIZE:
            del self._progress_by_search[next(iter(self._progress_by_search))]
        verdict = await _Search(call, probe, progress, message_count).run()
        if verdict.outcome != "unresolved" or verdict.is_final:
            self._progress_by_search.pop(key, None)
        return verdict


class _Search:
    """One check. It posts at most one placeholder."""

    def __init__(self, call: Call, probe: IdProbe, progress: _Progress, message_count: int) -> None:
        assert call.check is not None and call.receipt_lookup is not None
        self._call, self._check, self._ledger = call, call.check, call.receipt_lookup
        self._probe, self._progress = probe, progress
        self._message_count = message_count
        self._album_ids: dict[int, list[int]] = {}
        """The ids of each album that matches the unit, in increasing order, by the id of each item."""
        self._placeholder_text = f"{PLACEHOLDER} {sha256(call.key.encode()).hexdigest()[:8]}"
        self._may_post = call.check.may_post_placeholder
        self._may_be_showing_placeholder = False
        self._presence_by_id: dict[int, Presence] = {}
        self._accounted_ids: set[int] = set()
        self._unconfirmed_posts: Sequence[UnconfirmedPost] = ()
        self._probe_count = 0
        # The last third of the call's time is kept for the placeholder.
        self._probe_deadline = call.deadline - (call.deadline - call.monotonic()) / 3

    async def run(self) -> Verdict:
        self._call.mark_not_written()
        try:
            while (verdict := await self._search_range()) is None:
                self._presence_by_id.clear()
                self._album_ids.clear()
            return verdict
        except _SearchEnded as ended:
            return ended.verdict
        except PlatformError as error:
            raise PlatformError(replace(error.failure, not_posted=not self._may_be_showing_placeholder)) from None

    async def _search_range(self) -> Verdict | None:
        """Return None if what is known has changed, by a placeholder or by another message's receipt."""
        progress, check = self._progress, self._check
        known_ids = await self._read_known_ids()
        await self._run_control(known_ids)
        candidates: dict[int, Attribution] = {}
        top_id = progress.upper_bound or await self._find_end_of_sequence()
        for message_id in range(top_id - 1, progress.lower_bound, -1):
            if message_id in self._album_ids or not await self._is_candidate(message_id):
                continue
            if message_id not in progress.quotes:
                if not self._probe.is_reported_as_own and len(progress.quotes) >= MAX_FOREIGN_READS:
                    raise _SearchEnded("the probe cannot tell this kind of message from other people's", is_final=True)
                await self._post_placeholder(message_id)
                return None
            attribution = progress.quotes[message_id][1]
            if self._message_count > 1 and attribution in ("unit", "ambiguous"):
                first_id = await self._find_first_item(message_id)
                if first_id is not None and first_id not in progress.quotes:
                    await self._post_placeholder(first_id)
                    return None
                attribution = "unit" if message_id in self._album_ids else "ambiguous"
            if attribution == "placeholder":
                await self._delete(message_id)
            elif attribution in ("unit", "ambiguous"):
                candidates[message_id] = attribution
            if attribution == "unit" and not check.lost_placeholder_count and not self._needs_oldest_match():
                break
        if candidates and await self._has_ledger_changed(candidates):
            return None
        is_complete = progress.upper_bound is not None and progress.has_passed_control
        is_decidable = is_complete or not check.lost_placeholder_count
        if is_decidable and (matching_ids := [id for id, kind in candidates.items() if kind == "unit"]):
            return self._conclude_sent(matching_ids)
        if self._is_only_explanation(candidates):
            return Verdict("sent", (progress.quotes[max(candidates)][0].receipt,))
        if not check.is_settled:
            raise _SearchEnded("not found yet")
        if is_complete:
            return await self._conclude_not_sent(candidates)
        if check.may_defer and not self._may_post and any(known.timing == "during" for known in known_ids.values()):
            raise _SearchEnded("no later message bounds the range yet")
        await self._post_placeholder(None)
        return None

    async def _find_first_item(self, last_id: int) -> int | None:
        """Return the first id of the unit's album if it ends at `last_id`. Record the album if both ends match."""
        progress, ids = self._progress, [last_id]
        if (album := progress.quotes[last_id][0].album) is None:
            return None
        for message_id in range(last_id - 1, progress.lower_bound, -1):
            if await self._is_candidate(message_id):
                ids.insert(0, message_id)
            if len(ids) == self._message_count:
                break
        else:
            return None
        first, attribution = progress.quotes.get(ids[0], (None, None))
        if first and first.album and first.album.id == album.id and attribution == "unit":
            self._album_ids |= dict.fromkeys(ids, ids)
        return ids[0]

    async def _read_known_ids(self) -> dict[int, KnownId]:
        progress, messages = self._progress, await self._ledger.read_known_messages(self._call)
        if messages is None:
            raise _SearchEnded("the attempt is not in the ledger, so no id is known to precede it", is_final=True)
        known_ids: dict[int, KnownId] = {}
        for known in messages.ids:
            if (number := self._probe.get_sequence_number(known)) is not None:
                known_ids.setdefault(number, known)
        self._accounted_ids, self._unconfirmed_posts = set(known_ids), messages.unconfirmed_posts
        earlier_ids = [number for number, known in known_ids.items() if known.timing == "before"]
        later_ids = [number for number, known in known_ids.items() if known.timing == "after"]
        progress.lower_bound = max([progress.lower_bound, *earlier_ids])
        progress.highest_id = max([progress.highest_id, *known_ids])
        if progress.upper_bound is None and later_ids and self._check.is_settled:
            progress.upper_bound = min(later_ids)
        if progress.upper_bound is not None and progress.upper_bound <= progress.lower_bound:
            detail = f"id {progress.upper_bound} was issued after id {progress.lower_bound}, so ids do not increase"
            raise _SearchEnded(detail, is_final=True)
        return known_ids

    async def _has_ledger_changed(self, candidates: Collection[int]) -> bool:
        """Read the ledger again: a candidate may come from a call that started after the previous read."""
        needed_oldest_match = self._needs_oldest_match()
        known_ids = await self._read_known_ids()
        has_new_receipt = any(id in known_ids for id in (*candidates, *self._album_ids))
        return has_new_receipt or self._needs_oldest_match() > needed_oldest_match

    async def _run_control(self, known_ids: dict[int, KnownId]) -> None:
        """Probe the chat's latest own message. A reader may have deleted it, and then a placeholder is the control."""
        own_ids = [number for number, known in known_ids.items() if known.is_own and known.chat == self._call.target.id]
        if own_ids and not self._progress.has_passed_control and await self._get_presence(max(own_ids)) == "own":
            self._progress.has_passed_control, self._progress.control_id = True, max(own_ids)

    async def _find_end_of_sequence(self) -> int:
        progress = self._progress
        message_id = progress.highest_id + 1
        while message_id <= progress.highest_id + LOOKAHEAD_ID_COUNT:
            if await self._get_presence(message_id) != "absent":
                progress.highest_id = message_id
            message_id += 1
        return progress.highest_id + 1

    async def _is_candidate(self, message_id: int) -> bool:
        progress = self._progress
        if message_id in self._accounted_ids or message_id in progress.excluded_ids:
            return False
        if message_id in progress.quotes:
            return True
        presence = await self._get_presence(message_id)
        return presence == "own" or (presence == "foreign" and not self._probe.is_reported_as_own)

    async def _get_presence(self, message_id: int) -> Presence:
        if (presence := self._presence_by_id.get(message_id)) is not None:
            return presence
        progress = self._progress
        if self._probe_count >= MAX_PROBES_PER_CHECK or self._call.monotonic() > self._probe_deadline:
            range_size = (progress.upper_bound or 0) - progress.lower_bound
            is_final = range_size - len(self._accounted_ids) > MAX_RANGE_SIZE
            if progress.upper_bound is None and self._check.is_settled:
                await self._post_placeholder(None)
            raise _SearchEnded(f"{self._probe_count} probes did not cover the range", is_final=is_final)
        self._probe_count += 1
        presence = self._presence_by_id[message_id] = await self._probe_uncached(message_id)
        is_permanent = presence == "absent" and message_id < progress.highest_id and progress.has_passed_control
        if is_permanent or (presence == "foreign" and self._probe.is_reported_as_own):
            progress.excluded_ids.add(message_id)
        return presence

    async def _probe_uncached(self, message_id: int) -> Presence:
        if (presence := await self._request(self._probe.probe, message_id)) is None:
            raise _SearchEnded(f"the response to the probe of id {message_id} is not recognised", is_final=True)
        return presence

    async def _post_placeholder(self, reply_to: int | None) -> None:
        """Post and delete a placeholder, or end the check with a request for one."""
        progress = self._progress
        if not self._may_post:
            purpose = "no later message bounds the range" if reply_to is None else f"message {reply_to} has to be read"
            raise _SearchEnded(purpose, needs_placeholder=True)
        self._may_post, self._may_be_showing_placeholder = False, True
        try:
            placeholder_id, quoted = await self._probe.post_placeholder(self._placeholder_text, reply_to)
        except PlatformError as error:
            self._may_be_showing_placeholder = error.failure.is_ambiguous
            raise
        elapsed_seconds = self._ledger.get_max_elapsed_seconds(self._call)
        progress.highest_id = max(progress.highest_id, placeholder_id)
        if self._check.is_settled and progress.upper_bound is None:
            progress.upper_bound = placeholder_id
        try:
            if not progress.has_passed_control and await self._probe_uncached(placeholder_id) != "own":
                raise _SearchEnded("the probe does not report the placeholder as an own message", is_final=True)
            progress.has_passed_control = True
        finally:
            await self._delete(placeholder_id)
            self._may_be_showing_placeholder = False
        # Without content, the message may have been deleted since its probe.
        if (
            reply_to is None
            or quoted is None
            or (quoted.text is None and await self._probe_uncached(reply_to) == "absent")
        ):
            return
        attribution = self._attribute(quoted, elapsed_seconds)
        progress.quotes[reply_to] = quoted, attribution
        clock_error = 0.0 if self._ledger.is_elapsed_time_exact(self._call) else MAX_WALL_CLOCK_ERROR_SECONDS
        if attribution == "older" and quoted.age_seconds > elapsed_seconds + clock_error:
            progress.lower_bound = reply_to

    def _attribute(self, message: QuotedMessage, elapsed_seconds: float) -> Attribution:
        if message.is_unrelated:
            return "unrelated"
        if message.text is None:
            return "ambiguous"
        if message.text == self._placeholder_text:
            return "placeholder"
        is_older = message.age_seconds > elapsed_seconds + DATE_TOLERANCE_SECONDS
        if message.receipt.thread != self._probe.thread:
            return "unrelated"
        # A date alone excludes nothing, since a clock can be wrong.
        is_same_form = (message.album is not None) == (self._message_count > 1)
        if is_same_form and self._probe.has_unit_content(message):
            return "ambiguous" if is_older else "unit"
        if is_older:
            return "older"
        if not is_same_form:
            return "unrelated"
        # The platform may rewrite a text, but neither into a placeholder nor from one.
        texts = (message.text, self._call.unit.text)
        return "unrelated" if any(map(_PLACEHOLDER_PATTERN.fullmatch, texts)) else "ambiguous"

    def _is_only_explanation(self, candidates: Collection[int]) -> bool:
        """Return whether the one candidate is the unit by its id alone, since the platform did not quote it."""
        progress = self._progress
        is_unread = [progress.quotes[id][0].text for id in candidates] == [None] and self._probe.is_reported_as_own
        has_other_source = self._unconfirmed_posts or self._check.lost_placeholder_count or not progress.lower_bound
        return is_unread and not has_other_source and self._message_count == 1

    def _list_equal_posts(self) -> list[UnconfirmedPost]:
        """Return the other calls whose message, if they posted one, looks like the unit's."""
        return [
            post
            for post in self._unconfirmed_posts
            if post.text == self._call.unit.text
            or self._probe.has_unit_content(QuotedMessage(ReceiptPart(), post.text))
        ]

    def _needs_oldest_match(self) -> bool:
        """Equal previews are matched in order, since the range of a later one may exclude the older message."""
        return self._call.is_preview and bool(self._list_equal_posts())

    def _conclude_sent(self, matching_ids: Sequence[int]) -> Verdict:
        equal_posts = self._list_equal_posts()
        if not all(post.is_abandoned for post in equal_posts):
            raise _SearchEnded("another message with the same text has no receipt")
        if len(matching_ids) > 1 + len(equal_posts):
            raise _SearchEnded(f"the account's messages {', '.join(map(str, matching_ids))} have the same text")
        message_id = min(matching_ids) if self._call.is_preview else max(matching_ids)
        quotes, album = self._progress.quotes, self._progress.quotes[message_id][0].album
        receipts = (
            album.build_receipt(id) if album and id not in quotes else quotes[id][0].receipt
            for id in self._album_ids.get(message_id, [message_id])
        )
        return Verdict("sent", tuple(receipts))

    async def _conclude_not_sent(self, candidates: Collection[int]) -> Verdict:
        other_texts = {post.text for post in self._unconfirmed_posts} - {post.text for post in self._list_equal_posts()}
        if ids := [str(id) for id in candidates if self._progress.quotes[id][0].text not in other_texts]:
            is_final = not (self._check.may_defer or self._unconfirmed_posts)
            raise _SearchEnded(f"the account's messages {', '.join(ids)} cannot be attributed", is_final=is_final)
        if not self._probe.is_posted_promptly:
            raise _SearchEnded("not found, but the platform may post it later", is_final=True)
        progress = self._progress
        if progress.control_id is not None and await self._probe_uncached(progress.control_id) != "own":
            progress.has_passed_control, progress.control_id, progress.excluded_ids = False, None, set()
            raise _SearchEnded("the probe stopped reporting an own message during the search")
        return Verdict("not_sent")

    async def _delete(self, message_id: int) -> None:
        await self._request(self._probe.delete, message_id)
        self._progress.excluded_ids.add(message_id)

    async def _request[T](self, request: Callable[[int], Awaitable[T]], message_id: int) -> T:
        """Make a request that is safe to repeat."""
        remaining_tries = MAX_TRIES
        while True:
            await self._call.wait_for_account_rate()
            try:
                return await request(message_id)
            except PlatformError as error:
                remaining_tries -= 1
                if not remaining_tries or error.failure.kind != "transient" or error.failure.retry_after:
                    raise
