"""The receiver of a simulated channel. It polls, also where the real channel has a webhook or a socket."""

from collections.abc import Sequence
from functools import partial

from msgspec.structs import replace

from ...adapters.qa import Update
from ...adapters.qa.platform import ACCOUNT, POLL_PAGE_SIZE
from ...adapters.qa.receiver import LONG_POLL_SECONDS, QAReceiver
from ...adapters.receiver import Inbox, Receiver
from ...domain.inbound.incoming import Incoming
from ...domain.target import Target
from ...domain.value import Json
from .platform import SimulatedPlatform


class SimulatedReceiver(QAReceiver):
    _platform: SimulatedPlatform

    def __init__(self, channel: str, real: Receiver, platform: SimulatedPlatform) -> None:
        super().__init__(platform, ACCOUNT, "off", None, lambda address: platform.parse_address(address)[1])
        self.typing_duration_seconds = real.typing_duration_seconds
        self._channel, self._real = channel, real

    def translate(self, raw: Json) -> Sequence[Incoming]:
        return self._real.translate(raw)

    async def listen(self, inbox: Inbox) -> None:
        platform, channel = self._platform, self._channel
        while True:
            start = int(inbox.cursor() or 0)
            poll = partial(platform.list_updates, channel, start, POLL_PAGE_SIZE)
            updates = await platform.serve("poll", channel, poll)
            events = [
                replace(self._build_incoming(update), cursor=str(position))
                for position, update in enumerate(updates, start + 1)
            ]
            await inbox.deliver(events)
            platform.recorded_counts[channel] = start + len(updates)
            if not updates:
                await platform.wait_for_channel_updates(channel, start, LONG_POLL_SECONDS)

    def _get_chat(self, target: Target) -> str:
        return self._platform.format_address(self._channel, target)

    def _get_target(self, update: Update) -> Target:
        return self._parse_target(update.chat)

    def _build_incoming(self, update: Update) -> Incoming:
        if (delivered := self._platform.delivered_events.get(update.id)) is not None:
            return delivered
        incoming = super()._build_incoming(update)
        return replace(incoming, thread=None if incoming.target.thread else update.thread, raw=None)
