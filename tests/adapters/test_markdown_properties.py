"""Properties of rendered Markdown, checked by parsers that share no code with the renderer."""

import re
from html.parser import HTMLParser

import pytest
import regex
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from sendledger.adapters.markdown import HTML, MARKDOWN, PLAIN, TELEGRAM_HTML, close_partial_markdown, escape, split
from sendledger.adapters.markdown.parser import parse
from sendledger.adapters.markdown.render import has_visible_text, split_spans
from sendledger.domain.errors import InvalidMessage

property_settings = settings(max_examples=100, derandomize=True, deadline=None, database=None)
for_each_dialect = pytest.mark.parametrize(
    "dialect", [PLAIN, HTML, TELEGRAM_HTML, MARKDOWN], ids=["plain", "html", "telegram", "markdown"]
)

SIZES = {
    "code_points": len,
    "utf16": lambda text: len(text.encode("utf-16-le")) // 2,
    "utf8": lambda text: len(text.encode()),
}
# Words are Cyrillic, which distinguishes them from markup, URLs and code languages.
WORDS = ["да", "нет", "слово", "ж" * 30]
SYNTAX = [
    *'*_`~[]()<>&#|\\!-+=:."\t\n ',
    *["**", "__", "~~", "||", "```", "\n```\n", "\n```py\n", "\n\n", "\r\n", "  ", "    ", "\n> ", "\n- ", "\n  - "],
    *["\n1. ", "\n7) ", "\n# ", "\n---\n", "\n|-|-|\n", "<b>", "<!--", "&amp;", "&#10;", "]: ", "!["],
    *["](https://e.com/a_b) ", "](nowhere) ", " https://e.com/_a_/b ", "<https://e.com>", "@everyone"],
    *["👩‍👩‍👧", "🇫🇷", "e\u0301", "漢", "。"],
]
markdown = st.lists(st.sampled_from(WORDS * 6 + SYNTAX), max_size=40).map("".join)
characters = st.characters(codec="utf-8", exclude_characters="\ufdd0")
values = st.one_of(st.text(characters), markdown)
units = st.sampled_from(sorted(SIZES))
limits = st.one_of(st.integers(20, 120), st.just(4096))

COMMONMARK = MarkdownIt("commonmark").enable(["strikethrough", "table"])
TELEGRAM_TAGS = {"b", "i", "s", "a", "code", "pre", "blockquote", "tg-spoiler"}
HTML_TAGS = {"strong", "em", "del", "a", "code", "pre", "blockquote", "ul", "ol", "li", "br"}
HTML_TAGS |= {f"h{level}" for level in range(1, 7)}


class StrictHtml(HTMLParser):
    def __init__(self, markup, tags):
        super().__init__()
        self.tags, self.open, self.visible_text = tags, [], ""
        assert not re.search(r"&(?!amp;|lt;|gt;|quot;)", markup)
        assert not re.search(r"[<>]", re.sub(r'</?[\w-]+(?: \w+="[^"<>]*")?>', "", markup))
        self.feed(markup)
        self.close()
        assert not self.open

    def handle_starttag(self, tag, attributes):
        assert tag in self.tags
        assert "code" not in self.open
        assert tag == "code" or "pre" not in self.open
        assert (tag == "li") == (self.open[-1:] in (["ul"], ["ol"]))
        if self.tags is TELEGRAM_TAGS:
            assert tag not in self.open
            assert tag not in ("code", "pre") or set(self.open) <= {"pre", "blockquote"}
        if tag == "a":
            assert dict(attributes)["href"].startswith("https://e.com")
        if tag == "br":
            self.visible_text += "\n"
        else:
            self.open.append(tag)

    def handle_endtag(self, tag):
        assert self.open.pop() == tag

    def handle_data(self, data):
        self.visible_text += data


def extract_markdown_text(markup):
    visible_text = ""
    for block in COMMONMARK.parse(markup + "\n\nEND"):
        assert block.type not in ("html_block", "code_block", "table_open", "hr")
        visible_text += block.content if block.type == "fence" else ""
        for token in block.children or ():
            assert token.type not in ("html_inline", "image")
            visible_text += token.content
    assert block.type == "paragraph_close", "a fence was left open"
    return visible_text.removesuffix("END")


def extract_visible_text(markup, dialect):
    """Return the text that a reader sees. Fail on markup that the platform would reject or misparse."""
    if dialect is MARKDOWN:
        return extract_markdown_text(markup)
    if dialect is PLAIN:
        return markup
    return StrictHtml(markup, TELEGRAM_TAGS if dialect is TELEGRAM_HTML else HTML_TAGS).visible_text


def extract_words(text):
    return re.sub("[^а-я]", "", text)


def assert_valid_parts(text, dialect, limit, unit):
    parts = split(text, dialect, limit, unit)
    visible_texts = [extract_visible_text(part.text, dialect) for part in parts]
    for part, visible in zip(parts, visible_texts, strict=True):
        assert part.text.strip()
        assert part.plain != part.text
        assert SIZES[unit](visible if dialect is TELEGRAM_HTML else part.text) <= limit
        assert dialect is not MARKDOWN or "@everyone" not in f"{part.text} {part.plain}"
    assert extract_words("".join(visible_texts)) == extract_words(text)
    assert extract_words("".join(part.plain or part.text for part in parts)) == extract_words(text)


@for_each_dialect
@property_settings
@given(markdown, limits, units)
def test_parts_are_valid_within_limit_and_lose_no_word(dialect, text, limit, unit):
    assert_valid_parts(text, dialect, limit, unit)


@for_each_dialect
@settings(property_settings, max_examples=10)
@given(markdown, limits, units)
def test_streamed_prefixes_are_valid_and_lose_no_word(dialect, text, limit, unit):
    for end in range(len(text) + 1):
        closed = close_partial_markdown(text[:end])
        # Only the incomplete URL of a link is withheld.
        assert extract_words(closed) == extract_words(text[:end]) or "](" in text[:end]
        assert_valid_parts(closed, dialect, limit, unit)


@property_settings
@given(markdown, limits)
def test_markdown_output_adds_no_visible_marker(text, limit):
    def extract_markers(actual):
        return re.sub(r"[^*_~`\\\[\]]", "", actual)

    # A link longer than the limit shows its URL, so the URL must contain no marker.
    text = text.replace("a_b", "ab")
    actual = "".join(extract_visible_text(part.text, MARKDOWN) for part in split(text, MARKDOWN, limit, "utf8"))
    expected = "".join(span.text for span in parse(text, MARKDOWN, False))
    assert extract_markers(actual) == extract_markers(expected)


@for_each_dialect
@property_settings
@given(values, st.sampled_from(["{}", "a {} b", "**a {} b**", "<div>\na{}b"]))
def test_escaped_value_renders_verbatim(dialect, value, template):
    expected = template.replace("**", "").format(value)
    parts = split(template.format(escape(value)), dialect, 9999, "utf8", mentions=True)
    actual = "".join(extract_visible_text(part.text, dialect) for part in parts)
    if dialect.mention:
        actual, expected = actual.replace("\u200b", ""), expected.replace("\u200b", "")
    if not parts:
        assert not regex.sub(r"[\s\p{Cf}\x1c-\x1f]", "", expected)
    elif dialect is MARKDOWN:
        # Markdown cannot carry a NUL, or every kind of space.
        assert "".join(actual.split()) == "".join(expected.replace("\0", "\ufffd").split())
    else:
        assert actual == expected


@for_each_dialect
@property_settings
@given(
    st.lists(st.sampled_from([*"ab1.)-+=#>:|!(]@'\n\n  \xa0\x85\u2028é&", "@here", "http://e.com"])).map("".join)
    | values,
    limits,
    units,
    st.booleans(),
)
def test_the_fast_path_agrees_with_the_parser(dialect, text, limit, unit, mentions):
    expected = split_spans(parse(text, dialect, mentions), dialect, limit, unit, mentions)
    assert split(text, dialect, limit, unit, mentions=mentions) == expected


@for_each_dialect
@property_settings
@given(
    st.lists(st.sampled_from([*SYNTAX, "a", "1", "\u200b", "[]()", "&#32;"]), max_size=4).map("".join), st.booleans()
)
def test_has_visible_text_agrees_with_split(dialect, text, plain):
    assert has_visible_text(text, dialect, plain=plain) == bool(split(text, dialect, 4096, "utf16", plain=plain))


@property_settings
@given(
    st.lists(st.sampled_from(["👩‍👩‍👧", "🇫🇷", "e\u0301", "👍🏽", "각", "a"]), min_size=1, max_size=150), limits, units
)
def test_no_grapheme_is_split(graphemes, limit, unit):
    parts = split("".join(graphemes), PLAIN, limit, unit)
    assert [grapheme for part in parts for grapheme in regex.findall(r"\X", part.text)] == graphemes


@for_each_dialect
@property_settings
@given(st.text(st.characters()) | markdown, st.integers(0, 20), units, st.booleans())
def test_split_raises_only_invalid_message(dialect, text, limit, unit, plain):
    try:
        parts = split(close_partial_markdown(text), dialect, limit, unit, plain=plain)
    except InvalidMessage:
        assert limit < 5 or re.search("[\ud800-\udfff]", text)
    else:
        assert dialect is TELEGRAM_HTML or all(SIZES[unit](part.text) <= limit for part in parts)
