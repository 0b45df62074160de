"""The same bot, durable in both directions. Only the last line differs."""

import asyncio

from aiogram_before import dispatcher, make_bot

from sendledger.messages.aiogram import run_polling

if __name__ == "__main__":
    asyncio.run(run_polling(dispatcher, make_bot()))
