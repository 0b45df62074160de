"""Chooses the next update of a live message's previews, from the pages that they should show. Does no I/O."""

from ...adapters import Adapter, Frame
from ...adapters.support.previews import PLACEHOLDER, needs_placeholders
from ...domain.batch import Unit
from ...domain.failure import Failure
from ...domain.live.decider import PreviewUpdate
from ...domain.live.state import Live
from .pagination import Snapshot


class PreviewPlanner:
    def __init__(self, adapter: Adapter, live: Live) -> None:
        self._adapter = adapter
        self._generation = live.generation
        self._is_stopped = any(preview.is_native for preview in live.previews)
        self.stream = adapter.stream if live.mode == "native" and not live.previews else None
        """The platform's native stream, while that is used instead of edits."""
        self._confirmed_frames: dict[int, Frame] = {}
        self._rejected_texts: dict[int, str] = {}
        # A rerun starts with no text. What the reader has stays until the new text is as long.
        texts = [preview.text.removesuffix(adapter.append_interrupted_marker("")) for preview in live.previews]
        self._inherited_length = sum(len(text) for text in texts if text != PLACEHOLDER) if live.has_content else 0

    def stop(self) -> None:
        self._is_stopped = True

    def is_active(self, live: Live) -> bool:
        return not self._is_stopped and live.is_open and live.generation == self._generation and not live.fresh

    def plan_update(self, live: Live, snapshot: Snapshot) -> PreviewUpdate | None:
        length = sum(len(page.text) for page in snapshot.pages) if snapshot.has_content else 0
        if length < self._inherited_length or not self.is_active(live):
            return None
        self._inherited_length = 0
        units = [Unit("text", page.text, page.plain) for page in snapshot.pages]
        if self.stream is None:
            return self._plan_edit(live, units, snapshot.has_content)
        return self._plan_stream_update(
            units if self.stream.rolls_over else units[-1:], snapshot, self.stream.append_only
        )

    def record_result(self, live: Live, update: PreviewUpdate, failure: Failure | None) -> None:
        """A failed update is never retried as such: the next one, or the final, replaces it."""
        index, is_native = update.preview_index, update.stream_text is not None
        if failure is None:
            self._confirmed_frames[index] = Frame(update.unit.text, update.progress)
        elif failure.is_retryable and not failure.is_ambiguous:
            return
        elif is_native and not (index or live.previews or failure.is_ambiguous) and self._adapter.capabilities.edit:
            self.stream = None
        elif failure.kind == "invalid_payload" and not is_native:
            self._rejected_texts[index] = update.unit.text
        elif is_native or not failure.is_ambiguous or index == len(live.previews):
            self._is_stopped = True

    def _plan_edit(self, live: Live, units: list[Unit], has_content: bool) -> PreviewUpdate | None:
        """Text that moves to the next preview is shown there before it is removed from this one."""
        shown, rejected = live.previews, self._rejected_texts
        changed = [
            index
            for index, (unit, preview) in enumerate(zip(units, shown, strict=False))
            if unit.text != rejected.get(index) and (unit.text != preview.text or not preview.is_confirmed)
        ]
        if len(units) > len(shown) or any(unit.text == rejected.get(index) for index, unit in enumerate(units)):
            changed = [index for index in changed if len(units[index].text) >= len(shown[index].text)]
        placeholders = (PLACEHOLDER, self._adapter.append_interrupted_marker(PLACEHOLDER))
        empty = [
            index for index in reversed(changed) if shown[index].text in placeholders or not shown[index].is_confirmed
        ]
        if empty or len(units) <= len(shown):
            return next((PreviewUpdate(index, units[index], has_content) for index in empty or changed), None)
        # Where a post with an unknown outcome cannot be found again, it must hold none of the answer.
        if needs_placeholders(self._adapter.capabilities):
            update = PreviewUpdate(len(shown), Unit("text", PLACEHOLDER), has_content=False)
        else:
            update = PreviewUpdate(len(shown), units[len(shown)], has_content)
        return None if update.unit.text == rejected.get(update.preview_index) else update

    def _plan_stream_update(self, units: list[Unit], snapshot: Snapshot, is_append_only: bool) -> PreviewUpdate | None:
        units = units or ([Unit()] if snapshot.progress else [])
        for index, unit in enumerate(units):
            frame = self._confirmed_frames.get(index)
            shown_text, progress = (
                frame.confirmed_markup if frame else "",
                snapshot.progress if index == len(units) - 1 else None,
            )
            has_changed = frame is None or unit.text != frame.confirmed_markup or progress not in (None, frame.progress)
            if has_changed and (not is_append_only or unit.text.startswith(shown_text)):
                return PreviewUpdate(index, unit, snapshot.has_content, shown_text, progress)
        return None
