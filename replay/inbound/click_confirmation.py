"""Confirms each button click to the platform once: by an acknowledgement, or by its handler's toast."""

from collections.abc import Callable

from ...adapters import Incoming, Receiver
from ...domain.failure import Failure
from ...domain.inbound.state import Inbound
from ...store.async_event_store import AsyncEventStore
from ...store.subscriptions import Subscription
from ..channel.runtime import ChannelRuntime
from ..redacted_logging import get_message_logger
from ..tasks import TaskSupervisor

TOAST_WINDOW_SECONDS = 2.0
"""How long an acknowledgement waits for a toast. Discord, the strictest platform, allows 3 s."""


class ClickConfirmer:
    def __init__(
        self,
        channel: ChannelRuntime,
        receiver: Receiver,
        store: AsyncEventStore,
        tasks: TaskSupervisor,
        has_handler: Callable[[Inbound], bool],
    ) -> None:
        self._channel = channel
        self._receiver = receiver
        self._store = store
        self._tasks = tasks
        self._has_handler = has_handler
        self._unconfirmed_clicks: dict[str, Incoming] = {}
        """By event id."""

    def schedule_acknowledgement(self, click: Incoming, state: Inbound) -> None:
        self._unconfirmed_clicks[state.id] = click
        self._tasks.spawn(f"{self._channel.name} button ack", self._acknowledge(state))

    async def try_show_toast(self, id: str, text: str) -> bool:
        """Return False if the click `id` is already confirmed, another process received it, or the call failed."""
        if not self._channel.adapter.capabilities.toasts or (click := self._unconfirmed_clicks.pop(id, None)) is None:
            return False
        failure = await self._channel.call_with_timeout(self._receiver.show_toast(click, text))
        if isinstance(failure, Failure):
            get_message_logger(id).warning("%s: its toast failed: %s", id, failure)
        return failure is None

    async def _acknowledge(self, state: Inbound) -> None:
        try:
            if self._channel.adapter.capabilities.toasts and not _has_ended(state) and self._has_handler(state):
                await self._store.wait(Subscription(state, _has_ended), TOAST_WINDOW_SECONDS)
        finally:
            click = self._unconfirmed_clicks.pop(state.id, None)
        if click is not None:
            await self._channel.call_with_timeout(self._receiver.acknowledge(click))


def _has_ended(state: Inbound) -> bool:
    return state.status not in ("received", "handling") or state.counted_failures > 0
