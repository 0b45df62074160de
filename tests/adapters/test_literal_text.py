"""On every platform, literal text and code mention nobody, and Markdown makes no client fetch an image."""

import json
import re
from itertools import product

import pytest
from markdown_it import MarkdownIt

from sendledger import escape
from sendledger.adapters.feishu import dialect as feishu
from sendledger.adapters.markdown import MarkdownDialect, split, split_segment
from sendledger.adapters.qq import QQ
from sendledger.adapters.registry import list_adapter_types, load_adapter
from sendledger.adapters.slack.dialect import MRKDWN, to_markdown
from sendledger.adapters.support.previews import PreviewRenderer
from sendledger.adapters.support.renderer import Renderer
from sendledger.adapters.tlon import story
from sendledger.domain.capabilities import Capabilities
from sendledger.domain.content import Attachment, Body
from sendledger.domain.receipt import ReceiptPart
from sendledger.replay.live.pagination import PreviewPaginator
from sendledger.replay.live.text_buffer import TextBuffer

DIALECTS = {name: load_adapter(name).dialect for name in list_adapter_types() if name not in ("qa", "feishu", "qq")} | {
    "feishu": feishu.CardDialect(),
    "feishu-text": feishu.TextDialect(),
    "feishu-raw": feishu.RawDialect(),
    "qq": QQ("1", "secret", markdown=True).dialect,
    "qq-text": QQ("1", "secret", markdown=False).dialect,
}
CAPABILITIES = Capabilities(text_limit=500, caption_limit=500, edit=True, upload=True)

AT_NAME = r"(?<![A-Za-z0-9])@[\w\"]"
FEISHU = r"<at\s", ["<at id=ou_1></at>", "<at id=all></at>", '<at user_id="all"></at>']
QQ_SYNTAX = r"<qqbot-|<[@#]!?\w|@everyone", ['<qqbot-at-user id="A1" />', "<qqbot-at-everyone />", "<@!1>", "@everyone"]
# For each dialect: a pattern for what the platform parses as a mention, and examples.
MENTIONS = {
    "discord": (r"<[@#][!&]?\d+>|@everyone|@here", ["<@12>", "<@!12>", "<@&12>", "<#12>", "@everyone", "@here"]),
    "feishu": FEISHU,
    "feishu-raw": FEISHU,
    "feishu-text": FEISHU,
    "google-chat": (r"<users/|<chat-user", ["<users/12>", "<users/all>", '<chat-user data-user="users/12">']),
    "matrix": (r"@room\b|@[\w.]+:\w", ["@room", "@ada:example.org"]),
    "mattermost": (rf"{AT_NAME}|\B~\w", ["@ada", "@channel", "x.@developers", "_@ada", "~town-square"]),
    "nextcloud-talk": (AT_NAME, ["@ada", "@all", '@"ada lovelace"', '@"group/admin"']),
    "nostr": (r"nostr:n(?:pub|profile)1", ["nostr:npub1qqqq", "nostr:nprofile1qqqq"]),
    "qq": QQ_SYNTAX,
    "qq-text": QQ_SYNTAX,
    "slack": (r"<[@#!]\w", ["<@U12>", "<#C12>", "<!subteam^S12>", "<!here>", "@channel"]),
    "synology-chat": (AT_NAME, ["@ada", "@channel"]),
    "teams": (r"<at>", ["<at>Ada</at>"]),
    "telegram": (rf"{AT_NAME}|tg://user", ["@ada_lovelace", "tg://user?id=12"]),
    "twitch": (AT_NAME, ["@ada"]),
    "whatsapp": (AT_NAME, ["@15550100"]),
}
WITHOUT_TEXT_MENTIONS = {"imessage", "irc", "line", "signal", "tlon", "zalo", "zalo-personal"}
"""These have no mention syntax, or take a mention only as a field beside the text."""

for_each_mention = pytest.mark.parametrize(
    ("name", "mention"), [(name, mention) for name, (_, examples) in MENTIONS.items() for mention in examples]
)
for_each_dialect = pytest.mark.parametrize("name", DIALECTS)


def render_all(name, body):
    """Return the markup and plain text of a send, a caption, an edit, a preview and their fallbacks."""
    renderer = Renderer(CAPABILITIES, DIALECTS[name])
    image = Attachment("image", "a.png", digest="0")
    units = [
        *renderer.render("id", body),
        *renderer.render("id", Body(body.text, body.plain, (image,), mentions=body.mentions)),
        *renderer.render_edit("id", body, [ReceiptPart("1")]),
    ]
    units += [fallback for unit in units for fallback in renderer.render_fallback(unit)]
    previews = PreviewRenderer(CAPABILITIES, DIALECTS[name]).render_pages(body.text, plain=body.plain)
    return [text for unit in (*units, *previews) for text in (unit.text, unit.plain) if text]


def find_mentions(name, texts):
    return [text for text in texts if re.search(MENTIONS[name][0], text)]


def test_every_platform_is_classified():
    assert MENTIONS.keys() | WITHOUT_TEXT_MENTIONS == DIALECTS.keys()


@for_each_mention
@pytest.mark.parametrize("mentions", [False, True])
def test_plain_text_mentions_nobody(name, mention, mentions):
    assert find_mentions(name, render_all(name, Body(f"From {mention}", plain=True, mentions=mentions))) == []


@for_each_mention
@pytest.mark.parametrize("mentions", [False, True])
def test_escaped_value_mentions_nobody(name, mention, mentions):
    templates = ["{}", "**a** {}", "> - *{}*", "# {}", "[{}](https://e.com)", "[a]({})"]
    templates += ["|a|\n|-|\n|{}|", "|a|\n|-|\n|b|{}|"]
    for template in templates:
        texts = render_all(name, Body(template.format(escape(mention)), mentions=mentions))
        assert texts
        assert find_mentions(name, texts) == [], template


CODE_TEMPLATES = [
    "x `{}`",
    "**x `{}`**",
    "x `` ` {} ``",
    "```\n{}\n```",
    "````\n``` {}\n````",
    "    {}",
    "|a|\n|-|\n|`{}`|",
]
CODE_TEMPLATES += ["[x `{}`](https://e.com)", "[x `{}`](https://e.com/" + "a" * 600 + ")"]
MARKED_CODE = re.compile(r"<(code|pre)\b.*?</\1>|(?<![`\u2060])(`+)(?![`\u2060]).*?(?<![`\u2060])\2(?!`)", re.DOTALL)


@pytest.mark.parametrize("name", [name for name in MENTIONS if name != "feishu-raw"])
@pytest.mark.parametrize("mentions", [False, True])
def test_code_without_markup_mentions_nobody(name, mentions):
    renderer = Renderer(CAPABILITIES, DIALECTS[name])
    has_code_markup = DIALECTS[name].code("a") != "a"
    for template, mention in product(CODE_TEMPLATES, MENTIONS[name][1]):
        units = renderer.render("id", Body(template.format(mention), mentions=mentions))
        texts = [MARKED_CODE.sub(" ", unit.text) if has_code_markup else unit.text for unit in units]
        texts += [unit.plain for unit in units if unit.plain]
        texts += [fallback.text for unit in units for fallback in renderer.render_fallback(unit)]
        assert units
        assert find_mentions(name, texts) == [], template


def test_code_mentions_nobody_when_the_limit_has_no_room_for_its_markup():
    parts = split("```" + "a" * 20 + "\n@ada\n```", DIALECTS["mattermost"], 20, "code_points")
    assert [part.text for part in parts] == ["@\u200bada"]


@pytest.mark.parametrize(
    ("name", "expected"),
    [("twitch", "@ada @\u200bbob"), ("mattermost", "@ada `@bob`"), ("telegram", "@ada <code>@bob</code>")],
)
def test_only_code_without_markup_is_changed(name, expected):
    assert split("@ada `@bob`", DIALECTS[name], 500, "code_points")[0].text == expected


@for_each_mention
async def test_progress_line_mentions_nobody(name, mention):
    buffer = TextBuffer()
    buffer.progress = f"Asking {mention}"
    paginator = PreviewPaginator(buffer, PreviewRenderer(CAPABILITIES, DIALECTS[name]), None, "NO_REPLY", plain=False)
    [page] = (await paginator.take_snapshot(with_text=True, append_only=False, has_native_progress=False)).pages
    assert find_mentions(name, [page.text, page.plain or ""]) == []


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("slack", f"<{escape('@U12')}>"),
        ("slack", f"<{escape('!here')}>"),
        ("google-chat", f"<{escape('users/all')}>"),
        ("mattermost", f"**a**{escape('@ada')}"),
        ("mattermost", f"[{escape('https://e.com/@ada')}](https://f.com)"),
        ("mattermost", escape("a" * 500 + "@ada")),
        ("matrix", escape("https://matrix.to/#/@ada:example.org")),
        ("matrix", f"[a]({escape('https://matrix.to/#/@ada:example.org')})"),
        ("discord", escape("https://e.com/@everyone")),
    ],
    ids=lambda value: value[:40],
)
def test_surrounding_text_does_not_complete_a_mention(name, text):
    parts = split(text, DIALECTS[name], 500, "code_points", mentions=True)
    assert find_mentions(name, [part.text for part in parts]) == []


def test_segment_split_keeps_escape_sequence_whole():
    assert split_segment("a" * 19 + escape("@ada"), 10, 20) == ("a" * 19, escape("@ada"))


@pytest.mark.parametrize(
    ("name", "text", "mentions", "expected"),
    [
        ("slack", "<@U12>", False, "<@U12>"),
        ("slack", "<!here>", True, "<!here>"),
        ("discord", "<@&12>", True, "<@&12>"),
        ("mattermost", f"@{escape('ada.lovelace')}", False, "@ada.lovelace"),
        ("mattermost", escape("\\") + "@ada", False, "@ada"),
        ("nextcloud-talk", '@"ada lovelace"', False, '@"ada lovelace"'),
        ("telegram", "[Ada](tg://user?id=12)", True, 'href="tg://user?id=12"'),
        ("google-chat", "<users/12>", True, '<chat-user data-user="users/12">'),
        ("feishu", "<at id=ou_1></at>", True, "<at id=ou_1></at>"),
        ("feishu-raw", '<at user_id="ou_1"></at>', True, '<at user_id="ou_1"></at>'),
        ("matrix", "@ada:example.org", True, "@ada:example.org"),
    ],
)
def test_unescaped_mention_works_beside_escaped_value(name, text, mentions, expected):
    [part] = split(f"{escape('Hello!')} {text}", DIALECTS[name], 500, "code_points", mentions=mentions)
    assert expected in part.text


def test_unescaped_mention_survives_plain_fallback():
    renderer = Renderer(CAPABILITIES, MRKDWN)
    [unit] = renderer.render("id", Body(f"**Ask** <@U1> about {escape('<@U2>')}"))
    assert [unit.text for unit in renderer.render_fallback(unit)] == ["Ask <@U1> about &lt;\u200b@U2&gt;"]


@for_each_dialect
@pytest.mark.parametrize("text", ["ada@example.com", "josé@example.com", "2 @ $5", "https://e.com/@ada"])
def test_text_that_only_resembles_a_mention_is_unchanged(name, text):
    for body in Body(text, plain=True, mentions=True), Body(escape(text), mentions=True):
        if name != "feishu-raw" or body.plain:
            assert set(render_all(name, body)) == {text}


def test_tlon_text_has_no_ship_node():
    [part] = split("Ask ~sampel-palnet", story.StoryDialect(), 500, "code_points", plain=True, mentions=True)
    assert json.dumps(story.build_story(part.text, None, None)) == '[{"inline": ["Ask ~sampel-palnet"]}]'


@pytest.mark.parametrize("name", [name for name, dialect in DIALECTS.items() if dialect.links])
@pytest.mark.parametrize(
    "text",
    [
        "![a](https://e.com/a.png)",
        "Look!![a](https://e.com/a.png)",
        "\\![a](https://e.com/a.png)",
        "![a][b]\n\n[b]: https://e.com/a.png",
        "[![a](https://e.com/a.png)](https://e.com)",
        '<img src="https://e.com/a.png">',
        escape("https://e.com/![a](https://e.com/a.png)b"),
        "https://e.com/!![a](https://e.com/a.png)",
    ],
)
def test_no_image_syntax_reaches_the_platform(name, text):
    dialect = DIALECTS[name]
    for plain in False, True:
        [part] = split(text, dialect, 500, "code_points", plain=plain)
        assert "png" in part.text
        if isinstance(dialect, MarkdownDialect) or dialect is MRKDWN:
            # A Slack stream takes Markdown. Some platforms' parsers have no autolinks.
            markdown = to_markdown(part.text) if dialect is MRKDWN else part.text
            assert "<img" not in MarkdownIt().disable("autolink").render(markdown)
        else:
            assert "<img" not in part.text
