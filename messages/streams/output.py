"""The text that a stream has produced, kept in sections so that one model response can be replaced."""

from collections.abc import Hashable
from typing import NamedTuple, Protocol

from ..attachments import Attachable


class Progress(NamedTuple):
    """A status line in a stream. It is shown until more text arrives, and is not part of the final."""

    text: str


class WritableMessage(Protocol):
    @property
    def text(self) -> str: ...
    async def append(self, text: str) -> None: ...
    async def update(self, text: str) -> None: ...
    async def progress(self, text: str) -> None: ...
    async def attach(self, attachment: Attachable) -> None: ...


class Section(NamedTuple):
    key: Hashable
    starts_paragraph: bool
    chunks: list[str]


class StreamOutput:
    """Consecutive sections are separated by a blank line, unless one of them is the application's own text."""

    def __init__(self, message: WritableMessage, sections: list[Section]) -> None:
        """`sections` are those of the message's earlier streams. They are reset if it was written to directly since."""
        self.message = message
        self._sections = sections
        if (text := message.text) != self._join_sections():
            sections[:] = [Section(None, False, [text])] if text else []

    async def append(self, key: Hashable, text: str | None) -> None:
        """Append `text` to the section `key`. The key None is the application's own text, which always goes last."""
        if not text:
            return
        last = self._sections[-1] if self._sections else None
        if last is not None and last.key == key:
            await self.message.append(text)
            last.chunks.append(text)
        elif key is not None and (section := self._find_section(key)):
            section.chunks.append(text)
            await self.message.update(self._join_sections())
        else:
            starts_paragraph = key is not None and last is not None and last.key is not None
            await self.message.append(f"\n\n{text}" if starts_paragraph else text)
            self._sections.append(Section(key, starts_paragraph, [text]))

    async def replace(self, key: Hashable, text: str) -> None:
        """Replace the text of the section `key`. An empty `text` removes the section."""
        if (section := self._find_section(key)) is None:
            await self.append(key, text)
            return
        section.chunks[:] = [text]
        if not text:
            self._sections.remove(section)
        await self.message.update(self._join_sections())

    async def show_tool_call(self, tool_name: str) -> None:
        await self.message.progress(f"Using {tool_name}…")

    def _find_section(self, key: Hashable) -> Section | None:
        return next((section for section in self._sections if section.key == key), None)

    def _join_sections(self) -> str:
        return "".join(
            ("\n\n" if index and section.starts_paragraph else "") + "".join(section.chunks)
            for index, section in enumerate(self._sections)
        )
