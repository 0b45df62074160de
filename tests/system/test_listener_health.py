"""What `status` shows for a Telegram listener that has just started."""

import asyncio

import pytest

from sendledger.adapters.telegram import Telegram, receiver
from sendledger.ops.cli import main
from tests.support.listeners import SETTINGS, SHORT_LEASE_SECONDS, create_recording_engine, get_listener_problem
from tests.support.telegram_server import TOKEN, TelegramServer
from tests.support.wait import wait_until


async def test_restart_clears_the_problem_without_waiting_for_a_long_poll(sqlite_url, monkeypatch):
    monkeypatch.setattr(receiver, "POLL_SECONDS", 600)

    def create_engine(token):
        channel = Telegram(token, server.url, **SETTINGS)
        return create_recording_engine(sqlite_url, channel, lease=SHORT_LEASE_SECONDS)[0]

    async def is_healthy():
        health = await messages.state.hearing("chat")
        return health.last_good_at is not None and health.problem is None

    async with TelegramServer() as server:
        async with create_engine("123456:revoked") as messages:
            await wait_until(lambda: get_listener_problem(messages))
        async with create_engine(TOKEN) as messages:
            await wait_until(is_healthy)
            await wait_until(lambda: len(server.calls("getUpdates")) > 1)
    assert [fields["timeout"] for fields in server.calls("getUpdates")] == [0, 600]


async def test_status_distinguishes_an_unreported_poll_from_a_failure(sqlite_url, tmp_path, capsys):
    (config := tmp_path / "sendledger.toml").write_text(f'database = "{sqlite_url}"')

    def run_status():
        with pytest.raises(SystemExit):
            main(["status", "--config", str(config)])

    async with TelegramServer() as server:
        messages, _ = create_recording_engine(sqlite_url, Telegram(TOKEN, server.url, **SETTINGS), lease=600)
        async with messages:
            await asyncio.to_thread(run_status)
    assert capsys.readouterr().out.splitlines()[-1].split() == ["chat", "not", "reported", "yet", "none"]
