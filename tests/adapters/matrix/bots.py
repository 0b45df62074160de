"""Engines on the Matrix channel `mx`."""

from sendledger import Messages
from sendledger.adapters.matrix import Matrix
from sendledger.messages.injection import MessagesWithRuntime
from tests.support.engines import FAST_RETRY
from tests.support.wait import wait_until

SETTINGS = FAST_RETRY | {"rate_limit": False, "preview_interval": 0.01, "typing": False, "grace": 1}


def create_engine(database_url, user, *, adapter_class=Matrix, runtime=None, **settings):
    return MessagesWithRuntime(
        database_url, {"mx": adapter_class(user.token, user.url, **SETTINGS | settings)}, runtime=runtime
    )


class Listener(Messages):
    """Records the events that its handlers receive. Entering it waits until it has a cursor."""

    def __init__(self, database_url, user, handler=None, **settings):
        super().__init__(database_url, {"mx": Matrix(user.token, user.url, **SETTINGS | settings)})
        self.received = []

        async def record_event(inbound):
            if handler:
                await handler(inbound)
            self.received.append(inbound.event)

        for register in self.on_message, self.on_edit, self.on_reaction:
            register(record_event)

    async def __aenter__(self):
        async def has_cursor():
            return (await self.state.channel("mx")).cursor

        await super().__aenter__()
        await wait_until(has_cursor)
        return self

    async def wait_for_text(self, text):
        """Wait until `text` is received, and return all received texts."""
        await wait_until(lambda: any(event.body.text == text for event in self.received))
        return [event.body.text for event in self.received]

    async def list_dropped(self):
        summaries = await self.state.list(direction="inbound", limit=1000)
        states = [await self.state.inbound(state.id) for state in summaries]
        return [state for state in states if state.dropped not in (None, "own_message")]
