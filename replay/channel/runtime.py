"""A running channel: its adapter, behind admission control and a circuit breaker.

The circuit breaker and the rate limiter act in memory at once. Their pauses and cooldowns are then recorded on the
channel's own stream, which every worker follows, and through which an operator resumes the channel.
"""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import cache
from typing import Any

from msgspec.structs import replace

from ...adapters import Adapter, Attachment, Call, PlatformError, refused
from ...domain.actions import PREVIEW, CallPlatform
from ...domain.capabilities import Rate
from ...domain.channel import (
    ChannelState,
    ClaimRequested,
    CooldownStarted,
    Paused,
    PausedByOperator,
    Resumed,
    SequenceNumberIssued,
    get_channel_stream,
)
from ...domain.errors import StoreError
from ...domain.event import Aggregate, Event
from ...domain.failure import Failure
from ...domain.receipt import REACTION_ACTIONS
from ...domain.target import Target
from ...store.append import VersionConflict
from ...store.async_event_store import AsyncEventStore
from ...store.changeset import Changeset, Lease, commit_with_retry
from ...store.subscriptions import Subscription
from ...store.timeouts import SharedTimeout, TimeoutSet
from ..log_deduplication import STATE_CHANGE
from ..redacted_logging import format_error, format_redacted_traceback, log, register_secrets, sanitize_error_text
from ..retry import retry_write
from ..tasks import TaskSupervisor, is_own_cancellation
from .admission import AdmissionController, Permit
from .chat_circuits import ChatCircuits
from .circuit_breaker import CircuitBreaker
from .cooldowns import Cooldowns, get_method_name
from .media import create_media_url
from .prober import Prober
from .rate_limiter import ACCOUNT, RateLimiter
from .state_loader import ChannelStateLoader, coerce_channel_state

TYPING_PERMIT_TIMEOUT_SECONDS = 1.0
IDLE_POLL_SECONDS = 0.02


async def load_channel_state(store: AsyncEventStore, channel: str) -> ChannelState:
    return await _load_stream(store, get_channel_stream(channel))


async def append_channel_event(
    store: AsyncEventStore, state: ChannelState, event: Event, lease: Lease | None = None
) -> ChannelState:
    """Append `event` to a channel's stream. `state` may be outdated."""

    async def commit(changeset: Changeset[ChannelState]) -> ChannelState:
        with suppress(VersionConflict):
            await store.append(changeset)
            return changeset.after
        return await _load_stream(store, state.id)

    return await commit_with_retry(state, lambda latest: Changeset(latest, latest.record(event), lease), commit)


async def _load_stream(store: AsyncEventStore, stream: str) -> ChannelState:
    return coerce_channel_state(stream, (await store.load([stream])).get(stream))


class ChannelRuntime:
    """Also provides the media URLs, sequence numbers and claims that an adapter requests through its `Call`."""

    def __init__(self, name: str, adapter: Adapter, store: AsyncEventStore, state_loader: ChannelStateLoader) -> None:
        self.name = name
        self.adapter = adapter
        self.options = adapter.options
        self.runtime = store.runtime
        self.run_in_thread = store.run_in_thread
        self._get_config_hash = cache(adapter.compute_fingerprint)
        self.rate_limiter = RateLimiter(self._get_config_hash)
        self.breaker = CircuitBreaker(self._get_config_hash, self._on_circuit_change)
        account_rates, method_rates = (adapter.rates, adapter.rates_per_method) if self.options.rate_limit else ((), {})
        self._chat_circuits = ChatCircuits(self.options, self.runtime.jitter)
        self.admission = AdmissionController(
            self.options.concurrency, account_rates, self.rate_limiter, self.breaker, self._chat_circuits, method_rates
        )
        self.tasks = TaskSupervisor()
        """Cancelled when the channel stops."""
        self._loop = asyncio.get_running_loop()
        self._store = store
        self._state_loader = state_loader
        self._state = ChannelState(get_channel_stream(name))
        self._recorded_pause: Paused | None = None
        self._result_subscriptions: dict[Subscription[Any], None] = {}
        self._logged_pause: Paused | None = None
        self._own_pause: Paused | None = None
        """The last pause that this worker recorded. It may have ended by the time that the stream reports it."""
        self._pause_retry_task: asyncio.Task[None] | None = None
        self._cooldowns = Cooldowns(self.rate_limiter, self.options.backoff)
        self._prober = Prober(self)
        self._record_lock = asyncio.Lock()
        self._adapter_event_lock = asyncio.Lock()
        self._timeouts: TimeoutSet[SharedTimeout] = TimeoutSet(SharedTimeout.expire)
        register_secrets(adapter.secrets)

    @property
    def stored_state(self) -> ChannelState:
        """The latest state of the channel's stream that this worker has seen. `ChannelStateWatcher` updates it."""
        return self._state

    async def load_state(self) -> ChannelState:
        return await self._state_loader.load(self.name)

    @property
    def has_calls_in_flight(self) -> bool:
        """Includes the calls that need no lease: previews and direct sends."""
        return bool(self._timeouts)

    async def wait_for_calls(self) -> None:
        self._prober.stop()
        while self.has_calls_in_flight:
            await asyncio.sleep(IDLE_POLL_SECONDS)

    async def close_adapter(self) -> None:
        try:
            await self.adapter.close()
        except Exception as error:
            log.error("%s: the adapter's close() raised\n%s", self.name, format_redacted_traceback(error))

    async def on_lease_acquired(self) -> None:
        """Lift a pause that was recorded for other credentials. Only the owner's configuration counts for that."""
        self.apply_stored_state(await self.load_state())
        if self._state.pause is not None and self.breaker.pause is None:
            await self._try_record(Resumed(self.runtime.now(), "new configuration"))

    # Calls

    def has_permit_available(self, target: Target) -> bool:
        return self.admission.is_available(target.id, self._get_chat_rates(target, None), None)

    def try_acquire_permit(self, target: Target, action: CallPlatform) -> Permit | None:
        method = get_method_name(action, self.adapter.capabilities)
        return self.admission.try_acquire(target.id, self._get_chat_rates(target, method), method)

    def acquire_permit(self, target: Target, action: CallPlatform, priority: int) -> Awaitable[Permit | None]:
        method = get_method_name(action, self.adapter.capabilities)
        return self.admission.acquire(
            target, self._get_chat_rates(target, method), method, priority, action.permit_timeout
        )

    def acquire_typing_permit(self, target: Target) -> Awaitable[Permit | None]:
        """Pauses and cooldowns apply to a typing indicator, but it does not count against the chat's rate limit."""
        return self.admission.acquire(target, (), "typing", PREVIEW, TYPING_PERMIT_TIMEOUT_SECONDS)

    async def wait_for_account_rate(self) -> None:
        """Pace one more read-only request of a call that holds a permit. The chat's rates do not apply to it."""
        await self.admission.wait_for_account_rate()

    async def call_with_timeout[T](self, work: Awaitable[T], call: Call | None = None) -> T | Failure:
        """Await an adapter's method within the channel's timeout, and return whatever it raises as a `Failure`."""
        try:
            with SharedTimeout(self._timeouts, self.options.timeout):
                return await work
        except PlatformError as error:
            return replace(error.failure, detail=sanitize_error_text(error.failure.detail))
        except TimeoutError:
            is_unwritten = call is not None and call.written is False
            return Failure("transient", f"no response in {self.options.timeout:g} s", is_unwritten, outage=True)
        except (Exception, asyncio.CancelledError) as error:
            if is_own_cancellation(error):
                raise
            log.error("%s: the adapter raised\n%s", self.name, format_redacted_traceback(error))
            return Failure("unknown", format_error(error))

    async def record_call_result(self, permit: Permit, target: Target, result: object, *, may_post: bool) -> None:
        """Let one call's result govern the circuits and the rate limiter.

        Only a call that may post shows that an outage is over. Any other counts only if it reports an outage, a
        rate limit or rejected credentials.
        """
        failure = result if isinstance(result, Failure) else None
        cooldown_seconds, event = None, None
        if failure is not None and (failure.kind == "rate_limit" or failure.retry_after):
            cooldown_seconds = self._cooldowns.start_cooldown(target.id, permit.method, failure, self._loop.time())
        if may_post:
            event = self._update_circuits(permit, target, failure)
        elif failure is not None and (failure.outage or failure.kind == "auth"):
            event = self._update_circuits(permit, target, replace(failure, not_posted=True))
        if cooldown_seconds is not None:
            await self._try_record(CooldownStarted(self.runtime.now(), cooldown_seconds))
        if event is not None:
            await self.record_circuit_event(event)

    def _update_circuits(self, permit: Permit, target: Target, failure: Failure | None) -> Paused | Resumed | None:
        breaker, circuits, now = self.breaker, self._chat_circuits, self._loop.time()
        permit.has_result = True
        if failure is None:
            self._prober.is_probe_conclusive = True
            self._cooldowns.record_success()
        elif failure.kind == "auth":
            is_confined = circuits.record_auth_failure(target, now, self.adapter.min_auth_retry_seconds)
            return None if is_confined else breaker.record_auth_failure(failure, self.runtime.now())
        permit.has_response = failure is None or not failure.suggests_outage
        if failure is None or permit.has_response:
            resumed = breaker.record_response(permit.generation, self.runtime.now())
            circuits.record_response(target, now)
            return resumed
        is_repeated = circuits.get_circuit(target.id, now) is not None
        circuits.record_failure(target, failure, now, is_retry=permit.is_chat_failing)
        event = breaker.record_failure(
            failure, target.id, permit.generation, self.runtime.now(), is_repeated=is_repeated
        )
        if breaker.pause is None:
            # A repeated failure leaves the circuit as it is, but an outage may have begun since the first.
            self._prober.start()
        return event

    # Callers that wait for a result

    @property
    def recorded_blocking_failure(self) -> Failure | None:
        """The breaker's `blocking_failure` once its pause is stored, so that a caller who is told of it can see it."""
        is_stored = self._recorded_pause is self.breaker.pause or self.breaker.operator_pause is not None
        return self.breaker.blocking_failure if is_stored else None

    async def wait_for_result[A: Aggregate](
        self, state: A, until: Callable[[A], bool], timeout: float
    ) -> Subscription[A]:
        """Wait until `until` holds for the message, the timeout passes, or the channel is blocked."""
        subscription = Subscription(state, until)
        self._result_subscriptions[subscription] = None
        try:
            await self._store.wait(subscription, timeout)
        finally:
            del self._result_subscriptions[subscription]
        return subscription

    def end_result_subscriptions(self) -> None:
        for subscription in self._result_subscriptions:
            subscription.end()

    # The channel's stream

    async def record(self, event: Event, lease: Lease | None = None) -> None:
        await append_channel_event(self._store, self._state, event, lease)

    async def record_circuit_event(self, event: Paused | Resumed) -> None:
        """Record a change that the circuit breaker has already made."""
        if isinstance(event, Paused):
            self._own_pause = event
        await self._try_record(event)
        if event is self.breaker.pause:
            self._announce_pause()

    async def resume(self, event: Resumed) -> None:
        """End the pause once `event` is stored. Raises `StoreError`."""
        async with self._record_lock:
            state = await append_channel_event(self._store, self._state, event)
        self.apply_stored_state(state)

    def media_url(self, attachment: Attachment, expires_at: float) -> str:
        return create_media_url(self.name, self.adapter, attachment, expires_at)

    async def next_number(self, at_least: int) -> int:
        event = SequenceNumberIssued(self.runtime.now(), at_least)
        return (await self._record_for_adapter(event, "take a sequence number")).number

    async def try_claim(self, resource: str, owner: str) -> bool:
        # The owner's request arrives within `timeout` + `settle`. The next owner's call, which may have read the
        # resource before its claim, starts at most one more `timeout` before that claim.
        now = self.runtime.now()
        request = ClaimRequested(now, resource, owner, now + 2 * self.options.timeout + self.options.settle)
        return request in (await self._record_for_adapter(request, f"claim {resource}")).claims

    async def release_claim(self, resource: str, owner: str) -> None:
        await self._try_record(ClaimRequested(self.runtime.now(), resource, owner, 0.0))

    async def _record_for_adapter(self, event: Event, purpose: str) -> ChannelState:
        try:
            async with self._adapter_event_lock:
                state = await append_channel_event(self._store, self._state, event)
        except StoreError as error:
            raise refused("transient", f"cannot {purpose}: {error}") from None
        self.apply_stored_state(state)
        return state

    def _get_chat_rates(self, target: Target, method: str | None) -> Sequence[Rate]:
        is_message = method not in REACTION_ACTIONS or self.adapter.capabilities.reactions_are_messages
        return self.adapter.get_chat_rates(target) if self.options.rate_limit and is_message else ()

    def _on_circuit_change(self) -> None:
        state, pause = self.breaker.state, self.breaker.pause
        if pause is not self._logged_pause:
            self._logged_pause = pause
            _log_pause(self.name, pause)
            self._prober.reset_backoff()
            self._chat_circuits.set_paused(pause is not None, self._loop.time())
            if self._pause_retry_task is not None:
                self._pause_retry_task.cancel()
        self._prober.stop()
        if state in ("half_open", "closed"):
            self._loop.call_soon(self.admission.admit_waiters)
        else:
            self._prober.start()
        if self.recorded_blocking_failure:
            self._announce_pause()

    async def _try_record(self, event: Event) -> None:
        try:
            async with self._record_lock:  # Keeps a pause and its end in order.
                await self.record(event)
        except StoreError:
            # The state in memory is already updated, so most events can be dropped. An `auth` pause is retried until it
            # is stored, because `sendledger resume` reads it from the database.
            if event is self.breaker.pause and self.breaker.is_auth_paused:
                self._pause_retry_task = self.tasks.spawn(
                    f"{self.name} pause", retry_write(self._state.id, self.record, event)
                )

    def _announce_pause(self) -> None:
        self._recorded_pause = self.breaker.pause
        if self.breaker.blocking_failure:
            self.end_result_subscriptions()

    def apply_stored_state(self, state: ChannelState, *, needs_backoff: bool = True) -> None:
        """Apply what other processes and operators have recorded."""
        previous = self._state
        if state.version <= previous.version:
            return
        self._state = state
        if state.cooldown != previous.cooldown:
            seconds = state.get_remaining_cooldown(self.runtime.now())
            self.rate_limiter.start_cooldown(ACCOUNT, seconds, self._loop.time())
        if state.operator_pause != previous.operator_pause:
            self._set_operator_pause(state.operator_pause)
        pause = state.pause
        if pause is not None and pause.reason == "auth" and pause.config_hash != self._get_config_hash():
            pause = None
        is_own_pause = pause is not None and pause == self._own_pause
        if state.pause != previous.pause and pause != self.breaker.pause and not is_own_pause:
            self.breaker.set_pause(pause, needs_backoff=needs_backoff)
            self._announce_pause()

    def _set_operator_pause(self, pause: PausedByOperator | None) -> None:
        self.breaker.operator_pause = pause
        if pause is None:
            log.info("%s: resumed by an operator", self.name)
            self._loop.call_soon(self.admission.admit_waiters)
        else:
            log.warning("%s: paused by %s, until an operator resumes it", self.name, pause.by, extra=STATE_CHANGE)
            self.end_result_subscriptions()


def _log_pause(channel: str, pause: Paused | None) -> None:
    if pause is None:
        log.info("%s: resumed", channel)
    elif pause.reason == "outage":
        log.warning("%s: paused until the platform responds again (%s)", channel, pause.failure, extra=STATE_CHANGE)
    else:
        advice = "it resumes when the platform accepts them again, or when its configuration changes"
        log.error(
            "%s: paused, its credentials were rejected (%s); %s", channel, pause.failure, advice, extra=STATE_CHANGE
        )
