"""Keeps each channel's EventSub subscription, within Twitch's join rate limit."""

import asyncio
import time
from collections import deque
from collections.abc import Sequence
from contextlib import suppress

from ...domain.value import Json
from ..call import PlatformError
from ..receiver import Inbox
from .api import Helix, User

CHAT_MESSAGE = "channel.chat.message"
JOINS_PER_WINDOW = 20
JOIN_WINDOW_SECONDS = 10.5  # Twitch's window is 10 seconds.
MIN_RETRY_SECONDS = 2.0
MAX_RETRY_SECONDS = 300.0


class Subscriptions:
    """A channel that is rejected or revoked is reported in health and retried, and the other channels continue."""

    def __init__(self, helix: Helix, channels: Sequence[str]) -> None:
        self._helix, self._channels = helix, channels
        self._join_times: deque[float] = deque(maxlen=JOINS_PER_WINDOW)
        """Kept across connections, because the limit applies to the account."""

    def reset(self, inbox: Inbox, session_id: str) -> None:
        """Start over for a new session, which has no subscriptions."""
        self._inbox, self.session_id = inbox, session_id
        self._due_times = dict.fromkeys(self._channels, 0.0)
        """The time of the next attempt, for each channel without a subscription."""
        self._retry_delays: dict[str, float] = {}
        self._wakeup = asyncio.Event()

    def mark_revoked(self, channel: str | None, status: str | None) -> None:
        if channel is not None and channel in self._channels:
            self._schedule_retry(channel, f"Twitch revoked the subscription ({status})")
            self._wakeup.set()

    async def maintain(self) -> None:
        """Subscribe until cancelled. Raise `PlatformError` if the credentials are rejected, or every channel is."""
        while True:
            self._wakeup.clear()
            channel = min(self._due_times, key=self._due_times.__getitem__, default=None)
            delay = None if channel is None else max(self._due_times[channel], self._get_join_time()) - time.monotonic()
            if channel is not None and delay is not None and delay <= 0:
                await self._subscribe(channel)
                continue
            with suppress(TimeoutError):
                await asyncio.wait_for(self._wakeup.wait(), delay)

    def _get_join_time(self) -> float:
        """Return the earliest time at which the rate limit allows another attempt."""
        return self._join_times[0] + JOIN_WINDOW_SECONDS if len(self._join_times) == JOINS_PER_WINDOW else 0.0

    async def _subscribe(self, channel: str) -> None:
        def build_body(user: User) -> Json:
            condition = {"broadcaster_user_id": channel, "user_id": user.user_id}
            transport = {"method": "websocket", "session_id": self.session_id}
            return {"type": CHAT_MESSAGE, "version": "1", "condition": condition, "transport": transport}

        del self._due_times[channel]
        try:
            await self._helix.post("eventsub/subscriptions", build_body)
        except PlatformError as error:
            failure = error.failure
            if failure.kind != "conflict":  # The subscription exists, because an earlier response was lost.
                cause = f"{failure.kind} (HTTP {failure.http_status})" if failure.http_status else failure.kind
                self._schedule_retry(channel, cause, failure.retry_after or 0.0)
                # Twitch closes a session that has no subscription, so the listener restarts.
                if failure.kind == "auth" or self._has_every_channel_failed():
                    raise
                return
        finally:
            self._join_times.append(time.monotonic())
        self._retry_delays.pop(channel, None)
        self._inbox.report_problem(channel, None)
        await self._inbox.deliver([])

    def _has_every_channel_failed(self) -> bool:
        return all(self._due_times.get(channel) for channel in self._channels)

    def _schedule_retry(self, channel: str, cause: str, retry_after: float = 0.0) -> None:
        delay = self._retry_delays.get(channel, MIN_RETRY_SECONDS)
        self._retry_delays[channel] = min(2 * delay, MAX_RETRY_SECONDS)
        self._due_times[channel] = time.monotonic() + max(delay, retry_after)
        self._inbox.report_problem(channel, f"not receiving from channels[{self._channels.index(channel)}]: {cause}")
