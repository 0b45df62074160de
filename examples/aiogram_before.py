"""An ordinary aiogram bot. A crash loses the updates that it has fetched, or answers them twice."""

import asyncio
import os

from aiogram import Bot, Dispatcher
from aiogram.client.session.aiohttp import AiohttpSession
from aiogram.client.telegram import TelegramAPIServer
from aiogram.types import Message

dispatcher = Dispatcher()


@dispatcher.message()
async def echo(message: Message) -> None:
    await message.answer(message.text or "I only repeat text.")


def make_bot() -> Bot:
    api = TelegramAPIServer.from_base(os.environ.get("TELEGRAM_API_URL", "https://api.telegram.org"))
    return Bot(os.environ["TELEGRAM_TOKEN"], AiohttpSession(api=api))


if __name__ == "__main__":
    asyncio.run(dispatcher.start_polling(make_bot()))
