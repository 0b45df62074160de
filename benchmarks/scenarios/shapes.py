"""Messages and conversations unlike those of the other scenarios, through the Telegram adapter's rendering."""

import asyncio
from collections.abc import Callable
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import Any

from sendledger import File
from sendledger.adapters.telegram import Telegram

from .. import sample_text
from ..scenario import RATE, Implementation, Metrics, Scenario
from ..subject import CHANNEL, NoOpAdapter, create_messages, require_all_sent

SENDERS = 100

_SECTION = "## Step {0}\n\nRun **{1}** and see [this](https://example.com/{0}).\n\n- `a`\n- _b_\n\n```sh\nmake\n```\n\n"


class RenderingAdapter(NoOpAdapter):
    capabilities, dialect = Telegram.capabilities, Telegram.dialect


def _create_markdown(number: int, size: int) -> dict[str, Any]:
    section_count = size // len(_SECTION.format(1000, "the check")) + 1
    return {"text": "".join(_SECTION.format(number + index, "the check") for index in range(section_count))}


def _create_non_latin(number: int) -> dict[str, Any]:
    return {"text": f"注文{number}を発送しました。 Ваш заказ в пути. طلبك في الطريق 👩🏽‍🚀 " * 2}


def _create_attachment(number: int) -> dict[str, Any]:
    return {"text": "Your report", "attachments": [File(b"%08d" % number * (1 << 17), "report.pdf")]}


def _create_plain(number: int) -> dict[str, Any]:
    return {"text": f"{_TEXT} {number}"}


_TEXT = sample_text.create_prose_texts(1)[0]


def measure_rate(
    create_content: Callable[[int], dict[str, Any]], has_new_chats: bool, count: int, directory: Path
) -> Metrics:
    adapter = RenderingAdapter()

    async def run_sender(messages: Any, first: int) -> None:
        for number in range(first, count, SENDERS):
            await messages.send(f"{CHANNEL}:{number if has_new_chats else first}", **create_content(number))

    async def run() -> float:
        async with create_messages(directory, adapter) as messages:
            started_at = perf_counter()
            await asyncio.gather(*(run_sender(messages, first) for first in range(SENDERS)))
            seconds = perf_counter() - started_at
            await require_all_sent(messages, count)
        return seconds

    seconds = asyncio.run(run())
    return {RATE: count / seconds, "platform calls/s": adapter.received / seconds}


SCENARIO = Scenario(
    "shapes",
    f"{SENDERS} senders, a no-op adapter that renders as Telegram does",
    [
        Implementation("short Markdown", partial(measure_rate, partial(_create_markdown, size=1), False), 10_000),
        Implementation("100 KB of Markdown", partial(measure_rate, partial(_create_markdown, size=100_000), False), 40),
        Implementation("other scripts", partial(measure_rate, _create_non_latin, False), 10_000),
        Implementation("a 1 MiB attachment", partial(measure_rate, _create_attachment, False), 200),
        Implementation("a new conversation each", partial(measure_rate, _create_plain, True), 100_000),
    ],
    [],
    runs=1,
)
