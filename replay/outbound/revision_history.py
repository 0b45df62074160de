"""Finds what an edit or a delete applies to: the original message, as its earlier revisions have left it.

A revision whose predecessors are all final stores the visible parts as its `baseline`, so the next one reads no
further back than that. An edit is rendered only once the unconfirmed edits before it can no longer take effect, so a
`baseline` stands for those too.
"""

from collections.abc import Container, Iterator
from functools import partial
from typing import NamedTuple

from ...domain.errors import MessageErased
from ...domain.failure import Failure
from ...domain.outbound import operator_commands
from ...domain.outbound.intent import Intent
from ...domain.outbound.state import Outbound
from ...domain.receipt import ReceiptPart, get_visible_parts
from ...projections.message_index import load_caused_messages
from ...projections.search import Search, search
from ...store import stream_reader
from ...store.changeset import Changeset, commit_with_retry
from ...store.sql import SqlSession
from ..delivery_store import DeliveryStore

PAGE_SIZE = 8


class RevisionHistory(NamedTuple):
    visible_parts: list[ReceiptPart]
    original: Outbound | None = None
    """None if it was sent without durability, or a later `baseline` stands for it."""
    earlier_revisions: tuple[Outbound, ...] = ()
    """Those accepted before this one, back to the last that has a `baseline`."""
    is_out_of_order: bool = False
    """A revision that was accepted later has been applied first. A baseline here would apply it twice."""
    related_messages: tuple[Outbound, ...] = ()
    """Every other message that was read: the original, and the revisions accepted before or after this one."""

    @property
    def is_final(self) -> bool:
        """No earlier message can change the chat any more."""
        messages = (*self.earlier_revisions, *([self.original] if self.original else []))
        return not self.is_out_of_order and all(map(_is_final, messages))

    def get_blocking_failure(self, revision: Intent) -> Failure | None:
        original = self.original
        original_parts = revision.target_parts if original is None else original.parts
        parts = (*revision.target_parts, *(part for message in self.related_messages for part in message.parts))
        parts_without_id = [part for part in parts if part.platform_id is None and part.action == "send"]
        if original is not None and original.status == "unknown_after_send":
            detail = f"a part of {original.id} may be in the chat: resolve or cancel that message, then retry this"
        elif revision.action == "edit" and any(part.has_body_text for part in parts_without_id):
            # An edit of the other parts would show the new text beside some of the old.
            detail = f"the text of {revision.target_message_id} has a part that was confirmed without a platform id"
        elif self.visible_parts:
            return None
        elif any(part.platform_id is None for part in original_parts):
            detail = f"{revision.target_message_id} was confirmed without a platform id"
        elif revision.action == "edit":
            detail = f"no part of {revision.target_message_id} is in the chat"
        else:
            return None
        return Failure("not_found", detail, not_posted=True)

    async def cancel_outdated(self, revision: Intent, store: DeliveryStore, at: float) -> RevisionHistory:
        """Cancel the failed or unsent messages that could otherwise be sent after `revision` and undo it."""
        cancel, original = partial(cancel_message, store, at, f"a later {revision.action}"), self.original
        if original and (original.status == "failed" or (original.status == "pending" and revision.action == "delete")):
            original = await cancel(original)
        revisions = [await cancel(state) if state.status == "failed" else state for state in self.earlier_revisions]
        return self._replace(original=original, earlier_revisions=tuple(revisions))


def read_revision_history(session: SqlSession, revision: Outbound) -> RevisionHistory:
    original_id = revision.intent.target_message_id
    assert original_id is not None
    own_position = next((summary.position for summary in search(session, Search(id=revision.id))), 0)
    others: list[Outbound] = []
    earlier: list[Outbound] = []
    is_out_of_order, original, baseline = False, None, None
    # Only a revision that was scheduled, deferred or retried can come after a later one.
    before_position = own_position if revision.job.enqueued_version == 1 else None
    for position, other in _iter_revisions(session, original_id, before_position):
        if other.id == revision.id:
            continue
        others.append(other)
        if position < own_position:
            earlier.append(other)
        is_out_of_order |= position > own_position and other.is_rendered
        if (baseline := other.baseline) is not None:
            break
    if baseline is None:
        state = stream_reader.load_states(session, [original_id]).get(original_id)
        original = state if isinstance(state, Outbound) else None
        baseline = revision.intent.target_parts if original is None else _get_original_parts(original, revision.intent)
    others.reverse()
    applied = sorted(others, key=lambda state: state.posted_at)
    visible_parts = get_visible_parts([*baseline, *(part for state in applied for part in state.shown_parts)])
    related_messages = (*([original] if original else []), *others)
    return RevisionHistory(visible_parts, original, tuple(earlier), is_out_of_order, related_messages)


def read_attempted_revisions(session: SqlSession, message_id: str) -> list[Outbound]:
    """Return the edits and deletes of a message that have reached the platform, or may have, oldest first."""
    states = load_caused_messages(session, message_id)
    revisions = [state for state in states if state.intent.target_message_id == message_id]
    return sorted((state for state in revisions if state.attempts), key=lambda state: state.posted_at)


async def cancel_message(
    store: DeliveryStore, at: float, actor: str, state: Outbound, statuses: Container[str] = ()
) -> Outbound:
    """Cancel a message if its status is unchanged or in `statuses`. One that gained a receipt is returned as it was."""

    def create_changeset(latest: Outbound) -> Changeset[Outbound]:
        can_cancel = latest.status == state.status or latest.status in statuses
        return Changeset(latest, operator_commands.cancel(latest, at, actor) if can_cancel else [])

    try:
        latest = await commit_with_retry(state, create_changeset, store.commit)
    except MessageErased:
        return state
    return latest if latest.parts == state.parts else state


def _get_original_parts(original: Outbound, revision: Intent) -> tuple[ReceiptPart, ...]:
    if revision.action != "delete" or original.live is None or original.status == "sent":
        return original.shown_parts
    # No final has replaced the previews, so a delete removes them too.
    return (*(preview.part for preview in original.live.previews), *original.shown_parts)


def _iter_revisions(session: SqlSession, original_id: str, before: int | None) -> Iterator[tuple[int, Outbound]]:
    """Yield the revisions of a message with their positions, newest first."""
    while page := search(session, Search(cause=original_id, before=before, newest_first=True, limit=PAGE_SIZE)):
        states = stream_reader.load_states(session, [summary.id for summary in page])
        for summary in page:
            if isinstance(state := states.get(summary.id), Outbound) and state.intent.target_message_id == original_id:
                yield summary.position, state
        before = page[-1].position


def _is_final(state: Outbound) -> bool:
    is_cancelled = state.status == "cancelled" and state.unknown_outcome is None and state.live is None
    return state.status == "sent" or is_cancelled
