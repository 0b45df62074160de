"""Splits the streamed text of a live message into the pages that its previews should show."""

import re
from collections.abc import Awaitable, Callable
from typing import NamedTuple

from ...adapters.markdown import Part, close_partial_markdown, escape
from ...adapters.support.previews import PreviewRenderer
from ...domain.silent_marker import may_become_silent_marker
from .text_buffer import BufferReader, TextBuffer

type TextHook = Callable[[str], Awaitable[str]]

MAX_PROGRESS_LENGTH = 200

_PHRASE_ENDS = "。！？，、；："
"""Punctuation that ends a phrase in scripts without spaces between words."""
_LAST_WORD = re.compile(rf"(?:\s|(?<=[{_PHRASE_ENDS}]))[^\s{_PHRASE_ENDS}]*\Z")


class Snapshot(NamedTuple):
    pages: list[Part]
    has_content: bool
    progress: str | None
    """Set only if the platform shows progress separately from the text."""


class PreviewPaginator:
    def __init__(
        self, buffer: TextBuffer, renderer: PreviewRenderer, hook: TextHook | None, silent_marker: str, *, plain: bool
    ) -> None:
        self._buffer = buffer
        self._reader = BufferReader(buffer)
        self._renderer = renderer
        self._hook = hook
        self._silent_marker = silent_marker
        self._plain = plain
        self._completed_pages: list[Part] = []

    async def take_snapshot(self, *, with_text: bool, append_only: bool, has_native_progress: bool) -> Snapshot:
        tail = await self._read_tail(append_only) if with_text else ""
        has_content = bool(self._completed_pages or tail.strip())
        progress = self._buffer.progress
        if progress and self._hook is not None:
            progress = await self._hook(progress)
        progress = " ".join(progress.split())[:MAX_PROGRESS_LENGTH] if progress else None
        if progress and not (has_native_progress or append_only):
            tail += "\n\n" + (progress if self._plain else f"*{escape(progress)}*")
        pages = self._completed_pages + self._renderer.render_pages(tail, plain=self._plain)
        return Snapshot(pages, has_content, progress if has_native_progress else None)

    async def _read_tail(self, append_only: bool) -> str:
        reader = self._reader
        if reader.read_new_chunks():
            self._completed_pages = []
        while split := self._renderer.split_completed_prefix(reader.unconsumed_text):
            segment, reader.unconsumed_text = split
            segment = await self._hook(segment) if self._hook else segment
            self._completed_pages += self._renderer.render_pages(segment, plain=self._plain)
        tail = reader.unconsumed_text
        if not self._completed_pages and may_become_silent_marker(tail, self._silent_marker):
            return ""
        if self._hook is not None or append_only:
            # Omit the last word: a hook cannot match a partial word, and an append cannot be undone.
            tail = tail[: word.start()] if (word := _LAST_WORD.search(tail)) else ""
        if self._hook is not None and tail:
            tail = await self._hook(tail)
        if self._plain:
            return tail
        return _get_complete_prefix(tail) if append_only else close_partial_markdown(tail)


def _get_complete_prefix(text: str) -> str:
    prefixes = (text, text.rpartition("\n")[0], text.rpartition("\n\n")[0])
    return next((prefix for prefix in prefixes if close_partial_markdown(prefix).strip() == prefix.strip()), "")
