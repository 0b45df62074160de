"""Rejects a condition that lacks its `await`. A coroutine is always true, so `if inbound.ask(...)` would approve."""

from collections.abc import Callable, Coroutine, Generator
from functools import wraps
from inspect import markcoroutinefunction
from typing import Any, NoReturn, cast


class _GuardedCoroutine(Coroutine[Any, Any, Any]):
    def __init__(self, coroutine: Coroutine[Any, Any, Any]) -> None:
        self._coroutine = coroutine

    def __bool__(self) -> NoReturn:
        self.close()
        name = self.__name__
        raise TypeError(f"the call to {name}() is used as a condition without await: write `await inbound.{name}(...)`")

    def __await__(self) -> Generator[Any, None, Any]:
        return self._coroutine.__await__()

    def send(self, value: Any) -> Any:
        return self._coroutine.send(value)

    def throw(self, *arguments: Any) -> Any:
        return self._coroutine.throw(*arguments)

    def close(self) -> None:
        self._coroutine.close()

    def __getattr__(self, name: str) -> Any:
        """Delegate the attributes that asyncio and debuggers read, such as `cr_frame`."""
        return getattr(self._coroutine, name)


def require_await[Method: Callable[..., Coroutine[Any, Any, Any]]](method: Method) -> Method:
    """Make a truth test of the coroutine that `method` returns raise `TypeError`."""

    @wraps(method)
    def call_method(*args: Any, **kwargs: Any) -> _GuardedCoroutine:
        return _GuardedCoroutine(method(*args, **kwargs))

    return cast(Method, markcoroutinefunction(call_method))
