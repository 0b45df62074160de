"""The preview state of a live message: what the chat shows, what it may show, and what cleanup must do.

Each preview call is recorded before it is made, and at most one is in flight. A call that ends without a definite
result may still take effect. An edit then joins its preview's `unconfirmed_edits`, which cleanup overwrites as soon as
a response arrives, or else after the late-arrival window. A post moves through these fields:

    in_flight_call -> previews                                confirmed in time
                   -> unconfirmed_posts -> unmatched_posts    not found, although a receipt can still arrive
                                        -> late_previews      found, with content
                                        -> parts_to_delete    found, without content

When the message ends, a preview is reused by the final, deleted, or kept with an interruption marker. Content that a
reader may have seen is deleted only if a final or a later preview replaces it, or if the message is suppressed.
`cleanup_task` derives the remaining work from these fields, so cleanup resumes after a crash with no state of its own.
"""

from typing import Literal

from msgspec.structs import replace

from ..clock import Backoff
from ..errors import IllegalMove
from ..event import Event
from ..options import LiveMode
from ..outbound import events as outbound
from ..receipt import ReceiptPart
from ..value import Value
from . import events as e
from .transitions import LIVE, OPEN, LivePhase
lazy from ..outbound.state import Outbound

type CleanupTask = Literal["delete", "mark_interrupted", "reapply_edit", "reconcile"]


class Preview(Value, frozen=True):
    part: ReceiptPart
    text: str
    """The last markup written to this preview."""
    posted_at: float
    is_confirmed: bool = True
    """The platform confirmed `text`."""
    unconfirmed_edits: tuple[e.PreviewCall | outbound.AttemptStarted, ...] = ()
    """Edits with an unknown outcome, which can still overwrite a later edit."""
    may_be_overwritten: bool = False
    """One of those edits got a late response, so it may have overwritten a later edit already."""
    reapplication: e.PreviewEdited | None = None
    """The edit that reapplies the content, until it is settled or the late response to another edit invalidates it."""
    number: int = 0
    """The number of the call that posted this preview. Unlike `posted_at`, it is unaffected by clock steps."""
    content_length: int = 0
    """The length of the content that the producer last wrote, or 0 for a status line. Excludes the marker."""
    is_late: bool = False
    """Its post was confirmed after the producer had stopped waiting, so the next post may show the same page."""

    @property
    def is_native(self) -> bool:
        return self.part.kind == "preview"

    @property
    def needs_reapplication(self) -> bool:
        return self.may_be_overwritten or bool(self.unconfirmed_edits)


def _create_preview(call: e.PreviewStarted, part: ReceiptPart, at: float) -> Preview:
    return Preview(part, call.text, at, number=call.number, content_length=len(call.text) if call.has_content else 0)


class Live(Value, frozen=True):
    """The stored state of the previews of a live message."""

    mode: LiveMode
    has_final_content: bool = False
    phase: LivePhase = "idle"
    generation: int = 0
    """Incremented by a takeover, so that the previous producer stops writing."""
    is_interrupted: bool = False
    is_suspended: bool = False
    """It is interrupted, but its previews have no marker."""
    is_restored: bool = False
    """The ledger was restored from a backup, so a preview may hold the final by now and must not be cleaned up."""

    call_count: int = 0
    in_flight_call: e.PreviewCall | None = None
    abandoned_call_numbers: tuple[int, ...] = ()
    """The calls that are no longer awaited, and whose result is not recorded."""
    previews: tuple[Preview, ...] = ()
    """The confirmed previews, one for each page of the text."""
    has_content: bool = False
    posted_ids: tuple[str, ...] = ()
    """The platform ids of all previews, including deleted ones."""

    error: bool = False
    fresh: bool = False
    """The final cannot be an edit of the previews."""
    is_streamed: bool = False
    complete_text: str | None = None
    """The text of all blocks, in block mode."""
    reused_preview_count: int = 0
    """How many of the previews become the final."""

    parts_to_delete: tuple[ReceiptPart, ...] = ()
    unconfirmed_posts: tuple[e.PreviewStarted, ...] = ()
    unmatched_posts: tuple[e.PreviewStarted, ...] = ()
    """Posts that reconciliation did not find. Retained because a stalled worker can still record `PreviewShown`."""
    reposted_numbers: tuple[int, ...] = ()
    """The posts that cleanup may have repeated under their idempotency keys."""
    late_previews: tuple[Preview, ...] = ()
    """Posts with content that were confirmed late. They are deleted or kept when the message ends."""
    unmarked_indexes: tuple[int, ...] = ()
    """The previews that need the marker, ascending: the last, and any that a late preview does not continue."""
    cleanup_failures: int = 0
    """Consecutive failures of the current cleanup task."""
    cleanup_backoff: Backoff | None = None

    @property
    def is_open(self) -> bool:
        return self.phase in OPEN

    @property
    def awaits_final(self) -> bool:
        return not self.has_final_content and (self.is_open or self.is_interrupted)

    @property
    def cleanup_task(self) -> CleanupTask | None:
        """The next cleanup task of an ended message. Tasks without a late-arrival wait come first."""
        if self.is_restored:
            return None
        if self.parts_to_delete:
            return "delete"
        if self.unmarked_indexes:
            return "mark_interrupted"
        if any(preview.needs_reapplication for preview in self.previews):
            return "reapply_edit"
        return "reconcile" if self.unconfirmed_posts else None

    @property
    def marker_index(self) -> int:
        """The preview that the task `mark_interrupted` edits."""
        return self.unmarked_indexes[-1]

    @property
    def _is_last_unmarked(self) -> bool:
        return len(self.previews) - 1 in self.unmarked_indexes

    @property
    def _has_platform_ids(self) -> bool:
        return bool(self.previews) and all(preview.part.platform_id for preview in self.previews)

    def expects_result(self, call_number: int) -> bool:
        """Return whether the result of the call `call_number` is still unrecorded."""
        return self._is_in_flight(call_number) or call_number in self.abandoned_call_numbers

    def can_finalize_in_place(self, now: float, stale_after: float | None) -> bool:
        if self.fresh or self.error or not self._has_platform_ids:
            return False
        return stale_after is None or now - self.previews[0].posted_at < stale_after

    def apply(self, event: Event, message: Outbound) -> Live:
        """Return the state after `event`. `message` is the aggregate before `event`."""
        if message.status == "failed" and isinstance(event, outbound.Retried | outbound.LateReceiptRecorded):
            # The final resumes in another partition, so a cleanup edit that is in flight can overwrite it.
            return self._abandon_call()
        if event.TOPIC not in LIVE.triggers:
            return self._count_reused_previews(event) if isinstance(event, outbound.BatchRendered) else self
        transitions = LIVE.get_transitions(self.phase, event.TOPIC)
        after = self._apply_call_event(event) or self._apply_lifecycle_event(event, message)
        after = after or self._apply_cleanup_event(event)
        after = replace(after, phase=LIVE.select_target_state(transitions, after))
        has_ended = after.phase in ("finalized", "cancelled") or message.status == "failed"
        if after.late_previews and (has_ended or isinstance(event, outbound.Failed)):
            return after._resolve_late_previews()
        return after

    def _apply_call_event(self, event: Event) -> Live | None:
        match event:
            case e.PreviewStarted() | e.PreviewEdited():
                live = self._abandon_call()
                if isinstance(event, e.PreviewEdited):
                    text = live._get_preview(event.preview_index).text[: event.prefix_length] + event.suffix
                    reapplication = None if event.revision_attempt_count is None else event
                    live = live._update_preview(
                        event.preview_index, text=text, is_confirmed=False, reapplication=reapplication
                    )
                    if self.is_open:
                        length = len(text) if event.has_content else 0
                        live = live._update_preview(event.preview_index, content_length=length)
                has_content = live.has_content or event.has_content
                return replace(live, call_count=event.number, in_flight_call=event, has_content=has_content)
            case e.PreviewShown():
                return self._apply_late_response(event.number, is_definite=True)._apply_preview_shown(event)
            case e.PreviewFailed():
                live = self._apply_late_response(event.number, is_definite=not event.failure.is_ambiguous)
                return live._apply_preview_failed(event)
        return None

    def _apply_late_response(self, number: int, *, is_definite: bool) -> Live:
        """Record that the abandoned call `number` has ended. If it is an edit, its preview is corrected at once."""
        if number not in self.abandoned_call_numbers:
            return self
        other_numbers = tuple(other for other in self.abandoned_call_numbers if other != number)
        live = replace(self, abandoned_call_numbers=other_numbers)
        for index, preview in enumerate(self.previews):
            edits = preview.unconfirmed_edits
            other_edits = tuple(edit for edit in edits if not isinstance(edit, e.PreviewCall) or edit.number != number)
            if other_edits != edits:
                edits = other_edits if is_definite else edits
                live = live._update_preview(index, unconfirmed_edits=edits, may_be_overwritten=True, reapplication=None)
        return live

    def _apply_preview_failed(self, event: e.PreviewFailed) -> Live:
        is_in_flight = self._is_in_flight(event.number)
        if event.failure.is_ambiguous:
            return self._record_unknown_outcome() if is_in_flight else self
        is_preview_deleted = event.failure.kind == "not_found" and bool(self.previews)
        live = self if event.number in self.reposted_numbers else self._apply_late_receipt(event.number, ())
        live = replace(live, fresh=self.fresh or is_preview_deleted)
        return replace(live, in_flight_call=None) if is_in_flight else live

    def _apply_preview_shown(self, event: e.PreviewShown) -> Live:
        call = self.in_flight_call if self._is_in_flight(event.number) else None
        if isinstance(call, e.PreviewEdited):
            return replace(self._update_preview(call.preview_index, is_confirmed=True), in_flight_call=None)
        if event.part is None:
            return self
        if isinstance(call, e.PreviewStarted):
            live = self._add_posted_ids((event.part,))
            preview = _create_preview(call, event.part, event.at)
            return replace(live, previews=(*self.previews, preview), in_flight_call=None)
        return self._apply_late_receipt(event.number, (event.part,))

    def _apply_lifecycle_event(self, event: Event, message: Outbound) -> Live | None:
        live = self._abandon_call()
        match event:
            case e.LiveTakenOver():
                if not self.awaits_final:
                    raise IllegalMove(f"message {message.id} cannot be taken over, because it has its final content")
                live = replace(live._discard_last_marker(), is_interrupted=False, is_suspended=False)
                return replace(live, mode=event.mode, generation=self.generation + 1)
            case e.FinalRecorded():
                live = replace(live, is_streamed=event.is_streamed, complete_text=event.complete_text)
                return replace(live, error=event.error, fresh=self.fresh or event.fresh)
            case e.PreviewsAbandoned():
                # Messages that the final posted after the previews are cleaned up with them, if they have ids.
                added_parts = tuple(part for part in message.parts if part.action == "send" and part.platform_id)
                previews = (*live.previews, *(Preview(part, "", event.at) for part in added_parts))
                live = live._discard_last_marker()._add_posted_ids(added_parts)
                live = replace(live, previews=previews, fresh=True, reused_preview_count=0)
                return live._copy_final_edits(message)
            case outbound.ReceiptCommitted():
                # An error message does not replace partial content that a reader may have seen.
                return live._mark_interrupted() if self.error else live._retain_previews(self.reused_preview_count)
            case outbound.Suppressed():
                return live._mark_interrupted() if self.error else replace(live._retain_previews(0), has_content=False)
            case e.LiveInterrupted():
                live = replace(live._mark_interrupted(), is_interrupted=True)
                if event.is_suspended and live._is_last_unmarked:
                    return replace(live._discard_last_marker(), is_suspended=True)
                return live
            case outbound.Failed(replaces_previews=True) if not (self.error or self.reused_preview_count):
                return live._retain_previews(0)
            case outbound.Failed() | outbound.Cancelled():
                # Previews are edited from last to first, so an edited last preview shows the end of the final.
                final_ids = {part.platform_id for part in message.parts}
                shows_final_end = bool(self.previews) and self.previews[-1].part.platform_id in final_ids
                live = live._copy_final_edits(message)
                if self.reused_preview_count and shows_final_end:
                    return live._discard_last_marker()
                return live._mark_interrupted()
        return None

    def _copy_final_edits(self, message: Outbound) -> Live:
        """Copy the confirmed and possible edits of an unfinished final into the previews, so cleanup keeps them."""
        texts_by_id = {part.platform_id: message.units[part.index].text for part in message.parts}
        # A resend clears the unknown outcome, although the earlier edit may have taken effect.
        edit = message.attempt if message.doubtful else message.unconfirmed_edit
        is_current = edit is not None and edit.unit == message.next_unit_index
        if (unconfirmed_part := message.unit.target_part if is_current else None) is not None:
            texts_by_id[unconfirmed_part.platform_id] = message.unit.text
        live = self
        for index, preview in enumerate(self.previews):
            if preview.part == unconfirmed_part:
                live = live._update_preview(
                    index, unconfirmed_edits=(*preview.unconfirmed_edits, edit), reapplication=None
                )
            if (platform_id := preview.part.platform_id) and platform_id in texts_by_id:
                live = replace(live._update_preview(index, text=texts_by_id[platform_id]), has_content=True)
                live = replace(live, unmarked_indexes=tuple(other for other in live.unmarked_indexes if other != index))
        return live

    def _apply_cleanup_event(self, event: Event) -> Live:
        if isinstance(event, e.CleanupRetryScheduled):
            backoff = Backoff(event.at, event.delay)
            return replace(self, cleanup_failures=self.cleanup_failures + 1, cleanup_backoff=backoff)
        if isinstance(event, e.PreviewRepostStarted):
            return replace(self, reposted_numbers=(*self.reposted_numbers, event.number))
        live = replace(self, cleanup_failures=0, cleanup_backoff=None)
        match event:
            case e.PreviewRemoved():
                return replace(live, parts_to_delete=self.parts_to_delete[1:])
            case e.PreviewMarked():
                return replace(live, unmarked_indexes=self.unmarked_indexes[:-1])
            case e.PreviewSettled():
                index = event.preview_index
                edits = self._get_preview(index).unconfirmed_edits if event.is_provisional else ()
                return live._update_preview(
                    index, unconfirmed_edits=edits, may_be_overwritten=False, reapplication=None
                )
            case e.PreviewSought():
                return live._apply_late_receipt(event.number, event.parts)
        raise AssertionError(f"{event.TOPIC} is in the live transition table but has no reducer")

    def _apply_late_receipt(self, number: int, parts: tuple[ReceiptPart, ...]) -> Live:
        """Record the `parts` that call `number` is now known to have posted, if any."""
        posts = [post for post in (*self.unconfirmed_posts, *self.unmatched_posts) if post.number == number]
        other_posts = tuple(post for post in self.unconfirmed_posts if post.number != number)
        parts = tuple(part for part in parts if part.platform_id not in self.posted_ids)
        live = replace(self, unconfirmed_posts=other_posts)._add_posted_ids(parts)
        if not parts:
            return replace(live, unmatched_posts=(*self.unmatched_posts, *posts[:1]))
        if posts and posts[0].has_content and len(parts) == 1:
            preview = replace(_create_preview(posts[0], parts[0], posts[0].at), is_late=True)
            return replace(live, late_previews=(*self.late_previews, preview))
        return replace(live, parts_to_delete=self.parts_to_delete + parts)

    def _resolve_late_previews(self) -> Live:
        """Delete each late preview that a final or a later preview replaces, and keep the others with a marker."""
        live = replace(self, late_previews=())
        has_final = self.phase == "finalized" and not self.error
        for late in self.late_previews:
            lengths = [
                other.content_length for other in live.previews if other.number > late.number and other.is_confirmed
            ]
            if has_final or not self.has_content or max(lengths, default=0) >= len(late.text):
                live = replace(live, parts_to_delete=(*live.parts_to_delete, late.part))
            else:
                live = live._keep_late_preview(late)
        return live

    def _keep_late_preview(self, late: Preview) -> Live:
        """Append `late` with a marker. The last preview keeps its pending marker, unless `late` is its next page."""
        indexes = self._discard_last_marker().unmarked_indexes
        if self.previews and (self._is_last_unmarked or self.is_suspended):
            is_next_page = self.previews[-1].number < late.number and not self.previews[-1].is_late
            indexes = indexes if is_next_page else (*indexes, len(self.previews) - 1)
        fresh = self.fresh or bool(self.previews)
        return replace(self, previews=(*self.previews, late), unmarked_indexes=indexes, fresh=fresh)._mark_interrupted()

    def _count_reused_previews(self, batch: outbound.BatchRendered) -> Live:
        edited_ids = {unit.target_part.platform_id for unit in batch.units if unit.target_part is not None}
        counts = [index for index, preview in enumerate(self.previews, 1) if preview.part.platform_id in edited_ids]
        return replace(self, reused_preview_count=max(counts, default=0))

    def _abandon_call(self) -> Live:
        """Stop waiting for the call in flight, whose outcome becomes unknown."""
        if self.in_flight_call is None:
            return self
        numbers = (*self.abandoned_call_numbers, self.in_flight_call.number)
        return replace(self._record_unknown_outcome(), abandoned_call_numbers=numbers)

    def _record_unknown_outcome(self) -> Live:
        call, live = self.in_flight_call, replace(self, in_flight_call=None)
        if isinstance(call, e.PreviewEdited):
            edits = self._get_preview(call.preview_index).unconfirmed_edits
            return live._update_preview(call.preview_index, unconfirmed_edits=(*edits, call))
        assert isinstance(call, e.PreviewStarted)
        return replace(live, unconfirmed_posts=(*self.unconfirmed_posts, call))

    def _mark_interrupted(self) -> Live:
        """Keep the previews with a marker. Delete them if they have no content, or are ephemeral drafts without ids."""
        if self.has_content and self._has_platform_ids:
            indexes = self._discard_last_marker().unmarked_indexes
            return replace(self, unmarked_indexes=(*indexes, len(self.previews) - 1))
        return self._retain_previews(0)

    def _discard_last_marker(self) -> Live:
        return replace(self, unmarked_indexes=self.unmarked_indexes[:-1]) if self._is_last_unmarked else self

    def _retain_previews(self, count: int) -> Live:
        parts = self.parts_to_delete + tuple(preview.part for preview in self.previews[count:])
        return replace(self, previews=self.previews[:count], parts_to_delete=parts, unmarked_indexes=())

    def _add_posted_ids(self, parts: tuple[ReceiptPart, ...]) -> Live:
        return replace(self, posted_ids=self.posted_ids + tuple(part.platform_id for part in parts if part.platform_id))

    def _is_in_flight(self, number: int) -> bool:
        return self.in_flight_call is not None and self.in_flight_call.number == number

    def _get_preview(self, index: int) -> Preview:
        if not 0 <= index < len(self.previews):
            raise IllegalMove(f"preview index must be in range({len(self.previews)}), got {index}")
        return self.previews[index]

    def _update_preview(self, index: int, **fields: object) -> Live:
        preview = replace(self._get_preview(index), **fields)
        return replace(self, previews=(*self.previews[:index], preview, *self.previews[index + 1 :]))
