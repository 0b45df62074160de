"""Checks P11: while every call to one chat fails, the other chats' messages appear on the platform without delay."""

from collections.abc import Iterator
from math import inf

from ...adapters import Call
from ...adapters.qa.platform import LOST_RESPONSE
from ...domain.failure import Failure
from ...messages import Messages
from .fake_platform import TIMEOUT_SECONDS, Effect, FakePlatform
from .worker_pool import WorkerPool

FAULTY_CHAT = "faulty"
CHAT_FAULTS = {
    "slow failure": LOST_RESPONSE,
    "server error": Failure("transient", "internal error"),
    "rate limit": Failure("rate_limit", "slow down", not_posted=True, retry_after=2.0, is_scope_uncertain=True),
}
FAULTY_MESSAGE_COUNT, HEALTHY_MESSAGE_COUNT = 6, 12
INTERVAL_SECONDS = 0.25
MAX_LATENCY_SECONDS = 0.7 * TIMEOUT_SECONDS
"""Allows for one worker to notice another's commit, but not for a call to time out."""
WARM_UP_SECONDS = 3.0
"""Long enough for the backoff that an earlier fault left, and for the workers to rebalance their leases."""


class FaultyChatCheck:
    def __init__(self, platform: FakePlatform, pool: WorkerPool) -> None:
        self._env = platform.env
        self._platform = platform
        self._pool = pool
        self._acceptance_times: dict[str, float] = {}
        self._posting_times: dict[str, float] = {}
        platform.on_effect.append(self._on_effect)

    def run(self) -> Iterator[str]:
        """Send to a faulty chat and to healthy ones, with no other fault. Yields each violation."""
        env = self._env
        fault = env.create_rng("chat fault").choice(list(CHAT_FAULTS))
        self._enqueue("warm-up", "w0")
        env.scheduler.run(WARM_UP_SECONDS)
        self._inject_fault(fault)
        for index in range(FAULTY_MESSAGE_COUNT):
            self._enqueue(FAULTY_CHAT, f"f{index}")
        for index in range(HEALTHY_MESSAGE_COUNT):
            env.scheduler.run(INTERVAL_SECONDS)
            self._enqueue(f"healthy-{index}", f"h{index}")
        env.scheduler.run(MAX_LATENCY_SECONDS + INTERVAL_SECONDS)
        for chat, accepted_at in self._acceptance_times.items():
            latency = self._posting_times.get(chat, env.now) - accepted_at
            if chat.startswith("healthy") and latency > MAX_LATENCY_SECONDS:
                yield f"{chat} waits {latency:.2f} s or more while another chat always has a {fault}"

    def _inject_fault(self, fault: str) -> None:
        platform, check_request = self._platform, self._platform.on_request

        def delay_request(platform: FakePlatform, call: Call) -> None:
            check_request(platform, call)
            if call.target.id == FAULTY_CHAT:
                platform.scripted_faults.append("late")

        for method in ("send", "reconcile"):
            platform.fail(CHAT_FAULTS[fault], method=method, chat=FAULTY_CHAT, times=inf)
        if fault == "slow failure":
            platform.on_request = delay_request

    def _enqueue(self, chat: str, text: str) -> None:
        async def enqueue_message(messages: Messages) -> None:
            await messages.enqueue(f"{self._platform.name}:{chat}", text)
            self._acceptance_times[chat] = self._env.now

        self._env.external.create_task(self._pool.run(enqueue_message))

    def _on_effect(self, platform: FakePlatform, effect: Effect) -> None:
        self._posting_times.setdefault(effect.after.chat, self._env.now)
