"""The registry of the user's handlers, by event kind."""

from annotationlib import Format
from collections.abc import Awaitable, Callable
from contextlib import nullcontext, suppress
from functools import partial
from inspect import iscoroutinefunction, signature

from ...domain.content import Command
from ...domain.errors import InvalidConfig, InvalidInput
from ...domain.inbound.incoming import IncomingKind
from ...domain.inbound.state import Inbound
from ...domain.origin import gateway_failure
from ...replay.inbound.handler_context import HandlerContext
from ...replay.inbound.handler_supervisor import Handler
from ...replay.inbound.ingestion import Route
from ..construction import create_instance
from ..engine import Engine
from ..enqueue import record_intent
from .invocation import Invocation, current_invocation
from .message import InboundMessage
from .questions import Questions, remove_buttons
from .reactions import show_working_reaction
from .replies import Replies, build_reply_draft, mark_suspended_previews
from .scope import Scope

type UserHandler = Callable[[InboundMessage], Awaitable[object]]
"""A handler, and the `call_next` of a middleware. Its result is ignored."""
type Middleware = Callable[[InboundMessage, UserHandler], Awaitable[object]]
"""Wraps every handler, which it runs with `await call_next(inbound)`."""


class HandlerTable:
    def __init__(self, engine: Engine) -> None:
        self.route: Route | None = None
        self.bridged: dict[str, UserHandler | None] = {}
        """The handler that reruns each bridged channel's events, or None if they must not be rerun."""
        self.bypass_commands: set[str] = set()
        self.commands: list[Command] = []
        self._engine = engine
        self._middleware: list[Middleware] = []
        self._handlers: dict[tuple[IncomingKind, str | None], UserHandler] = {}

    def __bool__(self) -> bool:
        return bool(self._handlers)

    def add[H: UserHandler](self, kind: IncomingKind, name: str | None, handler: H) -> H:
        label = f"on_{kind}" if name is None else f"on_{kind}({name!r})"
        self._check_not_started(f"register the {label} handler")
        if (kind, name) in self._handlers:
            raise InvalidConfig(f"there is already an {label} handler")
        _check_function(f"the {label} handler", handler, "inbound")
        self._handlers[kind, name] = handler
        return handler

    def add_command[H: UserHandler](self, name: str, handler: H, *, description: str | None, bypass_queue: bool) -> H:
        if description is not None and not (isinstance(description, str) and description.strip()):
            raise InvalidConfig(f"the description of /{name} must be a non-empty string, got {description!r}")
        self.add("command", name, handler)
        if description is not None:
            self.commands.append(Command(name, description))
        if bypass_queue:
            self.bypass_commands.add(name)
        return handler

    def add_middleware(self, middleware: Middleware) -> None:
        self._check_not_started("register the middleware")
        _check_function("a middleware", middleware, "inbound", "call_next")
        self._middleware.append(middleware)

    def add_bridge(self, channel: str, rerun: UserHandler | None) -> None:
        self._check_not_started("create the bridge")
        if channel in self.bridged:
            raise InvalidConfig(f"the channel {channel!r} already has a bridge")
        if self._engine.draft_builder.get_adapter(channel).receiver is None:
            raise InvalidConfig(f"the channel {channel!r} cannot read events: configure its settings for receiving")
        self.bridged[channel] = rerun

    def set_route(self, route: Route) -> None:
        self._check_not_started("register the route hook")
        self.route = route

    def _check_not_started(self, action: str) -> None:
        if self._engine.replayer is not None:
            raise InvalidConfig(f"{action} before the engine starts")

    def find(self, state: Inbound) -> Handler | None:
        incoming = state.envelope.incoming
        if state.envelope.channel in self.bridged:
            rerun = self.bridged[state.envelope.channel]
            return None if rerun is None else self.bind(rerun)
        handler = self._handlers.get((incoming.kind, incoming.value)) or self._handlers.get((incoming.kind, None))
        if handler is None and incoming.kind == "command":
            handler = self._handlers.get(("message", None))
        return None if handler is None else self.bind(handler)

    def bind(self, handler: UserHandler) -> Handler:
        for middleware in reversed(self._middleware):
            handler = partial(_call_middleware, middleware, handler)
        return partial(_invoke_handler, handler, self._engine)

    async def remove_buttons(self, state: Inbound) -> None:
        await remove_buttons(self._engine, state.id, state.questions)
        await mark_suspended_previews(self._engine, state)

    async def send_failure_notice(self, state: Inbound) -> None:
        notice = self._engine.adapters[state.envelope.channel].options.failure_notice
        if notice and state.envelope.incoming.kind in ("message", "command", "action"):
            # Raised if an earlier configuration recorded another notice, or if the event has no chat to reply to.
            with suppress(InvalidInput):
                draft = build_reply_draft(self._engine, state, "notice", notice, {"origin": gateway_failure()})
                await record_intent(self._engine.store, draft)


def _check_function(label: str, function: Callable[..., object], *argument_names: str) -> None:
    if not (iscoroutinefunction(function) or iscoroutinefunction(type(function).__call__)):
        raise InvalidConfig(f"{label} must be an async function, got {function!r}")
    # A decorator may supply arguments of its own, and an annotation may name a type that is not imported.
    parameters = signature(function, follow_wrapped=False, annotation_format=Format.FORWARDREF)
    try:
        parameters.bind(*argument_names)
    except TypeError as error:
        arguments = ", ".join(argument_names)
        raise InvalidConfig(f"{label} must accept the arguments ({arguments}), got {function!r}: {error}") from None


async def _call_middleware(middleware: Middleware, call_next: UserHandler, inbound: InboundMessage) -> object:
    return await middleware(inbound, call_next)


async def _invoke_handler(handler: UserHandler, engine: Engine, context: HandlerContext) -> None:
    replies = Replies(engine, context)
    questions = Questions(engine, context, replies)
    try:
        await questions.remove_closed_buttons()
        inbound = create_instance(InboundMessage, engine, context, replies, questions)
        emoji = context.channel.options.working_reaction
        async with nullcontext() if emoji is None else show_working_reaction(engine, context, emoji):
            with current_invocation.set(Invocation(inbound, Scope())):
                result = await handler(inbound)
        if isinstance(result, str):
            advice = "call `await inbound.reply(text)`"
            inbound.logger.warning("%s: its handler returned text, which is not sent; %s", inbound.id, advice)
        await replies.finish()
        await questions.close()
    finally:
        await replies.close()
