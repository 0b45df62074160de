"""The engine, database and chat of one contract test, and the assertions that the tests share."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AsyncExitStack
from pathlib import Path
from secrets import token_hex
from typing import Any, Unpack

import aiohttp
from msgspec.structs import replace

from ...adapters import Adapter, Incoming, Receiver, WebhookRequest
from ...domain.outbound.result import SendResult, is_finished
from ...domain.outbound.state import Outbound
from ...messages import Messages
from ...messages.inbound.handlers import UserHandler
from ...messages.inbound.message import InboundMessage
from ...messages.injection import MessagesWithRuntime
from ...messages.options import SendOptions
from ...store.runtime import Runtime
from .harness import Harness, OptionalWebhook, Seen

CHANNEL = "proved"
ENGINE_TIMEOUT_SECONDS = 20.0
"""The minimum timeout of a wait for the engine, whatever the harness's `patience`."""
OPTIONS = {
    "rate_limit": False,
    "timeout": 10.0,
    "settle": 0.05,
    "backoff": 0.01,
    "max_backoff": 0.05,
    "preview_interval": 0.01,
    "grace": 0.0,
    "typing": False,
    # With bots allowed, only echo detection keeps an adapter from replying to itself.
    "allow_bots": True,
}
_ZERO_WIDTH_CHARACTERS = dict.fromkeys(map(ord, "\u200b\u200c\u2060\ufeff"))


class ContractViolation(AssertionError):
    """The adapter does not do what it declares."""


def require(predicate: object, expectation: str, actual: object) -> None:
    if not predicate:
        raise ContractViolation(f"expected {expectation}, but found {actual!r:.2000}")


def split_words(text: str) -> list[str]:
    """Return the words of `text`. Platforms normalise whitespace, and escaping may add zero-width characters."""
    return text.translate(_ZERO_WIDTH_CHARACTERS).split()


def list_chat_words(chat: Sequence[Seen]) -> list[str]:
    return [word for message in chat for word in split_words(message.text)]


def create_unique_text() -> str:
    """Return a random word, because a real server's chat may keep the messages of earlier tests."""
    return f"text{token_hex(5)}"


class _OffsetClock(Runtime):
    offset = 0.0

    def now(self) -> float:
        return super().now() + self.offset

    def read_monotonic(self) -> float:
        return super().read_monotonic() + self.offset


class ContractContext:
    adapter: Adapter
    messages: Messages

    def __init__(self, harness: Harness, directory: Path, *, is_receiving: bool) -> None:
        self.harness = harness
        self.capabilities = harness.sample.capabilities
        self.address = f"{CHANNEL}:{harness.address}"
        self.received_events: list[Incoming] = []
        self.replies: dict[str, str] = {}
        """The handler's reply for each incoming text."""
        self.commands: dict[str, str] = {}
        """The description of each command that the next `restart` registers."""
        self._next_handler: UserHandler | None = None
        self._database = f"sqlite:///{directory / 'ledger.db'}"
        self._clock = _OffsetClock()
        self._initial_message_count = self._awaited_event_count = 0
        self._is_receiving = is_receiving
        self._exit_stack = AsyncExitStack()

    # The engine

    async def open(self) -> None:
        self._initial_message_count = len(await self.harness.shown())
        await self.restart()

    async def restart(self, *, clock_advance: float = 0.0, **capability_overrides: object) -> None:
        """Start a new engine and adapter on the same database, after advancing the engine's clock.

        `capability_overrides` can disable one recovery mechanism, so that it cannot hide a fault in the other.
        """
        await self.stop()
        self._clock.offset += clock_advance
        self.adapter = self.harness.adapter(**OPTIONS)
        capabilities = self.adapter.capabilities
        require(capabilities == self.capabilities, "the capabilities of the sample", capabilities)
        if capability_overrides:
            self.adapter.capabilities = replace(capabilities, **capability_overrides)
        self.messages = MessagesWithRuntime(
            self._database, {CHANNEL: self.adapter}, webhooks="127.0.0.1:0", runtime=self._clock
        )
        if self._is_receiving:
            self.messages.on_message(self._handle)
            self.messages.on_action(self._handle)
            for name, description in self.commands.items():
                self.messages.on_command(name, description=description)(self._handle)
        await self._exit_stack.enter_async_context(self.messages)
        self.harness.engine_url = f"http://127.0.0.1:{self.messages.webhook_port}"

    async def stop(self) -> None:
        await self._exit_stack.aclose()

    @property
    def late_arrival_seconds(self) -> float:
        """The time after which an interrupted call can no longer take effect."""
        return self.adapter.options.timeout + self.adapter.options.settle

    async def send(self, text: str = "", **options: Unpack[SendOptions]) -> SendResult:
        return self.require_sent(await self.messages.send(self.address, text, **options))

    def require_sent(self, result: SendResult) -> SendResult:
        require(result.status == "sent", "the message to be sent", (result.status, result.failure))
        return result

    async def wait_for_state(self, id: str, expectation: str, predicate: Callable[[Outbound], object]) -> Outbound:
        return await self._wait_for_engine(lambda: self.messages.state.get(id), expectation, predicate)

    async def wait_for_outcome(self, id: str) -> Outbound:
        return await self.wait_for_state(id, "an outcome", is_finished)

    async def crash(self, method: str, start: Callable[[], Awaitable[SendResult]], *, posted: bool = True) -> str:
        """Call `start`, and crash at the adapter's next `method`: after it if `posted`. Returns the message id."""
        original, crashed = getattr(self.adapter, method), asyncio.Event()

        async def crash_in_call(*arguments: Any) -> None:
            if posted:
                await original(*arguments)
            crashed.set()
            # The engine records nothing for a task that is cancelled from outside.
            task = asyncio.current_task()
            assert task is not None
            task.cancel()
            await asyncio.Event().wait()

        setattr(self.adapter, method, crash_in_call)
        id = (await start()).id
        state = await self.wait_for_state(id, f"`{method}` to succeed", lambda state: crashed.is_set() or state.failure)
        require(crashed.is_set(), f"`{method}` to succeed", state.failure)
        await self.stop()
        status = (await self.messages.state.get(id)).status
        require(status == "sending", "the crash to leave the outcome unrecorded", status)
        return id

    # The chat

    async def read_chat(self) -> Sequence[Seen]:
        return (await self.harness.shown())[self._initial_message_count :]

    async def wait_for_chat(self, expectation: str, predicate: Callable[[Sequence[Seen]], object]) -> Sequence[Seen]:
        return await self.wait_for_platform(self.read_chat, expectation, predicate)

    async def wait_for_platform[T](
        self, read: Callable[[], Awaitable[T]], expectation: str, predicate: Callable[[T], object]
    ) -> T:
        return await _wait_until(read, expectation, predicate, self.harness.patience)

    async def wait_for_words(self, expectation: str, words: list[str], start: int = 0) -> Sequence[Seen]:
        """Wait until the messages from index `start` have exactly `words`, and return those messages."""
        return (await self.wait_for_chat(expectation, lambda chat: list_chat_words(chat[start:]) == words))[start:]

    async def wait_for_texts(self, *texts: str) -> Sequence[Seen]:
        expected = [split_words(text) for text in texts]
        return await self.wait_for_chat(
            f"just {texts!r:.300}", lambda chat: [split_words(message.text) for message in chat] == expected
        )

    async def require_final_texts(self, *texts: str) -> Sequence[Seen]:
        """Send a marker message first, because a delayed duplicate cannot appear after it."""
        await self.send(last := create_unique_text())
        return (await self.wait_for_texts(*texts, last))[:-1]

    async def _wait_for_engine[T](
        self, read: Callable[[], Awaitable[T]], expectation: str, predicate: Callable[[T], object]
    ) -> T:
        return await _wait_until(read, expectation, predicate, max(ENGINE_TIMEOUT_SECONDS, self.harness.patience))

    # Receiving

    @property
    def receiver(self) -> Receiver:
        assert self.adapter.receiver is not None
        return self.adapter.receiver

    async def receive_text(self, text: str) -> Incoming:
        """Make the user write `text`, and wait for the handler to receive it."""
        return await self.wait_for_text(await self.harness.say(text), text)

    async def wait_for_text(self, request: OptionalWebhook, text: str) -> Incoming:
        """Deliver `request`, if any, and wait for `text`. A listener may already have received it."""
        await self.deliver_webhook(request)
        start = self._awaited_event_count
        events = await self.wait_for_events(f"{text!r} to arrive", lambda events: text in _list_texts(events[start:]))
        self._awaited_event_count = len(events)
        return events[-1]

    async def wait_for_events(
        self, expectation: str, predicate: Callable[[Sequence[Incoming]], object]
    ) -> Sequence[Incoming]:
        async def read_events() -> Sequence[Incoming]:
            return self.received_events

        return await self._wait_for_engine(read_events, expectation, predicate)

    async def require_received_texts(self, *texts: str) -> None:
        """Receive a marker message first. A conversation is handled in order, so no earlier event follows it."""
        await self.receive_text(last := create_unique_text())
        events = _list_texts(self.received_events)
        require(events == [*texts, last], f"the handler to get just {[*texts, last]}", events)

    async def run_in_handler[T](
        self, handler: Callable[[InboundMessage], Awaitable[T]], create_event: Callable[[], Awaitable[OptionalWebhook]]
    ) -> T:
        """Call `create_event`, and return what `handler` returns or raises for that event."""
        outcome: asyncio.Future[T] = asyncio.get_running_loop().create_future()

        async def handle(inbound: InboundMessage) -> None:
            try:
                outcome.set_result(await handler(inbound))
            except Exception as error:
                outcome.set_exception(error)

        self._next_handler = handle
        await self.deliver_webhook(await create_event())
        await self.wait_for_events("the handler to return", lambda _: outcome.done())
        return outcome.result()

    async def deliver_webhook(self, request: OptionalWebhook) -> None:
        if request is not None:
            status = await self.send_request(request)
            require(200 <= status < 300, "the webhook to accept the platform's request", status)

    async def send_request(self, request: WebhookRequest) -> int:
        require(self.receiver.serves_webhook, "a receiver that serves a webhook", self.receiver)
        url = f"{self.harness.engine_url}/webhooks/{CHANNEL}"
        method, headers, query, body = request
        async with aiohttp.request(method, url, headers=headers, params=query, data=body) as response:
            return response.status

    async def _handle(self, inbound: InboundMessage) -> None:
        self.received_events.append(inbound.event)
        handler, self._next_handler = self._next_handler, None
        if handler is not None:
            await handler(inbound)
        elif reply := self.replies.get(inbound.text):
            await inbound.reply(reply)


def _list_texts(events: Sequence[Incoming]) -> list[str]:
    return [event.body.text for event in events]


async def _wait_until[T](
    read: Callable[[], Awaitable[T]], expectation: str, predicate: Callable[[T], object], timeout: float
) -> T:
    time = asyncio.get_running_loop().time
    started_at = time()
    while not predicate(actual := await read()):
        require((elapsed := time() - started_at) < timeout, expectation, actual)
        await asyncio.sleep(0.002 + elapsed / 10)
    return actual
