"""Questions: what a handler asks a person, which answers count, and what a rerun gets.

A question is opened, its message is sent, and the handler waits (`Asked`). It is closed by the first valid answer, by
its timeout, or by being withdrawn. Its `code` is in each button's value, and ties an answer to one exact wording.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from ..event import Event
from ..ids import derive_id
from ..value import Value
from . import events as e
from .incoming import Incoming
lazy from ..outbound.state import Outbound
lazy from .state import Inbound

CODE_LENGTH = 6
_TAG_PREFIX = "approval:"

_CODED_ANSWER = re.compile(rf"\W*(yes|no|\d{{1,2}})\s+([0-9a-f]{{{CODE_LENGTH}}})\W*", re.IGNORECASE)
_MAX_CODED_ANSWER_LENGTH = 40
_MENTION = re.compile(r"^\s*<?@\S+\s+|\s<?@\S+\s*$")


class Question(Value, frozen=True):
    opened: e.QuestionOpened
    answer: e.Answered | None = None
    is_withdrawn: bool = False
    is_delivered: bool = False
    """A run of the handler has received the answer, and may have acted on it."""

    @property
    def is_open(self) -> bool:
        return self.answer is None and not self.is_withdrawn

    @property
    def decision(self) -> str | None:
        """What the answer authorises: a choice or an approval. None for any other answer."""
        if self.answer is None or not self.answer.approved or self.opened.kind == "text":
            return None
        return "yes" if self.opened.kind == "approval" else self.answer.text


class CodedAnswer(NamedTuple):
    word: str
    """`yes`, `no`, or the number of a choice."""
    code: str


# Buttons and typed answers


def format_coded_answer(word: str, code: str) -> str:
    """Return a button's value, which is also the text that answers this one question on a channel without buttons."""
    return f"{word} {code}"


def format_question_tag(code: str) -> str:
    return f"{_TAG_PREFIX}{code}"


def is_undeliverable_question(message: Outbound) -> bool:
    if message.status not in ("failed", "cancelled") or message.intent.cause is None:
        return False
    return any(tag.startswith(_TAG_PREFIX) for tag in message.intent.tags)


def parse_coded_answer(incoming: Incoming) -> CodedAnswer | None:
    text = incoming.value if incoming.kind == "action" else incoming.body.text if incoming.kind == "message" else None
    match = _CODED_ANSWER.fullmatch(text) if text and len(text) < _MAX_CODED_ANSWER_LENGTH else None
    return None if match is None else CodedAnswer(match[1].lower(), match[2].lower())


def list_answer_words(opened: e.QuestionOpened) -> list[str]:
    """Return the word that selects each of the question's labels."""
    return ["yes", "no"] if opened.kind == "approval" else [str(number) for number in range(1, len(opened.labels) + 1)]


def create_answer(
    opened: e.QuestionOpened, incoming: Incoming, inbound_id: str, at: float, word: str | None = None
) -> e.Answered | None:
    """Return `incoming` as an answer, or None if it is not one. `word` is that of a coded answer."""
    if not _is_permitted(opened, incoming):
        return None
    answer = e.Answered(at, opened.code, True, inbound_id, sender=incoming.sender)
    if opened.kind == "text":
        return replace(answer, text=incoming.body.text) if word is None and incoming.body.text.strip() else None
    words = list_answer_words(opened)
    if word is None:
        typed = _MENTION.sub("", incoming.body.text, count=1) if incoming.mentioned else incoming.body.text
        word = _find_typed_word(typed, opened.labels, words)
    if word not in words:
        return None
    return replace(answer, approved=word != "no", text=opened.labels[words.index(word)])


def _find_typed_word(typed: str, labels: Sequence[str], words: Sequence[str]) -> str | None:
    """Return the word of the label that `typed` matches best, None for a tie, and otherwise `typed` normalized."""
    for normalize in (str.strip, _normalize):
        text = normalize(typed)
        matches = [word for label, word in zip(labels, words, strict=True) if text and normalize(label) == text]
        if matches:
            return matches[0] if len(matches) == 1 else None
    return _normalize(typed)


def _is_permitted(opened: e.QuestionOpened, incoming: Incoming) -> bool:
    if incoming.sender is None:
        return False
    return any(id in opened.user_ids for id in incoming.sender_ids) if opened.user_ids else not incoming.is_group_chat


def _normalize(text: str) -> str:
    return text.casefold().strip().rstrip(".!").strip()


# Commands


def find_reusable_question(state: Inbound, candidate: e.QuestionOpened, *, has_diverged: bool) -> Question | None:
    """Return the recorded question that is equivalent to `candidate`, or None if the person has to be asked.

    `has_diverged` is whether this run's replies differ from those that the person saw before the question.
    """
    same_name = _list_versions(state, candidate.name)
    # Format 1 recorded no name, and its code is the fingerprint.
    question = same_name[-1] if same_name else state.get_question(candidate.fingerprint)
    if question is None or question.is_withdrawn or question.opened.kind != candidate.kind:
        return None
    is_same_text = question.opened.fingerprint == candidate.fingerprint
    if is_same_text and not has_diverged:
        return question
    if question.answer is None or question.decision is not None:
        return None
    # This answer authorises nothing, so it also applies to a rewording, which only a name can identify.
    return question if is_same_text or candidate.is_named or question.answer.inbound_id is None else None


def open_question(state: Inbound, candidate: e.QuestionOpened) -> list[Event]:
    """Open `candidate` under a new code, and withdraw its earlier version."""
    code = candidate.fingerprint
    while state.get_question(code) is not None:
        code = derive_id(code)[:CODE_LENGTH]
    earlier_codes = [question.opened.code for question in _list_versions(state, candidate.name)]
    return [*withdraw_questions(state, candidate.at, earlier_codes), replace(candidate, code=code)]


def find_contradicted_question(state: Inbound, question: Question) -> Question | None:
    """Return an earlier version of `question` whose different decision a run has already received."""
    versions = _list_versions(state, question.opened.name) if question.opened.name else []
    decided = (version for version in versions if version.is_delivered and version.decision is not None)
    return next((version for version in decided if version.decision != question.decision), None)


def wait_for_answer(question: Question, at: float) -> list[Event]:
    opened = question.opened
    return [e.Asked(at, opened.code, ", ".join(opened.user_ids), opened.expires_at)] if question.is_open else []


def record_answer(state: Inbound, answer: e.Answered) -> list[Event]:
    """Record the first answer, if it comes before the deadline."""
    question = state.get_question(answer.code)
    is_open = question is not None and question.is_open and answer.at <= question.opened.expires_at
    return [answer] if is_open and state.job.state != "done" and state.cancelled_by is None else []


def close_undeliverable_question(state: Inbound, at: float, message_id: str) -> list[Event]:
    """Close the question whose message, `message_id`, has failed or been cancelled."""
    for question in state.questions:
        if question.opened.derive_message_id(state.id) == message_id:
            return record_answer(state, e.Answered(at, question.opened.code, False, is_undeliverable=True))
    return []


def expire_questions(state: Inbound, at: float) -> list[Event]:
    questions = (question.opened for question in state.questions if question.is_open)
    return [e.Answered(at, opened.code, False) for opened in questions if opened.expires_at <= at]


def withdraw_questions(state: Inbound, at: float, codes: Sequence[str]) -> list[Event]:
    questions = (question.opened for question in state.questions if question.is_open)
    return [e.QuestionWithdrawn(at, opened.code) for opened in questions if opened.code in codes]


def apply_question_event(state: Inbound, event: e.QuestionEvent) -> tuple[Question, ...]:
    question = state.get_question(event.code)
    match event:
        case e.QuestionOpened():
            return (*state.questions, Question(event))
        case e.Asked() if question is None:  # Format 1 opened a question by waiting for it.
            address, code = state.envelope.address, event.code
            opened = e.QuestionOpened(event.at, code, "", code, address, event.expires_at, (event.user_id,))
            return (*state.questions, Question(opened))
        case e.Answered() if question is not None:
            changed = replace(question, answer=event)
        case e.QuestionWithdrawn() if question is not None:
            changed = replace(question, is_withdrawn=True)
        case e.AnswerDelivered() if question is not None:
            changed = replace(question, is_delivered=True)
        case _:
            return state.questions
    return tuple(changed if other is question else other for other in state.questions)


def _list_versions(state: Inbound, name: str) -> list[Question]:
    return [question for question in state.questions if question.opened.name == name]
