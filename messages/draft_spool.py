"""Keeps a batch's drafts from its validation pass for its recording pass, so that each is built only once."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from tempfile import SpooledTemporaryFile
from typing import Self

from msgspec import json

from ..domain.clock import ClockAnchor
from ..domain.errors import StoreUnavailable
from ..domain.outbound.events import Restored
from ..domain.outbound.intent import Intent
from ..replay.tracing import CreationRecorder
from ..store.mapper import encode_json
from .validation import Draft

MAX_MEMORY_BYTES = 16 << 20

_decode_page = json.Decoder(list[tuple[str, Intent, ClockAnchor | None, Restored | None]]).decode


class DraftSpool:
    """Stores pages of drafts as JSON lines. Beyond `MAX_MEMORY_BYTES` they are in an unnamed temporary file."""

    def __init__(self) -> None:
        self._file = SpooledTemporaryFile(MAX_MEMORY_BYTES)  # noqa: SIM115
        self._contents: dict[str, bytes] = {}
        """By digest. The drafts of a batch share their attachments."""
        self._creation_recorders: dict[str, CreationRecorder] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        # After a failed write, closing fails again on the buffered data.
        with suppress(OSError):
            self._file.close()

    def add_page(self, drafts: Sequence[Draft]) -> None:
        for draft in drafts:
            self._contents |= draft.contents
            if draft.record_creation is not None:
                self._creation_recorders[draft.id] = draft.record_creation
        line = encode_json([(draft.id, draft.intent, draft.anchor, draft.restored) for draft in drafts])
        try:
            self._file.write(line + b"\n")
            self._file.flush()
        except OSError as error:
            raise StoreUnavailable(f"cannot write the validated messages to a temporary file: {error}") from error

    def iterate_pages(self) -> Iterator[list[Draft]]:
        """Yield the pages in the order in which they were added. Only one iteration may be active."""
        self._file.seek(0)
        for line in self._file:
            yield [self._build_draft(*fields) for fields in _decode_page(line)]

    def _build_draft(self, id: str, intent: Intent, anchor: ClockAnchor | None, restored: Restored | None) -> Draft:
        digests = (attachment.digest for attachment in intent.body.attachments)
        contents = {digest: self._contents[digest] for digest in digests if digest in self._contents}
        return Draft(id, intent, contents, anchor, restored, self._creation_recorders.get(id))
