"""P6, P12 and P13, checked against what the refund service, the people and the handler's runs observed."""

from collections.abc import Iterator, Sequence

from .agent_workload import Turn
from .committed_log import CommittedLog
from .environment import EPOCH
from .fake_platform import SETTLE_SECONDS, TIMEOUT_SECONDS, extract_words
from .final_invariants import Violation

TYPED_ANSWER_SECONDS = 2.0 + TIMEOUT_SECONDS + SETTLE_SECONDS
"""How long before its question appears a typed yes may count: the tolerated clock skew, plus a request's duration."""


class TurnChecker:
    def __init__(self, turn: Turn, turns: Sequence[Turn], event_log: CommittedLog, *, is_clock_steady: bool) -> None:
        self._turn = turn
        self._turns = turns
        self._log = event_log
        self._is_clock_steady = is_clock_steady
        self._id = turn.inbound_id

    def iter_violations(self) -> Iterator[Violation]:
        yield from self._check_completed_steps()
        yield from self._check_refund_count()
        yield from self._check_approval()
        yield from self._check_answer()

    def _check_completed_steps(self) -> Iterator[Violation]:
        for name in self._turn.repeated_steps:
            yield "P12", f"the completed step {name!r} of {self._id} runs again"
        results = set(self._turn.step_results)
        if len(results) > len(dict(results)) and not self._log.lost_events.get(self._id):
            yield "P12", f"the runs of {self._id} get different results from one step: {sorted(results)}"

    def _check_refund_count(self) -> Iterator[Violation]:
        """A `reconcile` callback that reports the truth never justifies a second refund. An operator's choice does."""
        rerun_count = sum(bool(event.fields.get("by")) for event in self._log.list_with_lost(self._id, "step_cleared"))
        if (refund_count := len(self._turn.refunds)) > 1 + rerun_count:
            yield "P12", f"a step that is not idempotent refunds {refund_count} times for {self._id}"

    def _check_approval(self) -> Iterator[Violation]:
        turn = self._turn
        approved = {amount for answer in turn.answers for amount in answer.amounts}
        # A typed yes does not say which question it means, so it covers each one that the chat had by then.
        answers = [
            answer for other in self._turns if other.question_chat == turn.question_chat for answer in other.answers
        ]
        if typed_times := [answer.typed_at for answer in answers if answer.typed_at is not None]:
            limit = EPOCH + max(typed_times) + TYPED_ANSWER_SECONDS
            for effect in turn.platform.effects:
                if effect.after.at <= limit or not self._is_clock_steady:
                    approved |= turn.find_amounts(effect.after.text)
        for refund in turn.refunds if turn.dialogue != "none" else ():
            if refund.amount not in approved:
                yield "P12", f"an unapproved amount, {refund.amount}, is refunded for {self._id}"

    def _check_answer(self) -> Iterator[Violation]:
        if not self._log.list_events(self._id, "handled"):
            return
        turn, attempt = self._turn, self._log.inbound[self._id].attempts
        effects = [effect for effect in turn.platform.effects if effect.after.chat == turn.chat]
        posted_words = {word for effect in effects for word in extract_words(effect.after.text)}
        messages = [state for state in self._log.outbound.values() if state.intent.conversation == turn.chat]
        is_exempt = any(
            self._log.list_with_lost(state.id, "failed", "cancelled", "held", "resend_chosen") for state in messages
        )
        if is_exempt or self._log.lost_events.get(self._id):
            return
        answer = turn.replies[attempt][-1]
        if answer not in extract_words(" ".join(turn.platform.texts(turn.chat))):
            yield "P13", f"the answer {answer} of the last run of {self._id} is not in the chat"
        yield from self._check_reply_count()
        earlier_words = {word for number, words in turn.replies.items() if number < attempt for word in words}
        if earlier_words & posted_words and not self._log.list_events(self._id, "reply_superseded"):
            yield "P13", f"the history of {self._id} does not show that its rerun differs"

    def _check_reply_count(self) -> Iterator[Violation]:
        """The chat has one message for each reply of the longest run, and one for each correction that is no edit."""
        turn = self._turn
        texts = [text for text in turn.platform.texts(turn.chat) if extract_words(text) or text.startswith("offer_")]
        corrections = self._log.list_events(self._id, "reply_corrected")
        expected_count = max(map(len, turn.replies.values())) + (turn.dialogue == "offer")
        if len(texts) > expected_count + sum(not event.fields.get("is_edit") for event in corrections):
            yield "P6", f"the runs of {self._id} leave {len(texts)} replies, though none made over {expected_count}"
