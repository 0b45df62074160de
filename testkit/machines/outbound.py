"""Drives one outbound message through its decider, and compares its state with what the platform returned."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

from hypothesis import strategies as st
from hypothesis.stateful import initialize, invariant, precondition, rule

from ...domain.actions import Append, CallPlatform, Render, RunHooks
from ...domain.batch import Unit
from ...domain.capabilities import Capabilities
from ...domain.errors import IllegalMove
from ...domain.event import Event
from ...domain.failure import CRASHED_BEFORE_WRITE, Failure
from ...domain.options import ChannelOptions
from ...domain.outbound import decider, operator_commands, reservation, retry_policy
from ...domain.outbound import events as e
from ...domain.outbound.intent import Intent
from ...domain.outbound.result import build_send_result
from ...domain.outbound.state import IntentRecorded, Outbound
from ...domain.receipt import ReceiptPart, Verdict
from ...store.changeset import Changeset
from .. import strategies
from .checks import NEEDS_PLACEHOLDER, ReconcilingMachine
from .environment import NO_RESPONSE, REJECTIONS, STREAM_ID, check_send_result, create_policy

CHECK_RESULTS: tuple[Verdict | Failure, ...] = (
    NEEDS_PLACEHOLDER,
    NO_RESPONSE,
    Verdict("unresolved"),
    Verdict("sent"),
    Verdict("not_sent"),
)


class OutboundMachine(ReconcilingMachine):
    def __init__(self) -> None:
        super().__init__()
        self.pending_calls: list[CallPlatform] = []
        """The sends that have not returned, including those of a worker that was declared dead."""
        self.unknown_attempts: list[e.AttemptStarted] = []
        """The attempts at the current unit that may have posted it."""
        self.finished_units: set[int] = set()
        self.confirmed_ids: set[str] = set()
        self.is_cancellation_requested = False

    @initialize(
        intent=strategies.intents(),
        capabilities=strategies.capabilities,
        options=strategies.channel_options,
        owner=st.sampled_from([None, "caller"]),
    )
    def accept(self, intent: Intent, capabilities: Capabilities, options: ChannelOptions, owner: str | None) -> None:
        self.policy = create_policy(options, capabilities)
        self.record(Changeset.create_stream(STREAM_ID, IntentRecorded(self.clock, intent, owner)))

    @rule(seconds=st.sampled_from([1.0, 40.0, 500.0]))
    def pass_time(self, seconds: float) -> None:
        self.advance_clock(seconds)

    # The worker

    @precondition(lambda self: self.state.job.state != "done" or self.state.status not in ("sent", "cancelled"))
    @rule(data=st.data())
    def run_worker(self, data: st.DataObject) -> None:
        """Performs several actions, so that examples get past the first attempt."""
        for _ in range(data.draw(st.sampled_from([6, 3, 1, 12]))):
            state = self.state
            if state.job.state == "reserved":
                self.append(*reservation.queue(state, self.clock) or reservation.release(state, self.clock, "exit"))
            elif state.job.state == "scheduled":
                self.clock = max(self.clock, state.intent.send_at or 0)
                self.append(e.BecameDue(self.clock, data.draw(st.sampled_from([None, 0]))))
            elif state.status == "sending" and data.draw(st.booleans()):
                self._complete_send(data, self.pending_calls.pop())
            elif state.job.state != "done":
                self._perform_next_action(data)
            elif data.draw(st.booleans()):
                self.retry()
                self.resolve(sent=data.draw(st.booleans()), is_stale=False)
            self.check_unknown_outcome_is_retained()

    @precondition(lambda self: self.pending_calls)
    @rule(data=st.data())
    def complete_oldest_send(self, data: st.DataObject) -> None:
        self._complete_send(data, self.pending_calls.pop(0))

    @precondition(lambda self: self.pending_calls)
    @rule(data=st.data())
    def confirm_send_after_takeover(self, data: st.DataObject) -> None:
        """The other rules reach a late receipt only by a rare sequence of choices."""
        if self.state.status == "sending":
            self._perform_next_action(data)
        if self.pending_calls:
            call = self.pending_calls.pop()
            self._confirm_send(call, f"p{_get_attempt(call).number}")

    @precondition(lambda self: self.state.status == "sending")
    @rule(data=st.data(), sent=st.booleans())
    def resolve_after_takeover(self, data: st.DataObject, sent: bool) -> None:
        """The other rules reach a resolved unknown outcome only by a rare sequence of choices."""
        self._perform_next_action(data)
        self.resolve(sent, is_stale=False)

    def _perform_next_action(self, data: st.DataObject) -> None:
        state = self.state
        attempt_result = None
        if state.status == "sending" and data.draw(st.sampled_from([False, False, False, True])):
            # The worker crashed before it wrote the request.
            self.pending_calls.pop()
            attempt_result = CRASHED_BEFORE_WRITE
        elif state.status == "sending":
            # Asking during an attempt models a takeover. The call stays pending, and may still return.
            self.unknown_attempts.append(_get_attempt(self.pending_calls[-1]))
        overtaking_message_id = data.draw(st.sampled_from([None, "later"])) if state.may_be_overtaken else None
        facts = {"overtaking_message_id": overtaking_message_id, "attempt_result": attempt_result}
        match action := self.get_next_action(decider.decide_next_action, **facts):
            case Append():
                if isinstance(action.events[0], e.ResendChosen):
                    on_unknown = self.policy.options.get_unknown_policy(state.intent.relation_kind)
                    assert on_unknown == "resend", f"a unit is resent with {on_unknown=}"
                    self._check_late_arrival_window_has_passed()
                    self.unknown_attempts = []
                self.append(*action.events)
            case Render():
                count = data.draw(st.sampled_from([2, 1, 3, 4, 0]))
                units = data.draw(st.lists(strategies.units, min_size=count, max_size=count))
                self.append(retry_policy.create_batch_event(state, units, self.clock))
            case RunHooks():
                self.append(decider.decide_on_hook_results(state, (), self.clock))
            case CallPlatform(operation="prepare"):
                self._record_result(action, data.draw(st.sampled_from([{}, {}, *REJECTIONS])))
            case CallPlatform(operation="reconcile"):
                self._reconcile(action, data.draw(st.sampled_from(CHECK_RESULTS)))
            case CallPlatform(operation="send"):
                self._start_send(action)
            case _:
                raise AssertionError(f"unexpected action {action} for a {state.job.state} job")

    def _start_send(self, call: CallPlatform) -> None:
        attempt, window = _get_attempt(call), self.policy.capabilities.idempotency_window
        assert attempt.unit not in self.finished_units, "a finished unit is attempted again"
        assert not self.is_cancellation_requested, "an attempt starts after a cancellation"
        assert self.clock < self.state.expires_at, "an expired message is attempted"
        for earlier in self.unknown_attempts:
            assert attempt.deadline - earlier.at < window, "a unit is retried outside the idempotency window"
        self.pending_calls.append(call)
        self.append(attempt)

    def _complete_send(self, data: st.DataObject, call: CallPlatform) -> None:
        state, attempt = self.state, _get_attempt(call)
        # `REJECTIONS` are drawn often, because the most transitions follow from them.
        result = data.draw(st.sampled_from([f"p{attempt.number}", None, *REJECTIONS, "any failure"]))
        if result == "any failure":
            result = data.draw(strategies.failures)
        if not isinstance(result, Failure):
            self._confirm_send(call, result)
            return
        is_rejected = result.not_posted and result.kind != "conflict"
        if state.status == "sending" and state.attempt == attempt:
            self.unknown_attempts += [] if is_rejected else [attempt]
        elif state.status == "unknown_after_send" and self.unknown_attempts == [attempt] == [state.attempt]:
            self.unknown_attempts = [] if is_rejected else [attempt]
        self._record_result(call, result)

    def _confirm_send(self, call: CallPlatform, platform_id: str | None) -> None:
        self._finish_unit(_get_attempt(call).unit, platform_id)
        self._record_result(call, [ReceiptPart(platform_id)])
        assert not self._record_result(call, [ReceiptPart(platform_id)]), "one receipt is recorded twice"

    def _reconcile(self, call: CallPlatform, result: Verdict | Failure) -> None:
        self.start_check(call, result)
        platform_id = f"p{self.unknown_attempts[-1].number}"
        if result == Verdict("sent"):
            self._finish_unit(call.unit.index, platform_id)
            result = Verdict("sent", (ReceiptPart(platform_id),))
        events = self._record_result(call, result)
        if isinstance(events[-1], e.ProvedNotSent):
            assert result == Verdict("not_sent"), f"the result {result} counts as proof of absence"
            self._check_late_arrival_window_has_passed()
            self.unknown_attempts = []

    def _record_result(self, call: CallPlatform, result: object) -> list[Event]:
        before = self.state
        self.append(*(events := decider.decide_on_result(before, call, result, self.observe(), self.policy)))
        if self.state.skipped != before.skipped:
            assert not call.unit.required, "a required unit is skipped"
            self.finished_units.add(call.unit.index)
        return events

    def _check_late_arrival_window_has_passed(self) -> None:
        window_end = self.unknown_attempts[-1].deadline + self.policy.options.settle
        assert self.clock >= window_end, "an earlier request can still take effect"

    def _finish_unit(self, index: int, platform_id: str | None) -> None:
        self.finished_units.add(index)
        self.unknown_attempts = [attempt for attempt in self.unknown_attempts if attempt.unit != index]
        self.confirmed_ids |= {platform_id} if platform_id else set()

    # Operator commands, which may come in any state

    @rule()
    def retry(self) -> None:
        self._run_command(operator_commands.retry, is_allowed=self.state.status == "failed")

    @precondition(lambda self: self.state.version > 3)
    @rule()
    def cancel(self) -> None:
        is_allowed = self.state.status not in ("sending", "committing", "sent")
        self._run_command(operator_commands.cancel, is_allowed=is_allowed)

    @precondition(lambda self: self.state.status == "sending")
    @rule()
    def request_cancellation(self) -> None:
        self._run_command(operator_commands.request_cancellation, is_allowed=True)
        self.is_cancellation_requested = True

    @rule(sent=st.booleans(), is_stale=st.booleans())
    def resolve(self, sent: bool, is_stale: bool) -> None:
        state = self.state
        is_allowed = state.status == "unknown_after_send" and not is_stale
        command = partial(operator_commands.resolve, sent=sent, attempt=state.attempts - is_stale)
        self._run_command(command, is_allowed=is_allowed)
        if is_allowed:
            self.unknown_attempts = []
            self.finished_units |= {state.next_unit_index} if sent else set()

    def _run_command(self, command: Callable[[Outbound, float, str], Sequence[Event]], *, is_allowed: bool) -> None:
        events = self.try_command(command)
        assert (events is not None) == is_allowed, f"{command} in {self.state.status}: expected {is_allowed=}"
        self.append(*events or ())

    @rule()
    def apply_illegal_events(self) -> None:
        for event in self.list_illegal_events():
            changeset = Changeset(self.state)
            with suppress(IllegalMove):
                changeset.add(event)
            assert changeset.after is self.state and not changeset.events, f"{event} follows {self.state.status}"

    def list_illegal_events(self) -> list[Event]:
        state, at, failure = self.state, self.clock, REJECTIONS[0]
        status, parts = state.status, (ReceiptPart(index=state.next_unit_index),)
        is_finished = status in ("sent", "failed", "cancelled")
        is_complete = len(self.finished_units) == len(state.units)
        has_pending_unit = state.units and status == "pending"
        forbidden: list[tuple[Event, object]] = [
            (IntentRecorded(at, state.intent), True),
            (e.BatchRendered(at, (Unit(),)), state.units or status != "pending"),
            (e.UnitPrepared(at, {}), not has_pending_unit),
            (e.UnitReplaced(at, "fallback", (Unit(),)), self.unknown_attempts or not has_pending_unit),
            (retry_policy.create_attempt_event(state, self.now, 1.0, "other"), not has_pending_unit),
            (e.PartRecorded(at, parts), status != "sending"),
            (e.LateReceiptRecorded(at, parts), is_complete),
            (e.UnitSkipped(at, failure), self.unknown_attempts or is_finished or is_complete or state.unit.required),
            (e.Failed(at, failure), self.unknown_attempts or is_finished),
            (e.ResendChosen(at), not self.unknown_attempts or is_finished),
            (e.ReceiptCommitted(at), is_finished or not is_complete or not state.units),
            (e.Acked(at), not is_finished and not state.job.is_held),
            (e.DeliveryReported(at, "read"), not state.parts),
        ]
        return [event for event, is_forbidden in forbidden if is_forbidden]

    # Invariants

    @invariant()
    def check_unknown_outcome_is_retained(self) -> None:
        assert (self.state.unknown_outcome is not None) == bool(self.unknown_attempts), "unknown_outcome is wrong"
        if self.unknown_attempts:
            assert self.state.status not in ("failed", "committing", "sent")
            assert build_send_result(self.state).status == "unknown"

    @invariant()
    def check_units_finish_in_order(self) -> None:
        state = self.state
        assert self.finished_units == set(range(state.next_unit_index))
        assert sorted([*{part.index for part in state.parts}, *state.skipped]) == sorted(self.finished_units)

    @invariant()
    def check_no_receipt_is_lost(self) -> None:
        recorded_ids = [part.platform_id for part in self.state.parts + self.state.duplicates if part.platform_id]
        assert sorted(recorded_ids) == sorted(self.confirmed_ids)

    @invariant()
    def check_result_matches_receipts(self) -> None:
        check_send_result(self.state)

    @invariant()
    def check_done_job_is_acked(self) -> None:
        state = self.state
        if state.job.state == "done":
            assert state.job.is_acked
            assert state.status in ("sent", "failed", "cancelled") or (self.unknown_attempts and state.job.is_held)


def _get_attempt(call: CallPlatform) -> e.AttemptStarted:
    assert isinstance(call.start_event, e.AttemptStarted)
    return call.start_event
