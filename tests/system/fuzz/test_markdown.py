"""Rendering any text raises no exception other than `InvalidMessage`."""

from contextlib import suppress

from hypothesis import given
from hypothesis import strategies as st

from sendledger import InvalidMessage
from sendledger.adapters import markdown
from tests.adapters.test_markdown_properties import SYNTAX, units
from tests.system.fuzz.settings import fuzz_settings

EDGE_CASES = [
    *"\0\r\x0b\x0c\x85\u2028\ufdd0\ufdd1\ufeff\u200d\u0301",
    "&#0;",
    "&#xD800;",
    "[^1]",
    "- [ ] ",
    "](<",
    "](http://[",
]
fragments = st.sampled_from([*SYNTAX, *EDGE_CASES, "word", "9" * 12 + ". "]) | st.text(max_size=3)
runs = st.builds(str.__mul__, fragments, st.sampled_from([1] * 12 + [2, 3, 40, 1100]))
texts = st.builds(str.__add__, st.lists(runs, max_size=20).map("".join), st.sampled_from([""] * 30 + ["\ud800"]))
dialects = st.sampled_from([markdown.PLAIN, markdown.HTML, markdown.TELEGRAM_HTML, markdown.MARKDOWN])


@fuzz_settings(100)
@given(texts, dialects, st.sampled_from([1, 2, 7, 30, 200, 4096]), units, st.booleans(), st.booleans())
def test_text_is_split_within_limit_or_rejected(text, dialect, limit, unit, plain, mentions):
    with suppress(InvalidMessage):
        # Truncating the text bounds the run time to a few hundred parts.
        for part in markdown.split(text[-100 * limit :], dialect, limit, unit, plain=plain, mentions=mentions):
            assert part.text
            assert markdown.measure_length(part.text, unit) <= limit or not dialect.counts_markup


@fuzz_settings(60)
@given(texts.filter(lambda text: "\ud800" not in text), st.integers(1, 60))
def test_partial_markdown_can_be_closed_split_and_scanned_for_images(text, min_length):
    assert isinstance(markdown.close_partial_markdown(text), str)
    if split := markdown.split_segment(text, min_length, 2 * min_length):
        assert split[0]
    _, urls = markdown.extract_images(text)
    assert all(url.lower().startswith(("http://", "https://")) for url in urls)
