"""The entry point of one channel's events, shared by its listener, its webhook and `messages.receive`."""

from collections.abc import Callable, Collection, Sequence

from ...adapters import Incoming, PlatformError, Receiver, WebhookRequest, WebhookResponse
from ...domain.errors import InvalidMessage, StoreError
from ...domain.inbound.state import Inbound
from ...domain.limits import MAX_WEBHOOK_BYTES
from ...domain.value import Json
from ...store.async_event_store import AsyncEventStore
from ...store.subscriptions import Subscription
from ..channel.runtime import ChannelRuntime
from ..redacted_logging import format_error, format_redacted_traceback, log
from ..shutdown import Phase, Shutdown
from ..tasks import TaskSupervisor
from .click_confirmation import ClickConfirmer
from .deferred_responses import DeferredResponseWatcher
from .ingestion import EventIngestor, Route

UNAUTHORIZED = WebhookResponse(401, b"the request could not be verified")
MALFORMED = WebhookResponse(400, b"the request is malformed")
OVERSIZED = WebhookResponse(413, b"the request is too large")
SERVICE_UNAVAILABLE = WebhookResponse(503, b"the event was not recorded or not acknowledged; retry the delivery")


class ChannelIngress:
    def __init__(
        self,
        channel: ChannelRuntime,
        receiver: Receiver,
        store: AsyncEventStore,
        route: Route | None,
        bypass_commands: Collection[str] | None,
        shutdown: Shutdown,
        has_handler: Callable[[Inbound], bool],
    ) -> None:
        self.channel = channel
        self.receiver = receiver
        self.ingestor = EventIngestor(channel, store, route, bypass_commands)
        self._store = store
        self._shutdown = shutdown
        self._account: str | None = None
        self._tasks = TaskSupervisor()
        self._deferred_responses = DeferredResponseWatcher(channel, receiver, store)
        self.clicks = ClickConfirmer(channel, receiver, store, self._tasks, has_handler)

    async def get_account(self) -> str:
        if self._account is None:
            self._account = await self.receiver.account()
        return self._account

    async def translate(self, raw: Json | Incoming) -> Sequence[Incoming]:
        await self.get_account()
        if isinstance(raw, Incoming):
            return [raw]
        try:
            return self.receiver.translate(raw)
        except (ValueError, TypeError, LookupError) as error:
            raise InvalidMessage(f"invalid event for channel {self.channel.name!r}: {format_error(error)}") from None

    async def ingest(self, events: Sequence[Incoming], account: str | None = None) -> tuple[list[Inbound], bool]:
        """Record `events`. Return their states, and whether any is new. A redelivery has the original's state.

        `account` is the one that received them, by default the channel's.
        """
        await self._deferred_responses.resume()
        recorded = await self.ingestor.record_all(await self.get_account() if account is None else account, events)
        for incoming, (state, is_new) in zip(events, recorded, strict=True):
            if is_new and state is not None:
                self._deferred_responses.watch(state)
                if incoming.kind == "action":
                    self.clicks.schedule_acknowledgement(incoming, state)
        return [state for state, _ in recorded if state is not None], any(is_new for _, is_new in recorded)

    async def wait_for_ack(self, state: Inbound) -> bool:
        """Return True once the event is acked or erased, and False after a new nack or the channel's `timeout`."""
        if state.acked:
            return True
        subscription = Subscription(state, lambda latest: latest.acked or latest.nacks > state.nacks)
        state = await self._store.wait(subscription, self.channel.options.timeout)
        return state.acked or subscription.erased is not None

    async def handle_webhook(self, request: WebhookRequest) -> WebhookResponse:
        if len(request.body) > MAX_WEBHOOK_BYTES:
            return OVERSIZED
        try:
            if not await self.receiver.verify(request):
                return UNAUTHORIZED
            await self.get_account()
            parsed = await self.receiver.parse(request)
        except ValueError, RecursionError:
            return MALFORMED
        except Exception as error:
            detail = format_error(error) if isinstance(error, PlatformError) else format_redacted_traceback(error)
            log.error("%s: cannot verify or parse a webhook request: %s", self.channel.name, detail)
            return SERVICE_UNAVAILABLE
        if isinstance(parsed, WebhookResponse):
            return parsed
        if all((self.channel.options.ack or incoming.ack) == "immediate" for incoming in parsed):
            self._tasks.spawn(f"{self.channel.name} webhook", self._record_and_ack(parsed))
            return self.receiver.get_ack_response(parsed)
        return self.receiver.get_ack_response(parsed) if await self._record_and_ack(parsed) else SERVICE_UNAVAILABLE

    async def stop(self) -> None:
        """Wait up to `grace` seconds for the events that were acked before they were recorded."""
        self._deferred_responses.stop()
        async with self._shutdown.limit(Phase.HANDLERS):
            await self._tasks.wait(self.channel.options.grace or 0.1)
        self._tasks.cancel()

    async def _record_and_ack(self, events: Sequence[Incoming]) -> bool:
        try:
            states, _ = await self.ingest(events)
        except StoreError as error:
            log.error("%s: cannot record a webhook: %s", self.channel.name, error)
            return False
        if all(state.acked for state in states):
            return True
        # An ASGI server stops the engine only after its requests have ended.
        async with self._shutdown.limit(Phase.HANDLERS):
            for state in states:
                if not await self.wait_for_ack(state):
                    return False
            return True
        return False
