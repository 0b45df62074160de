"""Rolls back a failed handler's changes to aiogram's FSM state, so that a rerun reaches the same handler."""

from collections.abc import Awaitable, Callable, Mapping
from copy import copy
from typing import Any

from aiogram.fsm.context import FSMContext
from aiogram.fsm.state import State
from aiogram.fsm.storage.base import StateType
from aiogram.fsm.storage.memory import MemoryStorage

from .undo_log import UndoLog, get_data_fields, get_state_fields

ROLLBACK_CONTEXTS_KEY = "sendledger_rollback_contexts"
"""The key, in an update's data, of a list to which its `RollbackFSMContext` is appended."""
UNDO_LOG_KEY = "sendledger_undo_log"


class RollbackFSMContext(FSMContext):
    def __init__(self, context: FSMContext, state: str | None, data: Mapping[str, Any], log: UndoLog | None) -> None:
        super().__init__(context.storage, context.key)
        self._undo_log = log
        self._state_before = self._state_written = state
        self._data_before = self._data_written = _copy_data(data)

    async def set_state(self, state: StateType = None) -> None:
        if self._undo_log is not None:
            name = state.state if isinstance(state, State) else state
            await self._undo_log.record_write(get_state_fields(await self.get_state()), get_state_fields(name))
        await super().set_state(state)
        self._state_written = await self.get_state()

    async def set_data(self, data: Mapping[str, Any]) -> None:
        if isinstance(data, Mapping):  # The storage rejects anything else with its own error.
            await self._record_data_write(data, is_merged=False)
        await super().set_data(data)
        self._data_written = await self.get_data()

    async def update_data(self, data: Mapping[str, Any] | None = None, **kwargs: Any) -> dict[str, Any]:
        await self._record_data_write({**kwargs, **(data or {})}, is_merged=True)
        updated = await super().update_data(data, **kwargs)
        self._data_written = await self.get_data()
        return updated

    async def roll_back(self) -> None:
        """Restore the initial state and data, except where another update has overwritten them since."""
        if self._state_before != self._state_written == await self.get_state():
            await super().set_state(self._state_before)
        if self._data_before != self._data_written == await self.get_data():
            await super().set_data(self._data_before)

    async def _record_data_write(self, data: Mapping[str, Any], *, is_merged: bool) -> None:
        if self._undo_log is not None:
            before, after = get_data_fields(await self.get_data()), get_data_fields(data)
            await self._undo_log.record_write(before, before | after if is_merged else after)


async def enable_rollback(
    handler: Callable[[Any, dict[str, Any]], Awaitable[Any]], update: Any, data: dict[str, Any]
) -> Any:
    """An outer middleware. It must run after aiogram's FSM middleware, which sets the state."""
    if ROLLBACK_CONTEXTS_KEY in data and type(context := data.get("state")) is FSMContext:
        # A crash empties a `MemoryStorage`, so it leaves nothing to undo.
        undo_log: UndoLog | None = None if type(context.storage) is MemoryStorage else data[UNDO_LOG_KEY]
        if undo_log is not None and await undo_log.undo_earlier_attempts(context):
            data["raw_state"] = await context.get_state()
        data["state"] = RollbackFSMContext(context, data.get("raw_state"), await context.get_data(), undo_log)
        data[ROLLBACK_CONTEXTS_KEY].append(data["state"])
    return await handler(update, data)


def _copy_data(data: Mapping[str, Any]) -> dict[str, Any]:
    """`MemoryStorage` returns its own containers, so they are copied. Other objects may not support copying."""
    return {name: copy(value) if isinstance(value, list | dict | set) else value for name, value in data.items()}
