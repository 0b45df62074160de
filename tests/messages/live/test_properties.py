"""Any Markdown, split into any chunks, read back by parsers that share no code with the renderer."""

import asyncio

import regex
from hypothesis import given, settings
from hypothesis import strategies as st

from sendledger import Body
from sendledger.adapters import Capabilities
from sendledger.adapters.markdown import TELEGRAM_HTML, split_segment
from sendledger.adapters.support.previews import PreviewRenderer
from sendledger.replay.live.pagination import PreviewPaginator
from sendledger.replay.live.text_buffer import TextBuffer
from tests.adapters.test_markdown_properties import (
    SIZES,
    extract_visible_text,
    extract_words,
    for_each_dialect,
    markdown,
    property_settings,
    units,
)

texts = st.lists(markdown, min_size=1, max_size=6).map(" ".join)
chunk_sizes = st.lists(st.integers(1, 40), min_size=1, max_size=5)


def split_into_chunks(text, sizes):
    while text:
        sizes = [*sizes[1:], sizes[0]]
        yield text[: sizes[0]]
        text = text[sizes[0] :]


def split_into_segments(chunks, min_length, max_length):
    segments, remainder = [], ""
    for chunk in chunks:
        remainder += chunk
        while match := split_segment(remainder, min_length, max_length):
            segments, remainder = [*segments, match[0]], match[1]
    return [*segments, remainder]


@for_each_dialect
@settings(property_settings, max_examples=40)
@given(texts, chunk_sizes, st.integers(40, 90), units, st.booleans())
def test_previews_and_final_are_valid_within_limit_and_complete(dialect, text, sizes, limit, unit, append_only):
    renderer, buffer = PreviewRenderer(Capabilities(text_limit=limit, text_unit=unit), dialect), TextBuffer()
    paginator = PreviewPaginator(buffer, renderer, None, "NO_REPLY", plain=False)

    def read(parts):
        for markup in (item for part in parts for item in (part.text, renderer.append_interrupted_marker(part.text))):
            visible = extract_visible_text(markup, dialect)
            assert markup.strip()
            assert SIZES[unit](visible if dialect is TELEGRAM_HTML else markup) <= limit
        return extract_words("".join(extract_visible_text(part.text, dialect) for part in parts))

    async def stream():
        for number, chunk in enumerate(split_into_chunks(text, sizes)):
            buffer.chunks.append(chunk)
            buffer.progress = "<b>*busy* `" if number % 3 == 0 else None
            shown = read(
                (
                    await paginator.take_snapshot(with_text=True, append_only=append_only, has_native_progress=False)
                ).pages
            )
            # Only an incomplete link URL is withheld, or text that an append-only stream could not retract.
            assert shown == extract_words(buffer.text) or append_only or "](" in buffer.text

    asyncio.run(stream())
    assert read(renderer.plan_final_edits("id", Body(text), ())) == extract_words(text)


@property_settings
@given(texts, chunk_sizes, st.integers(1, 60), st.integers(20, 60))
def test_segments_are_complete_and_independent_of_chunks(text, sizes, min_length, length_margin):
    expected = split_into_segments([text], min_length, min_length + length_margin)
    assert split_into_segments(split_into_chunks(text, sizes), min_length, min_length + length_margin) == expected
    assert extract_words("".join(expected)) == extract_words(text)
    assert all(len(segment) <= min_length + length_margin for segment in expected[:-1])


@property_settings
@given(st.lists(st.sampled_from(["👩‍👩‍👧", "🇫🇷", "e\u0301", "👍🏽", "漢"]), min_size=30, max_size=90), chunk_sizes)
def test_no_segment_ends_inside_grapheme(graphemes, sizes):
    segments = split_into_segments(split_into_chunks("".join(graphemes), sizes), 10, 20)
    assert [item for segment in segments for item in regex.findall(r"\X", segment)] == graphemes


def test_text_after_opening_fence_is_not_repeated():
    assert "".join(split_into_segments(["```py да\n" + "line\n" * 20], 10, 40)).count("да") == 1


def test_split_reopens_fence_and_ignores_paragraphs_in_code():
    code = "```py\n" + "line one\n\n" * 6 + "```\n\nafter"
    assert split_into_segments([code], 10, 100) == [code.removesuffix("\n\nafter"), "after"]
    assert all(segment.startswith("```py\n") for segment in split_into_segments([code], 10, 40)[:-1])
