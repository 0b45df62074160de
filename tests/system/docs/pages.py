"""Reads the README and the docs: their code blocks, links and headings."""

import re
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[3]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
WALKTHROUGHS = [ROOT / "docs/tutorial.md", *sorted((ROOT / "docs/guides").glob("*.md"))]
"""The pages whose examples are files and shell commands."""


class Block(NamedTuple):
    language: str
    source: str
    """Padded with blank lines, so that its line numbers are the page's."""


def get_page_name(page):
    return str(page.relative_to(ROOT))


def list_code_blocks(page):
    fences = [token for token in _parse_page(page) if token.type == "fence"]
    return [Block(token.info.partition(" ")[0], "\n" * (token.map[0] + 1) + token.content) for token in fences]


def find_broken_links(page):
    inline_tokens = [child for token in _parse_page(page) for child in token.children or ()]
    links = [link for token in inline_tokens if (link := token.attrGet("href") or token.attrGet("src"))]
    return [link for link in links if not _link_exists(page, urlsplit(link))]


def _link_exists(page, link):
    if link.scheme or link.netloc:
        return True
    target = page.parent / unquote(link.path) if link.path else page
    if link.fragment and target.suffix == ".md" and target.exists():
        return unquote(link.fragment) in _get_anchors(target)
    return target.exists()


def _get_anchors(page):
    """Return the heading anchors, as GitHub derives them."""
    tokens = _parse_page(page)
    headings = [tokens[index + 1].content for index, token in enumerate(tokens) if token.type == "heading_open"]
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def _parse_page(page):
    return MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))
