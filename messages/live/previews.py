"""Selects a live message's mode, and passes its text to the replayer's previewer."""

from typing import get_args

from ...adapters import Adapter
from ...domain.errors import InvalidMessage
from ...domain.options import LiveMode
from ...domain.outbound.intent import Intent
from ...domain.outbound.state import Outbound
from ...domain.relation import Reply
from ...replay.live.previewer import Previewer
from ...replay.live.text_buffer import TextBuffer
from ...replay.replayer import Replayer
from ..validation import check_choice, measure_text

PREVIEW_MODES = ("partial", "progress", "native")


def select_mode(adapter: Adapter, intent: Intent, requested_mode: LiveMode | None) -> LiveMode:
    """Return the mode closest to `requested_mode` that the channel supports."""
    mode = requested_mode or adapter.options.live
    check_choice("live mode", mode, get_args(LiveMode.__value__), InvalidMessage)
    if mode not in PREVIEW_MODES:
        return mode
    if intent.body.visible_to is not None:
        return "off"
    reply = intent.relation if isinstance(intent.relation, Reply) else Reply()
    if reply.quote:
        # An edit cannot add the quote, so the final would not reuse the preview.
        return "off"
    stream = adapter.stream
    if mode == "native" and stream and stream.supports(intent.target, reply.thread or intent.target.thread):
        return mode
    if not (adapter.capabilities.edit and adapter.capabilities.receipt_ids):
        return "off"
    return "progress" if mode == "progress" else "partial"


class Previews:
    """The text of a live message or a send context, and the previewer that shows it once started."""

    def __init__(self, replayer: Replayer) -> None:
        self.buffer = TextBuffer()
        self._byte_count = 0
        self._replayer = replayer
        self._previewer: Previewer | None = None

    def start(self, state: Outbound, *, plain: bool) -> None:
        # After a restore from a backup, the chat may already show the final.
        if (live := state.live) and live.is_open and live.mode in PREVIEW_MODES and not live.is_restored:
            self._previewer = self._replayer.start_previewer(state, self.buffer, plain=plain)

    async def stop(self) -> None:
        if self._previewer is not None:
            await self._previewer.stop()

    def append_text(self, text: str) -> None:
        if text:
            self._byte_count = measure_text(text, self._byte_count)
            self.buffer.chunks.append(text)
            self.set_progress(None)

    def replace_text(self, text: str) -> None:
        if not text.startswith(prefix := self.buffer.text):
            self.buffer.chunks, self._byte_count, prefix = [], 0, ""
            self.buffer.changed.set()
        self.append_text(text[len(prefix) :])

    def set_progress(self, text: str | None) -> None:
        self.buffer.progress = text
        self.buffer.changed.set()

    def get_latest_state(self, state: Outbound) -> Outbound:
        """Return `state`, or the previewer's state if that is newer."""
        return self._previewer.state if self._previewer and self._previewer.state.version > state.version else state
