"""Admission control: grants a permit for each platform call of one channel.

A permit needs a free slot of the channel's concurrency, capacity in the rate limiter, and a circuit breaker that is
admitting calls. Waiters are served by priority, then in order of arrival. One that must wait for its own chat or method
leaves the queue meanwhile, so that it delays no other.

One chat may hold half of the slots, and so may all the failing chats together. While the account's circuit is not
closed, a failing chat is served only if no other is waiting, and it leaves the trial available.

An attempt is recorded only once it has a permit, which bounds the outcomes that a crash can leave unknown.
"""

import asyncio
from collections.abc import Mapping, Sequence
from heapq import heappop, heappush
from itertools import count
from typing import NamedTuple

from ...domain.actions import BROADCAST, FINAL
from ...domain.capabilities import Rate
from ...domain.target import Target
from ...store.timeouts import NEGLIGIBLE_SECONDS, TimeoutSet
from .chat_circuits import ChatCircuits
from .circuit_breaker import CircuitBreaker
from .rate_limiter import ACCOUNT, METHOD_KEY_PREFIX, SELF_PACED_METHOD, RateLimiter, get_cooldown_key


class Permit:
    """The right to make one call. It must be released exactly once."""

    __slots__ = ("_controller", "chat", "generation", "has_response", "has_result", "is_chat_failing", "method")

    def __init__(
        self, controller: AdmissionController, chat: str, method: str, generation: int | None, is_chat_failing: bool
    ) -> None:
        self._controller = controller
        self.chat = chat
        self.method = method
        self.generation = generation
        """The circuit breaker's generation, or None if the circuit was closed."""
        self.is_chat_failing = is_chat_failing
        self.has_result = False
        """The circuit breaker has been told the call's result."""
        self.has_response = False
        """That result is a definite response."""

    @property
    def is_trial(self) -> bool:
        return self.generation is not None

    def release(self) -> None:
        self._controller.release(self)


class _Waiter(NamedTuple):
    priority: int
    sequence_number: int
    target: Target
    method: str
    rates: Sequence[Rate]
    future: asyncio.Future[Permit | None]


class AdmissionController:
    def __init__(
        self,
        concurrency: int,
        account_rates: Sequence[Rate],
        limiter: RateLimiter,
        breaker: CircuitBreaker,
        chat_circuits: ChatCircuits,
        rates_per_method: Mapping[str, Sequence[Rate]] = frozendict(),
    ) -> None:
        """A method in `rates_per_method` takes tokens from those rates, and none from `account_rates`."""
        self._loop = asyncio.get_running_loop()
        self._free_slots = concurrency
        self._max_chat_slots = max(1, concurrency // 2)
        self._slots_by_chat: dict[str, int] = {}
        self._failing_chat_slots = 0
        self._rates = self._account_rates = account_rates
        self._method_rates = self._account_method_rates = rates_per_method
        self._limiter = limiter
        self._additional_limiter = RateLimiter()
        self._breaker = breaker
        self._chat_circuits = chat_circuits
        self._waiters: list[_Waiter] = []
        self._waiters_by_full_chat: dict[str, list[_Waiter]] = {}
        """Each waits for a permit of its own chat to be released."""
        self._deferred_waiters: list[_Waiter] = []
        """Of failing chats. They wait for the account's circuit, or for the slots that failing chats share."""
        self._sequence_numbers = count()
        self._timer: asyncio.Handle | None = None
        self._trial_timer: asyncio.Handle | None = None
        self._timeouts: TimeoutSet[asyncio.Future[Permit | None]] = TimeoutSet(self._expire_waiter)

    def set_rate_share(self, share: float) -> None:
        """Keep to this fraction of the account's rates. Other workers have the rest."""

        def scale_rates(rates: Sequence[Rate]) -> list[Rate]:
            return [Rate(rate.count * share, rate.seconds, max(1, int(rate.burst * share))) for rate in rates]

        self._rates = scale_rates(self._account_rates)
        self._method_rates = {method: scale_rates(rates) for method, rates in self._account_method_rates.items()}

    def is_available(self, chat: str, rates: Sequence[Rate], method: str | None) -> bool:
        """Return whether `try_acquire` would grant a permit for `method`, or for every method if it is None."""
        if self._waiters or not self._free_slots or not self._breaker.is_admitting:
            return False
        now, limiter = self._loop.time(), self._limiter
        if self._slots_by_chat.get(chat, 0) >= self._max_chat_slots or self._chat_circuits.get_circuit(chat, now):
            return False
        delay = max(limiter.get_delay(ACCOUNT, self._rates, now), self._get_chat_delay(chat, rates, method, now))
        if self._method_rates:
            delay = max(delay, self._get_method_rate_delay(method, now))
        return max(delay, limiter.get_method_delay(method, now)) <= NEGLIGIBLE_SECONDS

    def try_acquire(self, chat: str, rates: Sequence[Rate], method: str) -> Permit | None:
        return self._grant(chat, rates, method, False) if self.is_available(chat, rates, method) else None

    async def acquire(
        self, target: Target, rates: Sequence[Rate], method: str, priority: int, timeout: float
    ) -> Permit | None:
        """Wait for a permit. Returns None after `timeout` seconds."""
        if permit := self.try_acquire(target.id, rates, method):
            return permit
        future: asyncio.Future[Permit | None] = self._loop.create_future()
        self._timeouts.add(future, timeout)
        self._enqueue(_Waiter(priority, next(self._sequence_numbers), target, method, rates, future))
        try:
            return await future
        except asyncio.CancelledError:
            if future.done() and not future.cancelled() and (permit := future.result()):
                permit.release()
            raise
        finally:
            self._timeouts.discard(future)

    async def wait_for_account_rate(self) -> None:
        """Pace a request that posts nothing. Platforms limit messages, so these have equal rates of their own."""
        while True:
            await self.wait_for_account_cooldown()
            now = self._loop.time()
            delay = self._additional_limiter.get_delay(ACCOUNT, self._rates, now)
            if self._rates:
                self._additional_limiter.consume(ACCOUNT, self._rates, now)
            if delay > NEGLIGIBLE_SECONDS:
                await asyncio.sleep(delay)
            # A cooldown that began during the wait voids the reservation, or all holders would call at its end.
            if self._limiter.get_delay(ACCOUNT, (), self._loop.time()) <= NEGLIGIBLE_SECONDS:
                return

    async def wait_for_account_cooldown(self) -> None:
        while (delay := self._limiter.get_delay(ACCOUNT, (), self._loop.time())) > NEGLIGIBLE_SECONDS:
            await asyncio.sleep(delay)

    def release(self, permit: Permit) -> None:
        self._free_slots += 1
        if slot_count := self._slots_by_chat.pop(permit.chat) - 1:
            self._slots_by_chat[permit.chat] = slot_count
        if permit.is_chat_failing:
            self._failing_chat_slots -= 1
        elif not permit.has_result:
            self._breaker.abandon_trial(permit.generation)
        if permit.has_response:
            self._breaker.replace_call()
        if permit.chat in self._waiters_by_full_chat:
            self._requeue_chat_waiters(permit.chat, has_other_permits=slot_count > 0)
        self.admit_waiters()

    def raise_priority(self, chat: str) -> None:
        """Raise the `BROADCAST` waiters of `chat` to `FINAL`, since a normal message is queued behind them."""
        for waiter in [waiter for waiter in self._waiters if waiter.target.id == chat and waiter.priority == BROADCAST]:
            self._enqueue(waiter._replace(priority=FINAL))

    def admit_waiters(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None
        if self._trial_timer is not None:
            self._trial_timer.cancel()
            self._trial_timer = None
        is_closed = self._breaker.state == "closed"
        if is_closed:
            self._requeue_deferred_waiters()
        self._admit_queued_waiters(self._max_chat_slots if is_closed else 0)
        if self._deferred_waiters and not self._waiters and self._breaker.state == "half_open":
            if (delay := self._chat_circuits.next_trial_at - self._loop.time()) > NEGLIGIBLE_SECONDS:
                self._trial_timer = self._loop.call_later(delay, self.admit_waiters)
                return
            self._requeue_deferred_waiters()
            self._admit_queued_waiters(self._max_chat_slots if self._breaker.pause is None else 1)

    def _admit_queued_waiters(self, max_failing_chat_slots: int) -> None:
        while self._waiters and self._free_slots and self._breaker.is_admitting:
            now = self._loop.time()
            if (delay := self._limiter.get_delay(ACCOUNT, self._rates, now)) > NEGLIGIBLE_SECONDS:
                self._timer = self._loop.call_later(delay, self.admit_waiters)
                return
            if not (waiter := heappop(self._waiters)).future.done():
                self._admit_or_defer(waiter, max_failing_chat_slots, now)

    def _admit_or_defer(self, waiter: _Waiter, max_failing_chat_slots: int, now: float) -> None:
        chat, method = waiter.target.id, waiter.method
        delay = max(self._get_chat_delay(chat, waiter.rates, method, now), self._limiter.get_method_delay(method, now))
        if self._method_rates:
            delay = max(delay, self._get_method_rate_delay(waiter.method, now))
        max_slots, is_chat_failing = self._max_chat_slots, False
        if circuit := self._chat_circuits.get_circuit(chat, now):
            # Another thread of the chat is not delayed, but it is no test of the account either.
            is_chat_failing = circuit.covers(waiter.target) or self._breaker.state != "closed"
            if circuit.covers(waiter.target):
                delay = max(delay, circuit.retry_at - now)
            if circuit.covers_all_threads:
                max_slots = 1
        if delay > NEGLIGIBLE_SECONDS:
            self._loop.call_later(delay, self._enqueue, waiter)
        elif self._slots_by_chat.get(chat, 0) >= max_slots:
            heappush(self._waiters_by_full_chat.setdefault(chat, []), waiter)
        elif is_chat_failing and self._failing_chat_slots >= max_failing_chat_slots:
            self._deferred_waiters.append(waiter)
        else:
            waiter.future.set_result(self._grant(chat, waiter.rates, waiter.method, is_chat_failing))

    def _get_chat_delay(self, chat: str, rates: Sequence[Rate], method: str | None, now: float) -> float:
        delay, key = self._limiter.get_delay(chat, rates, now), get_cooldown_key(chat, method)
        return delay if key == chat else max(delay, self._limiter.get_delay(key, (), now))

    def _get_method_rate_delay(self, method: str | None, now: float) -> float:
        """Return the delay of `method`, or the longest of all methods if it is None."""
        if method is None:
            return max(self._get_method_rate_delay(name, now) for name in self._method_rates)
        rates = self._method_rates.get(method)
        return self._limiter.get_delay(METHOD_KEY_PREFIX + method, rates, now) if rates else 0.0

    def _grant(self, chat: str, rates: Sequence[Rate], method: str, is_chat_failing: bool) -> Permit:
        self._free_slots -= 1
        self._slots_by_chat[chat] = self._slots_by_chat.get(chat, 0) + 1
        if method in self._method_rates:
            self._limiter.consume(METHOD_KEY_PREFIX + method, self._method_rates[method], self._loop.time())
        elif self._rates and method != SELF_PACED_METHOD:
            self._limiter.consume(ACCOUNT, self._rates, self._loop.time())
        if rates:
            self._limiter.consume(chat, rates, self._loop.time())
        generation = None if self._breaker.state == "closed" else self._breaker.generation
        if is_chat_failing:
            self._failing_chat_slots += 1
        elif generation is not None:
            self._breaker.start_trial()
        return Permit(self, chat, method, generation, is_chat_failing)

    def _requeue_chat_waiters(self, chat: str, has_other_permits: bool) -> None:
        """Requeue one waiter for the released slot, or all of them if no later release would."""
        waiters = self._waiters_by_full_chat[chat]
        while waiters:
            heappush(self._waiters, waiter := heappop(waiters))
            if has_other_permits and not waiter.future.done():
                return
        del self._waiters_by_full_chat[chat]

    def _requeue_deferred_waiters(self) -> None:
        while self._deferred_waiters:
            heappush(self._waiters, self._deferred_waiters.pop())

    def _enqueue(self, waiter: _Waiter) -> None:
        heappush(self._waiters, waiter)
        # Deferred, so that waiters which become ready together are admitted by priority.
        if self._timer is None and self._free_slots:
            self._timer = self._loop.call_soon(self.admit_waiters)

    def _expire_waiter(self, future: asyncio.Future[Permit | None]) -> None:
        if not future.done():
            future.set_result(None)
        # During a long pause no waiter is admitted, so the expired ones would accumulate.
        if len(self._waiters) + len(self._deferred_waiters) > 2 * len(self._timeouts):
            self._deferred_waiters = [waiter for waiter in self._deferred_waiters if not waiter.future.done()]
            self._waiters = sorted(waiter for waiter in self._waiters if not waiter.future.done())
