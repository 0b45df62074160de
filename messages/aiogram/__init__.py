"""Makes an unchanged aiogram bot durable in both directions. Needs the extra `aiogram`."""

from .polling import run_polling

__all__ = ["run_polling"]
