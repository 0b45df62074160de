"""The methods of `Messages` that register inbound handlers, middleware and the route hook."""

from collections.abc import Callable
from functools import partial
from typing import overload

from ..domain.errors import InvalidConfig
from ..replay.inbound.ingestion import Route
from .inbound.handlers import HandlerTable, Middleware, UserHandler


class HandlerDecorators:
    _handlers: HandlerTable

    def on_message[Handler: UserHandler](self, handler: Handler) -> Handler:
        """Register and return `handler`, for messages and for commands without a handler of their own.

        Every `on_` handler decorator raises `InvalidConfig` if the engine has started, if the function is not async,
        or if that event already has a handler.
        """
        return self._handlers.add("message", None, handler)

    @overload
    def on_command[Handler: UserHandler](
        self, name: str, /, *, description: str | None = None, bypass_queue: bool = False
    ) -> Callable[[Handler], Handler]: ...
    @overload
    def on_command[Handler: UserHandler](self, handler: Handler, /) -> Handler: ...
    def on_command(
        self, argument: str | UserHandler, /, *, description: str | None = None, bypass_queue: bool = False
    ) -> object:
        """Register a handler for every command. Called with a `name`, return a decorator for that command.

        With `bypass_queue`, the named command's handler runs at once, concurrently with the conversation's others.
        With a `description`, the command is registered on the channels whose clients list commands.
        """
        if isinstance(argument, str):
            name = argument.lstrip("/").lower()
            return partial(self._handlers.add_command, name, description=description, bypass_queue=bypass_queue)
        if bypass_queue or description is not None:
            option = "bypass_queue=True" if bypass_queue else "description"
            raise InvalidConfig(f"{option} requires the name of a command, got {argument!r}")
        return self._handlers.add("command", None, argument)

    @overload
    def on_action[Handler: UserHandler](self, value: str, /) -> Callable[[Handler], Handler]: ...
    @overload
    def on_action[Handler: UserHandler](self, handler: Handler, /) -> Handler: ...
    def on_action(self, argument: str | UserHandler, /) -> object:
        """Register a handler for every button click. Called with a `value`, return a decorator for that button."""
        if isinstance(argument, str):
            return partial(self._handlers.add, "action", argument)
        return self._handlers.add("action", None, argument)

    def on_reaction[Handler: UserHandler](self, handler: Handler) -> Handler:
        """Register and return `handler`, for reactions."""
        return self._handlers.add("reaction", None, handler)

    def on_edit[Handler: UserHandler](self, handler: Handler) -> Handler:
        """Register and return `handler`, for edits of inbound messages."""
        return self._handlers.add("edit", None, handler)

    def middleware[Function: Middleware](self, function: Function) -> Function:
        """Register and return `function(inbound, call_next)`, which wraps every handler. The first is outermost.

        It runs the handler with `await call_next(inbound)`. Raises `InvalidConfig` as a handler decorator does.
        """
        self._handlers.add_middleware(function)
        return function

    def route[Hook: Route](self, hook: Hook) -> Hook:
        """Register and return `hook(envelope)`, which returns an event's session key, or None for the default."""
        self._handlers.set_route(hook)
        return hook
