import os
import sys
from contextlib import AsyncExitStack
from pathlib import Path

import pytest

from sendledger import Messages
from sendledger.adapters.telegram import Telegram
from tests.support.model_server import API_KEY, ModelResponse, ModelServer
from tests.support.ports import allocate_port
from tests.support.telegram_server import TelegramServer
from tests.support.wait import wait_for_event, wait_until
from tests.system.docs.pages import ROOT, WALKTHROUGHS, get_page_name
from tests.system.docs.walkthrough import matches_output, open_walkthrough

TOKEN, CHAT = "123456:ABC-def", 12345
ANSWER = "Your order is a lamp. It left our warehouse this morning, and will reach you on Friday."
BIN_DIRECTORY = Path(sys.executable).parent


@pytest.fixture
async def telegram():
    async with TelegramServer(TOKEN) as server:
        yield server


@pytest.fixture
async def open_page(tmp_path, telegram):
    """Open a page in an empty directory, with the fake Telegram server, and free ports for the page's own servers."""
    console_port, web_port = allocate_port(), allocate_port()
    replacements = {
        "Telegram(token=": f"Telegram(api_url={telegram.url!r}, token=",
        "sendledger console": f"sendledger console --listen 127.0.0.1:{console_port}",
        "127.0.0.1:8420": f"127.0.0.1:{console_port}",
        "127.0.0.1:8000": f"127.0.0.1:{web_port}",
    }
    environment = {"PATH": f"{BIN_DIRECTORY}{os.pathsep}{os.environ['PATH']}", "UVICORN_PORT": str(web_port)}
    async with AsyncExitStack() as stack:
        yield lambda name, **variables: stack.enter_async_context(
            open_walkthrough(ROOT / "docs" / name, tmp_path, environment | variables, replacements)
        )


async def test_tutorial(open_page, telegram, tmp_path):
    page = await open_page("tutorial.md")
    await page.follow(until="kill -9")

    telegram.say(CHAT, "Where is my order?")
    await page.wait_for_output("Searching the orders")
    await wait_until(lambda: "Your" in "".join(telegram.texts(CHAT)))
    await page.follow(until="sendledger run")
    [unfinished] = telegram.messages(CHAT)
    assert unfinished["text"] != ANSWER

    await page.follow(until="sendledger status")
    state = Messages(f"sqlite:///{tmp_path}/sendledger.db").state
    await wait_until(lambda: state.list(status="handled"))
    await page.follow()
    assert [(each["message_id"], each["text"]) for each in telegram.messages(CHAT)] == [
        (unfinished["message_id"], ANSWER)
    ]

    async with ModelServer() as provider:
        provider.responses.append(ModelResponse(["On ", "Friday."]))
        await page.enter_line(f"export OPENAI_BASE_URL={provider.url}/v1 OPENAI_API_KEY={API_KEY}")
        await page.enter_line("echo When? | sendledger chat bot:messages", "... Searching the orders\nbot> On Friday.")


async def test_send_in_a_transaction(open_page, telegram):
    page = await open_page("guides/send-in-a-transaction.md", TELEGRAM_TOKEN=TOKEN)
    await page.follow()
    assert await wait_until(lambda: telegram.texts(CHAT)) == ["Order confirmed: lamp"]


async def test_update_an_alert(open_page, telegram):
    page = await open_page("guides/update-an-alert.md", TELEGRAM_TOKEN=TOKEN)
    await page.follow(until="python alert.py close")
    assert telegram.texts(CHAT) == ["Firing: the disk is full"]
    await page.follow()
    assert telegram.texts(CHAT) == ["Resolved: the disk was full"]


async def test_ask_for_approval(open_page):
    await (await open_page("guides/ask-for-approval.md")).follow()


async def test_crash_test(open_page):
    # The reader has none of the development environment's pytest plugins.
    await (await open_page("guides/crash-test.md", PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")).follow()


async def test_trace_a_message(open_page, telegram, tmp_path):
    telegram.fail(drop=True, posted=True)
    channel = Telegram(TOKEN, api_url=telegram.url, reconcile=False)
    async with Messages(f"sqlite:///{tmp_path}/sendledger.db", {"tg": channel}) as messages:
        result = await messages.send(f"tg:{CHAT}", "Your order has shipped", key="order-42")
        await wait_for_event(messages, result.id, "held")

    await (await open_page("guides/trace-a-message.md")).follow()

    assert (await messages.state.get(result.id)).status == "sent"


@pytest.mark.parametrize("page", WALKTHROUGHS, ids=get_page_name)
def test_every_walkthrough_has_a_test(page):
    assert f"test_{page.stem.replace('-', '_')}" in globals()


@pytest.mark.parametrize(
    ("expected", "actual", "is_match"),
    [
        ("a ...\nprocess 1", "a b c\nprocess  22\n", True),
        ("sent", "sent\nerror", False),
        ("a ... c", "a b", False),
        ("1 passed", "2 passed", False),
    ],
)
def test_only_ellipses_and_variable_values_may_differ(expected, actual, is_match):
    assert matches_output(expected, actual) == is_match
