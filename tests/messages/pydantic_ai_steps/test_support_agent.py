"""The example agent, crashed at every boundary and killed for real. Its model differs on each call."""

import asyncio
import json
import os
import runpy
import sys
from collections import Counter
from itertools import count
from pathlib import Path

import pytest
from pydantic_ai.models.function import DeltaToolCall, FunctionModel

from sendledger import Messages
from sendledger.messages.pydantic_ai import SendledgerDurability
from sendledger.testkit import crash_test
from tests.support.model_server import API_KEY, ModelResponse
from tests.support.telegram_server import TelegramServer
from tests.support.wait import wait_until
from tests.system.docs.pages import ROOT

EXAMPLE = ROOT / "examples" / "agent.py"
CUSTOMER, MANAGER = 7, 8


def choose_response(tool_results, request_number):
    """The wording and the amount depend on `request_number`, so a repeated call never matches the first."""
    match tool_results:
        case []:
            return ModelResponse(["Let me ", f"look ({request_number})."], {"find_order": {"order_id": "A1"}})
        case [_]:
            return ModelResponse([], {"refund": {"order_id": "A1", "dollars": 10 + request_number}})
        case [_, result]:
            return ModelResponse([f"{result} ", f"Goodbye ({request_number})."])


def read_refunds(directory):
    path = Path(directory, "refunds.jsonl")
    return [json.loads(line)["dollars"] for line in path.read_text().splitlines()] if path.exists() else []


def assert_outcome(questions, answers, refunds, request_numbers, *, is_approved=True):
    """`request_numbers` has the number of the last request for each of the three model calls."""
    amount = 10 + request_numbers[1]
    result = f"Refunded ${amount}." if is_approved else "The manager did not approve it."
    assert questions == [f"Refund ${amount} for order A1?"]
    assert refunds == ([amount] if is_approved else [])
    assert answers == [f"Let me look ({request_numbers[0]}).\n\n{result} Goodbye ({request_numbers[2]})."]


@pytest.mark.parametrize(("label", "delay_seconds"), [("Yes", 300), ("No", 5)])
def test_crash_at_every_boundary(monkeypatch, tmp_path, label, delay_seconds):
    """After the longer delay the handler has been evicted, and runs again from the start."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MODEL", "test")
    monkeypatch.setenv("MANAGER_CHAT", "qa:manager")
    example = runpy.run_path(str(EXAMPLE))

    def run_scenario(sandbox):
        Path("refunds.jsonl").unlink(missing_ok=True)
        numbers, request_numbers, repeated_calls = count(1), {}, []

        async def stream_response(messages, info):
            results = [
                part.content for message in messages for part in message.parts if part.part_kind == "tool-return"
            ]
            event = next(iter(sandbox.env.log.inbound.values()))
            if sum("model:" in name and step.status == "completed" for name, step in event.steps.items()) > len(
                results
            ):
                repeated_calls.append(len(results))
            request_numbers[len(results)] = number = next(numbers)
            response = choose_response(results, number)
            for chunk in response.chunks:
                yield chunk
                await asyncio.sleep(1.5)
            for name, arguments in response.tool_calls.items():
                yield {0: DeltaToolCall(name, json.dumps(arguments))}

        durability = SendledgerDurability.from_agent(example["agent"])
        durability.register_model("test", FunctionModel(stream_function=stream_response))
        sandbox.say("customer", "Order A1 is broken")
        sandbox.advance(delay_seconds)
        sandbox.platform.press(sandbox.platform.shown("manager")[-1], label)
        sandbox.settle()
        texts = sandbox.platform.texts
        assert repeated_calls == []
        refunds, is_approved = read_refunds(tmp_path), label == "Yes"
        assert_outcome(texts("manager"), texts("customer"), refunds, request_numbers, is_approved=is_approved)

    boundaries = crash_test(lambda messages: messages.on_message(example["handle_message"]), run_scenario)
    assert any("step_completed" in boundary for boundary in boundaries)
    assert "after the platform's edit in 'customer'" in boundaries


async def test_sigkill_while_streaming_while_waiting_and_after_the_refund(tmp_path, provider):
    request_counts, request_numbers = Counter(), {}

    def respond(request):
        results = [message["content"] for message in request["messages"] if message["role"] == "tool"]
        request_counts[index := len(results)] += 1
        request_numbers[index] = request_counts.total()
        response = choose_response(results, request_counts.total())
        if index != 1 and request_counts[index] == 1:
            response.resume = asyncio.Event()  # It is never set, so the process is killed during this stream.
        return response

    async def run_until(condition):
        process = await asyncio.create_subprocess_exec(sys.executable, EXAMPLE, cwd=tmp_path, env=environment)
        try:
            await wait_until(condition)
        finally:
            process.kill()
            await process.wait()

    def is_shown(chat, text):
        return any(text in shown for shown in telegram.texts(chat))

    async def has_status(status):
        if not is_shown(MANAGER, "Refund"):
            return False
        return (await Messages(f"sqlite:///{tmp_path}/sendledger.db").state.list(direction="inbound"))[
            0
        ].status == status

    provider.respond = respond
    async with TelegramServer() as telegram:
        environment = os.environ | {
            "MODEL": "openai-chat:model",
            "OPENAI_BASE_URL": f"{provider.url}/v1",
            "OPENAI_API_KEY": API_KEY,
            "TELEGRAM_TOKEN": telegram.token,
            "TELEGRAM_API_URL": telegram.url,
            "MANAGER_CHAT": f"tg:{MANAGER}",
        }
        telegram.say(CUSTOMER, "Order A1 is broken")
        await run_until(lambda: is_shown(CUSTOMER, "look (1)"))
        await run_until(lambda: has_status("waiting"))
        question = telegram.messages(MANAGER)[0]
        yes_button = question["reply_markup"]["inline_keyboard"][0][0]
        telegram.press(MANAGER, question["message_id"], yes_button["callback_data"])
        await run_until(lambda: is_shown(CUSTOMER, "Goodbye (4)"))
        await run_until(lambda: has_status("handled"))
    assert request_counts == {0: 2, 1: 1, 2: 2}
    assert_outcome(telegram.texts(MANAGER), telegram.texts(CUSTOMER), read_refunds(tmp_path), request_numbers)
