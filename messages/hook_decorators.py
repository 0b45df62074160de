"""The methods of `Messages` that register outbound hooks."""

from ..replay.hooks import AfterSend, BeforeSend
from .engine import Engine


class HookDecorators:
    """Each hook may be a plain or an async function, and runs at least once in the process that sends."""

    _engine: Engine

    def before_send[Hook: BeforeSend](self, hook: Hook) -> Hook:
        """Register and return `hook(message)`, which returns new text or a `Body`, False to veto, or None."""
        return self._engine.hooks.add("before_send", hook)

    def after_send_success[Hook: AfterSend](self, hook: Hook) -> Hook:
        """Register and return `hook(message, result)`, which runs after a message has been posted."""
        return self._engine.hooks.add("after_send_success", hook)

    def after_commit[Hook: AfterSend](self, hook: Hook) -> Hook:
        """Register and return `hook(message, result)`, which runs after a message's receipt has been committed."""
        return self._engine.hooks.add("after_commit", hook)

    def on_failed[Hook: AfterSend](self, hook: Hook) -> Hook:
        """Register and return `hook(message, result)`, which runs when a message has failed."""
        return self._engine.hooks.add("on_failed", hook)

    def on_unknown[Hook: AfterSend](self, hook: Hook) -> Hook:
        """Register and return `hook(message, result)`, which runs when an unknown outcome needs an operator."""
        return self._engine.hooks.add("on_unknown", hook)

    def retire_hook(self, name: str) -> None:
        """Let this process send messages that were recorded with a hook that has since been renamed or removed.

        `name` is `KIND:FUNCTION`, as `sendledger status` shows it. Raises `InvalidConfig` for any other form.
        """
        self._engine.hooks.retire(name)
