"""Extracts image links from Markdown."""

import re

import pyromark

_WEB_URL = re.compile(r"https?://[^\s/?#]+\S*", re.IGNORECASE)

MAX_IMAGES = 10


def extract_images(text: str) -> tuple[str, list[str]]:
    """Return `text` without its first `MAX_IMAGES` http(s) images, and their unique URLs. Code is not searched."""
    source = text.encode()
    pieces: list[bytes] = []
    urls: dict[str, None] = {}
    position = link_depth = 0
    for event, span in pyromark.events_with_range(text):
        match event:
            case {"Start": {"Link": _}}:
                link_depth += 1
            case {"End": "Link"}:
                link_depth -= 1
            case {"Start": {"Image": {"dest_url": url}}} if not link_depth and span["start"] >= position:
                if _WEB_URL.fullmatch(url) and (url in urls or len(urls) < MAX_IMAGES):
                    pieces.append(source[position : span["start"]])
                    urls[url], position = None, span["end"]
    return b"".join([*pieces, source[position:]]).decode(), list(urls)
