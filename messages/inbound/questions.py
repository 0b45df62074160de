"""Asks a handler's questions, and waits for their answers across restarts."""

import asyncio
import math
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import NamedTuple

from msgspec.structs import replace

from ...adapters.markdown import escape
from ...domain.content import Button
from ...domain.errors import InvalidInput, InvalidMessage, KeyReused, MessageErased, QuestionChanged, StoreError
from ...domain.event import Event
from ...domain.ids import derive_id
from ...domain.inbound import events as e
from ...domain.inbound import questions
from ...domain.inbound.questions import Question
from ...domain.inbound.state import Inbound
from ...domain.message import Sender
from ...domain.outbound.result import is_finished
from ...domain.outbound.state import Outbound
from ...domain.relation import Reply
from ...replay.inbound.handler_context import HandlerContext
from ...replay.tracing import get_tracer
from ..engine import Engine
from ..enqueue import record_intent
from ..options import SendOptions
from ..validation import WAIT_SECONDS, Destination, Draft, check_name, check_text
from .replies import Replies, build_reply_draft
from .scope import Scope, get_scope

MAX_CHOICES = 25
MAX_PEOPLE = 1000

type People = str | int | Iterable[str | int]
"""The id of each user who may answer a question."""


class Approval(int):
    """The result of `ask`. It equals `True` if the person approved, and otherwise `False`."""

    sender: Sender | None
    """The person who answered, or None if nobody did."""
    timed_out: bool
    """The question's `timeout` passed without an answer."""

    def __repr__(self) -> str:
        return repr(bool(self))


class Answer(str):
    """The result of `ask_text` and `ask_choice`: the text or the choice. It is empty if nobody answered."""

    sender: Sender | None
    """The person who answered, or None if nobody did."""
    timed_out: bool
    """The question's `timeout` passed without an answer."""


def add_answer_details[Result: (Approval, Answer)](result: Result, event: e.Answered) -> Result:
    result.sender, result.timed_out = event.sender, event.has_timed_out
    return result


class QuestionRequest(NamedTuple):
    kind: e.QuestionKind
    text: str
    labels: Sequence[str]
    to: str | None
    people: People | None
    timeout: float
    name: str | None


class Questions:
    """The questions of one handler invocation."""

    def __init__(self, engine: Engine, context: HandlerContext, replies: Replies) -> None:
        self._engine = engine
        self._context = context
        self._replies = replies
        self._top_scope = Scope()
        self._codes_without_buttons: set[str] = set()
        self.passed_ids: list[str] = []
        """The ids of the questions that this run has asked, and of their answers."""

    async def ask(self, request: QuestionRequest) -> e.Answered:
        return await get_tracer(self._engine.runtime).trace_question(self._ask(request), request.kind)

    async def _ask(self, request: QuestionRequest) -> e.Answered:
        context, candidate = self._context, self._create_candidate(request)
        # Invalid content must raise before anything is recorded.
        self._build_draft(candidate, request)
        if (question := await self._find_reusable_question(candidate)) is None:
            await self._replies.deliver_corrections(candidate)
            state = await context.record_if_running(lambda latest, _: questions.open_question(latest, candidate))
            question = next(each for each in reversed(state.questions) if each.opened.name == candidate.name)
            await self.remove_closed_buttons()
        if question.is_open:
            question = await self._wait_until_closed(question.opened, request)
        return await self._deliver(question)

    async def remove_closed_buttons(self) -> None:
        """Remove the buttons of every closed question, including those that this run has yet to reach."""
        state = self._context.state
        closed = [
            each for each in state.questions if not (each.is_open or each.opened.code in self._codes_without_buttons)
        ]
        await remove_buttons(self._engine, state.id, closed)
        self._codes_without_buttons.update(each.opened.code for each in closed)

    async def close(self) -> None:
        """Withdraw the questions that a handler has left open by returning. After a failure, its rerun reuses them."""
        await self._withdraw([question.opened.code for question in self._context.state.questions if question.is_open])

    async def _find_reusable_question(self, candidate: e.QuestionOpened) -> Question | None:
        context, corrections = self._context, self._replies.corrections
        question = questions.find_reusable_question(context.state, candidate, has_diverged=False)
        if question is not None and (
            candidate.preview_text not in ("", question.opened.preview_text)
            or await corrections.has_diverged_before(question.opened)
        ):
            question = questions.find_reusable_question(context.state, candidate, has_diverged=True)
        if question is not None:
            corrections.mark_converged()
        return question

    def _create_candidate(self, request: QuestionRequest) -> e.QuestionOpened:
        state, labels = self._context.state, tuple(map(check_text, request.labels))
        if not isinstance(request.timeout, int | float) or not 0 < request.timeout < math.inf:
            raise InvalidMessage(f"timeout must be a positive, finite number of seconds, got {request.timeout!r}")
        if request.kind == "choice" and not 1 <= len(labels) == len(set(labels)) <= MAX_CHOICES:
            raise InvalidMessage(f"choices must be 1 to {MAX_CHOICES} different strings, got {request.labels!r}")
        destination = self._get_destination(request.to)
        address = f"{destination.channel}:{destination.conversation}"
        user_ids = self._get_user_ids(request, destination)
        name = self._allocate_name(request.name)
        scope = (state.id, name, "\0".join(user_ids), ascii((request.text, labels)))
        fingerprint = derive_id(*scope, *([] if request.to is None else [address]))[: questions.CODE_LENGTH]
        now = self._engine.runtime.now()
        expires_at = now + request.timeout
        preview_text = self._replies.streamed_text.strip() if address == state.envelope.address else ""
        return e.QuestionOpened(
            now, fingerprint, name, fingerprint, address, expires_at, user_ids, request.kind, labels, preview_text
        )

    def _allocate_name(self, name: str | None) -> str:
        scope = get_scope() or self._top_scope
        if not scope.is_repeatable:
            raise InvalidInput(
                "a step that is not idempotent cannot wait for an answer: "
                "ask before the step, or give a pydantic-ai tool durable=False"
            )
        if name is None:
            return f"{scope.prefix}{scope.count_occurrence('question')}"
        return e.NAMED_PREFIX + scope.allocate_name("question", check_name("name", name))

    def _get_destination(self, to: str | None) -> Destination:
        envelope = self._context.state.envelope
        if to is None:
            return Destination(envelope.channel, envelope.conversation, envelope.incoming.target)
        destination = self._engine.draft_builder.parse_address(to)
        if self._engine.adapters[destination.channel].receiver is None:
            raise InvalidMessage(f"the channel of to={to!r} cannot receive, so nobody could answer")
        return destination

    def _get_user_ids(self, request: QuestionRequest, destination: Destination) -> tuple[str, ...]:
        """Return no ids for another direct chat, which only its one person can answer."""
        people, sender = request.people, self._context.state.envelope.incoming.sender
        if people is not None:
            items = people if isinstance(people, Iterable) and not isinstance(people, str) else [people]
            user_ids = sorted(set(map(_format_user_id, items)))
            if not 1 <= len(user_ids) <= MAX_PEOPLE:
                raise InvalidMessage(f"person must have 1 to {MAX_PEOPLE} user ids, got {len(user_ids)}")
            return tuple(check_name("person", user_id) for user_id in user_ids)
        if request.to is not None and destination.target.kind != "direct":
            raise InvalidMessage(f"to={request.to!r} is not a direct chat, so the question needs the argument person")
        if request.to is None and sender is None:
            raise InvalidMessage("this event has no sender, so ask needs the argument person")
        return () if request.to is not None or sender is None else (sender.id,)

    def _build_draft(self, opened: e.QuestionOpened, request: QuestionRequest) -> Draft:
        engine, state, text = self._engine, self._context.state, request.text
        destination = self._get_destination(request.to)
        earlier = [each.opened for each in state.questions if each.opened.name == opened.name and each.opened != opened]
        # A preview is not guaranteed, so the question itself shows the text that has changed.
        if earlier and opened.preview_text not in ("", earlier[-1].preview_text):
            text = f"{opened.preview_text}\n\n{check_text(text)}"
        values = [questions.format_coded_answer(word, opened.code) for word in questions.list_answer_words(opened)]
        options: SendOptions = {"tags": [questions.format_question_tag(opened.code)], "expire_after": request.timeout}
        if engine.adapters[destination.channel].supports_buttons(destination.target) and values:
            buttons = list(map(Button, opened.labels, values, strict=True))
            options["buttons"] = [buttons] if opened.kind == "approval" else [[button] for button in buttons]
        elif opened.kind == "approval":
            text = f"{text}\n\nAnswer `{values[0]}` or `{values[1]}`."
        elif values:
            choices = "\n".join(f"{number}. {escape(label)}" for number, label in enumerate(opened.labels, 1))
            text = f"{text}\n\n{choices}"
        if opened.address == state.envelope.address:
            return build_reply_draft(engine, state, opened.reply_name, text, options)
        options |= {"key": f"{state.id}:{opened.reply_name}", "relation": Reply(inbound=state.id)}
        return engine.draft_builder.build_draft_for(destination, text, options)

    async def _wait_until_closed(self, opened: e.QuestionOpened, request: QuestionRequest) -> Question:
        context = self._context
        try:
            with context.suspend_timeout():
                timeout = min(WAIT_SECONDS, request.timeout)
                # Without its correction, the person would decide on the basis of an outdated reply.
                can_ask = opened.kind == "text" or await self._replies.corrections.wait_until_shown(timeout)
                if can_ask and await self._send(self._build_draft(opened, request), timeout):
                    while await self._start_waiting(opened.code):
                        await context.suspend()
                else:
                    failure = e.Answered(self._engine.runtime.now(), opened.code, False, is_undeliverable=True)
                    await context.record_if_running(lambda latest, _: _close_if_open(latest, failure))
        except asyncio.CancelledError:
            # The handler's own code cancelled the wait, for example with a timeout, and continues.
            if context.exit_reason is None:
                with suppress(StoreError, MessageErased):
                    await self._withdraw([opened.code])
            raise
        return _get_question(context.state, opened.code)

    async def _send(self, draft: Draft, timeout: float) -> bool:
        """Return False if the question cannot be delivered."""
        try:
            state = await self._replies.record(draft, is_awaited=True)
        except KeyReused:  # The channel's capabilities have changed since an earlier run sent it.
            state = await self._engine.store.get(draft.id, Outbound)
        self._context.stop_typing()
        result = await self._engine.running.wait_for_result(state, timeout, is_finished)
        return result.status not in ("failed", "suppressed")

    async def _start_waiting(self, code: str) -> bool:
        """Return False if the question is closed."""

        def decide(state: Inbound, at: float) -> list[Event]:
            return questions.wait_for_answer(_get_question(state, code), at)

        return _get_question(await self._context.record_if_running(decide), code).is_open

    async def _deliver(self, question: Question) -> e.Answered:
        context, code = self._context, question.opened.code
        await self.remove_closed_buttons()
        if earlier := questions.find_contradicted_question(context.state, question):
            raise QuestionChanged(question.opened.name.removeprefix(e.NAMED_PREFIX), earlier.decision)
        if question.decision is not None and not question.is_delivered:
            await context.record_if_running(lambda _, at: [e.AnswerDelivered(at, code)])
        answer = question.answer or e.Answered(question.opened.at, code, False, is_undeliverable=True)
        self.passed_ids += [question.opened.derive_message_id(context.state.id), answer.inbound_id or ""]
        return answer

    async def _withdraw(self, codes: Sequence[str]) -> None:
        def decide(state: Inbound, at: float) -> list[Event]:
            return questions.withdraw_questions(state, at, codes) if self._context.is_running(state) else []

        if codes:
            await self._context.record(decide)
            await self.remove_closed_buttons()


async def remove_buttons(engine: Engine, inbound_id: str, selected: Iterable[Question]) -> None:
    """Enqueue the edits that remove the buttons of the `selected` questions. A second call adds no edit."""
    if not (ids := [question.opened.derive_message_id(inbound_id) for question in selected if question.opened.labels]):
        return
    for sent in (await engine.store.load(ids)).values():
        if not isinstance(sent, Outbound) or not sent.intent.body.buttons or (is_finished(sent) and not sent.parts):
            continue
        intent = sent.intent
        if intent.channel in engine.adapters and engine.adapters[intent.channel].capabilities.edit:
            destination = Destination(intent.channel, intent.conversation, sent.target)
            draft = engine.draft_builder.build_draft_for(destination, intent.body.text, {"key": f"{sent.id}:closed"})
            body = replace(intent.body, buttons=())
            await record_intent(engine.store, draft.replace_intent(action="edit", target_message_id=sent.id, body=body))


def _format_user_id(value: object) -> str:
    if not isinstance(value, str | int):
        raise InvalidMessage(f"person must be a user id or several, got {value!r}")
    return str(value)


def _get_question(state: Inbound, code: str) -> Question:
    question = state.get_question(code)
    assert question is not None
    return question


def _close_if_open(state: Inbound, answer: e.Answered) -> list[Event]:
    return [answer] if _get_question(state, answer.code).is_open else []
