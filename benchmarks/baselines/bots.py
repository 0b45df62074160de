"""Telegram libraries. They store nothing, and send the text as it is. A sender returns the seconds it took."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

from tests.support.telegram_server import TOKEN

from ..workload import run_conversations


def _create_aiogram_bot(url: str) -> Any:
    from aiogram import Bot
    from aiogram.client.session.aiohttp import AiohttpSession
    from aiogram.client.telegram import TelegramAPIServer

    return Bot(TOKEN, AiohttpSession(api=TelegramAPIServer.from_base(url)))


@asynccontextmanager
async def run_aiogram_echo(url: str, _: Path) -> AsyncIterator[None]:
    """Its dispatcher's defaults: a task for each update, confirmed before it is handled, in no order."""
    from aiogram import Dispatcher

    dispatcher = Dispatcher()

    @dispatcher.message()
    async def echo(message):
        await message.answer(message.text)

    polling = asyncio.create_task(dispatcher.start_polling(_create_aiogram_bot(url), handle_signals=False))
    try:
        yield
    finally:
        await dispatcher.stop_polling()
        await polling


async def time_aiogram(url: str, count: int, chats: int) -> float:
    async with _create_aiogram_bot(url) as bot:
        # Its models are built on first use, which is start-up and not sending.
        await bot.get_me()
        return await run_conversations(bot.send_message, count, chats)


async def time_python_telegram_bot(url: str, count: int, chats: int, *, in_flight: int) -> float:
    """httpx's pool slows with the number of queued requests, so on loopback a few at a time can be faster than all."""
    from telegram import Bot
    from telegram.request import HTTPXRequest

    slots = asyncio.Semaphore(in_flight)
    async with Bot(TOKEN, base_url=f"{url}/bot", request=HTTPXRequest(read_timeout=30, pool_timeout=30)) as bot:

        async def send(chat: int, text: str) -> None:
            async with slots:
                await bot.send_message(chat, text)

        return await run_conversations(send, count, chats)
