"""The `Dialect` base class, which describes a platform's markup. The base class produces plain text."""

import re
from collections.abc import Mapping
from typing import ClassVar

from .spans import format_url_suffix

_LABEL = r"[^\W_][\w-]{0,62}+"
_VALID_URL = re.compile(
    rf"(?i:https?)://(?:[^\s/?#@]++@)??{_LABEL}(?:\.{_LABEL})++\.?(?::\d{{1,5}})?(?:[/?#][^\x00-\x1f\x7f]*+)?"
    r"|(?i:mailto):[^\s@]+@\S+"
)

AT_NAME = r"@(?<![A-Za-z0-9]@)(?!(?<=[^\W_]@)[\w-]+\.\w)(?=[\w\"'.@-])"
"""A `Dialect.mention` pattern for `@name`. It does not match in an e-mail address."""


class Dialect:
    """Subclass it, and override what the platform does differently. No method raises.

    A method named after an element returns that element's markup. A `text` or `url` parameter is unescaped, and an
    `inner` parameter is finished markup.
    """

    escapes: ClassVar[Mapping[str, str]] = {}
    """Replacements that escape text, applied in order."""
    styles: ClassVar[Mapping[str, tuple[str, str]]] = {}
    """The opening and closing markup of `bold`, `italic`, `strike`, `spoiler`, `code` and `code_block`.

    A missing style is dropped, except that `||spoiler||` then keeps its markers as text.
    """
    tokens: re.Pattern[str] | None = None
    """Matches a whole token of the platform in Markdown source, such as `<t:1:R>` or `<url|label>`.

    A match is not parsed as Markdown and is never split, and `token` writes it. It is ordinary text in code, a table,
    a link's label and `plain` text, and after `escape`. A token must start with ASCII punctuation, and cannot contain a
    backtick or a line break. `crowd` still applies to its markup.
    """
    line_break = "\n"
    links = False
    """Whether links are supported. If False, the URL follows the label as text."""
    headings = False
    """Whether headings are supported. If False, a heading is bold."""
    block_tags = False
    """Whether blocks are tags. If True, `list_block` and `item` write lists, and no line breaks surround a block."""
    nested_quotes = True
    styled_code = True
    """Whether code may be nested in a style or a link."""
    always_marks_code = False
    """Whether the markup of code never equals that of prose. If True, the two are not compared for each piece."""
    crowd: re.Pattern[str] | None = None
    """Matches the start of a mass mention, up to the position where a zero-width space neutralises it."""
    mention: re.Pattern[str] | None = None
    """Matches the fixed syntax that opens any mention, such as `<@`, and none of the name or id."""
    user_mention: re.Pattern[str] | None = None
    """Matches the platform's own syntax for a mention of one user in Markdown source, such as `<@7>`.

    An edit notifies nobody, so a streamed reply that matches is posted as a new message.
    """
    mentions_in_urls = False
    """Whether `/@name` in a URL notifies, where the caller allows mentions."""
    parses_markdown = True
    """If False, Markdown is sent verbatim."""

    counts_markup = True
    """Whether the limit counts the markup, or only the visible text."""
    max_bytes: int | None = None
    """An additional limit on the markup's UTF-8 length."""
    max_entities: int | None = None
    """The maximum number of styles, links and blocks in one part."""
    max_lines: int | None = None
    """The maximum number of lines in one part."""

    def text(self, text: str) -> str:
        """Return `text` escaped."""
        for character, replacement in self.escapes.items():
            if character in text:
                text = text.replace(character, replacement)
        return text

    def prose(self, text: str, starts_line: bool) -> str:
        """Return `text` outside code, escaped and with its line breaks. `starts_line` is whether it begins a line."""
        return self.text(text).replace("\n", self.line_break)

    def marker(self, marker: str) -> str:
        """Return the markup of `marker`, a list item's bullet or number with its indentation."""
        return self.prose(marker, True)

    def style(self, kind: str, inner: str) -> str:
        """Wrap `inner` in the style `kind`. Outer whitespace stays outside, as most chat markup requires."""
        pair = self.styles.get(kind)
        if pair is None or not (stripped := inner.strip()):
            return inner
        if len(stripped) == len(inner):
            return f"{pair[0]}{inner}{pair[1]}"
        before, _, after = inner.partition(stripped)
        return f"{before}{pair[0]}{stripped}{pair[1]}{after}"

    def code(self, text: str) -> str:
        """Return `text` as inline code. If the result equals `prose`, its mentions are neutralised."""
        return self.style("code", self.prose(text, False))

    def code_block(self, text: str, language: str) -> str:
        """Return `text` as a code block. `language` may be empty."""
        if pair := self.styles.get("code_block"):
            return f"{pair[0]}{self.text(text)}{pair[1]}"
        return self.prose(text, True)

    def link(self, inner: str, url: str) -> str:
        """Return a link to `url` with the label `inner`."""
        return inner + format_url_suffix(inner, url)

    def mention_user(self, inner: str, user_id: str) -> str | None:
        """Return the markup that notifies the sender `user_id`, whose name is `inner`, or None if there is none.

        It renders `sendledger.mention`, whether or not the message allows mass mentions. `inner` has no leading `@`.
        `user_id` is any string, so return None unless it is a valid id. For None, and in `Part.plain`, the text is
        `@name` and notifies nobody. The markup is never split.
        """
        return None

    def token(self, text: str) -> str:
        """Return the markup of `text`, a match of `tokens`."""
        return text

    def heading(self, inner: str, level: int) -> str:
        """Return `inner` as a heading of `level` 1 to 6."""
        return inner

    def quote(self, inner: str) -> str:
        """Return `inner` as a block quote."""
        return "> " + inner.replace("\n", "\n> ")

    def list_block(self, inner: str, start: int | None) -> str:
        """Return a list of the items in `inner`, numbered from `start`, or with bullets if that is None."""
        return inner

    def item(self, inner: str) -> str:
        """Return `inner` as a list item."""
        return inner

    def join(self, pieces: list[str]) -> str:
        """Concatenate adjacent `pieces` of markup."""
        return "".join(pieces)

    def keeps_styles(self, markup: str, count: int) -> bool:
        """Return whether the platform parses all `count` styles in `markup`. If not, the part is sent unstyled."""
        return True

    def allows_link(self, url: str) -> bool:
        """Return whether the platform accepts a link to `url`. If not, the URL follows the label as text."""
        return _VALID_URL.fullmatch(url) is not None

    def get_mention_pattern(self) -> re.Pattern[str] | None:
        """Return the pattern that literal text must not match: `mention`, or `crowd` if only that is defined."""
        return self.mention or self.crowd

    def select_mention_pattern(self, text: str) -> re.Pattern[str] | None:
        """Return `get_mention_pattern()`, or a faster equivalent for `text` and its slices. None is for no match."""
        return self.get_mention_pattern()

    def is_mention_link(self, url: str) -> bool:
        """Return whether a link to `url` is a mention. It then keeps only its label if `url` is escaped."""
        return False

    def neutralize_mass_mentions(self, text: str) -> str:
        """Return `text`, a part's markup or plain text, without mass mentions. Skipped if mentions are allowed."""
        return text if self.crowd is None else self.crowd.sub("\\g<0>\u200b", text)

    def enable_mentions(self, markup: str) -> str:
        """Return `markup` with its mentions in the platform's syntax. Called only if mentions are allowed."""
        return markup


PLAIN = Dialect()
