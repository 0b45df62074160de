"""The components that one worker runs for one channel. `ChannelPool` starts and stops them."""

from ..store.async_event_store import AsyncEventStore
from .channel.runtime import ChannelRuntime
from .cluster.lease_manager import LeasedService
from .delivery_store import DurableDeliveryStore
from .executor import OutboundExecutor
from .hooks import HookRunner, Hooks
from .inbound.service import InboundService
from .outbound.consumer import OutboundConsumer
from .outbound.fast_path import FastPath
from .shutdown import Shutdown
from .worker_journal import WorkerJournal


class ChannelWorker:
    """Creating one does no I/O and starts no task."""

    def __init__(
        self,
        channel: ChannelRuntime,
        store: AsyncEventStore,
        hooks: Hooks,
        inbound_service: InboundService,
        engine_shutdown: Shutdown,
        worker_id: str,
        journal: WorkerJournal,
    ) -> None:
        self.name = channel.name
        self.shutdown = engine_shutdown.create_child(channel.options)
        self.channel = channel
        self.hook_runner = HookRunner(hooks, self.channel)
        self.executor = OutboundExecutor(
            self.channel, DurableDeliveryStore(store), self.hook_runner, worker_id, journal
        )
        self.consumer = OutboundConsumer(self.channel, self.executor, store, self.shutdown)
        self.fast_path = FastPath(self.channel, self.executor, self.consumer, store)
        self.inbound = inbound_service.create_channel(self.channel, self.hook_runner, self.shutdown)

    @property
    def services(self) -> list[LeasedService]:
        return [self.consumer, *(() if self.inbound is None else self.inbound.services)]

    @property
    def is_busy(self) -> bool:
        """Whether a call, a handler or a hook is in flight, which a stop would wait for."""
        return self.channel.has_calls_in_flight or any(service.get_busy_lease_names() for service in self.services)

    @property
    def serves_media(self) -> bool:
        return bool(self.channel.options.public_url)

    @property
    def serves_webhook(self) -> bool:
        return self.inbound is not None and self.inbound.serves_webhook
