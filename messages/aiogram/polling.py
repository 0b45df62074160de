"""Runs an aiogram dispatcher on the engine's poller instead of aiogram's."""

import asyncio
from typing import Any, Unpack
from urllib.request import getproxies

from aiogram import Bot, Dispatcher
from aiogram.exceptions import TelegramBadRequest, TelegramForbiddenError
from aiogram.methods import TelegramMethod
from aiogram.types import Update

from ...domain.errors import InvalidConfig
from ...domain.options import AdapterOptions
from ..client import Messages
from ..config import DEFAULT_DATABASE
from ..inbound.message import InboundMessage
from .channel import PassthroughTelegram, is_query
from .fsm import ROLLBACK_CONTEXTS_KEY, UNDO_LOG_KEY, RollbackFSMContext, enable_rollback
from .middleware import DurableSendMiddleware, OutcomeUnknown
from .undo_log import UndoLog

_METHOD_PATH = "/bot{token}/{method}"


async def run_polling(
    dispatcher: Dispatcher,
    bot: Bot,
    database: str = DEFAULT_DATABASE,
    *,
    channel: str = "aiogram",
    handle_signals: bool = True,
    **channel_options: Unpack[AdapterOptions],
) -> None:
    """Replace `dispatcher.start_polling(bot)`. Runs until it is cancelled, or with `handle_signals` until a signal.

    The ledger is at the URL `database`. `channel` names the bot's channel, and `channel_options` configure it. Raises
    `InvalidConfig` for an invalid option, or if the bot's session has an unsupported API address or proxy.
    """
    options: AdapterOptions = {"timeout": bot.session.timeout, **channel_options}
    adapter = PassthroughTelegram(bot.token, _get_api_url(bot), dispatcher.resolve_used_update_types(), **options)
    messages = Messages(database, {channel: adapter}, webhooks=None)
    middleware = DurableSendMiddleware(messages, channel, bot)
    context = {"dispatcher": dispatcher, "bots": (bot,), **dispatcher.workflow_data}
    context.pop("bot", None)

    async def feed_update(inbound: InboundMessage) -> None:
        update = Update.model_validate(inbound.raw, context={"bot": bot})
        states: list[RollbackFSMContext] = []
        undo_log = UndoLog(inbound, messages.state)
        data: dict[str, Any] = {"bots": (bot,), ROLLBACK_CONTEXTS_KEY: states, UNDO_LOG_KEY: undo_log}
        with middleware.bind_inbound(inbound):
            try:
                if isinstance(method := await dispatcher.feed_update(bot, update, **data), TelegramMethod):
                    await bot(method)
            except (TelegramBadRequest, TelegramForbiddenError) as error:
                # A rerun would be rejected again.
                detail = adapter.secrets.redact(error.message)
                inbound.logger.error("%s: its handler ended at Telegram's error: %s", inbound.id, detail)
            except (Exception, asyncio.CancelledError) as error:
                for state in states:
                    await state.roll_back()
                if not isinstance(error, OutcomeUnknown):
                    raise
                await inbound.give_up(error.message)
            finally:
                undo_log.is_closed = True

    for register in (messages.on_message, messages.on_edit, messages.on_reaction, messages.on_action):
        register(feed_update)
    # A query has its own partition, but shares its chat's session so that `erase` finds it.
    messages.route(lambda envelope: f"{channel}:{envelope.incoming.target.id}" if is_query(envelope.incoming) else None)
    await dispatcher.emit_startup(bot=bot, **context)
    # Added last, so that the bot's own request middlewares still see each call.
    bot.session.middleware.register(middleware)
    dispatcher.update.outer_middleware.register(enable_rollback)
    try:
        await (messages.run() if handle_signals else _run_until_cancelled(messages))
    finally:
        bot.session.middleware.unregister(middleware)
        dispatcher.update.outer_middleware.unregister(enable_rollback)
        async with bot.session:
            await dispatcher.emit_shutdown(bot=bot, **context)


async def _run_until_cancelled(messages: Messages) -> None:
    async with messages:
        await asyncio.Event().wait()


def _get_api_url(bot: Bot) -> str:
    base = bot.session.api.base
    if not base.endswith(_METHOD_PATH):
        raise InvalidConfig(f"the bot's API address must end in {_METHOD_PATH}, got {base!r}")
    if getattr(bot.session, "proxy", None) and "https" not in getproxies():
        raise InvalidConfig("polls and sends do not use the session's proxy: set HTTPS_PROXY as well")
    return base.removesuffix(_METHOD_PATH)
