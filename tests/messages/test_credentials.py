"""No credential reaches an event, a log line or an error."""

import logging
from traceback import format_exception

import pytest

from sendledger import InvalidConfig, Messages
from sendledger.adapters.telegram import Telegram
from tests.support.engines import FAST_RETRY
from tests.support.telegram_server import TOKEN, TelegramServer

pytestmark = pytest.mark.both_databases

SECRET = TOKEN.partition(":")[2]


def raise_with_token(*_):
    raise RuntimeError(f"cannot reach /bot{TOKEN}/sendMessage")


@pytest.fixture
async def harness(database_url, caplog):
    """An engine with two channels, and an assertion on everything that it has stored and logged."""
    caplog.set_level(logging.DEBUG)
    async with TelegramServer() as server:
        channels = {
            name: Telegram(token, server.url, rate_limit=False, reconcile=False, **FAST_RETRY)
            for name, token in [("tg", TOKEN), ("other", "7:another-token")]
        }
        async with Messages(database_url, channels) as messages:

            async def assert_redacted(*results):
                events = [await messages.state.history(summary.id) for summary in await messages.state.list()]
                written = repr([results, events, await messages.state.channel("tg")]) + caplog.text
                assert "[redacted]" in written
                assert SECRET not in written

            yield messages, server, assert_redacted


@pytest.mark.parametrize("status", [400, 401, 403, 502])
async def test_token_in_platform_response_is_redacted(harness, status):
    messages, server, assert_redacted = harness
    server.fail(status, f"cannot serve /bot{TOKEN}/sendMessage")
    await assert_redacted(await messages.send("tg:1", "hello"))


@pytest.mark.parametrize("method", ["send", "render", "needs_preparation"])
async def test_token_in_adapter_exception_is_redacted(harness, method):
    messages, _, assert_redacted = harness
    setattr(messages.channels["tg"], method, raise_with_token)
    await messages.enqueue("tg:1", "hello")
    await messages.until_idle()
    await assert_redacted()


@pytest.mark.parametrize(("hook", "to"), [("before_send", "tg:1"), ("after_commit", "tg:1"), ("on_failed", "other:1")])
async def test_any_channels_token_in_hook_exception_is_redacted(harness, hook, to):
    messages, server, assert_redacted = harness
    getattr(messages, hook)(raise_with_token)
    if hook == "on_failed":
        server.fail(403)
    result = await messages.send(to, "hello")
    await messages.until_idle()
    await assert_redacted(result)


async def test_token_in_send_context_reason_is_redacted(harness):
    messages, _, assert_redacted = harness
    async with messages.send_context("tg:1", "hello") as context:
        await assert_redacted(await context.fail(f"cannot reach /bot{TOKEN}"))


@pytest.mark.parametrize(
    "line", [f'token = "{TOKEN} "x', f'tokn = "{TOKEN}"', f'token = ["{TOKEN}"]', f'token = "bot/{TOKEN}"']
)
def test_configuration_error_omits_token(tmp_path, line):
    (path := tmp_path / "sendledger.toml").write_text(f'[channels.tg]\ntype = "telegram"\n{line}')
    with pytest.raises(InvalidConfig) as raised:
        Messages.from_config(path)
    assert SECRET not in "".join(format_exception(raised.value))
