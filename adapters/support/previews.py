"""Splits streamed text into previews, and plans the units that turn the previews into the final message."""

from collections.abc import Sequence

from msgspec.structs import replace

from ...domain.batch import Unit
from ...domain.capabilities import Capabilities
from ...domain.content import Body
from ...domain.live.state import Preview
from ..markdown import Dialect, Part, disable_user_mentions, measure_length, split, split_segment
from .renderer import Renderer

PLACEHOLDER = "…"
INTERRUPTED = "(interrupted)"


class PreviewRenderer:
    def __init__(self, capabilities: Capabilities, dialect: Dialect) -> None:
        self._capabilities, self._dialect = capabilities, dialect
        self._marker = dialect.line_break + dialect.prose(INTERRUPTED, True)
        # Every page reserves room for the marker, so appending it never truncates text.
        self._limit = max(capabilities.text_limit // 2, capabilities.text_limit - measure_length(self._marker, "utf8"))

    def split_completed_prefix(self, text: str) -> tuple[str, str] | None:
        """Return a final prefix of `text` and the rest, or None. Each edit then renders only the last few pages."""
        return split_segment(text, 3 * self._limit, 4 * self._limit)

    def render_pages(self, segment: str, *, plain: bool) -> list[Part]:
        """A mention of a user notifies only in the final, which is then a new message."""
        segment = segment if plain else disable_user_mentions(segment, self._dialect)
        return split(segment, self._dialect, self._limit, self._capabilities.text_unit, plain=plain)

    def append_interrupted_marker(self, markup: str) -> str:
        return markup if markup.endswith(self._marker) else markup + self._marker

    def render_final_units(self, message_id: str, body: Body) -> list[Unit]:
        """Return a unit for each page of `body`, which is split where its previews were."""
        pages: list[Part] = []
        rest = body.text
        while split_text := self.split_completed_prefix(rest):
            pages += self.render_pages(split_text[0], plain=body.plain)
            rest = split_text[1]
        pages += self.render_pages(rest, plain=body.plain)
        units = [Unit("text", page.text, page.plain) for page in pages]
        return Renderer(self._capabilities, self._dialect).attach_controls(units, message_id, body)

    def plan_final_edits(self, message_id: str, body: Body, previews: Sequence[Preview]) -> list[Unit]:
        """Return new messages first, then edits from last to first, so that text that moves is always visible."""
        units = self.render_final_units(message_id, body)
        reused_count = min(len(units), len(previews))
        edits = [
            replace(unit, action="edit", target_part=preview.part, is_idempotent=True)
            for position, (unit, preview) in enumerate(zip(units, previews, strict=False), 1)
            if position == reused_count
            or preview.is_native
            or preview.needs_reapplication
            or not (preview.is_confirmed and preview.text == unit.text)
        ]
        return [*add_placeholders(units[reused_count:], self._capabilities), *reversed(edits)]


def needs_placeholders(capabilities: Capabilities) -> bool:
    """Return whether a post with an unknown outcome may stay undecided. Probing ids has limits that a history lacks."""
    return capabilities.edit and (capabilities.guarantee != "exactly_once" or capabilities.probes_ids)


def add_placeholders(units: Sequence[Unit], capabilities: Capabilities) -> list[Unit]:
    """Replace each text send by a placeholder send and an edit of it. Both are safe to repeat."""
    result: list[Unit] = []
    for unit in units:
        if unit.kind == "text" and unit.action == "send" and needs_placeholders(capabilities):
            result += [Unit("text", PLACEHOLDER, is_idempotent=True), replace(unit, action="edit", is_idempotent=True)]
        else:
            result.append(unit)
    return result
