"""The invariants that are checked during a run, by comparing each request with what is committed at that time."""

from collections import Counter
from collections.abc import Sequence

from ...adapters import Call
from ...adapters.qa import Update
from ...projections.job_queue import compute_shard
from ...replay.cluster.shard_assignment import get_lease_names
from .committed_log import CommittedEvent
from .environment import SimulationEnvironment
from .fake_platform import Effect, FakePlatform, extract_words
from .hooks import Deployment

RECEIPT_EVENTS = ("part_recorded", "late_receipt_recorded", "found")
EXPIRY_TOLERANCE_SECONDS = 10.0
"""Exceeds the delay between the acceptance of a message and its commit, in a process that freezes."""


class InvariantMonitor:
    def __init__(self, env: SimulationEnvironment, platforms: Sequence[FakePlatform], deployment: Deployment) -> None:
        self.violations: list[str] = []
        self._env = env
        self._log = env.log
        self._deployment = deployment
        self._request_counts: Counter[tuple[str, int]] = Counter()
        self._stream_ids: dict[tuple[str, str], str] = {}
        env.log.observers.append(self._on_event)
        for platform in platforms:
            platform.on_request, platform.on_confirmed = self._on_request, self._on_confirmed
            platform.on_effect.append(self._on_effect)

    def add_violation(self, invariant: str, description: str) -> None:
        self.violations.append(f"{invariant}: {description}")
        self._env.add_trace("VIOLATION", self.violations[-1])

    def get_stream_id(self, platform: FakePlatform, update: Update) -> str | None:
        return self._stream_ids.get((platform.name, update.id))

    def forget_lost_requests(self) -> None:
        """After a restore, count only the requests whose attempts are still committed."""
        for (id, index), request_count in self._request_counts.items():
            self._request_counts[id, index] = min(request_count, len(self._list_attempts(id, index)))

    def _list_attempts(self, id: str, index: int) -> list[CommittedEvent]:
        return [event for event in self._log.list_events(id, "attempt_started") if event.fields["unit"] == index]

    def _check_expiry(self, event: CommittedEvent) -> None:
        state, first_event = self._log.outbound[event.stream], self._log.streams[event.stream][0]
        elapsed = event.committed_at - first_event.committed_at
        # A process cannot detect a step that precedes its start, unless it shares the producer's monotonic clock.
        if self._env.is_single_host and elapsed < state.intent.expire_after - EXPIRY_TOLERANCE_SECONDS:
            self.add_violation("P2", f"{state.id} expires after {elapsed:.1f} s of {state.intent.expire_after} s")

    def _on_event(self, event: CommittedEvent) -> None:
        if event.type == "received":
            arrival = event.fields["arrival"]
            key = arrival["channel"], arrival["incoming"]["event_id"]
            if self._stream_ids.setdefault(key, event.stream) != event.stream:
                self.add_violation("P6", f"{event.stream} records a redelivery as a new event")
        elif event.type in ("failed", "repeat_ruled_out") and event.fields["failure"]["detail"].startswith("expired"):
            self._check_expiry(event)
        elif event.type in ("handler_started", "step_started"):
            if self._log.list_events(event.stream, "cancellation_requested"):
                self.add_violation("P12", f"the cancelled turn {event.stream} continues with {event.type}")
        elif event.type == "attempt_started":
            intent, backend = self._log.outbound[event.stream].intent, self._env.backend
            shard = compute_shard(intent.target) % backend.shards
            lease = get_lease_names(f"send:{intent.channel}", backend.shards)[shard]
            owner = backend.execute_sql("SELECT worker FROM sendledger_leases WHERE name = ?", lease)
            if owner != [(event.fields["worker"],)]:
                self.add_violation("P5", f"a worker that no longer owns the chat starts an attempt at {event.stream}")

    def _on_request(self, platform: FakePlatform, call: Call) -> None:
        id, index = call.message_id, call.unit.index
        for description in self._deployment.check_request(call):
            self.add_violation("P10", description)
        if index < 0:
            events = self._log.list_events(id, "preview_started", "preview_edited")
            if call.unit.action != "delete" and -index not in [event.fields["number"] for event in events]:
                self.add_violation("P1", f"a preview of {id} is requested before it is committed")
            return
        self._request_counts[id, index] += 1
        attempts = self._list_attempts(id, index)
        if len(attempts) < self._request_counts[id, index]:
            self.add_violation("P1", f"unit {index} of {id} is requested before its attempt is committed")
            return
        for receipt in self._log.list_events(id, *RECEIPT_EVENTS):
            if receipt.fields["parts"][0].get("index", 0) == index and receipt.position < attempts[-1].position:
                self.add_violation("P3", f"unit {index} of {id} is requested again after its receipt")

    def _on_effect(self, platform: FakePlatform, effect: Effect) -> None:
        """Check that no edit removes visible text. A late request may, and the final invariants check its repair."""
        id = effect.call.message_id
        if effect.before is None or effect.before.deleted or not self._log.list_events(id, "live_opened"):
            return
        has_late_request = any(other.is_late and other.call.message_id == id for other in platform.effects)
        if has_late_request or self._log.list_events(id, "suppressed") or self._log.is_untraceable(id):
            return
        visible = extract_words(" ".join(platform.texts(effect.after.chat)))
        corrected = self._get_corrected_words(effect)
        if missing := [word for word in extract_words(effect.before.text) if word not in (*visible, *corrected)]:
            self.add_violation("P7", f"{id} removes {missing[0]} before its replacement is visible")

    def _get_corrected_words(self, effect: Effect) -> set[str]:
        """If `effect` writes a rerun's final, return the words that only a final which a restore discarded has."""
        id = effect.call.message_id
        if effect.after.deleted or effect.call.is_preview:
            return set()
        lost_finals = self._log.list_lost_events(id, "final_recorded")
        lost_text = " ".join(event.fields["intent"]["body"].get("text", "") for event in lost_finals)
        return set(extract_words(lost_text)) - set(extract_words(self._log.outbound[id].intent.body.text))

    def _on_confirmed(self, platform: FakePlatform, update: Update) -> None:
        stream = self.get_stream_id(platform, update)
        if stream is None:
            self.add_violation("P6", f"{update.id} is confirmed to {platform.name} before it is committed")
        elif not self._log.list_with_lost(stream, "acked"):
            self.add_violation("P6", f"{update.id} is confirmed to {platform.name} before its ack policy allows")
