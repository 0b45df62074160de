"""The text that a live message's producer has written so far."""

import asyncio


class TextBuffer:
    def __init__(self) -> None:
        self.chunks: list[str] = []
        """Append-only. A rewrite replaces the list, which is how a `BufferReader` detects it."""
        self.progress: str | None = None
        self.changed = asyncio.Event()

    @property
    def text(self) -> str:
        return "".join(self.chunks)


class BufferReader:
    """Reads a `TextBuffer` incrementally, and keeps only the text that the caller has not consumed."""

    def __init__(self, buffer: TextBuffer) -> None:
        self.unconsumed_text = ""
        self._buffer = buffer
        self._chunks = buffer.chunks
        self._chunk_count = 0

    def read_new_chunks(self) -> bool:
        """Append the new chunks to the unconsumed text. Return True if a rewrite restarted it."""
        is_rewritten = self._buffer.chunks is not self._chunks
        if is_rewritten:
            self.unconsumed_text, self._chunks, self._chunk_count = "", self._buffer.chunks, 0
        self.unconsumed_text += "".join(self._chunks[self._chunk_count :])
        self._chunk_count = len(self._chunks)
        return is_rewritten
