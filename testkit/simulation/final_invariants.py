"""The invariants that are checked after a run, against the chats' contents. None calls the engine's policies."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain, permutations
from typing import NamedTuple

from ...adapters import Call
from ...adapters.support.previews import INTERRUPTED
from ...domain.outbound.state import Outbound
from ...messages.inbound.corrections import CORRECTION_TAG
from .committed_log import CommittedLog
from .environment import EPOCH
from .fake_platform import Effect, FakePlatform, extract_words
from .outbound_workload import AcceptedSend

CLEANUP_EVENTS = ("preview_removed", "preview_marked", "preview_settled", "preview_sought")
ENQUEUING_EVENTS = ("intent_recorded", "queued", "released", "retried", "became_due")
DEQUEUING_EVENTS = ("failed", "held", "cancelled")

type Violation = tuple[str, str]
"""The invariant's number, and a description."""


class QueueEntry(NamedTuple):
    """When a message entered its conversation's queue, and the indexes of the effects that posted it."""

    id: str
    position: int | None
    earliest: float
    latest: float
    posts: list[int]


class FinalChecker:
    def __init__(
        self, platform: FakePlatform, event_log: CommittedLog, resend_counts: Counter[str], *, is_clock_steady: bool
    ) -> None:
        self._platform = platform
        self._log = event_log
        self._resend_counts = resend_counts
        self._is_clock_steady = is_clock_steady
        self._can_deduplicate = bool(platform.settings["reconcile"] or platform.settings["idempotency_window"])
        self._messages = {
            id: state for id, state in event_log.outbound.items() if state.intent.channel == platform.name
        }
        self._visible_counts = Counter(extract_words(" ".join(platform.texts())))
        self._preview_ids = {effect.after.id for effect in platform.effects if effect.call.is_preview}
        self._occurrences: dict[str, dict[str, str]] = defaultdict(dict)
        """For each word, the platform messages that ever showed it, each with its sender's id."""
        self._effects: dict[str, list[Effect]] = defaultdict(list)
        for effect in platform.effects:
            self._effects[effect.call.message_id].append(effect)
            for word in extract_words(effect.after.text):
                self._occurrences[word][effect.after.id] = effect.call.message_id

    def iter_violations(self, accepted_sends: Sequence[AcceptedSend]) -> Iterator[Violation]:
        for result, text in accepted_sends:
            if (state := self._messages.get(result.id)) is None or result.status != "sent" or result.superseded:
                continue
            if not self._is_deduplicated_with_lost_text(state):
                yield from self._check_text_appeared(text, f"the result of {result.id}")
        for state in self._messages.values():
            yield from self._check_final_status(state)
            yield from self._check_previews(state)
            yield from self._check_last_edit(state)
        yield from self._check_duplicates()
        yield from self._check_order()
        yield from self._check_late_edits()
        yield from self._check_working_reactions()

    def _check_working_reactions(self) -> Iterator[Violation]:
        """Check that none remains, unless a removal failed or was cancelled, or a restore discarded it."""
        emoji = self._platform.settings.get("working_reaction")
        for update in self._platform.updates:
            if emoji not in self._platform.list_reactions(update) or self._log.lost_events:
                continue
            removals = [
                state
                for state in self._messages.values()
                if state.intent.action == "remove_reaction"
                and state.intent.target_parts[0].platform_id == update.message
            ]
            if all(state.status == "sent" or state.is_suppressed for state in removals):
                yield "P7", f"the working reaction remains on {update.id}"

    def _check_text_appeared(self, text: str, subject: str) -> Iterator[Violation]:
        if missing := [word for word in extract_words(text) if word not in self._occurrences]:
            yield "P2", f"{subject} is sent, but {missing[0]} never appeared"

    def _check_text_visible(self, text: str, subject: str, invariant: str) -> Iterator[Violation]:
        if missing := [word for word in extract_words(text) if not self._visible_counts[word]]:
            yield invariant, f"{subject} is sent, but the chat does not show {missing[0]}"

    def _may_be_reordered(self, id: str) -> bool:
        """Return whether the message left its conversation's queue, or the operator resent it."""
        return bool(self._log.list_with_lost(id, *DEQUEUING_EVENTS) or self._resend_counts[id])

    def _count_chosen_resends(self, id: str) -> int:
        chosen = self._log.list_with_lost(id, "resend_chosen")
        by_operator = sum(bool(event.fields.get("by")) for event in chosen)
        by_policy = len(chosen) - by_operator if self._platform.settings["on_unknown"] == "resend" else 0
        return min(by_operator, self._resend_counts[id]) + by_policy

    def _has_failed_cleanup(self, id: str) -> bool:
        """Return whether a cleanup call was rejected, or failed on every attempt."""
        return any(event.fields.get("failure") for event in self._log.list_with_lost(id, *CLEANUP_EVENTS))

    def _is_deduplicated_with_lost_text(self, state: Outbound) -> bool:
        """Return whether the platform has another text under the message's key, whose record a restore discarded."""
        lost_events = self._log.list_lost_events(state.id, "intent_recorded", "final_recorded")
        lost_texts = {event.fields["intent"]["body"].get("text", "") for event in lost_events}
        return (
            self._can_deduplicate
            and bool(lost_texts - {"", state.intent.body.text})
            and bool(self._log.list_lost_events(state.id, "attempt_started"))
            and any(not effect.call.is_preview for effect in self._effects[state.id])
        )

    def _check_final_status(self, state: Outbound) -> Iterator[Violation]:
        if state.status == "sent" and not state.skipped and not self._is_deduplicated_with_lost_text(state):
            yield from self._check_text_appeared(state.intent.body.text, state.id)
        is_exempt = state.live or self._count_chosen_resends(state.id) or self._log.is_untraceable(state.id)
        if state.status == "failed" and not (is_exempt or self._has_lost_target_receipt(state)):
            posted_indexes = {effect.call.unit.index for effect in self._effects[state.id]}
            if state.next_unit_index in posted_indexes and not (state.is_rendered and state.unit.is_idempotent):
                yield "P2", f"{state.id} is failed, though the unit that failed is in the chat"

    def _has_lost_target_receipt(self, state: Outbound) -> bool:
        """Return whether `state` is a revision that cannot be rendered, since a restore discarded its target's id."""
        target_id = state.intent.target_message_id
        if target_id is None or state.is_rendered or state.failure is None or state.failure.kind != "not_found":
            return False
        return bool(self._log.list_lost_events(target_id, "part_recorded", "found", "late_receipt_recorded"))

    def _check_duplicates(self) -> Iterator[Violation]:
        for word, occurrences in self._occurrences.items():
            sender_ids = sorted(set(occurrences.values()))
            if any(map(self._log.is_untraceable, sender_ids)):
                continue
            is_live = any(self._log.list_with_lost(id, "live_opened") for id in sender_ids)
            if is_live and not all(
                id in self._messages and self._is_cleaned_up_final(self._messages[id], word) for id in sender_ids
            ):
                continue
            copy_count = self._visible_counts[word] if is_live else len(occurrences)
            if is_live and any(live.is_restored for id in sender_ids if (live := self._messages[id].live)):
                # The previews stay, because the ledger cannot tell which of them became the final.
                copy_count = len(occurrences.keys() - self._preview_ids)
            expected_count = 1 if len(sender_ids) == 1 else self._count_wordings(sender_ids[0])
            expected_count += sum(map(self._has_edited_another_copy, sender_ids))
            expected_count += self._is_lost_correction_repeated_as_edit(sender_ids)
            if copy_count > expected_count + sum(map(self._count_chosen_resends, sender_ids)):
                invariant = "P6" if len(sender_ids) > 1 else "P4" if self._can_deduplicate else "P3"
                yield invariant, f"{word} appears {copy_count} times, from {' and '.join(sender_ids)}"

    def _has_edited_another_copy(self, id: str) -> bool:
        """Return whether a restore discarded an attempt of the edit `id`, and its target was deliberately resent."""
        target_id = self._messages[id].intent.target_message_id if id in self._messages else None
        return bool(
            target_id and self._log.list_lost_events(id, "attempt_started") and self._count_chosen_resends(target_id)
        )

    def _is_lost_correction_repeated_as_edit(self, ids: Sequence[str]) -> bool:
        """Return whether a restore discarded a correction that was a new message, and the rerun has made it an edit."""
        lost_intents = [
            event.fields["intent"] for id in ids for event in self._log.list_lost_events(id, "intent_recorded")
        ]
        intents = [self._messages[id].intent for id in ids if id in self._messages]
        return any(
            CORRECTION_TAG in intent.get("tags", ()) and "action" not in intent for intent in lost_intents
        ) and any(CORRECTION_TAG in intent.tags and intent.action == "edit" for intent in intents)

    def _count_wordings(self, id: str) -> int:
        """Return how often the question that the message `id` asks or edits was opened, and otherwise 1."""
        id = (id in self._messages and self._messages[id].intent.target_message_id) or id
        for inbound in self._log.inbound.values():
            names = {
                question.opened.derive_message_id(inbound.id): question.opened.name for question in inbound.questions
            }
            if id in names:
                return list(names.values()).count(names[id])
        return 1

    def _is_cleaned_up_final(self, state: Outbound, word: str) -> bool:
        """Without a final, previews may overlap: text appears in the next one before it leaves the previous one."""
        return (
            state.status == "sent"
            and word in extract_words(state.intent.body.text)
            and not self._has_failed_cleanup(state.id)
        )

    def _check_last_edit(self, state: Outbound) -> Iterator[Violation]:
        revisions = [message for message in self._messages.values() if message.intent.target_message_id == state.id]
        is_exempt = any(self._may_be_reordered(message.id) for message in (state, *revisions))
        if revisions and not is_exempt and not self._has_lost_revision(state.id):
            yield from self._check_text_visible(revisions[-1].intent.body.text, f"the last edit of {state.id}", "P5")

    def _check_late_edits(self) -> Iterator[Violation]:
        """Check that no edit overwrites one that was requested later. A preview's may, and P7 checks its repair."""
        last_calls: dict[str, Call] = {}
        for call, before, after, _ in self._platform.effects:
            if before is None or after.deleted or call.is_preview:
                continue
            last, last_calls[after.id] = last_calls.get(after.id, call), call
            is_overwritten = last.deadline > call.deadline and last.message_id != call.message_id
            # A restored ledger has no record of the late request. A held edit that is resent does not wait.
            is_exempt = self._log.lost_events.get(call.message_id) or self._log.list_events(last.message_id, "held")
            if is_overwritten and not is_exempt:
                yield "P5", f"a late edit of {call.message_id} overwrites the later edit {last.message_id}"

    def _has_lost_revision(self, id: str) -> bool:
        events = chain.from_iterable(self._log.lost_events.values())
        return any(event.type == "intent_recorded" and event.fields["intent"].get("subject") == id for event in events)

    def _check_previews(self, state: Outbound) -> Iterator[Violation]:
        if state.live is None or state.status == "unknown_after_send" or self._has_failed_cleanup(state.id):
            return
        events = self._log.list_events(state.id, "preview_shown")
        known_ids = {event.fields["part"].get("platform_id") for event in events if event.fields.get("part")}
        remaining = [shown for shown in self._platform.shown() if shown.id in known_ids]
        final_words = extract_words(state.intent.body.text)
        # `_check_last_edit` checks the text of a final that a rerun has corrected.
        is_edited = self._has_lost_revision(state.id) or any(
            message.intent.target_message_id == state.id for message in self._messages.values()
        )
        if (
            state.status == "sent"
            and not state.skipped
            and not (is_edited or self._is_deduplicated_with_lost_text(state))
        ):
            yield from self._check_text_visible(state.intent.body.text, state.id, "P7")
        if state.live.is_restored:
            # The ledger cannot tell which previews became the final, so it leaves them all.
            return
        # A restored ledger has no record of a preview that was posted after its backup.
        lost_events = self._log.list_lost_events(state.id, "preview_shown")
        lost_ids = {event.fields["part"].get("platform_id") for event in lost_events if event.fields.get("part")}
        # An idempotency key can return such a preview to the ledger.
        own_ids = {effect.after.id for effect in self._effects[state.id]} - (lost_ids - set(state.live.posted_ids))
        if any(INTERRUPTED in shown.text for shown in self._platform.shown() if shown.id in own_ids):
            if state.status == "sent" and not state.live.error:
                yield "P7", f"{state.id} is sent, but is still marked as interrupted"
        elif state.status == "sent":
            corrected_ids = {part.platform_id for part in state.shown_parts if is_edited}
            remaining = [
                shown for shown in remaining if shown.id not in corrected_ids and shown.text != state.intent.body.text
            ]
            if stale := [shown for shown in remaining if not set(extract_words(shown.text)) & set(final_words)]:
                yield "P7", f"{state.id} is sent, but its stale preview {stale[0].id} remains"
        elif remaining and not state.parts and not self._has_untraceable_takeover(state.id):
            yield "P7", f"{state.id} is {state.status}, and leaves its preview {remaining[0].id} unmarked"

    def _has_untraceable_takeover(self, id: str) -> bool:
        """Return whether a restore discarded a takeover that removed the marker, and left no trace of it."""
        lost_events = [self._log.list_lost_events(id, name) for name in ("live_taken_over", "preview_edited")]
        return all(lost_events) and self._log.is_untraceable(id)

    def _check_order(self) -> Iterator[Violation]:
        chats: dict[str, list[QueueEntry]] = defaultdict(list)
        for state in self._messages.values():
            if entry := self._get_queue_entry(state):
                chats[state.intent.conversation].append(entry)
        for entries in chats.values():
            # If a restore discarded a skip, the platform may accept that unit now, after later units and messages.
            lost_skip_ids = {entry.id for entry in entries if self._log.list_lost_events(entry.id, "unit_skipped")}
            for entry in entries:
                if entry.posts != sorted(entry.posts) and not (
                    self._resend_counts[entry.id] or entry.id in lost_skip_ids
                ):
                    yield "P5", f"the parts of {entry.id} appear out of order"
            for first, second in permutations(entries, 2):
                is_overtaken = self._precedes(first, second) and max(first.posts) > min(second.posts)
                if is_overtaken and first.id not in lost_skip_ids and not self._is_reordering_recorded(first, second):
                    yield "P5", f"{second.id} overtakes {first.id}, whose history does not say so"

    def _is_reordering_recorded(self, first: QueueEntry, second: QueueEntry) -> bool:
        """Return whether the history of `first` explains each of its posts that follows the first post of `second`."""
        if self._log.list_with_lost(first.id, "retried", "deferred") or self._log.list_lost_events(
            first.id, *DEQUEUING_EVENTS
        ):
            return True
        effects, overtaking_index = self._platform.effects, min(second.posts)
        for index in (index for index in first.posts if index > overtaking_index):
            if effects[index].call.deadline > effects[overtaking_index].call.deadline:
                is_recorded = bool(self._log.list_with_lost(first.id, "overtaken"))
            else:
                # The request was made in order, and arrived late. An operator's resend does not wait for it.
                is_recorded = bool(
                    self._log.list_with_lost(first.id, "late_arrival_possible") or self._resend_counts[first.id]
                )
            if not is_recorded:
                return False
        return True

    def _precedes(self, first: QueueEntry, second: QueueEntry) -> bool:
        if first.position and second.position:
            return first.position < second.position
        return self._is_clock_steady and first.latest < second.earliest

    def _get_queue_entry(self, state: Outbound) -> QueueEntry | None:
        posts: dict[int, int] = {}
        for effect_index, (call, before, after, _) in enumerate(self._platform.effects):
            if call.message_id == state.id and call.unit.index >= 0 and before is None and extract_words(after.text):
                posts.setdefault(call.unit.index, effect_index)
        # A message loses its queue position if a restore discards the event that enqueued it.
        if not posts or self._log.list_lost_events(state.id, *ENQUEUING_EVENTS):
            return None
        enqueued, due_at = self._log.streams[state.id][0], state.intent.send_at or 0.0
        if self._log.list_events(state.id, "retried") and not self._log.list_events(state.id, "became_due"):
            # An operator's retry enqueues the message at once, even if it failed before its due time.
            due_at = 0.0
        if enqueued.fields.get("holder"):
            enqueued = self._log.list_events(state.id, "queued", "released", "retried")[0]
        earliest, latest = max(due_at, enqueued.fields["at"]), max(due_at, EPOCH + enqueued.committed_at)
        position = None if due_at else enqueued.position
        return QueueEntry(state.id, position, earliest, latest, [posts[index] for index in sorted(posts)])
