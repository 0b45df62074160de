"""An engine's adapters by name, and the changes to them that are in progress.

The changes to one name are applied in the order of their calls. Those to different names do not wait for each other,
and are applied in one batch if they are submitted in the same iteration of the event loop. A channel with work in
flight gets a batch of its own, since it may take its whole grace period to stop.
"""

import asyncio
from collections.abc import Callable, Mapping
from typing import NamedTuple

from ..adapters import Adapter
from ..domain.errors import InvalidConfig, InvalidInput
from ..domain.settings import format_suggestion
from ..replay.redacted_logging import log
lazy from .engine import Engine


class _Batch(NamedTuple):
    changes: dict[str, Adapter | None]
    task: asyncio.Task[dict[str, InvalidConfig]]


class ChannelRegistry:
    def __init__(self, engine: Engine, adapters: Mapping[str, Adapter]) -> None:
        if not isinstance(adapters, Mapping):
            example = '{"tg": Telegram(token=...)}'
            raise InvalidConfig(f"channels must map names to adapters, as in {example}, not {type(adapters).__name__}")
        for name, adapter in adapters.items():
            check_channel(name, adapter)
        self.adapters = dict(adapters)
        self.errors: dict[str, str] = {}
        """For each channel of the configuration file that has no adapter, the reason."""
        self.wrap_adapter: Callable[[str, Adapter], Adapter] = _keep_adapter
        """Applied to each adapter that is added. The sandbox returns a simulated one."""
        self._engine = engine
        self._last_batches: dict[str, _Batch] = {}
        """By channel name, until the batch has ended."""
        self._open_batches: dict[bool, _Batch] = {}
        """The batches that have not started, by whether they stop channels, which can take the grace period."""

    def will_exist(self, name: str) -> bool:
        """Return whether the channel exists once the submitted changes are applied."""
        batch = self._last_batches.get(name)
        return name in self.adapters if batch is None else batch.changes[name] is not None

    async def add(self, name: str, adapter: Adapter, *, replace: bool, waits: bool = True) -> None:
        """Unless `waits` is true, return before a channel that is replaced has stopped."""
        check_channel(name, adapter)
        if self.will_exist(name) and not replace:
            raise InvalidConfig(f"the channel {name!r} exists already: pass replace=True to replace its adapter")
        waits = waits or name not in self.adapters
        task = self._submit(name, self.wrap_adapter(name, adapter), waits=waits).task
        if not waits:
            task.add_done_callback(_log_errors)
        elif error := (await asyncio.shield(task)).get(name):
            raise error

    async def remove(self, name: str, *, waits: bool = True) -> None:
        if not (isinstance(name, str) and (self.will_exist(name) or name in self.errors)):
            raise InvalidInput(f"unknown channel {name!r}: {format_suggestion(str(name), self.adapters)}")
        batch = self._submit(name, None, waits=waits)
        if waits:
            await asyncio.shield(batch.task)

    def _submit(self, name: str, adapter: Adapter | None, *, waits: bool) -> _Batch:
        self._engine.check_event_loop()
        previous, stops_channel = self._last_batches.get(name), name in self.adapters
        is_busy = (replayer := self._engine.replayer) is not None and replayer.is_channel_busy(name)
        if previous is not None or is_busy or not waits:
            # Without `waits`, this change waits for its caller, which may in turn wait for another change.
            batch = self._create_batch(previous)
        elif (open_batch := self._open_batches.get(stops_channel)) is not None:
            batch = open_batch
        else:
            batch = self._open_batches[stops_channel] = self._create_batch(None)
        batch.changes[name], self._last_batches[name] = adapter, batch
        return batch

    def _create_batch(self, previous: _Batch | None) -> _Batch:
        changes: dict[str, Adapter | None] = {}
        context = self._engine.copy_context()
        batch = _Batch(changes, asyncio.create_task(self._apply(changes, previous), name="channels", context=context))
        batch.task.add_done_callback(lambda _: self._forget_batch(changes))
        return batch

    async def _apply(self, changes: dict[str, Adapter | None], previous: _Batch | None) -> dict[str, InvalidConfig]:
        self._close_batch(changes)
        try:
            if previous is not None:
                await asyncio.wait([previous.task])
            errors: dict[str, InvalidConfig] = {}
            if (replayer := await self._engine.wait_for_transition()) is not None:
                errors = await replayer.update_channels(changes)
            for name in changes.keys() - errors.keys():
                self.errors.pop(name, None)
            for name, adapter in changes.items() if replayer is None else ():
                if adapter is None:
                    self.adapters.pop(name, None)
                else:
                    self.adapters[name] = adapter
            return errors
        finally:
            self._forget_batch(changes)

    def _close_batch(self, changes: Mapping[str, Adapter | None]) -> None:
        self._open_batches = {key: batch for key, batch in self._open_batches.items() if batch.changes is not changes}

    def _forget_batch(self, changes: Mapping[str, Adapter | None]) -> None:
        self._close_batch(changes)
        for name in changes:
            if (batch := self._last_batches.get(name)) is not None and batch.changes is changes:
                del self._last_batches[name]


def check_channel_name(name: object) -> None:
    if not isinstance(name, str) or not name or ":" in name or not name.isprintable():
        raise InvalidConfig(f"a channel name must be printable, with no colon, got {name!r}")


def check_channel(name: str, adapter: object) -> None:
    check_channel_name(name)
    if not isinstance(adapter, Adapter):
        example = "an adapter such as Telegram(token=...)"
        raise InvalidConfig(f"channels[{name!r}] must be {example}, not {type(adapter).__name__}")


def _log_errors(task: asyncio.Task[dict[str, InvalidConfig]]) -> None:
    for name, error in () if task.cancelled() else task.result().items():
        log.error("%s: keeps its previous adapter: %s", name, error)


def _keep_adapter(_name: str, adapter: Adapter) -> Adapter:
    return adapter
