"""Renders Markdown as a platform's markup, in parts that each fit its limit and are valid on their own.

`parser` turns the text into a flat list of spans. `splitter` slices that list, and `serializer` writes each slice in a
`Dialect`. A slice is measured by serializing it, so escaping and reopened styles count against the limit.
"""

from .commonmark import MARKDOWN, MarkdownDialect
from .dialect import AT_NAME, PLAIN, Dialect
from .html import HTML, TELEGRAM_HTML, HtmlDialect, TelegramHtml
from .images import extract_images
from .mentions import neutralize_mentions
from .preprocessor import escape
from .render import has_visible_text, split, split_verbatim
from .size_limit import Part, measure_length
from .streaming import close_partial_markdown, split_segment
from .user_mentions import disable_user_mentions, has_user_mention, mention

__all__ = [
    "AT_NAME",
    "HTML",
    "MARKDOWN",
    "PLAIN",
    "TELEGRAM_HTML",
    "Dialect",
    "HtmlDialect",
    "MarkdownDialect",
    "Part",
    "TelegramHtml",
    "close_partial_markdown",
    "disable_user_mentions",
    "escape",
    "extract_images",
    "has_user_mention",
    "has_visible_text",
    "measure_length",
    "mention",
    "neutralize_mentions",
    "split",
    "split_segment",
    "split_verbatim",
]
