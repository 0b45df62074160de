"""Extracts the text of a post. Any member can write its `props`, so they can have any shape."""

from collections.abc import Iterator

import msgspec
from msgspec import Struct

from ..support.inbound_text import format_forwarded, join_lines
from .payloads import Post

CONTENT_PROPS = ("attachments", "mm_blocks", "blocks", "cards", "card")
_MAX_DEPTH = 32
_DISPLAYED_KEYS = (
    *("pretext", "author_name", "title", "title_link", "header", "text", "fields", "facts", "content", "body"),
    *("columns", "items", "elements", "accessory", "url", "image_url", "footer"),
)
"""The keys of message attachments, Mattermost blocks, Block Kit blocks and Adaptive Cards, in display order."""


class _Preview(Struct):
    post: Post | None = None


def format_post(post: Post) -> str:
    props = post.props or {}
    return join_lines(post.message, *_iter_texts([props.get(name) for name in CONTENT_PROPS], 0))


def format_permalinks(post: Post) -> Iterator[str]:
    """Yield the posts that `post` forwards. The server includes one only if the bot can read it."""
    for embed in (post.metadata and post.metadata.embeds) or ():
        if embed.type == "permalink" and embed.data and (linked := msgspec.convert(embed.data, _Preview).post):
            yield format_forwarded(format_post(linked))


def _iter_texts(node: object, depth: int) -> Iterator[str]:
    match node:
        case str():
            yield node
        case list() if depth < _MAX_DEPTH:
            for child in node:
                yield from _iter_texts(child, depth + 1)
        case {"title": title, "value": value}:
            yield ": ".join(str(part) for part in (title, value) if part not in (None, ""))
        case dict():
            texts = list(_iter_texts([node.get(key) for key in _DISPLAYED_KEYS], depth + 1))
            yield join_lines(*texts) or "".join(_iter_texts([node.get("fallback")], depth + 1))
