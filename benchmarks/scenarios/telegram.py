"""Durable sends over HTTP beside libraries that store nothing. All run on asyncio's own event loop."""

import asyncio
from collections.abc import Callable, Coroutine
from functools import partial
from pathlib import Path

from sendledger.adapters.telegram import Telegram
from tests.support.telegram_server import TOKEN

from ..baselines.bots import time_aiogram, time_python_telegram_bot
from ..fake_server import count_server_messages, start_telegram_server
from ..scenario import SUBJECT_NAME, Implementation, Metrics, Ratio, Scenario
from ..subject import create_messages, time_sends
from ..workload import compute_rate

CHATS = 100


def measure_sendledger(count: int, directory: Path) -> Metrics:
    def send(url: str, count: int, chats: int) -> Coroutine[None, None, float]:
        return time_sends(create_messages(directory, Telegram(TOKEN, api_url=url, rate_limit=False)), count, chats)

    return _measure_at_server(send, count, directory)


def _measure_at_server(send: Callable[[str, int, int], Coroutine[None, None, float]], count: int, _: Path) -> Metrics:
    with start_telegram_server() as url:
        seconds = asyncio.run(send(url, count, CHATS))
        return compute_rate(count, count_server_messages(url), seconds)


def _create_python_telegram_bot(in_flight: int) -> Implementation:
    measure_rate = partial(_measure_at_server, partial(time_python_telegram_bot, in_flight=in_flight))
    return Implementation(f"python-telegram-bot, {in_flight} at once", measure_rate, 1500, "python-telegram-bot")


_AIOGRAM = Implementation("aiogram", partial(_measure_at_server, time_aiogram), 8000, "aiogram")
_HTTPX = [_create_python_telegram_bot(4), _create_python_telegram_bot(CHATS)]

SCENARIO = Scenario(
    "telegram",
    f"{CHATS} chats on the fake server, without rate limits; only sendledger is durable",
    [Implementation(SUBJECT_NAME, measure_sendledger, 8000), _AIOGRAM, *_HTTPX],
    [Ratio([_AIOGRAM.name], at_least=1), Ratio([peer.name for peer in _HTTPX], at_least=3)],
)
