"""Parses Telegram's `HTML` parse mode."""

import html
import re

from .fields import create_bad_request

ENTITIES = {
    **dict.fromkeys(("b", "strong"), "bold"),
    **dict.fromkeys(("i", "em"), "italic"),
    **dict.fromkeys(("u", "ins"), "underline"),
    **dict.fromkeys(("s", "strike", "del"), "strikethrough"),
    **dict.fromkeys(("tg-spoiler", "span"), "spoiler"),
    **{tag: tag for tag in ("code", "pre", "blockquote")},
    "a": "text_link",
}
TAG = re.compile(r"""<(/?)([\w-]+)((?:\s+[\w-]+(?:=(?:"[^"]*"|'[^']*'|[\w.-]+))?)*)\s*>""")
HREF = re.compile(r"""href=(?:"([^"]*)"|'([^']*)')""")
REFERENCE = re.compile(r"&(?:lt|gt|amp|quot|#\d+|#x[0-9a-fA-F]+);")


def parse_html(source):
    """Return the visible text and its entities, whose offsets are in UTF-16 code units."""
    pieces, entities, opened = [], [], []
    position = offset = 0
    while True:
        start = source.find("<", position)
        piece = source[position:] if start < 0 else source[position:start]
        pieces.append(piece := _unescape(piece))
        if start < 0:
            break
        offset += len(piece.encode("utf-16-le")) // 2
        tag = TAG.match(source, start)
        name = tag[2].lower() if tag else ""
        if name not in ENTITIES:
            raise create_bad_request(f'can\'t parse entities: Unsupported start tag "{name}" at byte offset {start}')
        if not tag[1]:
            if name == "span" and "tg-spoiler" not in tag[3]:
                raise create_bad_request('can\'t parse entities: Tag "span" must have class "tg-spoiler"')
            opened.append((name, offset, HREF.search(tag[3])))
        elif not opened or opened[-1][0] != name:
            raise create_bad_request(f"can't parse entities: Unmatched end tag at byte offset {start}")
        else:
            _, begin, href = opened.pop()
            link = {"url": _unescape(href[1] or href[2] or "")} if href else {}
            if offset > begin:
                entities.append({"type": ENTITIES[name], "offset": begin, "length": offset - begin, **link})
        position = tag.end()
    if opened:
        raise create_bad_request(
            f"can't parse entities: Can't find end tag corresponding to start tag \"{opened[-1][0]}\""
        )
    return "".join(pieces), sorted(entities, key=lambda entity: (entity["offset"], -entity["length"]))


def _unescape(text):
    return REFERENCE.sub(lambda match: html.unescape(match[0]), text) if "&" in text else text
