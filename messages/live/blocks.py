"""Block mode: each completed run of paragraphs is sent as an ordinary durable message."""

from collections.abc import Callable
from contextlib import suppress

from ...adapters import Adapter
from ...adapters.markdown import split_segment
from ...domain.errors import SendledgerError
from ...domain.ids import derive_id
from ...domain.outbound.result import SendResult, build_send_result
from ...domain.outbound.state import Outbound
from ...replay.live.text_buffer import BufferReader, TextBuffer
from ...replay.tasks import TaskSupervisor
from ...store.async_event_store import AsyncEventStore
from ..enqueue import record_intent
from ..validation import Draft

type BuildBlockDraft = Callable[[str, str, bool], Draft]
"""Takes the block's text, its name, and whether it is the first."""


class BlockSender:
    """A block's key hashes its text and all earlier blocks, so a rerun continues at the first block that differs."""

    def __init__(
        self, buffer: TextBuffer, store: AsyncEventStore, adapter: Adapter, build: BuildBlockDraft, *, is_owner: bool
    ) -> None:
        """Unless `is_owner`, an earlier run has recorded the final, and block ids are only computed."""
        self.ids: list[str] = []
        self._is_owner = is_owner
        self._reader = BufferReader(buffer)
        self._store = store
        self._min_length = adapter.options.block_size
        self._max_length = max(2 * self._min_length, adapter.capabilities.text_limit)
        self._build_draft = build
        self._tasks = TaskSupervisor()
        self._tasks.spawn("block sender", self._flush_on_change(buffer))

    def stop(self) -> None:
        self._tasks.cancel()

    async def flush(self) -> str:
        """Enqueue every completed block, and return the remaining text."""
        if self._reader.read_new_chunks():
            self.ids = []
        while segments := split_segment(self._reader.unconsumed_text, self._min_length, self._max_length):
            block, remainder = segments
            draft = self._build_draft(block, f"block:{len(self.ids)}:{derive_id(*self.ids[-1:], block)}", not self.ids)
            if self._is_owner:
                await record_intent(self._store, draft)
            self._reader.unconsumed_text = remainder
            self.ids.append(draft.id)
        return self._reader.unconsumed_text

    async def find_first_unsent(self) -> SendResult | None:
        states = await self._store.load(self.ids)
        results = (build_send_result(state) for id in self.ids if isinstance(state := states.get(id), Outbound))
        return next((result for result in results if result.status != "sent"), None)

    async def _flush_on_change(self, buffer: TextBuffer) -> None:
        # After an error, the final flush records the remaining blocks or raises to the producer.
        with suppress(SendledgerError):
            while await buffer.changed.wait():
                buffer.changed.clear()
                await self.flush()
