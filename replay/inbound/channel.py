"""The inbound components of one channel that can receive."""

from ...adapters import Receiver
from ...domain.event import Event
from ...domain.inbound.events import Released
from ...domain.inbound.state import Inbound, get_receive_queue
from ...store.async_event_store import AsyncEventStore
from ..channel.runtime import ChannelRuntime
from ..cluster.lease_manager import LeasedService
from ..queue.consumer import QueueConsumer
from ..redacted_logging import log
from ..retry import RetryTimer
from ..shutdown import Phase, Shutdown
from ..tasks import TaskSupervisor
from .command_registration import register_commands
from .fast_path import InboundFastPath
from .handler_runner import HandlerRunner
from .ingress import ChannelIngress
from .listener import Listener
lazy from .service import InboundConfig


class InboundConsumer(QueueConsumer):
    shutdown_order = 1
    shutdown_phase = Phase.HANDLERS

    async def _decide_on_dead_owner(self, state: Inbound) -> list[Event]:
        return [Released(self._store.runtime.now())] if state.job.state == "reserved" else []


class InboundChannel:
    def __init__(
        self,
        channel: ChannelRuntime,
        receiver: Receiver,
        store: AsyncEventStore,
        handler_runner: HandlerRunner,
        config: InboundConfig,
        shutdown: Shutdown,
    ) -> None:
        name, capabilities = channel.name, channel.adapter.capabilities
        is_bridged = name in config.bridged
        self.name = name
        self.handler_runner = handler_runner
        self.ingress = ChannelIngress(
            channel, receiver, store, config.route, config.get_bypass_commands(name), shutdown, config.has_handler
        )
        self.queue = get_receive_queue(name) if config.has_handlers or is_bridged else None
        """None unless this worker dispatches the channel's events."""
        self.services: list[LeasedService] = []
        if self.queue is not None:
            grace = channel.options.grace
            consumer = InboundConsumer(self.queue, store, handler_runner.run, grace, shutdown)
            self.services.append(consumer)
            if not is_bridged:
                self.ingress.ingestor.fast_path = InboundFastPath(handler_runner, consumer, store)
            if receiver.listens and not is_bridged:
                self.services.append(Listener(self.ingress, store))
        # A worker without handlers still receives delivery reports.
        needs_events = config.has_handlers or capabilities.delivery_reports
        self.serves_webhook = receiver.serves_webhook and needs_events and not is_bridged
        self.is_stopping = False
        self._commands = config.commands if capabilities.commands and not is_bridged else ()
        self._tasks = TaskSupervisor()

    def start_registration(self, *, has_endpoints: bool) -> None:
        """Register the webhook's URL and the commands with the platform, in the background."""
        if self.is_stopping:
            return
        if has_endpoints and self.serves_webhook:
            self._tasks.spawn(f"{self.name} webhook registration", self._register_webhook())
        if self._commands:
            self._tasks.spawn(f"{self.name} command registration", register_commands(self.ingress, self._commands))

    async def stop_receiving(self) -> None:
        self.is_stopping = True
        self._tasks.cancel()
        await self.ingress.stop()

    async def _register_webhook(self) -> None:
        channel = self.ingress.channel
        timer = RetryTimer(channel.options, channel.runtime)
        while (failure := await channel.call_with_timeout(self.ingress.receiver.register())) is not None:
            log.error("%s: cannot register its webhook yet: %s", channel.name, failure)
            await timer.sleep(failure.retry_after)
