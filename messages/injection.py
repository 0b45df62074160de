"""`Messages` with a replaced `Runtime`, for the simulator, the testkit and the project's tests. Not public API."""

from typing import Any

from ..store.runtime import Runtime
from .client import Messages


class MessagesWithRuntime(Messages):
    def __init__(self, *args: Any, runtime: Runtime | None = None, **settings: Any) -> None:
        """`runtime` replaces the clock, randomness and threads. The other arguments are those of `Messages`."""
        self._injected_runtime = runtime
        super().__init__(*args, **settings)
