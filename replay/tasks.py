"""Supervises background tasks, so that none can fail without a log line."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

from .redacted_logging import format_redacted_traceback, log
from .tracing import get_tracer

RESTART_DELAY_SECONDS = 0.5
ABORT_MESSAGE = "the grace period has ended"
"""Cancels a job that will start no further action, so its call in flight may still record a result."""


class TaskSupervisor:
    """Owns a set of tasks. It keeps them referenced, logs their exceptions, and cancels them together."""

    def __init__(self) -> None:
        self._tasks: dict[asyncio.Task[Any], None] = {}

    def spawn[T](self, name: str, coroutine: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = asyncio.create_task(coroutine, name=name)
        self._tasks[task] = None
        task.add_done_callback(self._on_done)
        return task

    def keep_running(self, name: str, run: Callable[[], Awaitable[object]]) -> asyncio.Task[None]:
        """Spawn `run()`, and call it again whenever it raises."""

        async def restart_on_error() -> None:
            while True:
                try:
                    await run()
                    return
                except Exception as error:
                    log_task_error(name, error)
                await asyncio.sleep(RESTART_DELAY_SECONDS)

        with get_tracer().clear_context():
            return self.spawn(name, restart_on_error())

    def cancel(self, name: str | None = None) -> None:
        """Cancel the tasks with this name, or all."""
        for task in self._tasks:
            if name is None or task.get_name() == name:
                task.cancel()

    async def wait(self, timeout: float | None = None) -> None:
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=timeout)

    async def stop(self, timeout: float | None = None) -> None:
        """Cancel every task, and wait up to `timeout` seconds until they have ended."""
        self.cancel()
        await self.wait(timeout)

    def _on_done(self, task: asyncio.Task[Any]) -> None:
        del self._tasks[task]
        if not task.cancelled() and isinstance(error := task.exception(), Exception):
            log_task_error(task.get_name(), error)


def log_task_error(name: str, error: Exception) -> None:
    """Log an exception that the engine did not expect. The record has the attribute `failed_task`."""
    log.error("the task %s raised\n%s", name, format_redacted_traceback(error), extra={"failed_task": name})


def absorb_abort(error: asyncio.CancelledError) -> bool:
    """If `error` has `ABORT_MESSAGE`, undo the current task's cancellation and return True."""
    if error.args != (ABORT_MESSAGE,) or (task := asyncio.current_task()) is None:
        return False
    task.uncancel()
    return True


def is_own_cancellation(error: BaseException) -> bool:
    """Return False where a hook or an adapter merely awaited something cancelled, which must not end its caller."""
    task = asyncio.current_task()
    return isinstance(error, asyncio.CancelledError) and task is not None and task.cancelling() > 0
