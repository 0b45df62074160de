"""The stored form of an interaction, in an event's context and in the receipts of its replies."""

from typing import Self

import msgspec
from msgspec import Struct

from ...domain.receipt import ReceiptPart
from ...domain.value import Json
from ..call import Call
from .payloads import Message, PartialMessage, Snowflake, get_snowflake_time

COMMAND, COMPONENT, MODAL_SUBMIT = 2, 3, 5
"""Interaction types."""
REPLY_WINDOW_SECONDS = 840.0
MAX_DEFERRAL_SECONDS = 880.0
"""A token is valid for 900 s. A pending response is deleted after the last reply that could replace it."""


class Interaction(Struct, frozen=True):
    id: Snowflake
    application_id: Snowflake
    encrypted_token: str
    user_id: Snowflake
    message_id: Snowflake | None = None
    """The message whose component was used."""

    @classmethod
    def from_context(cls, context: Json | None) -> Self | None:
        return msgspec.convert(context["interaction"], cls) if context and "interaction" in context else None

    def to_context(self) -> Json:
        return {"interaction": msgspec.to_builtins(self)}

    @property
    def has_response(self) -> bool:
        """Whether deferring it creates a message. Otherwise `@original` is the message with `message_id`."""
        return self.message_id is None

    @property
    def expires_at(self) -> float:
        """The Unix time from which replies are ordinary messages."""
        return get_snowflake_time(self.id) + REPLY_WINDOW_SECONDS


def find_interaction(call: Call) -> Interaction | None:
    """Return the interaction that `call` can answer. A part that an edit adds follows the edited parts."""
    contexts = (call.reply_context, *(part.raw for part in call.previous_parts))
    interaction = next(filter(None, map(Interaction.from_context, contexts)), None)
    return interaction if interaction and call.intent.body.visible_to in (None, interaction.user_id) else None


def create_receipt(call: Call, message: PartialMessage | Message, interaction: Interaction | None) -> ReceiptPart:
    """`interaction` is set if `message` is its response or a follow-up."""
    raw: Json = {} if message.channel_id == call.target.id else {"channel": message.channel_id}
    if interaction is None:
        return ReceiptPart(message.id, call.thread, message.message_reference.reply_to, raw=raw or None)
    return ReceiptPart(message.id, call.thread, raw=raw | interaction.to_context())
