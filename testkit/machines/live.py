"""Drives one live message through its deciders, against a chat in which calls fail, arrive late or lose responses."""

from contextlib import suppress
from math import inf

from hypothesis import strategies as st
from hypothesis.stateful import initialize, invariant, precondition, rule
from msgspec.structs import replace

from ...adapters.support.previews import INTERRUPTED
from ...domain.actions import Append, CallPlatform, Render, RunHooks
from ...domain.batch import Unit
from ...domain.content import Body
from ...domain.errors import IllegalMove
from ...domain.event import Event
from ...domain.failure import Failure
from ...domain.live import events as e
from ...domain.live.decider import PreviewUpdate, create_preview_call, get_live
from ...domain.live.state import Live
from ...domain.options import ChannelOptions
from ...domain.outbound import decider, operator_commands, retry_policy
from ...domain.outbound import events as outbound
from ...domain.outbound.intent import Intent
from ...domain.outbound.reconciliation import MAX_PLACEHOLDERS
from ...domain.outbound.state import IntentRecorded
from ...domain.receipt import ReceiptPart, Verdict
from ...domain.target import Target
from ...store.changeset import Changeset
from .checks import NEEDS_PLACEHOLDER, ReconcilingMachine
from .environment import BUSY, NO_RESPONSE, PREVIEW_RENDERER, REJECTIONS, STREAM_ID, create_policy

FINAL_PAGES = [f"page {number} of the final answer" for number in range(3)]


class LiveMachine(ReconcilingMachine):
    # Cleanup never runs out of attempts, so no preview may be left when the job is done.
    policy = create_policy(ChannelOptions(max_attempts=1000, max_backoff=1))

    def __init__(self) -> None:
        super().__init__()
        self.chat: dict[str, str] = {}
        self.posted_preview_ids: set[str] = set()
        self.pending_calls: list[tuple[float, CallPlatform]] = []
        """The preview calls that have not reached the platform, each with the latest time at which it can."""
        self.final_pages: list[str] = []
        self.was_content_shown = self.is_error = self.is_suppressed = False

    @property
    def live(self) -> Live:
        return get_live(self.state)

    @initialize(
        check_results=st.lists(st.sampled_from([NEEDS_PLACEHOLDER, NO_RESPONSE]), max_size=MAX_PLACEHOLDERS),
        has_keys=st.sampled_from([False, False, True]),
    )
    def open_message(self, check_results: list[Verdict | Failure], has_keys: bool) -> None:
        """`check_results` are those of the first checks. Later ones return a verdict."""
        self.check_results = list(check_results)
        if has_keys:
            capabilities = replace(self.policy.capabilities, reconcile=False, idempotency_window=inf)
            self.policy = self.policy._replace(capabilities=capabilities)
        intent = Intent("qa", "ann", Target("direct", "ann"), Body(""), 86400.0)
        self.record(Changeset.create_stream(STREAM_ID, IntentRecorded(0.0, intent, "producer")))
        self.append(e.LiveOpened(0.0, "partial"))

    # The platform

    def advance_clock(self, seconds: float) -> None:
        super().advance_clock(seconds)
        while self.pending_calls and self.pending_calls[0][0] <= self.clock:
            self.complete_oldest_call("lost")

    @precondition(lambda self: self.pending_calls)
    @rule(outcome=st.sampled_from(["shown", "lost", "rejected"]))
    def complete_oldest_call(self, outcome: str) -> None:
        self._complete_preview_call(self.pending_calls.pop(0)[1], outcome)

    def _complete_preview_call(self, call: CallPlatform, outcome: str) -> None:
        subject = call.unit.target_part
        platform_id = _get_platform_id(call.unit)
        if outcome == "rejected" or (subject and platform_id not in self.chat):
            self._record_result(call, REJECTIONS[0])
            return
        # The platform ignores a post whose idempotency key it has seen.
        if subject or platform_id not in self.posted_preview_ids:
            self.chat[platform_id] = call.unit.text
            self.posted_preview_ids.add(platform_id)
        part = ReceiptPart(platform_id)
        result = None if subject else [part] if call.operation == "repost_preview" else part
        self._record_result(call, NO_RESPONSE if outcome == "lost" else result)
        if outcome == "shown":
            self.was_content_shown |= any(preview.part.platform_id == platform_id for preview in self.live.previews)

    def _record_result(self, call: CallPlatform, result: object) -> None:
        self.append(*decider.decide_on_result(self.state, call, result, self.observe(), self.policy))

    # The producer

    @precondition(lambda self: self.live.is_open)
    @rule(indexes=st.lists(st.integers(0, 3), min_size=1, max_size=4), is_delayed=st.booleans(), data=st.data())
    def update_previews(self, indexes: list[int], is_delayed: bool, data: st.DataObject) -> None:
        for index in indexes:
            unit = Unit("text", f"preview {self.live.call_count + 1}")
            update = PreviewUpdate(min(index, len(self.live.previews)), unit)
            call = create_preview_call(self.state, update, self.observe(), self.policy)
            assert call.start_event is not None
            self.append(call.start_event)
            if is_delayed:
                self.pending_calls.append((call.start_event.deadline + self.policy.options.settle, call))
            else:
                self._complete_preview_call(call, data.draw(st.sampled_from(["shown", "shown", "lost", "rejected"])))

    @precondition(lambda self: self.live.is_open and self.live.call_count)
    @rule(page_count=st.integers(1, 3), mode=st.sampled_from(["in place", "rejected", "fresh", "error"]))
    def finish(self, page_count: int, mode: str) -> None:
        self.final_pages, self.is_error = FINAL_PAGES[:page_count], mode == "error"
        intent = replace(self.state.intent, body=Body("\n\n".join(self.final_pages)))
        self.append(e.FinalRecorded(self.clock, intent, self.is_error, mode == "fresh"), outbound.Released(self.clock))
        if mode == "rejected":
            # Render the final and reject its first call, a sequence that random steps seldom reach.
            self.run_worker([False, True])

    @precondition(lambda self: self.live.is_open and self.live.call_count)
    @rule(is_suppressed=st.booleans())
    def abandon(self, is_suppressed: bool) -> None:
        self.is_suppressed = is_suppressed
        self.append((outbound.Suppressed if is_suppressed else e.LiveInterrupted)(self.clock, "abandoned"))

    @precondition(lambda self: self.live.awaits_final and self.live.call_count)
    @rule()
    def take_over(self) -> None:
        self.append(e.LiveTakenOver(self.clock, "rerun", "partial"))

    # The worker and the operator

    @precondition(lambda self: self.state.job.state in ("ready", "cleanup", "finalizing"))
    @rule(rejections=st.lists(st.sampled_from([False, True, False]), min_size=1, max_size=8))
    def run_worker(self, rejections: list[bool]) -> None:
        for is_rejected in rejections:
            self._perform_next_action(is_rejected)
            self.check_content_stays_until_replaced()

    def _perform_next_action(self, is_rejected: bool) -> None:
        match action := self.get_next_action(decider.decide_next_action, revisions=[], preview_result=None):
            case Append():
                self.append(*action.events)
            case RunHooks():
                self.append(decider.decide_on_hook_results(self.state, (), self.clock))
            case Render():
                units = [Unit("text", page) for page in self.final_pages]
                if self.live.can_finalize_in_place(self.clock, None):
                    units = PREVIEW_RENDERER.plan_final_edits(self.state.id, self.state.intent.body, self.live.previews)
                self.append(retry_policy.create_batch_event(self.state, units, self.clock))
            case CallPlatform(operation="reconcile_preview"):
                self._reconcile(action, is_rejected)
            case CallPlatform():
                self._call_platform(action, is_rejected)

    def _reconcile(self, call: CallPlatform, is_rejected: bool) -> None:
        part = ReceiptPart(platform_id := _get_platform_id(call.unit))
        verdict = Verdict("sent", (part,)) if platform_id in self.chat else Verdict("not_sent")
        result = BUSY if is_rejected else self.check_results.pop(0) if self.check_results else verdict
        self.start_check(call, result)
        self._record_result(call, result)

    def _call_platform(self, call: CallPlatform, is_rejected: bool) -> None:
        if call.start_event is not None:
            self.append(call.start_event)
        part = ReceiptPart(platform_id := _get_platform_id(call.unit))
        if is_rejected:
            self._record_result(call, REJECTIONS[0] if call.operation == "send" else BUSY)
        elif call.operation == "send":
            self.chat[platform_id] = call.unit.text
            self._record_result(call, [part])
        elif call.operation == "delete_preview":
            self.chat.pop(platform_id, None)
            self._record_result(call, None)
        else:
            self._complete_preview_call(call, "shown")

    @precondition(lambda self: self.state.status == "failed")
    @rule(is_retry=st.booleans())
    def run_operator_command(self, is_retry: bool) -> None:
        command = operator_commands.retry if is_retry else operator_commands.cancel
        self.append(*command(self.state, self.clock, "operator"))

    @rule()
    def apply_illegal_events(self) -> None:
        has_ended = bool(self.final_pages) or self.is_suppressed
        forbidden: list[tuple[Event, bool]] = [
            (e.LiveOpened(0.0, "partial"), True),
            (e.PreviewStarted(0.0, 99, 1.0, 0.0, "boot", "text"), has_ended),
            (e.PreviewEdited(0.0, 99, 1.0, 0.0, "boot", len(self.chat), 0, "text"), True),
            (e.FinalRecorded(0.0, self.state.intent), has_ended),
            (e.LiveTakenOver(0.0, "other", "partial"), has_ended),
            (outbound.Released(0.0), not has_ended and self.state.status == "pending"),
            (e.PreviewRemoved(0.0), self.state.status == "pending"),
        ]
        for event in (event for event, is_forbidden in forbidden if is_forbidden):
            with suppress(IllegalMove):
                self.state.apply(event)
                raise AssertionError(f"{event} follows {self.live.phase}")

    # Invariants

    @invariant()
    def check_content_stays_until_replaced(self) -> None:
        if self.was_content_shown and not self.is_suppressed and (self.is_error or self.state.status != "sent"):
            assert self.live.previews and all(preview.part.platform_id in self.chat for preview in self.live.previews)

    @invariant()
    def check_final_is_shown_once(self) -> None:
        if self.state.job.state != "done" or self.pending_calls:
            return
        texts = list(self.chat.values())
        if self.is_suppressed:
            assert not texts, "a preview of a suppressed message remains"
        elif self.state.status == "sent" and not self.is_error:
            assert texts == self.final_pages, "the chat does not show the final exactly once"
            assert self.state.receipt and self.state.receipt.platform_ids == tuple(self.chat)
        elif self.state.status != "failed" and self.was_content_shown:
            last_text = self.chat[self.live.previews[-1].part.platform_id or ""]
            assert last_text.endswith(INTERRUPTED) or last_text in self.final_pages, (
                "a preview remains without a marker"
            )

    def teardown(self) -> None:
        """Check that the job finishes once no call is rejected."""
        if hasattr(self, "state") and not self.live.is_open:
            for _ in range(200):
                self._perform_next_action(is_rejected=False)
            assert self.state.job.state == "done"
            self.check_final_is_shown_once()


def _get_platform_id(unit: Unit) -> str:
    """Return the id of the message that `unit` changes or posts."""
    return str(unit.target_part.platform_id) if unit.target_part else f"message{unit.index}"
