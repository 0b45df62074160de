"""The keyword arguments that the QA adapter takes besides its named parameters."""

from collections.abc import Sequence
from typing import Literal

from ...domain.capabilities import TextUnit
from ...domain.options import AdapterOptions


class QAOptions(AdapterOptions, total=False):
    """The shared options, `secrets`, and an override for each field of `Capabilities`, which describes them."""

    secrets: Sequence[str]
    """Further strings to redact."""

    text_limit: int
    text_unit: TextUnit
    chunking: bool
    upload: bool
    remote_url: bool
    served_media: bool
    voice: bool
    caption_limit: int
    album_limit: int
    reply: bool
    topic: bool
    native_thread: bool
    native_quote: bool
    silent: bool
    buttons: bool
    button_value_bytes: int
    polls: bool
    native_payloads: bool
    reactions: bool
    reactions_are_messages: bool
    ephemeral: bool
    toasts: bool
    commands: bool
    edit: bool
    delete: bool
    native_stream: bool
    progress: bool
    idempotency_window: float
    reconcile: bool
    proves_absence: bool
    probes_ids: bool
    retry_after: bool
    receipt_ids: bool
    delivery_reports: bool
    origin: Literal["native", "register"]
