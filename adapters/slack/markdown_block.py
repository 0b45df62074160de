"""Adds a markdown block to a message with a table or a heading, which mrkdwn cannot express.

The unit keeps its mrkdwn, for notifications and as the fallback. Slack does not document what notifies in a markdown
block, so a text with a mention gets none.
"""

import re

from msgspec.structs import replace

from ...domain.batch import Unit
from ...domain.content import Body
from ..markdown import MarkdownDialect, split
from ..markdown.preprocessor import get_parser
from ..markdown.table_source import CELL_PREFIX, Table, split_at_tables
from ..support.previews import PreviewRenderer
from ..support.renderer import get_sole_text_unit
from .dialect import MRKDWN
from .requests import MARKDOWN_FIELD

MAX_BLOCK_LENGTH = 12_000

_HEADING_OR_TABLE = re.compile(r"^ {0,3}(?:#{1,6} |[-=|: ]{3,}\r?$)", re.MULTILINE)
_REQUIRES_MRKDWN = re.compile(r"<[@#!]|@(?:here|channel|everyone)", re.IGNORECASE)
"""A mention or a date token."""
_UNESCAPED_PIPE = re.compile(r"(?<!\\)((?:\\\\)*)\|")
_DELIMITERS = {"Left": ":--", "Center": ":-:", "Right": "--:"}


class _SlackMarkdown(MarkdownDialect):
    crowd, mention = MRKDWN.crowd, MRKDWN.mention


_MARKDOWN = _SlackMarkdown()


class MarkdownPreviewRenderer(PreviewRenderer):
    def render_final_units(self, message_id: str, body: Body) -> list[Unit]:
        return add_markdown_block(super().render_final_units(message_id, body), body)


def add_markdown_block(units: list[Unit], body: Body) -> list[Unit]:
    """Return `units`, the rendering of `body`, with a markdown block on the one that has the whole text, if better."""
    if body.plain or body.native or not _HEADING_OR_TABLE.search(body.text):
        return units
    if (text_unit := get_sole_text_unit(units)) is None or _REQUIRES_MRKDWN.search(body.text + text_unit.text):
        return units
    if not (markdown := _render_block(body.text)):
        return units
    return [replace(unit, native={MARKDOWN_FIELD: markdown}) if unit is text_unit else unit for unit in units]


def has_markdown_block(unit: Unit) -> bool:
    return MARKDOWN_FIELD in (unit.native or ())


def _render_block(text: str) -> str | None:
    """Return `text` as unambiguous Markdown, or None if it has no heading or top-level table, or is too long."""
    assert MRKDWN.tokens is not None
    if MRKDWN.tokens.search(text) or (sections := split_at_tables(text)) is None:
        return None
    if len(sections) == 1 and not _has_heading(text):
        return None
    pieces = [_render_table(item) if isinstance(item, Table) else _render_markdown(item) for item in sections]
    markdown = "\n\n".join(filter(None, pieces))
    return markdown if len(markdown) <= MAX_BLOCK_LENGTH else None


def _has_heading(text: str) -> bool:
    for event in get_parser().events(text):
        match event:
            case {"Start": {"Heading": _}}:
                return True
    return False


def _render_table(table: Table) -> str:
    rows = [list(map(_render_cell, row)) for row in table.rows]
    rows.insert(1, [_DELIMITERS.get(alignment, "---") for alignment in table.alignments])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _render_cell(source: str) -> str:
    return _UNESCAPED_PIPE.sub(r"\1\\|", _render_markdown(source)[len(CELL_PREFIX) :]).replace("\n", " ")


def _render_markdown(text: str) -> str:
    return "\n".join(part.text for part in split(text, _MARKDOWN, 2 * MAX_BLOCK_LENGTH, "code_points"))
