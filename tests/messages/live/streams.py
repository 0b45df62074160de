"""Producers that wait for their previews, so that tests do not depend on timing."""

from sendledger.adapters.telegram import Telegram
from sendledger.messages.injection import MessagesWithRuntime
from tests.support.engines import FAST_RETRY
from tests.support.telegram_server import TOKEN
from tests.support.wait import wait_until

FAST_PREVIEWS = {"preview_interval": 0.005}
INTERRUPTED_MARKER = "\n(interrupted)"

PAGES = ["first part of it all", "second part of it all", "third part of it all"]
ANSWER = "\n\n".join(PAGES)
PAGED = {"text_limit": 42, "caption_limit": 0}
"""A channel on which `ANSWER` is previewed as `PAGES`."""


async def wait_for_texts(bot, *texts):
    await wait_until(lambda: bot.platform.texts() == list(texts))


async def append_and_wait(bot, live, text, *texts):
    """Append `text`, and wait until the chat shows `texts`, or else the text so far, and that is recorded."""
    await live.append(text)
    await wait_for_texts(bot, *texts or [live.text.strip()])
    await wait_for_preview_confirmed(bot, live.id)


async def wait_for_preview_confirmed(messages, id):
    async def has_no_call_in_flight():
        return (await messages.state.get(id)).live.in_flight_call is None

    await wait_until(has_no_call_in_flight)


async def wait_for_previewer(live):
    """Wait until the previewer has read the text and has no update left to make."""
    await wait_until(lambda: not live._previews.buffer.changed.is_set())


async def stream_chunks(*chunks):
    for chunk in chunks:
        yield chunk


def create_telegram_messages(database_url, url, runtime=None, **options):
    channel = Telegram(TOKEN, url, **FAST_RETRY | FAST_PREVIEWS | {"rate_limit": False} | options)
    return MessagesWithRuntime(database_url, {"tg": channel}, runtime=runtime)
