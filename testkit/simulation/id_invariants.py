"""The invariants of reconciliation by message id. They compare the ledger with what an `IdPlatform` did."""

from collections import Counter
from collections.abc import Callable, Iterator

from ...adapters import Call
from ...adapters.support.previews import PLACEHOLDER
from .committed_log import CommittedEvent
from .fake_platform import Effect
from .final_invariants import Violation
from .id_platform import GROUP, IdPlatform

RECEIPT_EVENTS = ("part_recorded", "late_receipt_recorded", "receipt_amended", "duplicate_recorded", "found")


class IdChecker:
    def __init__(self, platform: IdPlatform, add_violation: Callable[[str, str], None]) -> None:
        self._platform, self._log, self._add_violation = platform, platform.env.log, add_violation
        self._placeholder_requests: Counter[tuple[str, int]] = Counter()
        platform.on_placeholder = self._on_placeholder
        platform.on_forbidden_change = lambda description: add_violation("P7", description)
        self._log.observers.append(self._on_event)

    def iter_final_violations(self) -> Iterator[Violation]:
        for id, (call, requested_at) in self._platform.placeholders.items():
            if self._is_placeholder_recorded_as_removed(call.message_id, requested_at):
                yield "P7", f"the placeholder {id} of {call.message_id} remains, and the history does not say so"
        for id, state in self._log.outbound.items():
            if state.intent.channel == self._platform.name:
                yield from self._check_absence(id)

    def _on_placeholder(self, call: Call) -> None:
        events = self._log.list_events(call.message_id, "placeholder_started")
        own_events = [event for event in events if event.process == self._platform.env.current_process.name]
        key = call.message_id, own_events[-1].position if own_events else 0
        self._placeholder_requests[key] += 1
        if not own_events or self._placeholder_requests[key] > 1:
            self._add_violation("P1", f"a placeholder of {call.message_id} is requested before it is committed")

    def _on_event(self, event: CommittedEvent) -> None:
        state = self._log.outbound.get(event.stream)
        if state is None or state.intent.channel != self._platform.name:
            return
        if event.type in ("found", "preview_sought") and not event.fields.get("by"):
            for part in event.fields.get("parts", ()):
                self._check_receipt(event, part["platform_id"], part.get("index", 0))
        elif event.type == "held" and not self._has_reason_for_hold(event.stream):
            self._add_violation("P4", f"{event.stream} is held, although nothing prevented its reconciliation")

    def _check_receipt(self, event: CommittedEvent, platform_id: str, unit_index: int) -> None:
        """The message must come from the call that was searched for, or be an equal one that no sender uses."""
        id = event.stream
        post = next((effect for effect in self._list_posts() if effect.after.id == platform_id), None)
        if event.type == "found":
            index, text = unit_index, self._log.outbound[id].units[unit_index].text
        else:
            calls = {start.fields["number"]: start for start in self._log.list_events(id, "preview_started")}
            index, text = -event.fields["number"], calls[event.fields["number"]].fields["text"]
        if post is not None and (post.call.message_id, post.call.unit.index) == (id, index):
            return
        if post is None or post.after.text != text or not self._is_abandoned(post):
            self._add_violation("P4", f"{event.type} of {id} names {platform_id}, which is another message")

    def _is_abandoned(self, post: Effect) -> bool:
        """Return whether `post` is a preview or a placeholder that is not its sender's current one."""
        sender = self._log.outbound.get(post.call.message_id)
        if sender is None or self._log.lost_events.get(sender.id):
            return True
        used_parts = (*sender.parts, *(preview.part for preview in (sender.live.previews if sender.live else ())))
        if post.after.id in (part.platform_id for part in used_parts):
            return False
        if not post.call.is_preview:
            return post.after.text == PLACEHOLDER and sender.next_unit_index > post.call.unit.index
        in_flight_call = sender.live and sender.live.in_flight_call
        return not in_flight_call or in_flight_call.number != -post.call.unit.index

    def _check_absence(self, id: str) -> Iterator[Violation]:
        """A unit is posted again only after a deliberate resend. This also covers texts without a unique word."""
        if self._log.is_untraceable(id):
            return
        calls = [post.call for post in self._list_posts() if post.call.message_id == id]
        units = Counter((call.key, call.unit.text) for call in calls if not call.unit.is_idempotent)
        resend_count = len(self._log.list_with_lost(id, "resend_chosen"))
        for (key, text), post_count in units.items():
            if post_count > 1 + resend_count and not any(call.is_preview for call in calls if call.key == key):
                yield "P4", f"{text!r} of {id} is posted {post_count} times"

    def _is_placeholder_recorded_as_removed(self, id: str, requested_at: int) -> bool:
        """Follow the search that posted it, from its `placeholder_started` to the event that ends that search."""
        if self._log.lost_events.get(id):
            return False
        events = self._log.streams[id]
        starts = [event for event in self._log.list_events(id, "placeholder_started") if event.position <= requested_at]
        unconfirmed_count = 0
        for event in events[events.index(starts[-1]) :] if starts else ():
            unconfirmed_count += (event.type == "placeholder_started") - (event.type == "placeholder_removed")
            if not unconfirmed_count:
                return True
            if event.type in ("found", "proved_not_sent", "preview_sought"):
                return not (event.fields.get("by") or event.fields.get("failure"))
            if event.type in ("late_receipt_recorded", "resend_chosen", "repeat_allowed", "cancelled", "retried"):
                return False
        return False

    def _has_reason_for_hold(self, id: str) -> bool:
        """The history must state a reason, and the platform must confirm that something obstructed the search."""
        platform, state = self._platform, self._log.outbound[id]
        if self._log.list_events(id, "restored") or state.unit.action != "send":
            return True
        checks = self._log.list_events(id, "check_unresolved")
        if not checks or not checks[-1].fields["detail"]:
            return False
        chat = state.target.id
        return (
            chat in platform.unprobeable_chats
            or (chat == GROUP and self._is_absent_without_lower_bound(id))
            or bool(platform.list_other_program_messages(chat))
            or any(event.fields["detail"] == "the channel is paused" for event in checks)
            or platform.failed_request_counts[id] > 0
            or any(self._is_unrecorded(post) for post in self._list_posts() if self._is_neighbour(post, id))
            or any(
                placeholder.call.message_id != id and placeholder.call.target.id == chat
                for placeholder in platform.placeholders.values()
            )
        )

    def _is_absent_without_lower_bound(self, id: str) -> bool:
        """Return whether the unit was not posted, and the ledger had no id of its chat before the attempt.

        The group's ids start above `MAX_RANGE_SIZE`, so a search cannot cover such a range.
        """
        log, state = self._log, self._log.outbound[id]
        posts = [post for post in self._list_posts() if post.after.chat == state.target.id]
        if any(not self._is_neighbour(post, id) for post in posts):
            return False
        recorded_events = [
            event
            for post in posts
            for event in log.list_events(post.call.message_id, *RECEIPT_EVENTS, "preview_shown")
            if not event.fields.get("by") and _list_parts(event)
        ]
        for inbound in log.inbound.values():
            incoming = inbound.envelope.incoming
            is_in_chat = inbound.envelope.channel == state.intent.channel and incoming.target.id == state.target.id
            if is_in_chat and incoming.is_message_or_command and (incoming.platform_id or "").isdecimal():
                recorded_events.append(log.streams[inbound.id][0])
        attempt_position = log.list_events(id, "attempt_started")[-1].position
        return all(event.position > attempt_position for event in recorded_events)

    def _is_neighbour(self, post: Effect, id: str) -> bool:
        state = self._log.outbound[id]
        is_same_unit = (post.call.message_id, post.call.unit.index) == (id, state.unit.index)
        return post.after.chat == state.target.id and not is_same_unit

    def _is_unrecorded(self, post: Effect) -> bool:
        events = self._log.list_events(post.call.message_id, *RECEIPT_EVENTS, "preview_shown")
        parts = [part for event in events if not event.fields.get("by") for part in _list_parts(event)]
        return all(part.get("platform_id") != post.after.id for part in parts)

    def _list_posts(self) -> list[Effect]:
        return [effect for effect in self._platform.effects if effect.before is None]


def _list_parts(event: CommittedEvent) -> list[dict[str, str]]:
    return [part] if (part := event.fields.get("part")) else list(event.fields.get("parts", ()))
