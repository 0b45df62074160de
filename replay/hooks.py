"""Registers and runs the user's hooks. Each may be a plain or an async function."""

import asyncio
import re
from collections.abc import Awaitable, Callable, Sequence
from contextvars import ContextVar
from functools import partial
from inspect import isawaitable
from typing import Any, get_args

from msgspec.structs import replace

from ..adapters import Adapter
from ..domain.actions import HookKind
from ..domain.content import Body
from ..domain.errors import InvalidConfig
from ..domain.message import Message
from ..domain.outbound.intent import ANY_HOOK
from ..domain.outbound.result import SendResult, build_send_result
from ..domain.outbound.state import Outbound
from ..domain.strings import normalize_strings
from .channel.runtime import ChannelRuntime
from .redacted_logging import format_error, format_redacted_traceback, get_message_logger
from .retry import RetryTimer
from .tasks import is_own_cancellation

MAX_HOOK_ATTEMPTS = 3
HOOK_KINDS: tuple[HookKind, ...] = get_args(HookKind.__value__)

BEFORE_SEND_ADDRESS: ContextVar[str | None] = ContextVar("before_send_address", default=None)
"""The address whose partition a `before_send` hook is blocking. A send to it from that hook must not wait."""
IN_POST_SEND_HOOK = ContextVar("in_post_send_hook", default=False)
"""A conversation's messages are finalized one at a time, so a send from a hook must not wait to be finalized."""

type Rewrite = Body | str | bool | None
"""The result of a `before_send` hook: new content, False to veto the send, or None or True to leave it as it is."""
type BeforeSend = Callable[[Message], Rewrite | Awaitable[Rewrite]]
"""A `before_send` hook."""
type AfterSend = Callable[[Message, SendResult], object]
"""A hook that runs after a message has an outcome. It may be async."""


class HookFailed(Exception):
    """A hook raised or timed out on every attempt."""


class Hooks:
    """One process's hooks. Each is named `KIND:FUNCTION`, which identifies it across processes and restarts."""

    def __init__(self) -> None:
        self.by_kind: dict[HookKind, list[Callable[..., Any]]] = {kind: [] for kind in HOOK_KINDS}
        self.names: tuple[str, ...] = ()
        """Sorted. Recorded with each intent that this process produces."""
        self.provided: frozenset[str] = frozenset()
        """The names that this process satisfies as a worker: its own, and those that it has retired."""

    def add[Hook: Callable[..., object]](self, kind: HookKind, hook: Hook) -> Hook:
        self.by_kind[kind].append(hook)
        function = hook.func if isinstance(hook, partial) else hook
        name = "_".join(f"{kind}:{getattr(function, '__name__', type(function).__name__)}".split())
        self.names = tuple(sorted({*self.names, name}))
        self.provided |= {name, ANY_HOOK}
        return hook

    def retire(self, name: str) -> None:
        if name != ANY_HOOK and not re.fullmatch(rf"({'|'.join(HOOK_KINDS)}):\S+", name):
            raise InvalidConfig(f"name must be KIND:FUNCTION, such as 'before_send:redact', got {name!r}")
        self.provided |= {name}


class HookRunner:
    """Runs the process's hooks, and the adapter's own, for one channel."""

    def __init__(self, hooks: Hooks, channel: ChannelRuntime) -> None:
        self._hooks = hooks
        self._channel = channel
        self._adapter_hooks: dict[str, Callable[..., Awaitable[None]]] = {
            kind: getattr(channel.adapter, kind)
            for kind in ("after_send_success", "after_commit")
            if getattr(type(channel.adapter), kind) is not getattr(Adapter, kind)
        }

    def has_hooks(self, kind: HookKind) -> bool:
        return bool(self._hooks.by_kind[kind]) or kind in self._adapter_hooks

    def satisfies(self, required_hooks: Sequence[str]) -> bool:
        return self._hooks.provided.issuperset(required_hooks)

    async def apply_before_send_hooks(self, message: Message) -> Body | None:
        """Return the body as the hooks have rewritten it, or None for a veto. Raises `HookFailed`."""
        for hook in self._hooks.by_kind["before_send"]:
            with BEFORE_SEND_ADDRESS.set(f"{message.channel}:{self._channel.adapter.format_target(message.target)}"):
                rewrite = normalize_strings(await self._run_hook("before_send", partial(hook, message), message.id))
            if rewrite is False:
                return None
            if isinstance(rewrite, str):
                message = replace(message, body=replace(message.body, text=rewrite))
            elif isinstance(rewrite, Body):
                message = replace(message, body=rewrite)
            elif rewrite not in (None, True):
                raise HookFailed(f"before_send hook: it returned {type(rewrite).__name__}, not text, a Body or False")
        return message.body

    async def run_post_send_hooks(
        self, kinds: Sequence[HookKind], state: Outbound, *, is_durable: bool
    ) -> tuple[str, ...]:
        """Run every hook of these kinds. Returns the errors of those that failed."""
        result, errors = build_send_result(state, durable=is_durable), []
        for kind in kinds:
            calls = [partial(hook, state.message, result) for hook in self._hooks.by_kind[kind]]
            if kind in self._adapter_hooks:
                calls.insert(0, partial(self._adapter_hooks[kind], state.intent, state.receipt))
            for call in calls:
                try:
                    with IN_POST_SEND_HOOK.set(True):
                        await self._run_hook(kind, call, state.id)
                except HookFailed as error:
                    errors.append(str(error))
        return tuple(errors)

    async def _run_hook(self, kind: HookKind, call: Callable[[], Any], message_id: str) -> Any:
        timer = RetryTimer(self._channel.options, self._channel.runtime)
        while True:
            try:
                async with asyncio.timeout(self._channel.options.timeout):
                    result = call()
                    return await result if isawaitable(result) else result
            except (Exception, SystemExit, asyncio.CancelledError) as error:
                if is_own_cancellation(error):
                    raise
                traceback = format_redacted_traceback(error)
                get_message_logger(message_id).error("%s: the %s hook failed\n%s", message_id, kind, traceback)
                if timer.failure_count + 1 == MAX_HOOK_ATTEMPTS:
                    raise HookFailed(f"{kind} hook: {format_error(error)}") from None
            await timer.sleep()
