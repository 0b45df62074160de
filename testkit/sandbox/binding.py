"""Points an application's own `Messages` object, which its handlers close over, at a simulated engine."""

from collections.abc import Sequence
from copy import copy
from typing import Self

from ...adapters import Adapter
from ...domain.errors import NotRunning
from ...messages import Messages
from ...messages.client import get_engine
from ...messages.inbound.handlers import Middleware
from ...messages.injection import MessagesWithRuntime
from ...store.runtime import Runtime
from .adapter import SimulatedAdapter
from .platform import SimulatedPlatform


def list_listening_channels(messages: Messages) -> list[str]:
    """Return the names of the channels whose events the engine receives for the handlers of `messages`."""
    handlers = messages._handlers
    return [
        name for name, real in messages.channels.items() if handlers and real.receiver and name not in handlers.bridged
    ]


class Binding:
    """Leaving its `with` block restores `messages`. Raises `NotRunning` if `messages` is running."""

    def __init__(self, messages: Messages, platform: SimulatedPlatform) -> None:
        engine = get_engine(messages)
        if engine.replayer is not None:
            raise NotRunning("the Messages object is running already: stop it, or close its other sandbox")
        self._messages, self._platform = messages, platform
        self._original, self._original_engine = copy(messages), copy(engine)
        # The application may hold `messages.state`, and its ASGI application holds the engine.
        self._aliases = (messages, engine, messages.state)
        self._original_attributes = [vars(alias) for alias in self._aliases]
        self._real_adapters = dict(messages.channels)
        """Includes the removed channels, whose chats can still be read."""
        platform.channels, platform.bridged_channels = self._real_adapters, messages._handlers.bridged

    def _create_adapter(self, channel: str, real: Adapter) -> Adapter:
        return SimulatedAdapter(channel, real, self._platform)

    def _add_adapter(self, channel: str, adapter: Adapter) -> Adapter:
        """`adapter` is already simulated if it comes from `messages.channels`."""
        self._real_adapters[channel] = real = adapter.real if isinstance(adapter, SimulatedAdapter) else adapter
        return self._create_adapter(channel, real)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for alias, attributes in zip(self._aliases, self._original_attributes, strict=True):
            alias.__dict__ = attributes

    def bind(self, database: str, runtime: Runtime, middleware: Sequence[Middleware] = ()) -> Messages:
        """Give the object a new engine on `database`, and return it. `middleware` wraps the application's own."""
        original, original_engine = self._original, self._original_engine
        # The current channels, so that those added or removed at run time stay so after a simulated crash.
        channels = {name: self._add_adapter(name, adapter) for name, adapter in self._messages.channels.items()}
        replacement = MessagesWithRuntime(
            database,
            channels,
            durability=original._durability,
            lease=original_engine.lease_seconds,
            webhooks=None,
            runtime=runtime,
        )
        engine, handlers = get_engine(replacement), replacement._handlers
        engine.channels.wrap_adapter = self._add_adapter
        engine.retention_seconds = original_engine.retention_seconds
        vars(engine.hooks).update(vars(original_engine.hooks))
        engine.hooks.by_kind = {kind: [*hooks] for kind, hooks in original_engine.hooks.by_kind.items()}
        vars(handlers).update(vars(original._handlers), _engine=engine)
        handlers._middleware = [*middleware, *handlers._middleware]
        # A subclass or the application may have added attributes.
        replacement.__dict__ = vars(original) | vars(replacement)
        for alias, source in zip(self._aliases, (replacement, engine, replacement.state), strict=True):
            alias.__dict__ = vars(source)
        return self._messages
