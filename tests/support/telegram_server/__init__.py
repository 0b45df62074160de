"""A fake Telegram Bot API server on loopback, which rejects what Telegram rejects.

In a test: `async with TelegramServer() as server`. As a process: `python -m tests.support.telegram_server`.
"""

from .server import TOKEN, Fault, Request, TelegramServer

__all__ = ["TOKEN", "Fault", "Request", "TelegramServer"]
