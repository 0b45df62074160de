"""Records the events of a bot that keeps its own framework. Its replies are durable only with `durable=True`."""

from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import asynccontextmanager, suppress
from itertools import count
from typing import Literal, NamedTuple, Self, Unpack

from msgspec.structs import replace

from ..adapters.callback import PlatformIds, normalize_platform_ids
from ..domain.capabilities import Capabilities
from ..domain.errors import IllegalMove, InvalidConfig, InvalidMessage, SendledgerError
from ..domain.inbound.incoming import NO_TARGET, Incoming
from ..domain.inbound.state import Inbound
from ..domain.outbound.result import SendResult
from ..domain.value import Json
from .construction import EngineCreated, create_instance
from .inbound.message import InboundMessage
from .inbound.replies import build_reply_draft
from .options import ReplyOptions, check_options
from .send_context import SendContext
from .validation import check_choice
lazy from .client import Messages

type DeliveryStatus = Literal["handled_visible", "handled_no_send", "unsupported", "not_applicable", "failed"]
"""`unsupported` and `not_applicable` mean that the `deliver` callback got the reply instead of the ledger."""

_CAPABILITY_BY_OPTION = {
    "buttons": "buttons",
    "poll": "polls",
    "native": "native_payloads",
    "silent": "silent",
    "attachments": "upload",
    "reply_to": "reply",
}


class Payload(NamedTuple):
    """The argument of the `deliver` callback: a reply exactly as the handler passed it."""

    inbound: InboundMessage
    text: str
    options: ReplyOptions
    final: bool


class BridgeDelivery(NamedTuple):
    """How one reply of a `Turn` was delivered."""

    status: DeliveryStatus | None
    """None unless the bridge is durable."""
    platform_ids: tuple[str, ...]
    result: SendResult | None = None
    """Set if the reply was sent through the ledger."""


class BridgeResult(NamedTuple):
    """The outcome of one event that a `Bridge` received."""

    id: str
    ran: bool
    """False for a redelivery, and for an event that was dropped."""
    deliveries: tuple[BridgeDelivery, ...]

    @property
    def platform_ids(self) -> tuple[str, ...]:
        """The platform ids of all deliveries."""
        return tuple(id for delivery in self.deliveries for id in delivery.platform_ids)


class DeliveryFailed(SendledgerError):
    """A recorded reply is not completely sent. Part of it may be, so the callback must not repeat it."""

    def __init__(self, delivery: BridgeDelivery, result: SendResult) -> None:
        super().__init__(f"the reply {result.id} is {result.status}: {result.failure or 'not confirmed yet'}")
        self.delivery = delivery


type DeliverCallback = Callable[[Payload], Awaitable[PlatformIds]]
"""Posts a reply with the caller's own framework, and returns the platform's ids."""
type TurnHandler = Callable[[Turn], Awaitable[object]]
"""The handler of a `Bridge`."""


class Turn(EngineCreated):
    """The argument of a bridge's handler: one inbound event, and the deliveries of its replies."""

    inbound: InboundMessage
    deliveries: list[BridgeDelivery]
    """One for each reply so far."""

    def _initialize(self, bridge: Bridge, inbound: InboundMessage) -> Self:
        self.inbound, self.deliveries = inbound, []
        self._messages, self._deliver, self._is_durable = bridge._messages, bridge._deliver, bridge._is_durable
        self._context_numbers = count(1)
        return self

    async def reply(
        self, text: str = "", *, final: bool = True, needs: Iterable[str] = (), **options: Unpack[ReplyOptions]
    ) -> BridgeDelivery:
        """Send `text` through the ledger or the `deliver` callback, and return its delivery.

        The callback gets it if the bridge is not durable, if it is a status update (`final=False`), or if the channel
        lacks a capability that `options` imply or `needs` names. Raises `DeliveryFailed` if the ledger did not send it,
        `InvalidConfig` if the callback is missing, and `InvalidMessage` for invalid content or an unknown capability.
        """
        check_options("reply", options, ReplyOptions)
        status = self._get_callback_reason(final, needs, options)
        if self._is_durable and status is None:
            return self._add_delivery(await self.inbound.reply(text, **options))
        if self._deliver is None:
            raise InvalidConfig("this reply goes to the callback, and the bridge has no `deliver`")
        ids = normalize_platform_ids(await self._deliver(Payload(self.inbound, text, options, final)))
        self.deliveries.append(delivery := BridgeDelivery(status if self._is_durable else None, ids))
        return delivery

    @asynccontextmanager
    async def send_context(self, text: str = "", **options: Unpack[ReplyOptions]) -> AsyncIterator[SendContext]:
        """Record `text` as a durable reply and yield its `SendContext`, which is committed at the end of the block.

        Raises `InvalidMessage` if the event has no chat, and `DeliveryFailed` if the reply is not sent.
        """
        inbound, messages = self.inbound, self._messages
        checked = check_options("send_context", options, ReplyOptions)
        if inbound.target == NO_TARGET:
            raise InvalidMessage("this event belongs to no chat, so it has nowhere to reply")
        checked.setdefault("reply_to", None)
        name = f"context:{next(self._context_numbers)}"
        draft = build_reply_draft(messages._engine, inbound._context.state, name, text, checked)
        if inbound.attempt > 1:
            await self._retry_failed_reply(draft.intent.key)
        async with messages._open_send_context(draft, first_stands=True) as context:
            yield context
            self._add_delivery(await context.commit())

    async def _retry_failed_reply(self, key: str | None) -> None:
        """Retry the reply with this `key` if it failed only because an earlier run's block raised."""
        for reply in await self.inbound.replies():
            failure = reply.result.failure
            if reply.key == key and failure is not None and failure.code == "context_raised":
                with suppress(IllegalMove):
                    await self._messages.state.retry(reply.result.id, by="a rerun")

    def _get_callback_reason(self, final: bool, needs: Iterable[str], options: ReplyOptions) -> DeliveryStatus | None:
        required = {name for option, name in _CAPABILITY_BY_OPTION.items() if options.get(option)}.union(needs)
        for name in required:
            check_choice("capability", name, Capabilities.__struct_fields__, InvalidMessage)
        if not final or self.inbound.target == NO_TARGET:
            return "not_applicable"
        capabilities = self._messages.channels[self.inbound.channel].capabilities
        return None if all(getattr(capabilities, name) for name in required) else "unsupported"

    def _add_delivery(self, result: SendResult) -> BridgeDelivery:
        statuses: dict[str, DeliveryStatus] = {"sent": "handled_visible", "suppressed": "handled_no_send"}
        ids = result.receipt.platform_ids if result.receipt else ()
        self.deliveries.append(delivery := BridgeDelivery(statuses.get(result.status, "failed"), ids, result))
        if delivery.status == "failed":
            raise DeliveryFailed(delivery, result)
        return delivery


class Bridge(EngineCreated):
    """Created by `messages.bridge`. Its methods raise the handler's exception, or `TimeoutError` if it timed out."""

    def _initialize(
        self,
        messages: Messages,
        channel: str,
        handler: TurnHandler | None,
        deliver: DeliverCallback | None,
        is_durable: bool,
    ) -> Self:
        self._messages, self._channel, self._handler = messages, channel, handler
        self._deliver, self._is_durable = deliver, is_durable
        return self

    async def run_inbound(self, event: Json | Incoming) -> BridgeResult:
        """Record `event`, run the handler, and return the result. Raises `InvalidConfig` if there is no handler."""
        if self._handler is None:
            raise InvalidConfig("run_inbound needs the bridge to have a handler")
        return await self._run(event, self._handler)

    async def run_prepared(
        self, event: Json | Incoming, dispatch: Callable[[Turn], Awaitable[PlatformIds]]
    ) -> BridgeResult:
        """Record `event`, run `dispatch(turn)`, and return the result. `dispatch` returns the ids that it posted."""

        async def run_dispatch(turn: Turn) -> None:
            if (ids := normalize_platform_ids(await dispatch(turn))) or not turn.deliveries:
                turn.deliveries.append(BridgeDelivery("not_applicable" if self._is_durable else None, ids))

        return await self._run(event, run_dispatch)

    async def _rerun(self, inbound: InboundMessage) -> None:
        """Run the handler for `inbound` again, after a crash or an error."""
        assert self._handler is not None
        await _invoke_handler(self._handler, create_instance(Turn, self, inbound))

    async def _run(self, event: Json | Incoming, handler: TurnHandler) -> BridgeResult:
        turns: list[Turn] = []
        errors: list[Exception] = []

        async def handle(inbound: InboundMessage) -> None:
            turns.append(turn := create_instance(Turn, self, inbound))
            try:
                await _invoke_handler(handler, turn)
            except Exception as error:
                errors.append(error)
                raise

        async with self._messages.receive_context(self._channel, event) as context:
            has_returned = await context.dispatch(handle)
            state = await context.record()
        if not turns and await self._needs_rerun(state):
            return await self._run(replace(context.event, event_id=f"{context.event.event_id}+"), handler)
        if turns and not has_returned:
            raise errors[0] if errors else TimeoutError(f"the handler of {context.id} timed out or was cancelled")
        return BridgeResult(context.id, has_returned, tuple(turns[0].deliveries) if turns else ())

    async def _needs_rerun(self, state: Inbound) -> bool:
        """The engine does not rerun a non-durable bridge, so a redelivery is what retries an unfinished event."""
        if self._is_durable or not state.attempts or not (state.status == "received" or state.dropped == "no_handler"):
            return False
        return not await self._messages.state.replies(state.id)


async def _invoke_handler(handler: TurnHandler, turn: Turn) -> None:
    try:
        await handler(turn)
    except DeliveryFailed as error:
        # A rerun would repeat the callback's earlier messages, and then fail at the same reply.
        await turn.inbound.give_up(error)
        raise
