"""Reads a rich message: a tree of blocks and styled text. A node of an unknown type is read by its fields."""

from collections.abc import Iterator
from functools import partial

from ...domain.value import Json
from ..markdown.spans import format_url_suffix
from ..support.inbound_text import join_lines
from .payloads import UserOrChat

_INLINE_FIELDS = ("summary", "text", "button", "alternative_text", "expression")
_BLOCK_FIELDS = ("blocks", "items", "buttons")
_TRAILING_FIELDS = ("caption", "credit")
_CHILD_FIELDS = (*_INLINE_FIELDS, *_BLOCK_FIELDS, "cells", *_TRAILING_FIELDS)


def format_text(node: object, *, has_urls: bool) -> str:
    """Return the text of `node`, with one line for each block and table row. With `has_urls`, links show their URL."""
    format_child = partial(format_text, has_urls=has_urls)
    if isinstance(node, list):
        return "".join(map(format_child, node))
    if not isinstance(node, dict):
        return node if isinstance(node, str) else ""
    text = format_child([node.get(name) for name in _INLINE_FIELDS])
    if has_urls and isinstance(url := node.get("url") or node.get("email_address"), str):
        text += format_url_suffix(text, url)
    blocks = [format_child(child) for name in _BLOCK_FIELDS for child in _list_items(node.get(name))]
    rows = [" | ".join(map(format_child, _list_items(row))) for row in _list_items(node.get("cells"))]
    text = join_lines(text, *blocks, *rows, *(format_child(node.get(name)) for name in _TRAILING_FIELDS))
    checkbox = node.get("has_checkbox") and ("[x]" if node.get("is_checked") else "[ ]")
    return " ".join(filter(None, map(format_child, (node.get("label"), checkbox, text))))


def iter_nodes(node: object) -> Iterator[Json]:
    """Yield each object in the tree `node`, in reading order."""
    if isinstance(node, dict):
        yield node
        node = [node.get(name) for name in _CHILD_FIELDS]
    for child in _list_items(node):
        yield from iter_nodes(child)


def has_mention(message: object, bot: UserOrChat) -> bool:
    for node in iter_nodes(message):
        match node:
            case {"type": "mention", "username": str(name)} if name.lstrip("@").lower() == (bot.username or "").lower():
                return True
            case {"type": "text_mention", "user": {"id": bot.id}}:
                return True
    return False


def _list_items(value: object) -> list[object]:
    return value if isinstance(value, list) else []
