"""Records each write to a persistent FSM storage before it is made, so that a rerun can undo it after a crash.

An entry is the result of a step, and is therefore erased with its update. The state and each key of the data are
separate fields. A field is restored only if it still has the written value, so another update's write is kept.
"""

import json
from collections.abc import Mapping
from typing import Any

import msgspec
from aiogram.fsm.context import FSMContext

from ...domain.errors import IllegalMove, InvalidInput, MessageErased, StepError
from ...domain.ids import derive_id
from ..admin.queries import Queries
from ..inbound.message import InboundMessage

_STEP_PREFIX = "aiogram.fsm:"
_STATE_FIELD = "state"
_DATA_PREFIX = "data."

type Fields = dict[str, Any]


class _Entry(msgspec.Struct):
    before: Fields
    """The previous values of the changed fields. A field that the write adds is omitted."""
    after_digests: dict[str, str | None]
    """For each changed field. None if the write removes it."""


def get_state_fields(state: str | None) -> Fields:
    return {_STATE_FIELD: state}


def get_data_fields(data: Mapping[str, Any]) -> Fields:
    return {f"{_DATA_PREFIX}{key}": value for key, value in data.items()}


class UndoLog:
    def __init__(self, inbound: InboundMessage, queries: Queries) -> None:
        self._inbound = inbound
        self._queries = queries
        self.is_closed = False
        """The handler has ended, so no rerun repeats the writes of a task that it left running."""

    async def record_write(self, before: Fields, after: Fields) -> None:
        if self.is_closed:
            return
        inbound, entry = self._inbound, _Entry({}, {})
        for name in before | after:
            if (digest := _compute_digest(after, name)) == _compute_digest(before, name):
                continue
            if name in before and not _is_json_value(before[name]):
                inbound.logger.warning("%s: FSM %s is not JSON, and is not restored after a crash", inbound.id, name)
                continue
            entry.after_digests[name] = digest
            entry.before |= {name: before[name]} if name in before else {}

        async def get_entry() -> _Entry:
            return entry

        if entry.after_digests:
            try:
                name = f"{_STEP_PREFIX}{inbound.attempt}"
                _: _Entry = await inbound.run_step(name, get_entry, idempotent=True, attempts=1, result_type=_Entry)
            except (StepError, InvalidInput, IllegalMove, MessageErased) as error:
                inbound.logger.warning("%s: this FSM write is not undone after a crash: %s", inbound.id, error)

    async def undo_earlier_attempts(self, context: FSMContext) -> bool:
        """Return False if they recorded no write."""
        if self._inbound.attempt == 1:
            return False
        steps = (await self._queries.inbound(self._inbound.id)).steps
        entries = [
            msgspec.json.decode(step.completion.result, type=_Entry)
            for name, step in steps.items()
            if name.startswith(_STEP_PREFIX) and step.completion is not None
        ]
        if not entries:
            return False
        state, data = await context.get_state(), await context.get_data()
        fields = get_state_fields(state) | get_data_fields(data)
        for entry in reversed(entries):
            for name, digest in entry.after_digests.items():
                if _compute_digest(fields, name) == digest:
                    fields.pop(name, None)
                    fields |= {name: entry.before[name]} if name in entry.before else {}
        if (restored_state := fields.pop(_STATE_FIELD)) != state:
            await context.set_state(restored_state)
        if fields != get_data_fields(data):
            await context.set_data({name.removeprefix(_DATA_PREFIX): value for name, value in fields.items()})
        return True


def _compute_digest(fields: Fields, name: str) -> str | None:
    """The digest is unchanged by a round trip through a JSON storage, which turns tuples into lists."""
    if name not in fields:
        return None
    try:
        text = json.dumps(json.loads(json.dumps(fields[name], default=repr)), sort_keys=True)
    except TypeError, ValueError:
        text = ascii(fields[name])
    return derive_id(text)


def _is_json_value(value: object) -> bool:
    try:
        return bool(json.loads(json.dumps(value, allow_nan=False)) == value)
    except TypeError, ValueError:
        return False
