"""The real SDKs' clients, pointed at a `ModelServer`. They load on first use, so collecting the tests is quick."""

from functools import partial

lazy from anthropic import AsyncAnthropic, beta_async_tool
lazy from langchain_openai import ChatOpenAI
lazy from langgraph.graph import START, MessagesState, StateGraph
lazy from langgraph.prebuilt import ToolNode, tools_condition
lazy from openai import AsyncOpenAI
lazy from pydantic_ai import Agent
lazy from pydantic_ai.models.anthropic import AnthropicModel
lazy from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
lazy from pydantic_ai.providers.anthropic import AnthropicProvider
lazy from pydantic_ai.providers.openai import OpenAIProvider

from tests.support.model_server import API_KEY

PROMPT = [{"role": "user", "content": "hello"}]
CHAT_REQUEST = {"model": "model", "messages": PROMPT}
RESPONSES_REQUEST = {"model": "model", "input": "hello"}
ANTHROPIC_REQUEST = {"model": "model", "messages": PROMPT, "max_tokens": 100}
TOOL_OUTPUT = "private tool output"


async def find_order() -> str:
    """Find the order."""
    return TOOL_OUTPUT


def create_openai(provider):
    return AsyncOpenAI(base_url=f"{provider.url}/v1", api_key=API_KEY, max_retries=0)


def create_anthropic(provider):
    return AsyncAnthropic(base_url=provider.url, api_key=API_KEY, max_retries=0)


def create_tool_runner(provider):
    messages = create_anthropic(provider).beta.messages
    return messages.tool_runner(**ANTHROPIC_REQUEST, tools=[beta_async_tool(find_order)], stream=True)


def create_model(provider, api="chat"):
    if api == "anthropic":
        return AnthropicModel("model", provider=AnthropicProvider(anthropic_client=create_anthropic(provider)))
    model_type = OpenAIChatModel if api == "chat" else OpenAIResponsesModel
    return model_type("model", provider=OpenAIProvider(openai_client=create_openai(provider)))


def create_agent(provider, api="chat", **options):
    return Agent(create_model(provider, api), **{"name": "agent", "tools": [find_order]} | options)


def create_chat_model(provider, **options):
    return ChatOpenAI(model="model", base_url=f"{provider.url}/v1", api_key=API_KEY, max_retries=0, **options)


def stream_graph(provider, *, tool=find_order, model=None, retry_policy=None, **options):
    async def call_model(model, state):
        return {"messages": [await model.ainvoke(state["messages"])]}

    graph = StateGraph(MessagesState)
    graph.add_node("model", partial(call_model, model or create_chat_model(provider)), retry_policy=retry_policy)
    graph.add_node(ToolNode([tool]))
    graph.add_edge(START, "model").add_conditional_edges("model", tools_condition).add_edge("tools", "model")
    return graph.compile().astream({"messages": PROMPT}, **{"stream_mode": "messages"} | options)
