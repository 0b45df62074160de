import re
from typing import ClassVar

import pytest

from sendledger.adapters.markdown import (
    HTML,
    MARKDOWN,
    PLAIN,
    TELEGRAM_HTML,
    Dialect,
    Part,
    close_partial_markdown,
    escape,
    split,
)
from sendledger.adapters.markdown.segments import replace_segments
from sendledger.domain.errors import InvalidMessage


def render_texts(text, dialect=TELEGRAM_HTML, limit=4096, unit="code_points", **options):
    return [part.text for part in split(text, dialect, limit, unit, **options)]


@pytest.mark.parametrize(
    ("text", "markup"),
    [
        ("**a** *b* ~~c~~ `d<`", "<b>a</b> <i>b</i> <s>c</s> <code>d&lt;</code>"),
        ("a\nb\n\n\nc", "a\nb\n\n\nc"),
        ("<div>\n**a**\n</div>", "&lt;div&gt;\n<b>a</b>\n&lt;/div&gt;"),
        ("<std::vector> <bob@e.com>", "&lt;std::vector&gt; &lt;bob@e.com&gt;"),
        ("[error]: timeout", "[error]: timeout"),
        ("[1]: https://e.com", "[1]: https://e.com"),
        ("[a][1]\n\n[1]: https://e.com", '<a href="https://e.com">a</a>'),
        ("3. a\n7. b\n   - c\n     d", "3. a\n7. b\n   • c\n     d"),
        ("# A **b**\nc", "<b>A b</b>\nc"),
        ("> a\n> > b", "<blockquote>a\nb</blockquote>"),
        ("**a `b`**", "<b>a</b> <code>b</code>"),
        ("```py\na\n```", '<pre><code class="language-py">a</code></pre>'),
        ("```two words\na\n```", "<pre>two words\na</pre>"),
        ('![cat](https://e.com/?a&b")', '<a href="https://e.com/?a&amp;b&quot;">cat</a>'),
        ("[a](javascript:b) [c](http://localhost/)", "a (javascript:b) c (http://localhost/)"),
        ("https://e.com/__init__.py", "https://e.com/__init__.py"),
        ("|a|漢|\n|-|-:|\n|ccc|1|extra|", "<pre>a   | 漢\n----+----+------\nccc |  1 | extra</pre>"),
    ],
)
def test_telegram_html_preserves_source_text(text, markup):
    assert render_texts(text) == [markup]


def test_html_has_list_heading_and_break_tags():
    assert render_texts("## T\n\n3. a\n4. b\n9. c\n\nd\ne", HTML) == [
        '<h2>T</h2><ol start="3"><li>a</li><li>b</li></ol><ol start="9"><li>c</li></ol>d<br>e'
    ]


def test_list_numbering_continues_in_next_part():
    assert render_texts("1. first one\n2. second one", HTML, 42) == [
        "<ol><li>first one</li></ol>",
        '<ol start="2"><li>second one</li></ol>',
    ]


@pytest.mark.parametrize(
    ("text", "markup"),
    [
        ("a_b https://e.com/a_b?c=1&d=2 \\*", "a_b https://e.com/a_b?c=1&d=2 \\*"),
        ("https://e.com/~a", "<https://e.com/~a>"),
        ("````\n```\n````", "````\n```\n````"),
        ("``` `a`` ```", "``` `a`` ```"),
        ("1. a\n2. b\n9. c", "1. a\n2. b\n9\\. c"),
        ("Hi\\![a](https://e.com/(b))", "Hi\\![a](https://e.com/%28b%29)"),
        ("a~~(b)~~", "a(b)"),
        ("`    `a", "`    `a"),
        ("1. a\n   &#32;b", "1. a\n\xa0\xa0\xa0 b"),
        ("<@123> **a** - b", "<@123> **a** - b"),
    ],
)
def test_markdown_output_is_escaped(text, markup):
    assert render_texts(text, MARKDOWN) == [markup]


def test_plain_text_includes_link_urls_and_is_none_when_equal():
    assert split("**a** [b](https://e.com)", MARKDOWN, 99, "utf8")[0].plain == "a b (https://e.com)"
    assert split("a b", TELEGRAM_HTML, 99, "utf8") == [Part("a b", None)]


def test_plain_input_is_literal_but_still_escaped():
    assert split("**<a>**", TELEGRAM_HTML, 99, "utf8", plain=True) == [Part("**&lt;a&gt;**", "**<a>**")]


def test_any_value_can_be_escaped():
    assert render_texts(f"**{escape(-1.5)}** {escape(['*a*'])}") == ["<b>-1.5</b> ['*a*']"]


@pytest.mark.parametrize("text", ["", " \n\t", "\u200b", "```\n```", ">", "#", "&#32;"])
def test_invisible_text_has_no_parts(text):
    assert render_texts(text) == []


def test_lone_surrogate_is_rejected_with_its_position():
    with pytest.raises(InvalidMessage, match="surrogate at position 1"):
        render_texts("a\ud800")


@pytest.mark.parametrize("text", ["@everyone", "@**every**one", "&#64;here", "`@channel`", "<@&12>"])
def test_mass_mentions_are_neutralized(text):
    (part,) = split(text, MARKDOWN, 99, "utf8")
    assert not re.search("@(everyone|here|channel|&)", f"{part.text} {part.plain}")


def test_mentions_option_allows_mentions():
    assert render_texts("@everyone", MARKDOWN, mentions=True) == ["@everyone"]


@pytest.mark.parametrize(
    ("text", "expected_first"),
    [
        ("aaaa bbbb cc\n\nd\ne. f g hhhhhh", "aaaa bbbb cc"),
        ("aaaa bbbb cc\nd. e f hhhhhhhh", "aaaa bbbb cc"),
        ("aaaa bbbb cc. d e hhhhhhhhhh", "aaaa bbbb cc."),
        ("aaaa bbbb cc d hhhhhhhhhhhhh", "aaaa bbbb cc d"),
        ("a\n\nbbbb cccc dddd eeee", "a\n\nbbbb cccc dddd"),
        ("a " + "b" * 20, "a"),
        ("a " + "b" * 21, "a " + "b" * 18),
        ("漢" * 12 + "https://e.com/abc", "漢" * 12),
    ],
)
def test_split_prefers_largest_boundary_that_fills_a_part(text, expected_first):
    assert render_texts(text, limit=20)[0] == expected_first


def test_styles_and_fences_reopen_in_the_next_part():
    assert render_texts("**aaaa bbbb**", MARKDOWN, 10) == ["**aaaa**", "**bbbb**"]
    assert render_texts("```py\nif a:\n    b\n```", MARKDOWN, 17) == ["```py\nif a:\n```", "```py\n    b\n```"]


def test_link_is_not_split():
    assert render_texts("aaaaaaaa [b c d e](https://e.com)", limit=12) == [
        "aaaaaaaa",
        '<a href="https://e.com">b c d e</a>',
    ]


def test_link_longer_than_limit_becomes_text():
    url = "https://e.com/" + "x" * 50
    assert "".join(render_texts(f"[a]({url})", MARKDOWN, 30)) == f"a ({url})"


def test_grapheme_longer_than_limit_is_preserved():
    text = "e" + "\u0301" * 200
    assert "".join(render_texts(text, limit=30)) == text


def test_telegram_counts_visible_text_but_caps_bytes_and_entities():
    assert len(render_texts("**" + "<" * 4096 + "**")) == 1
    link_parts = render_texts(f"[a](https://e.com/{'x' * 1000}) " * 90)
    assert max(len(part.encode()) for part in link_parts) <= 32768
    assert "".join(link_parts).count("<a ") == 90
    bold_counts = [part.count("<b>") for part in render_texts("**a** " * 250)]
    assert (len(bold_counts), sum(bold_counts)) == (3, 250)
    assert max(bold_counts) <= 100


@pytest.mark.parametrize("dialect", [TELEGRAM_HTML, MARKDOWN, HTML])
def test_appended_text_does_not_change_earlier_parts(dialect):
    text = "Some **bold words** here. A [link](https://e.com) too.\n\n- an item\n- `code`\n\n" * 12
    final = render_texts(text, dialect, 150)
    for end in range(200, len(text), 13):
        stable_parts = render_texts(close_partial_markdown(text[:end]), dialect, 150)[:-2]
        assert stable_parts == final[: len(stable_parts)]


@pytest.mark.parametrize(
    "text",
    [">" * 3000 + "ж", "- " * 3000 + "ж", "*a _b " * 1500 + "ж" + " b_ a*" * 1500, "![" * 1500 + "ж" + "](u)" * 1500],
    ids=["quotes", "lists", "styles", "images"],
)
@pytest.mark.parametrize("dialect", [PLAIN, HTML, TELEGRAM_HTML, MARKDOWN])
def test_deep_nesting_keeps_its_text(text, dialect):
    assert "".join(render_texts(text, dialect)).count("ж") == 1


@pytest.mark.parametrize(
    ("prefix", "expected"),
    [
        ("a **b", "a **b**"),
        ("a **b ", "a **b**"),
        ("a **", "a"),
        ("a **b*", "a **b**"),
        ("**a _b `c", "**a _b `c`_**"),
        ("a `", "a"),
        ("see [the do", "see the do"),
        ("see [docs](https://e.c", "see docs"),
        ("see **[docs](", "see **docs**"),
        ("```py\na **b", "```py\na **b\n```"),
        ("```py\na\n``", "```py\na\n```"),
        ("> ```\n> a", "> ```\n> a\n> ```"),
        ("a\n-", "a\n"),
        ("a \\", "a"),
    ],
)
def test_partial_markdown_is_closed(prefix, expected):
    assert close_partial_markdown(prefix) == expected


@pytest.mark.parametrize(
    "text", ["2*3 and snake_case", "* a\n* b", "**a** [b](c) `*`", "*a\n\nb", "```\n*a\n```", "a[0] ~5", "a\n"]
)
def test_complete_markdown_is_unchanged(text):
    assert close_partial_markdown(text) == text


def test_custom_dialect_defines_styles_links_and_mentions():
    class AngleBracketDialect(Dialect):
        escapes: ClassVar = {"&": "&amp;", "<": "&lt;", ">": "&gt;"}
        styles: ClassVar = {"bold": ("*", "*"), "code_block": ("```\n", "\n```")}
        links = True

        def link(self, inner, url):
            return f"<{self.text(url)}|{inner}>"

        def enable_mentions(self, markup):
            return markup.replace("@here", "<!here>")

    text = "# T\n[a](https://e.com) _b_ <!here> @here\n```\n<\n```"
    assert render_texts(text, AngleBracketDialect(), mentions=True) == [
        "*T*\n<https://e.com|a> b &lt;!here&gt; <!here>\n```\n&lt;\n```"
    ]


def test_max_lines_limits_lines_per_part():
    class SingleLineDialect(Dialect):
        styles: ClassVar = {"bold": ("\x02", "\x02")}
        max_lines = 1

    assert render_texts("**a\nb**\n\nc d", SingleLineDialect()) == ["\x02a\x02", "\x02b\x02", "c d"]
    assert render_texts("a\rb\r\nc\n", SingleLineDialect(), plain=True) == ["a", "b", "c"]


@pytest.mark.parametrize(
    "text", ["2*3*4 = 24", "2**3**4", "area 10*20 and 30*40", "x**2 + y**2", "3*x + 2*y", "(1+2)*3*(4+5)"]
)
def test_multiplication_keeps_its_asterisks(text):
    assert [part.text for part in split(text, TELEGRAM_HTML, 100, "code_points")] == [text]


def test_table_preserves_multiplication_urls_and_strikethrough():
    cells = "2*3*4 | https://e.com/__init__.py | ~~$10~~ $5"
    assert render_texts(f"| a | b | c |\n|-|-|-|\n| {cells} |", PLAIN)[0].splitlines()[-1] == cells


@pytest.mark.parametrize("text", ["**注意：**这是重点。**“引号”**后面", "これは**「重要」**です", "**결과(요약)**는"])
def test_cjk_bold_needs_no_spaces(text):
    assert render_texts(text, TELEGRAM_HTML) == [re.sub(r"\*\*(.+?)\*\*", r"<b>\1</b>", text)]


def test_emphasis_that_starts_like_a_formula_is_parsed():
    assert render_texts("USD**100** (see)*note*", TELEGRAM_HTML) == ["USD<b>100</b> (see)<i>note</i>"]


def test_parts_are_filled_up_to_the_entity_limit():
    assert [text.count("<b>") for text in render_texts("**a**\n" * 250)] == [100, 100, 50]


def test_oversized_link_after_other_parts_becomes_text():
    url = "https://e.com/" + "x" * 26
    assert render_texts(f"[a](https://e.com) and so on\n\n{'b' * 30}\n\n[c]({url})", HTML, 45) == [
        '<a href="https://e.com">a</a> and so on',
        "b" * 30,
        f"c ({url})",
    ]


def test_nul_in_text_does_not_shift_the_markup_of_later_spans():
    assert render_texts("a\0<\0" + " b" * 5, limit=8, plain=True) == ["a\0&lt;\0 b b", "b b b"]
    assert render_texts("a\0< **b** `<`") == ["a\0&lt; <b>b</b> <code>&lt;</code>"]


@pytest.mark.parametrize("text", ["a", "bug: @bob", "a@e.com", "tg://user?id=1 @bob", "TG:USER", "tg://resolve @bob"])
def test_selected_mention_pattern_finds_the_same_mentions(text):
    pattern = TELEGRAM_HTML.select_mention_pattern(text)
    assert (pattern.findall(text) if pattern else []) == TELEGRAM_HTML.mention.findall(text)


@pytest.mark.parametrize(
    ("text", "separator", "expected"),
    [
        ("a\nb", "\n", "a\nb"),
        ("x x\na\nbx\nx", "\n", "(x x)\na(\nbx)(\nx)"),
        ("a\n\nb\nx\nc\n\nd", "\n\n", "a(\n\nb\nx\nc)\n\nd"),
    ],
)
def test_replace_segments_replaces_each_matching_segment_once(text, separator, expected):
    assert replace_segments(text, re.compile("x"), separator, "({})".format) == expected
