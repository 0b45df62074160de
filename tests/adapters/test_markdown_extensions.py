"""Spoilers, mentions of one user, and a platform's native tokens."""

import re

import pytest

from sendledger import InvalidMessage, escape, mention
from sendledger.adapters.discord import Discord
from sendledger.adapters.markdown import PLAIN, TELEGRAM_HTML, Dialect, MarkdownDialect, Part, split, split_segment
from sendledger.adapters.slack.dialect import MRKDWN
from sendledger.adapters.support.previews import PreviewRenderer
from sendledger.adapters.support.renderer import Renderer
from sendledger.domain.batch import Unit
from sendledger.domain.capabilities import Capabilities
from sendledger.domain.message import Sender
from tests.adapters.test_markdown import render_texts

DISCORD = Discord.dialect


class TokenDialect(MarkdownDialect):
    tokens = re.compile(r"<(?:t:\d+:R|:\w+:\d+|https://[^\s<>|]+\|[^<>]+)>")

    def mention_user(self, inner, user_id):
        return f"<@{user_id}>"


TOKENS = TokenDialect()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("It is ||forty two||.", "It is [forty two]."),
        ("||a|| ||b\nc||", "[a] [b\nc]"),
        ("||**a** b|| **c ||d||**", "[<b>a</b> b] <b>c [d]</b>"),
        ("||a **b|| c**", "[a <b>b</b>] <b>c</b>"),
        ("答案是||四十二||。", "答案是[四十二]。"),
        ("- ||`@ada`||", "• [@\u200bada]"),
        ('"||a||"', '"[a]"'),
    ],
)
def test_spoiler_is_rendered(text, expected):
    assert render_texts(text) == [expected.replace("[", "<tg-spoiler>").replace("]", "</tg-spoiler>")]


@pytest.mark.parametrize("text", ["a || b || c", "a||b||c", "f()||g()||h", "'a'||b||'c'", "||x||_2", "||a\n\nb||"])
def test_operator_is_not_a_spoiler(text):
    assert render_texts(text) == [text]


@pytest.mark.parametrize("text", ["`||a||`", "||a `b||`", escape("||a||"), "|a|b|c|d|e|\n|-|-|-|-|-|\n| ||b|| |"])
def test_code_tables_and_escaped_text_have_no_spoiler(text):
    assert "spoiler" not in render_texts(text)[0]


def test_spoiler_keeps_its_markers_in_plain_text():
    assert render_texts("||a||", PLAIN) == ["||a||"]
    assert split("||aa bb||", TELEGRAM_HTML, 3, "utf8") == [
        Part("<tg-spoiler>aa</tg-spoiler>", "||\u2060aa\u2060||"),
        Part("<tg-spoiler>bb</tg-spoiler>", "||\u2060bb\u2060||"),
    ]


@pytest.mark.parametrize("text", [mention(7, "Ada"), mention(Sender("7", "Ada")), "[Ada](tg://user?id=7)"])
def test_user_mention_needs_no_mentions_option(text):
    assert render_texts(f"**Hi** {text}") == ['<b>Hi</b> <a href="tg://user?id=7">Ada</a>']


def test_mention_name_is_literal():
    assert render_texts("Hi!" + mention("7", "*a*](b) <@ada>")) == [
        'Hi!<a href="tg://user?id=7">*a*](b) &lt;@\u200bada&gt;</a>'
    ]


def test_mention_id_is_passed_unchanged():
    assert render_texts(mention("a_b_ (c):%20", "Ada"), TOKENS) == ["<@a_b_ (c):%20>"]


def test_mention_falls_back_to_text_that_notifies_nobody():
    assert render_texts(mention("7", "Ada"), PLAIN) == ["@Ada"]
    assert render_texts(mention("not a number", "ada")) == ["@\u200bada"]
    assert split(mention("7", "ada"), TELEGRAM_HTML, 99, "utf8")[0].plain == "@\u200bada"
    assert render_texts(f"|a|\n|-|\n|{mention('7', 'ada')}|")[0].endswith("\n@\u200bada</pre>")


def test_mention_is_rendered_where_markdown_is_sent_verbatim():
    class VerbatimDialect(Dialect):
        parses_markdown = False

    assert render_texts(f"**a** {mention('7', 'A.')} b", VerbatimDialect()) == ["**a** @A. b"]


def test_escaped_mention_notifies_nobody():
    for text in escape(mention("7", "Ada")), f"[Ada]({escape('mention:7')})":
        assert "<@" not in render_texts(text, TOKENS, mentions=True)[0]


@pytest.mark.parametrize("user", ["", None, True, 1.5])
def test_invalid_user_is_rejected(user):
    with pytest.raises(InvalidMessage, match=f"user must be .* not {user!r}"):
        mention(user, "Ada")


@pytest.mark.parametrize("token", ["<t:1:R>", "<:_a_:1>", "<https://e.com/*a*|b c>"])
def test_token_passes_through_only_in_markdown(token):
    for template in "{}", "a **{}** b", "- {0}{0}", "`{}`", "```\n{}\n```":
        assert render_texts(template.format(token), TOKENS) == [template.format(token)]
    assert render_texts(escape(token), TOKENS) == render_texts(token, TOKENS, plain=True) == [TOKENS.text(token)]


def test_token_is_not_split():
    assert render_texts("aaaaaaaa <https://e.com|b c d e>", TOKENS, 28) == ["aaaaaaaa", "<https://e.com|b c d e>"]


def test_placeholder_syntax_in_the_text_is_preserved():
    assert render_texts("<t:1:R> \ufdd10\ufdd1", TOKENS) == ["<t:1:R> \ufdd10\ufdd1"]


@pytest.mark.parametrize("dialect", [TELEGRAM_HTML, DISCORD])
def test_fallback_keeps_a_spoiler_hidden(dialect):
    renderer = Renderer(Capabilities(text_limit=100), dialect)
    [part] = split("**Who?** `a || b` ||the *butler*||", dialect, 100, "utf16")
    [fallback] = renderer.render_fallback(Unit("text", part.text, part.plain))
    opener, closer = dialect.styles["spoiler"]
    assert fallback.text == f"Who? {dialect.prose('a || b', False)} {opener}the butler{closer}"


@pytest.mark.parametrize("prefix", ["", "It was ", "It was definitely and certainly "])
def test_segments_keep_a_spoiler_hidden(prefix):
    segments, rest = [], f"{prefix}||{'secret ' * 20}secret|| after all"
    while pair := split_segment(rest, 20, 40):
        segments, rest = [*segments, pair[0]], pair[1]
    markup = " ".join(text for segment in (*segments, rest) for text in render_texts(segment))
    assert markup.count("secret") == 21
    assert re.sub("<tg-spoiler>.*?</tg-spoiler>", "", markup).split() == f"{prefix} after all".split()


@pytest.mark.parametrize(
    ("dialect", "text", "expected"),
    [
        (MRKDWN, "Hi <@U1>", "Hi &lt;\u200b@U1&gt;"),
        (DISCORD, "Hi <@7>", "Hi <\u200b@7>"),
        (TELEGRAM_HTML, "Hi [Ada](tg://user?id=7)", "Hi Ada"),
        (TELEGRAM_HTML, "[Ada](https://example.com)", '<a href="https://example.com">Ada</a>'),
    ],
)
def test_preview_has_no_native_mention(dialect, text, expected):
    [page] = PreviewRenderer(Capabilities(text_limit=100), dialect).render_pages(text, plain=False)
    assert page.text.replace("\\", "") == expected


@pytest.mark.parametrize("letter", ["é", "\u0131", "\u0130", "\u017f"])
def test_telegram_neutralizes_a_literal_name_after_any_non_ascii_letter(letter):
    (part,) = split(f"{letter}@ada", TELEGRAM_HTML, 4096, "utf16", plain=True)
    assert part.text == f"{letter}@\u200bada"
