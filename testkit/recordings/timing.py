"""Keeps a handler from running ahead of its recording, where that would change what later events mean.

A replay has no platform latency and no rate limits, so it is otherwise faster than the recorded run.
"""

from collections.abc import Awaitable, Callable
from itertools import count
from typing import Any

from ...domain.inbound.events import Answered
from ...messages.inbound.handlers import UserHandler
from ...messages.inbound.message import InboundMessage
from ...messages.inbound.questions import QuestionRequest
from .ledger import LedgerReader
from .turn import RecordedTurn

MAX_LAG_SECONDS = 1.0
"""How long the replay waits for something that had already happened in the recording."""

type SleepUntil = Callable[[float], Awaitable[None]]


async def wait_for_interruption(turn: RecordedTurn, sleep_until: SleepUntil) -> None:
    """Return only if the present code does not interrupt the turn."""
    await sleep_until(turn.ended_at + MAX_LAG_SECONDS)


class TimedHandler:
    def __init__(
        self, inbound: InboundMessage, turn: RecordedTurn, recording: LedgerReader, sleep_until: SleepUntil
    ) -> None:
        self._inbound, self._turn, self._recording = inbound, turn, recording
        self._sleep_until_recorded = sleep_until
        self._question_indexes = count()
        self._ask, self._prepare_reply = inbound._questions.ask, inbound._replies._prepare_reply

    async def run(self, call_next: UserHandler) -> object:
        inbound, turn = self._inbound, self._turn
        vars(inbound._questions)["ask"] = self._ask_at_recorded_time
        if turn.is_interrupted:
            vars(inbound._replies)["_prepare_reply"] = self._prepare_recorded_reply
        if turn.state.attempts:
            await self._sleep_until(turn.started_at)
        elif turn.is_interrupted:
            await wait_for_interruption(turn, self._sleep_until)
        result = await call_next(inbound)
        if turn.is_interrupted:
            await wait_for_interruption(turn, self._sleep_until)
        elif inbound._context.channel.options.dispatch == "collect" and self._has_recorded_duration():
            # The messages that arrive meanwhile form one burst.
            await self._sleep_until(turn.ended_at)
        return result

    def _has_recorded_duration(self) -> bool:
        """Return False if the recorded turn waited outside its partition for something that this one has not."""
        asked_count = len(self._inbound._context.state.questions)
        return not self._turn.was_retried and asked_count >= len(self._turn.asked_times)

    async def _sleep_until(self, at: float) -> None:
        with self._inbound._context.suspend_timeout():
            await self._sleep_until_recorded(at)

    async def _ask_at_recorded_time(self, request: QuestionRequest) -> Answered:
        """A message that was written before the chat showed the question must not answer it."""
        if (index := next(self._question_indexes)) < len(self._turn.asked_times):
            opened_at, shown_at = self._turn.asked_times[index]
            await self._sleep_until(shown_at)
            if isinstance(request.timeout, int | float) and 0 < shown_at - opened_at < request.timeout:
                request = request._replace(timeout=request.timeout - (shown_at - opened_at))
        return await self._ask(request)

    async def _prepare_recorded_reply(self, *arguments: Any) -> Any:
        factory: Any
        factory, state = await self._prepare_reply(*arguments)
        if self._recording.find_stream(self._inbound._replies._derive_reply_id(factory._name)) is None:
            await wait_for_interruption(self._turn, self._sleep_until)
        return factory, state
