import socket
import sys
from functools import partialmethod, wraps

import pytest

from benchmarks.fake_server import count_server_messages, start_telegram_server
from benchmarks.runner import LOOPBACK
from sendledger import Messages
from sendledger.adapters.telegram import Telegram
from tests.support.model_server import NO_TELEMETRY
from tests.support.telegram_server import TOKEN
from tests.support.tracing import reset_tracer_provider
from tests.system.docs.examples import run_examples
from tests.system.docs.pages import PAGES, WALKTHROUGHS, find_broken_links, get_page_name, list_code_blocks

PAGES_WITH_EXAMPLES = [
    page
    for page in PAGES
    if page not in WALKTHROUGHS and any(block.language == "python" for block in list_code_blocks(page))
]


@pytest.fixture(scope="module")
def telegram_url():
    with start_telegram_server() as url:
        yield url


@pytest.fixture(autouse=True)
def sandbox(monkeypatch, tmp_path, telegram_url):
    """Use an empty directory and the fake Telegram server, resolve only loopback, and make `run` exit when idle."""
    original_init, original_getaddrinfo = Telegram.__init__, socket.getaddrinfo

    @wraps(original_init)
    def init_with_fake_server(self, token, api_url=None, **options):
        original_init(self, TOKEN, api_url=telegram_url, **options)

    def resolve_only_loopback(host, *arguments, **options):
        assert host in LOOPBACK, f"an example may not contact {host}"
        return original_getaddrinfo(host, *arguments, **options)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TELEGRAM_TOKEN", TOKEN)
    for name, value in NO_TELEMETRY.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setattr(Telegram, "__init__", init_with_fake_server)
    monkeypatch.setattr(socket, "getaddrinfo", resolve_only_loopback)
    monkeypatch.setattr(Messages, "run", partialmethod(Messages.run, until_idle=True))
    monkeypatch.setattr(sys, "path", [*sys.path])
    yield
    sys.modules.pop("bot", None)  # A page may write and import this module.


@pytest.fixture
def write_page(tmp_path):
    def write(text):
        page = tmp_path / "page.md"
        page.write_text(text)
        return page

    return write


@pytest.mark.parametrize("page", PAGES_WITH_EXAMPLES, ids=get_page_name)
def test_examples_match_their_expectations(page, monkeypatch):
    if page.name == "tracing.md":
        reset_tracer_provider(monkeypatch)
    run_examples(page)


@pytest.mark.parametrize("page", PAGES, ids=get_page_name)
def test_relative_links_resolve(page):
    assert find_broken_links(page) == []


@pytest.mark.parametrize("line", ["1 + 1  # -> 3", "print(1, 2)  # -> 1 3", "x = 2  # -> 2", "assert 1 > 2"])
def test_false_or_misplaced_expectation_fails(write_page, line):
    with pytest.raises(AssertionError):
        run_examples(write_page(f"```python\nimport asyncio\nawait asyncio.sleep(0)\n{line}\n```"))


def test_missing_file_or_heading_is_a_broken_link(write_page):
    page = write_page("# A `b`, c\n[1](#a-b-c) [2](page.md#gone) [3](gone.md) [4](page.md)")
    assert find_broken_links(page) == ["page.md#gone", "gone.md"]


def test_telegram_example_uses_fake_server(write_page, telegram_url):
    previous_count = count_server_messages(telegram_url)
    page = """
```toml
channels.tg = { type = "telegram", token = "${TELEGRAM_TOKEN}", api_url = "http://127.0.0.1:1" }
```
```python
import asyncio, sendledger
messages = sendledger.Messages.from_config()
messages.enqueue_sync("tg:1", "Hello")
asyncio.run(messages.run())
```"""
    run_examples(write_page(page))
    assert count_server_messages(telegram_url) == previous_count + 1
