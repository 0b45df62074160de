"""A non-deterministic handler with steps and questions, and the people who answer it.

Like a model, each run words its replies differently, changes their number, and may propose another amount. What the
runs, the refund service and the people did is kept in a `Turn`, outside the ledger, for `agent_invariants`.
"""

import asyncio
import re
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from functools import partial
from random import Random
from typing import Any, Literal, NamedTuple

from ...adapters.qa import PostedMessage
from ...domain.errors import QuestionChanged, StepError
from ...messages.inbound.message import InboundMessage
from ...messages.inbound.steps import NOT_RUN, NotRun
from .environment import SimulationEnvironment
from .fake_platform import SETTLE_SECONDS, FakePlatform
from .outbound_workload import SEND_TIMEOUT_SECONDS, InjectedError

AMOUNTS = ("10", "20")
MANAGER = "kim"
STEP_TIMEOUT_SECONDS = 2.5
"""Exceeds the lease, so that a step can outlast its worker's ownership."""
QUESTION_TIMEOUT_SECONDS = 2.5

type Dialogue = Literal["none", "approval", "offer", "manager", "choice", "text"]
"""In `offer`, the amount is in the reply before the question. In `manager`, the question goes to another chat."""

DIALOGUES: tuple[Dialogue, ...] = ("none", "approval", "offer", "offer", "manager", "choice", "text")
REFUND_FAULTS = ("ok", "ok", "ok", "slow", "slow", "rejected", "lost_request", "lost_response", "error")


class Refund(NamedTuple):
    amount: str
    receipt: str
    applied_at: float


class PersonAnswer(NamedTuple):
    """A positive answer, with the amounts that the person had seen or chosen."""

    amounts: frozenset[str]
    typed_at: float | None = None
    """Set for a typed yes that does not name its question."""


@dataclass
class Turn:
    """One user message that asks for a refund. Its options are the same on every run."""

    name: str
    platform: FakePlatform
    dialogue: Dialogue
    has_reconcile: bool
    records_amount: bool
    inbound_id: str = ""
    run_count: int = 0
    replies: dict[int, list[str]] = field(default_factory=dict)
    """By attempt, the word of each reply."""
    step_results: list[tuple[str, object]] = field(default_factory=list)
    """The step's name and the result, for each return from `run_step`."""
    repeated_steps: list[str] = field(default_factory=list)
    """The steps whose function was called by a `run_step` that began after their result was committed."""
    refunds: list[Refund] = field(default_factory=list)
    answers: list[PersonAnswer] = field(default_factory=list)

    @property
    def chat(self) -> str:
        return f"chat_{self.name}"

    @property
    def question_chat(self) -> str:
        return MANAGER if self.dialogue == "manager" else self.chat

    def find_amounts(self, text: str) -> set[str]:
        return set(re.findall(rf"(?:pay|offer)_{self.name} (\d+)", text))


class Agent:
    def __init__(self, env: SimulationEnvironment) -> None:
        self.turns: dict[str, Turn] = {}
        self._env = env

    def create_turn(self, name: str, platform: FakePlatform, rng: Random) -> Turn:
        self.turns[name] = Turn(name, platform, rng.choice(DIALOGUES), rng.random() < 0.6, rng.random() < 0.4)
        return self.turns[name]

    async def handle(self, inbound: InboundMessage, name: str) -> None:
        turn = self.turns[name]
        turn.inbound_id, turn.run_count = inbound.id, turn.run_count + 1
        await _AgentRun(self._env, turn, inbound).run()


class _AgentRun:
    def __init__(self, env: SimulationEnvironment, turn: Turn, inbound: InboundMessage) -> None:
        self._env = env
        self._turn = turn
        self._inbound = inbound
        self._run_name = f"{turn.name}v{turn.run_count}"
        self._rng = env.create_rng(self._run_name)
        self._reply_words = turn.replies[inbound.attempt] = []

    async def run(self) -> None:
        try:
            if amount := await self._agree_on_amount():
                await self._refund(amount)
        except QuestionChanged, StepError:
            if self._rng.random() < 0.5:
                raise
        for _ in range(self._rng.choice((1, 1, 2))):
            await self._reply_with_new_word()
        if self._rng.random() < 0.3:
            raise InjectedError

    async def _reply_with_new_word(self) -> None:
        self._reply_words.append(word := f"{self._run_name}r{len(self._reply_words)}")
        await self._inbound.reply(word, timeout=self._rng.choice((0, SEND_TIMEOUT_SECONDS)))

    async def _agree_on_amount(self) -> str:
        """Return an empty string if the person does not agree."""
        turn, inbound, question = self._turn, self._inbound, f"pay_{self._turn.name}"
        amount = await self._run_step("model", self._call_model, idempotent=True)
        amount = amount if turn.records_amount else self._rng.choice(AMOUNTS)
        if turn.dialogue != "none" and self._rng.random() < 0.15:
            await self._reply_with_new_word()
        options: dict[str, Any] = {"timeout": QUESTION_TIMEOUT_SECONDS, "name": "pay" if turn.has_reconcile else None}
        match turn.dialogue:
            case "none":
                return amount
            case "choice":
                return await inbound.ask_choice(f"{question}?", AMOUNTS, **options)
            case "text":
                return text if (text := await inbound.ask_text(f"{question}?", **options)) in AMOUNTS else ""
            case "offer":
                offer = await inbound.reply(f"offer_{turn.name} {amount}", timeout=SEND_TIMEOUT_SECONDS)
                return amount if offer.status == "sent" and await inbound.ask(f"{question}?", **options) else ""
        to = f"{inbound.channel}:{MANAGER}" if turn.dialogue == "manager" else None
        return amount if await inbound.ask(f"{question} {amount}?", to=to, **options) else ""

    async def _refund(self, amount: str) -> None:
        reconcile = self._find_refund if self._turn.has_reconcile else None
        request = partial(self._request_refund, self._env.now + STEP_TIMEOUT_SECONDS)
        options = {"reconcile": reconcile, "retry_on": ConnectionRefusedError}
        await self._run_step("refund", request, amount, idempotent=False, **options)

    async def _run_step(self, name: str, function: Callable[..., Awaitable[str]], *args: str, **options: Any) -> str:
        completions = self._env.log.list_events(self._inbound.id, "step_completed")
        is_completed = any(event.fields["name"] == name for event in completions)

        async def call_function(*arguments: str) -> str:
            self._env.add_trace(self._env.current_process.name, f"{self._inbound.id} calls the step {name}")
            if is_completed:
                self._turn.repeated_steps.append(name)
            return await function(*arguments)

        options |= {"timeout": STEP_TIMEOUT_SECONDS, "backoff": 0.15, "attempts": 2}
        result: str = await self._inbound.run_step(name, call_function, *args, **options)
        self._turn.step_results.append((name, result))
        return result

    async def _call_model(self) -> str:
        await self._wait_for_response("model", self._rng.choice((0.01, 0.01, 0.3)))
        if self._rng.random() < 0.15:
            raise InjectedError
        return self._rng.choice(AMOUNTS)

    async def _request_refund(self, earliest_deadline: float, amount: str) -> str:
        """The request continues if its process is killed. It takes effect within the step's late-arrival window."""
        env, fault = self._env, self._rng.choice(REFUND_FAULTS)
        if fault == "rejected":
            raise ConnectionRefusedError
        max_delay = max(0.0, earliest_deadline - env.now) + SETTLE_SECONDS - 0.1
        delay = self._rng.uniform(0.5, 1) * max_delay if fault == "slow" else 0.01
        receipt = f"receipt_{self._run_name}_{env.now:.4f}"

        def apply_refund() -> None:
            env.add_trace("service", f"refunds {amount} for {self._inbound.id}")
            self._turn.refunds.append(Refund(amount, receipt, env.now))

        if fault != "lost_request":
            env.external.call_later(delay, apply_refund)
        await self._wait_for_response("refund", 2 * STEP_TIMEOUT_SECONDS if fault.startswith("lost") else delay)
        if fault == "error":
            raise InjectedError
        return receipt

    async def _find_refund(self, amount: str) -> str | NotRun:
        return next((refund.receipt for refund in self._turn.refunds if refund.amount == amount), NOT_RUN)

    async def _wait_for_response(self, name: str, seconds: float) -> None:
        self._env.faults.on_boundary(self._env.current_process, f"during the step {name}", self._inbound.id)
        await asyncio.sleep(seconds)


async def run_customer(turn: Turn, rng: Random) -> None:
    """Ask for a refund, and answer the questions. A person may act on what the chat showed a moment ago."""
    platform = turn.platform
    platform.env.add_trace(platform.name, f"{turn.chat} starts a turn with the dialogue {turn.dialogue}")
    platform.updates.append(platform.say(turn.chat, f"{turn.name} agent"))
    answered_ids: set[str] = set()
    for _ in range(12):
        await asyncio.sleep(rng.choice((0.05, 0.3, 0.7)))
        if rng.random() < 0.02:
            platform.updates.append(platform.say(turn.chat, "/stop"))
        for question in platform.shown(turn.question_chat):
            if question.text.startswith(f"pay_{turn.name}") and question.id not in answered_ids:
                answered_ids.add(question.id)
                await _answer_question(turn, question, rng)


async def _answer_question(turn: Turn, question: PostedMessage, rng: Random) -> None:
    platform, chat, is_positive = turn.platform, turn.question_chat, rng.random() < 0.85
    if turn.dialogue in ("choice", "text"):
        label, is_positive = rng.choice(AMOUNTS), True
        amounts = {label}
    else:
        label = "Yes" if is_positive else "No"
        earlier_texts = [shown.text for shown in platform.shown(turn.chat) if shown.at < question.at]
        amounts = turn.find_amounts(" ".join(earlier_texts) if turn.dialogue == "offer" else question.text)
    await asyncio.sleep(rng.choice((0, 0, 0.3, 1)))
    method = rng.choice(("click", "click", "reply", "text") if question.buttons else ("reply", "text"))
    platform.env.add_trace(platform.name, f"{chat} answers {question.id} with {label!r}, by {method}")
    if is_positive:
        turn.answers.append(PersonAnswer(frozenset(amounts), platform.env.now if method == "text" else None))
    if method == "click":
        platform.updates.append(platform.press(question, label))
    else:
        platform.updates.append(platform.say(chat, label, reply_to=question.id if method == "reply" else None))
