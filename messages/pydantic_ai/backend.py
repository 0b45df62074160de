"""Runs each of pydantic-ai's durable operations as a step, and chooses the step's name and retry policy."""

import re
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from dataclasses import replace
from itertools import count
from typing import Any, NamedTuple

from pydantic_ai import RunContext
from pydantic_ai.durable_exec import (
    BoundDurableOperation,
    CallableOperationBackend,
    DurableOperation,
    DurableOperationId,
    JournalOperationNamer,
    ModelRequestId,
    RoleBasedOperationConfig,
    ToolsetCallToolId,
)
from pydantic_ai.exceptions import ModelConnectionError

from ...domain.errors import IncompleteStream, StepError
from ...domain.ids import derive_id
from ..inbound.invocation import current_invocation
from ..inbound.steps import ExceptionTypes
from ..streams.pydantic_ai import check_response_complete

_VALID_NAME_PART = re.compile(r"[\w.:<> -]{1,100}")

_attempt_number = ContextVar("attempt_number", default=1)


class StepPolicy(NamedTuple):
    is_idempotent: bool = True
    retry_on: ExceptionTypes | None = None
    tool_name: str = ""


_MODEL_POLICY = StepPolicy(retry_on=(IncompleteStream, ModelConnectionError))
"""The provider's client retries an error response itself, but not a stream that breaks off."""


class StepBackend(CallableOperationBackend[StepPolicy]):
    def __init__(self, timeout: float) -> None:
        default = StepPolicy()
        config = RoleBasedOperationConfig(
            model=_MODEL_POLICY, event=default, capability=default, tool=default, resolve_tool=_select_tool_policy
        )
        # The agent's name is already in the scope's prefix.
        super().__init__(namer=JournalOperationNamer(""), config=config)
        self._timeout = timeout

    def bind[P, W, R](self, operation: DurableOperation[P, W, R]) -> BoundDurableOperation[P, W, R]:
        async def request_complete_response(params: P) -> R:
            result = await operation.handler(params)
            # A `FallbackModel` returns its response in a wrapper.
            check_response_complete(getattr(result, "response", result))
            return result

        is_stream = isinstance(operation.operation_id, ModelRequestId) and operation.operation_id.streaming
        return super().bind(replace(operation, handler=request_complete_response) if is_stream else operation)

    def execution_attempt(self) -> int:
        return _attempt_number.get()

    async def execute(
        self,
        *,
        operation_id: DurableOperationId,
        name: str,
        body: Callable[[], Awaitable[object]],
        cache_key: tuple[object, ...],
        config: StepPolicy,
    ) -> object:
        ctx = next((value for value in cache_key if isinstance(value, RunContext)), None)
        # A tool call's id is part of a recorded model response, so it is the same in each run, unlike the call order.
        call_ids = [ctx.tool_call_id] if ctx is not None and ctx.tool_call_id else []
        if isinstance(operation_id, ModelRequestId):
            assert ctx is not None
            return await self._run_model_step(format_name("model", str(ctx.run_step), *call_ids), body, config)
        if not isinstance(operation_id, ToolsetCallToolId):
            return await self._run_step(format_name(name.lstrip("_"), *call_ids), body, config)
        payload = await self._run_step(format_name(config.tool_name, *call_ids), body, config)
        # An operator who resolves the step gives the tool's plain return value.
        is_encoded = isinstance(payload, dict) and "kind" in payload
        return payload if is_encoded else {"kind": "tool_return", "result": payload}

    async def _run_model_step(self, name: str, body: Callable[[], Awaitable[object]], policy: StepPolicy) -> object:
        """Raise the model's own exception, which is what a fallback to another model matches.

        A rerun has only the text of that exception. It continues with the next step of the same `name` instead, which
        has the fallback's response if one was recorded.
        """
        while True:
            try:
                return await self._run_step(name, body, policy)
            except StepError as error:
                if (cause := error.__cause__) is None:
                    continue
            raise cause

    async def _run_step(self, name: str, body: Callable[[], Awaitable[object]], policy: StepPolicy) -> object:
        invocation, attempt_numbers = current_invocation.get(), count(1)
        assert invocation is not None

        async def run_attempt() -> Any:
            with _attempt_number.set(next(attempt_numbers)):
                return await body()

        return await invocation.inbound.run_step(
            name, run_attempt, idempotent=policy.is_idempotent, timeout=self._timeout, retry_on=policy.retry_on
        )


def format_name(*parts: str) -> str:
    """Join `parts`. A model or an MCP server may have chosen one, so any that is unfit for a step name is hashed."""
    return ":".join(part if _VALID_NAME_PART.fullmatch(part) else derive_id(ascii(part)) for part in parts)


def _select_tool_policy(operation_id: DurableOperationId, tool: Any, tool_name: str) -> StepPolicy:
    """Listing tools and validating arguments have no effects. A call has, unless the tool declares otherwise."""
    if not isinstance(operation_id, ToolsetCallToolId):
        return StepPolicy()
    annotations = tool and tool.tool_def.annotations
    return StepPolicy(bool(annotations and (annotations.read_only or annotations.idempotent)), tool_name=tool_name)
