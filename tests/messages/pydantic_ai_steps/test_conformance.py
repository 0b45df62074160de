"""pydantic-ai's own suite for durable engines. Its `MCP` case is skipped unless `fastmcp` is installed."""

import asyncio
from functools import partial

import pytest
from pydantic_ai.durable_exec.conformance import DurableEngineSuite, EngineRun

from sendledger.messages.inbound.message import InboundMessage
from sendledger.messages.pydantic_ai import SendledgerDurability
from tests.messages.inbound.bots import Bot


class HandlerEngine:
    """Runs the agent in a handler, and recovers it by stopping the engine and starting another on the same ledger."""

    name = "sendledger"

    def __init__(self, directory, monkeypatch):
        self._directory, self._monkeypatch = directory, monkeypatch

    def durability(self):
        return SendledgerDurability()

    async def run(self, agent, prompt):
        self._run_agent = partial(agent.run, prompt)
        return await self._run_handler("complete", is_new=True)

    async def recover(self, run, *, after=None):
        if after is None:
            return await self._run_handler(run.id)
        # The log is append-only, so a shorter record comes from a run that is stopped after that many steps.
        partial_run = await self._run_handler("partial", is_new=True, step_limit=after)
        assert len(partial_run.units) == after
        return await self._run_handler(partial_run.id)

    async def _run_handler(self, ledger_name, *, is_new=False, step_limit=None):
        output, run_step, step_count = asyncio.Future(), InboundMessage.run_step, 0

        async def run_step_within_limit(*arguments, **options):
            nonlocal step_count
            if step_count == step_limit:
                output.set_result("stopped")
                await asyncio.Future()
            result = await run_step(*arguments, **options)
            step_count += 1
            return result

        async def handle_message(inbound):
            try:
                output.set_result((await self._run_agent()).output)
            except Exception as error:
                output.set_result(error)
            await asyncio.Future()

        with self._monkeypatch.context() as patch:
            patch.setattr(InboundMessage, "run_step", run_step_within_limit)
            async with Bot(f"sqlite:///{self._directory}/{ledger_name}.db", handle_message) as bot:
                if is_new:
                    bot.platform.say("ann", "hello")
                await output
                (event,) = await bot.list_events()
        units = [name for name, step in event.steps.items() if step.status == "completed"]
        failed = [name for name, step in event.steps.items() if step.status == "failed"]
        return EngineRun(ledger_name, output.result(), units, failed=failed)


class TestConformance(DurableEngineSuite):
    @pytest.fixture
    def anyio_backend(self):
        return "asyncio"

    @pytest.fixture
    def engine(self, tmp_path, monkeypatch):
        return HandlerEngine(tmp_path, monkeypatch)
