"""Renders a text that has a table or a heading as a rich message.

The rich message is a native field of a unit that also has the ordinary rendering, which is its fallback. It is sent as
blocks, not as markup for Telegram to parse, so that the id probe knows the text of the posted message.
"""

import re
from collections.abc import Iterator, Sequence
from html import unescape
from typing import Any

from msgspec.structs import replace

from ...domain.batch import Unit
from ...domain.content import Body
from ...domain.value import Json
from ..markdown import TELEGRAM_HTML, TelegramHtml, neutralize_mentions, split
from ..markdown.table_source import CELL_PREFIX, Table, split_at_tables
from ..markdown.tables import format_table
from ..support.previews import PreviewRenderer
from ..support.renderer import get_sole_text_unit
from .limits import CAPABILITIES

FIELD = "rich_message"

_MAX_BLOCK_COUNT = 500
_MAX_COLUMN_COUNT = 20
_MAX_CODE_LINE_LENGTH = 30
"""About what a phone shows of a code block without wrapping."""
_HEADING_OR_TABLE = re.compile(r"\n[ >]*+(?:#{1,6} |[-=|: ]{3,}+\r?$)", re.MULTILINE)
_TABLE_LANGUAGE = "sendledger-table"
"""The language of the code block that stands for a table, whose text is the table's index."""
_HEADING_TAGS = {f"h{level}": level for level in range(1, 7)}
_TEXT_TYPES = {"b": "bold", "i": "italic", "s": "strikethrough", "tg-spoiler": "spoiler", "code": "code", "a": "url"}
_HTML_TOKEN = re.compile(r'([^<]+)|<([\w-]+)(?: (\w+)="([^"]*)")?>|</[\w-]+>')
"""A text, a start tag or an end tag in the markup of `_RichHtml`, whose elements have at most one attribute."""
_BLANK_LINES = re.compile(r"\n{2,}")


class _NotRepresentable(Exception):
    """A rich message would lose some of the text, or exceed a limit."""


class _RichHtml(TelegramHtml):
    headings = True


_RICH_HTML = _RichHtml()


class RichPreviewRenderer(PreviewRenderer):
    """Previews are ordinary texts. The final edit makes the message a rich one."""

    def render_final_units(self, message_id: str, body: Body) -> list[Unit]:
        return add_rich_message(super().render_final_units(message_id, body), body)


def add_rich_message(units: list[Unit], body: Body) -> list[Unit]:
    """Add a rich message to the unit that has all of the text of `body`, if that has a table or a heading.

    `units` is the complete ordinary rendering of `body`.
    """
    if body.plain or body.native or not _HEADING_OR_TABLE.search("\n" + body.text):
        return units
    if (text_unit := get_sole_text_unit(units)) is None or not (blocks := _render_blocks(body)):
        return units
    return [replace(unit, native={FIELD: {"blocks": blocks}}) if unit is text_unit else unit for unit in units]


def is_rich(unit: Unit) -> bool:
    return unit.native is not None and FIELD in unit.native


def remove_rich_message(unit: Unit) -> Unit:
    return replace(unit, native={name: value for name, value in (unit.native or {}).items() if name != FIELD} or None)


def _render_blocks(body: Body) -> list[Json]:
    """Return no blocks if the ordinary rendering is as good, or is the only complete one."""
    try:
        text, tables = _extract_tables(body)
        blocks = list(_build_blocks(_parse_markdown(text, body.mentions), tables))
    except _NotRepresentable:
        return []
    is_better = not all(map(_suits_code_block, tables)) or any(block["type"] == "heading" for block in blocks)
    has_every_table = len(tables) == sum(block["type"] == "table" for block in blocks)
    is_within_limit = len(blocks) + sum(len(table["cells"]) for table in tables) <= _MAX_BLOCK_COUNT
    return blocks if is_better and has_every_table and is_within_limit else []


def _suits_code_block(table: Json) -> bool:
    """Return whether the ordinary rendering, which every client can show, keeps `table` aligned and complete."""
    rows = [[cell["text"] for cell in row] for row in table["cells"]]
    # Other characters can come from a font that is not monospaced.
    is_plain = all(isinstance(text, str) and text.isascii() for row in rows for text in row)
    return is_plain and max(map(len, format_table(rows, ()).splitlines())) <= _MAX_CODE_LINE_LENGTH


def _extract_tables(body: Body) -> tuple[str, list[Json]]:
    """Return the text with a code block in place of each top-level table, and the blocks of those tables."""
    sections = split_at_tables(body.text)
    if sections is None or (len(sections) > 1 and _TABLE_LANGUAGE in body.text):
        raise _NotRepresentable
    pieces: list[str] = []
    tables: list[Json] = []
    for section in sections:
        if isinstance(section, Table):
            pieces.append(f"\n```{_TABLE_LANGUAGE}\n{len(tables)}\n```\n")
            tables.append(_build_table(section, body.mentions))
        else:
            pieces.append(section)
    return "".join(pieces), tables


def _build_table(table: Table, mentions: bool) -> Json:
    if len(table.alignments) > _MAX_COLUMN_COUNT:
        raise _NotRepresentable
    alignments = [alignment.lower().replace("none", "left") for alignment in table.alignments]
    cells = [
        [
            {"align": alignment, "valign": "top", "is_header": row_index == 0, "text": _render_cell(cell, mentions)}
            for cell, alignment in zip(row, alignments, strict=True)
        ]
        for row_index, row in enumerate(table.rows)
    ]
    return {"type": "table", "cells": cells, "is_bordered": True}


def _render_cell(source: str, mentions: bool) -> Any:
    first, *others = _parse_markdown(source, mentions)
    nodes = [first[len(CELL_PREFIX) :], *others]
    # A cell without a text is invisible.
    return _build_text(nodes if mentions else list(map(_neutralize_names, nodes))) or " "


def _neutralize_names(node: Any) -> Any:
    """An `@name` in a table notifies nobody in the ordinary rendering, where the table is code."""
    if isinstance(node, str):
        return neutralize_mentions(node, TELEGRAM_HTML, mentions=False)
    return node if node["tag"] == "code" else node | {"children": list(map(_neutralize_names, node["children"]))}


def _parse_markdown(text: str, mentions: bool) -> list[Any]:
    """Return nodes, each a text or a dictionary of an element's `tag`, its `children` and its attribute."""
    parts = split(text, _RICH_HTML, CAPABILITIES.text_limit, CAPABILITIES.text_unit, mentions=mentions)
    if len(parts) != 1:
        raise _NotRepresentable
    open_children: list[list[Any]] = [[]]
    for content, tag, attribute, value in _HTML_TOKEN.findall(parts[0].text):
        if content:
            open_children[-1].append(unescape(content))
        elif tag:
            node: Json = {"tag": tag, "children": []} | ({attribute: unescape(value)} if attribute else {})
            open_children[-1].append(node)
            open_children.append(node["children"])
        else:
            open_children.pop()
    return open_children[0]


def _build_blocks(nodes: list[Any], tables: Sequence[Json]) -> Iterator[Json]:
    """A list is a paragraph with a line for each item, as in the ordinary rendering."""
    paragraph: list[Any] = []
    for node in nodes:
        if isinstance(node, str):
            first, *others = _BLANK_LINES.split(node)
            paragraph.append(first)
            for text in others:
                yield from _build_paragraph(paragraph)
                paragraph = [text]
        elif node["tag"] in _TEXT_TYPES:
            paragraph.append(node)
        else:
            yield from _build_paragraph(paragraph)
            yield _build_block(node, tables)
            paragraph = []
    yield from _build_paragraph(paragraph)


def _build_paragraph(nodes: list[Any]) -> Iterator[Json]:
    if any(not isinstance(node, str) or node.strip() for node in nodes):
        nodes[0] = nodes[0].lstrip("\n") if isinstance(nodes[0], str) else nodes[0]
        nodes[-1] = nodes[-1].rstrip() if isinstance(nodes[-1], str) else nodes[-1]
        yield {"type": "paragraph", "text": _build_text(nodes)}


def _build_block(node: Json, tables: Sequence[Json]) -> Json:
    match node:
        case {"tag": "blockquote"}:
            return {"type": "blockquote", "blocks": list(_build_blocks(node["children"], tables))}
        case {"tag": "pre", "children": [{"class": class_name, "children": [text]}]}:
            language = class_name.removeprefix("language-")
            is_table = tables and language == _TABLE_LANGUAGE
            return tables[int(text)] if is_table else {"type": "pre", "text": text, "language": language}
        case {"tag": "pre"}:
            return {"type": "pre", "text": _build_text(node["children"])}
        case {"tag": tag} if tag in _HEADING_TAGS:
            return {"type": "heading", "text": _build_text(node["children"]), "size": _HEADING_TAGS[tag]}
    raise _NotRepresentable


def _build_text(nodes: list[Any]) -> Any:
    pieces: list[Any] = []
    for node in filter(None, nodes):
        if isinstance(node, str):
            pieces.append(node)
        # Only the ordinary rendering is known to turn a `tg:` link into a mention.
        elif node["tag"] not in _TEXT_TYPES or node.get("href", "").lower().startswith("tg:"):
            raise _NotRepresentable
        else:
            link = {"url": node["href"]} if "href" in node else {}
            pieces.append({"type": _TEXT_TYPES[node["tag"]], "text": _build_text(node["children"]), **link})
    return pieces[0] if len(pieces) == 1 else pieces
