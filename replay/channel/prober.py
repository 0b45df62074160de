"""Calls the adapter's read-only probe while the account's circuit is open, and allows a trial when it succeeds."""

import asyncio
from contextlib import suppress
from math import inf

from ...domain.channel import Paused, Resumed
from ...domain.errors import StoreError
from ...domain.failure import Failure
from ..retry import MAX_RETRY_SECONDS, RetryTimer
lazy from .runtime import ChannelRuntime

INITIAL_AUTH_FAILURE_COUNT = 3
"""Makes the first delay of an auth pause 8 times `backoff`, because a platform may ban rapid failed logins."""


class Prober:
    def __init__(self, channel: ChannelRuntime) -> None:
        self.is_probe_conclusive = True
        """False from when a probe ends an auth pause until a send succeeds, since the two may need different rights."""
        self._channel = channel
        self._breaker = channel.breaker
        self._timer = RetryTimer(channel.options, channel.runtime)
        self._task: asyncio.Task[None] | None = None

    def reset_backoff(self) -> None:
        self._timer.failure_count = INITIAL_AUTH_FAILURE_COUNT if self._breaker.is_auth_paused else 0

    def start(self) -> None:
        """Start probing, unless that is in progress."""
        if self._task is None or self._task.done():
            probe = self._probe_credentials if self._breaker.is_auth_paused else self._probe_until_reachable
            self._task = self._channel.tasks.spawn(f"{self._channel.name} prober", probe())

    def stop(self) -> None:
        if self._task is not None:
            self._task.cancel()
            self._task = None

    async def _probe_until_reachable(self) -> None:
        breaker, channel = self._breaker, self._channel
        if breaker.needs_backoff and (last_failure := breaker.last_failure):
            # Only a real call that may leave another unknown outcome needs a long backoff.
            await self._timer.sleep(last_failure.retry_after, inf if last_failure.is_ambiguous else MAX_RETRY_SECONDS)
        timer = RetryTimer(channel.options, channel.runtime)
        while (failure := await self._call_probe()) and failure.suggests_outage:
            if breaker.pause is None:
                pause = Paused(channel.runtime.now(), "outage", breaker.last_failure or failure)
                breaker.set_pause(pause)  # Replaces this task.
                channel.tasks.spawn(f"{channel.name} pause", channel.record_circuit_event(pause))
                return
            await timer.sleep(failure.retry_after)
        breaker.allow_trial()

    async def _probe_credentials(self) -> None:
        breaker, channel = self._breaker, self._channel
        if breaker.needs_backoff:
            await self._timer.sleep(channel.adapter.min_auth_retry_seconds, max_seconds=inf)
        failure = await self._call_probe()
        if failure is not None and (failure.is_retryable or failure.suggests_outage):
            breaker.keep_auth_pause()
            return
        if failure is None and self.is_probe_conclusive and channel.adapter.is_probe_authenticated:
            self.is_probe_conclusive = False
            with suppress(StoreError):
                await channel.resume(Resumed(channel.runtime.now(), "a successful probe"))
        # If the pause remains, a real call decides. Its rejection posts nothing and costs no attempt.
        breaker.allow_trial()

    async def _call_probe(self) -> Failure | None:
        channel = self._channel

        async def call_adapter() -> Failure | None:
            return await channel.call_with_timeout(channel.adapter.probe())

        await channel.admission.wait_for_account_cooldown()
        # Shielded, because cancelling a request closes its connection.
        return await asyncio.shield(channel.tasks.spawn(f"{channel.name} probe", call_adapter()))
