"""The duplicate-key rule. A message id is a hash of the address and the key, so a reused key finds its first use."""

from msgspec.structs import replace

from ..event import Aggregate
from ..tombstone import Tombstone
from .intent import Intent
from .state import Outbound


def is_duplicate(existing: Aggregate, intent: Intent, *, is_live_final: bool = False) -> bool:
    """Return whether `intent` repeats `existing`, the stream with the same id. Anything else is a conflicting reuse.

    `is_live_final` marks the complete text of a live message. In block mode only its last block is stored under the id.
    """
    if isinstance(existing, Tombstone):
        return existing.is_duplicate(intent)
    if not isinstance(existing, Outbound):
        return False
    if is_live_final and existing.live is not None and existing.live.mode == "block":
        body, complete_text = existing.intent.body, existing.live.complete_text
        if complete_text is not None:
            return replace(existing.intent, body=replace(body, text=complete_text)).has_same_content(intent)
        if body.text:  # Format 1 did not record the complete text.
            return intent.body.text.endswith(body.text)
    return existing.intent.has_same_content(intent)
