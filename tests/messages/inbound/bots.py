"""A bot on the QA channel that records its handler's input."""

import asyncio

from sendledger.messages.injection import MessagesWithRuntime
from tests.support.engines import create_qa
from tests.support.wait import wait_until

NOTICE = "Sorry, something went wrong and I could not answer that."


async def answer(inbound):
    await inbound.reply(f"re: {inbound.text}")


async def ignore(inbound):
    pass


async def fail(inbound):
    raise RuntimeError("internal detail")


async def hang(inbound):
    await asyncio.Event().wait()


class Bot(MessagesWithRuntime):
    def __init__(self, database_url, handler=None, *, name="qa", lease=15, runtime=None, **settings):
        self.channel = create_qa(**{"grace": 0.05} | settings)
        super().__init__(database_url, {name: self.channel}, lease=lease, runtime=runtime, webhooks="127.0.0.1:0")
        self.name, self.platform, self.received_texts = name, self.channel.platform, []

        @self.on_message
        async def record_and_handle(inbound):
            self.received_texts.append(inbound.text)
            await (handler or answer)(inbound)

    async def list_events(self):
        """Its inbound events, in the order recorded."""
        summaries = await self.state.list(direction="inbound", limit=1000)
        return [await self.state.inbound(summary.id) for summary in summaries if summary.channel == self.name]

    async def wait_for_events(self, count):
        async def get_if_complete():
            return events if len(events := await self.list_events()) >= count else None

        return await wait_until(get_if_complete)

    async def wait_until_finished(self, count):
        """Its inbound events, once there are `count` and the engine is idle."""
        await self.wait_for_events(count)
        await asyncio.wait_for(self.until_idle(), 20)
        return await self.list_events()

    async def wait_for_outcomes(self, count):
        return [event.dropped or event.status for event in await self.wait_until_finished(count)]

    async def wait_for_posts(self, count, chat=None):
        await wait_until(lambda: len(self.platform.shown(chat)) >= count)
        return self.platform.shown(chat)


async def refund_with_unknown_outcome(inbound):
    """Its step times out in the first run, so the event is held."""

    async def refund():
        if inbound.attempt == 1:
            await asyncio.Event().wait()
        return "rerun"

    await inbound.reply(f"Refund {await inbound.run_step('refund', refund, idempotent=False, timeout=0.5)}")
