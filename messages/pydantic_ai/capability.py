"""The capability that connects pydantic-ai's base class for durable engines to a handler's steps."""

import math
from collections.abc import AsyncIterable, Mapping
from typing import Any, ClassVar

from pydantic_ai import AgentRunResult, AgentStreamEvent, RunContext, ToolCallPart, ToolDefinition
from pydantic_ai.agent import EventStreamHandler
from pydantic_ai.capabilities import ValidatedToolArgs, WrapRunHandler, WrapToolExecuteHandler
from pydantic_ai.durable_exec import (
    JSON_CODEC,
    BaseDurabilityCapability,
    DurabilityEngineSpec,
    conversation_id_from_run_id,
)
from pydantic_ai.models import Model
from pydantic_ai.tools import AgentDepsT

from ...domain.errors import InvalidConfig
from ..inbound.invocation import current_invocation
from ..inbound.scope import enter_scope, get_scope
from ..inbound.steps import DEFAULT_TIMEOUT_SECONDS
from ..streams.pydantic_ai import active_run_reader
from .backend import StepBackend, format_name


class SendledgerDurability(BaseDurabilityCapability[AgentDepsT]):
    """Inside a handler, records each model call and tool call as a step. Elsewhere it has no effect.

    `timeout` limits each step, in seconds. `name` replaces the agent's name in the step names. `models` registers the
    `Model` instances, other than the agent's own, that a run may select.
    """

    engine_spec: ClassVar[DurabilityEngineSpec] = DurabilityEngineSpec(
        engine_name="sendledger",
        durable_unit_noun="step",
        durable_container_noun="handler",
        codec=JSON_CODEC,
        unsupported_runtime_toolset_kinds=frozenset({"function", "mcp", "dynamic"}),
    )
    _records_wrapper_toolset_leaves: ClassVar[bool] = True

    def __init__(
        self,
        *,
        timeout: float = DEFAULT_TIMEOUT_SECONDS,
        name: str | None = None,
        models: Mapping[str, Model] | None = None,
    ) -> None:
        if not isinstance(timeout, int | float) or not 0 < timeout < math.inf:
            raise InvalidConfig(f"timeout must be a positive, finite number of seconds, got {timeout!r}")
        super().__init__(models=models, name=name)
        self._backend = StepBackend(timeout)

    @property
    def in_durable_context(self) -> bool:
        return current_invocation.get() is not None

    def get_durable_operation_backend(self) -> StepBackend:
        return self._backend

    def get_default_run_id(self) -> str | None:
        if (invocation := current_invocation.get()) is None:
            return None
        return f"{invocation.inbound.id}:{_allocate_name('run id', self.name)}"

    def get_default_conversation_id(self, run_id: str) -> str | None:
        return conversation_id_from_run_id(run_id) if self.in_durable_context else None

    async def wrap_run(self, ctx: RunContext[AgentDepsT], *, handler: WrapRunHandler) -> AgentRunResult[Any]:
        """Give each run its own scope, so that concurrent runs cannot read each other's steps."""
        if not self.in_durable_context:
            return await super().wrap_run(ctx, handler=handler)
        with enter_scope(_allocate_name("step", self.name)):
            return await super().wrap_run(ctx, handler=handler)

    async def wrap_tool_execute(
        self,
        ctx: RunContext[AgentDepsT],
        *,
        call: ToolCallPart,
        tool_def: ToolDefinition,
        args: ValidatedToolArgs,
        handler: WrapToolExecuteHandler,
    ) -> Any:
        """A tool that is not a step gets a scope too, so that parallel calls keep their own questions and steps."""
        execution = super().wrap_tool_execute(ctx, call=call, tool_def=tool_def, args=args, handler=handler)
        if tool_def.durable is not False or not self.in_durable_context:
            return await execution
        with enter_scope(_allocate_name("step", call.tool_name, call.tool_call_id)):
            return await execution

    def _model_stream_event_handler(self) -> EventStreamHandler[AgentDepsT]:
        return _forward_live_events


async def _forward_live_events(ctx: RunContext[Any], events: AsyncIterable[AgentStreamEvent]) -> None:
    """Pass a model's events to the reply while its step runs, unless that would bypass a filter of the run's events."""
    reader = active_run_reader.get()
    if reader is not None and not (ctx.root_capability and ctx.root_capability.has_wrap_run_event_stream):
        async for event in events:
            await reader.read_live_event(event)


def _allocate_name(kind: str, *name_parts: str) -> str:
    invocation = current_invocation.get()
    assert invocation is not None
    return (get_scope() or invocation.top_scope).allocate_name(kind, format_name(*name_parts))
