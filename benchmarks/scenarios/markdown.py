"""Rendering Markdown as Telegram messages, in CPU time: long documents, short messages and one huge nested list."""

from collections.abc import Callable, Sequence
from pathlib import Path
from time import process_time

lazy import telegramify_markdown

from sendledger.adapters import Body
from sendledger.adapters.telegram import Telegram
from tests.support.telegram_server import TOKEN

from .. import sample_documents, sample_text
from ..runner import run_in_new_process
from ..scenario import SUBJECT_NAME, Implementation, Metrics, Ratio, Scenario, UpperBound
from ..workload import get_peak_rss_mb

type Render = Callable[[str], list[str]]
"""Returns the text of each message."""

BASELINE = "telegramify-markdown"
DOCUMENT_RATE, MESSAGE_TIME = "documents, KB/s", "200-byte message, µs"
LIST_TIME, LIST_PEAK = "nested list, ms", "nested list, peak RSS, MB"
DOCUMENT_COUNT = 10
MESSAGES_PER_KILOBYTE = 10
TELEGRAM_TEXT_LIMIT = 4096


def measure_sendledger(kilobytes: int, directory: Path) -> Metrics:
    return _measure_rendering(_create_renderer(), kilobytes) | run_in_new_process(_render_nested_list, kilobytes)


def measure_telegramify(kilobytes: int, directory: Path) -> Metrics:
    def render_text(text: str) -> list[str]:
        plain_text, entities = telegramify_markdown.convert(text)
        return [part for part, _ in telegramify_markdown.split_entities(plain_text, entities, TELEGRAM_TEXT_LIMIT)]

    return _measure_rendering(render_text, kilobytes)


def _create_renderer() -> Render:
    adapter = Telegram(TOKEN)

    def render_text(text: str) -> list[str]:
        adapter.validate(body := Body(text))
        return [unit.text for unit in adapter.render("id", body)]

    return render_text


def _measure_rendering(render_text: Render, kilobytes: int) -> Metrics:
    documents = [
        sample_documents.create_document(seed, kilobytes * 1000 // DOCUMENT_COUNT) for seed in range(DOCUMENT_COUNT)
    ]
    messages = sample_text.create_texts(kilobytes * MESSAGES_PER_KILOBYTE)
    # The first call pays for lazy imports.
    render_text(sample_documents.create_document(DOCUMENT_COUNT, 10_000))
    return {
        DOCUMENT_RATE: len("".join(documents).encode()) / 1000 / _time_rendering(render_text, documents),
        MESSAGE_TIME: 1e6 * _time_rendering(render_text, messages) / len(messages),
    }


def _render_nested_list(kilobytes: int) -> Metrics:
    seconds = _time_rendering(_create_renderer(), [sample_documents.create_nested_list(kilobytes * 1000)])
    return {LIST_TIME: seconds * 1000, LIST_PEAK: get_peak_rss_mb()}


def _time_rendering(render_text: Render, texts: Sequence[str]) -> float:
    """Return the CPU seconds. Raise if a rendering has less than half of the words of its text."""
    started_at = process_time()
    renderings = list(map(render_text, texts))
    seconds = process_time() - started_at
    for text, parts in zip(texts, renderings, strict=True):
        source_count, rendered_count = len(text.split()), sum(len(part.split()) for part in parts)
        if 2 * rendered_count < source_count:
            raise RuntimeError(f"a text of {source_count:,} words was rendered as {rendered_count:,} words")
    return seconds


SCENARIO = Scenario(
    "markdown",
    f"this many KB, as {DOCUMENT_COUNT} documents and as one nested list",
    [
        Implementation(SUBJECT_NAME, measure_sendledger, 1000),
        Implementation(BASELINE, measure_telegramify, 1000, BASELINE),
    ],
    [
        Ratio([BASELINE], at_least=2, metric=DOCUMENT_RATE),
        UpperBound(LIST_TIME, limit=2000),
        UpperBound(LIST_PEAK, limit=150),
    ],
)
