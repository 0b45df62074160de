from contextlib import closing

from pydantic_ai import Agent, RunContext
from pydantic_ai.models.test import TestModel

from sendledger import InboundMessage, Messages
from sendledger.adapters.telegram import Telegram
from sendledger.messages.pydantic_ai import SendledgerDurability
from sendledger.testkit import Sandbox, replay


def test_streamed_agent_is_replayed_without_its_model_and_tools(tmp_path):
    messages, calls = Messages("sqlite:///unused.db", {"tg": Telegram("1:a")}), []
    model = TestModel(custom_output_text="It is refunded.")
    agent = Agent(model, name="support", deps_type=InboundMessage, capabilities=[SendledgerDurability()])

    @agent.tool_plain
    async def find_order() -> str:
        calls.append("find")
        return "A lamp"

    @agent.tool(durable=False)
    async def refund(ctx: RunContext[InboundMessage]) -> bool:
        return bool(await ctx.deps.ask("Refund?"))

    @messages.on_message
    async def answer(inbound):
        await inbound.reply(agent.run_stream_events(inbound.text, deps=inbound))

    with closing(Sandbox()) as sandbox:
        sandbox.start(messages)
        sandbox.say("tg:1", "Refund my lamp")
        sandbox.say("tg:1", "yes")
        assert sandbox.platform.texts()[-1] == "It is refunded."
        sandbox.run(lambda messages: messages.state.backup(tmp_path / "recording.db"))
    model.custom_output_text = "The model was called."
    result = replay(messages, tmp_path / "recording.db")
    assert (result.differences, result.turn_count, result.changed_arguments, calls) == ([], 2, {}, ["find"])
