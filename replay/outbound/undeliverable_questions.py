"""Closes a question whose message has failed or been cancelled, so that its handler stops waiting.

It runs before that message is acked, so a crash cannot skip it, and the handler need not be in memory.
"""

from contextlib import suppress

from ...domain.errors import MessageErased
from ...domain.inbound.questions import close_undeliverable_question
from ...domain.inbound.state import Inbound
from ...domain.outbound.state import Outbound
from ...store import stream_reader
from ...store.changeset import Changeset, commit_with_retry
from ..delivery_store import DeliveryStore


async def close_question(store: DeliveryStore, message: Outbound, at: float) -> None:
    asker_id = message.intent.cause
    assert asker_id is not None
    asker = await store.read(lambda session: stream_reader.load_states(session, [asker_id]).get(asker_id))
    if isinstance(asker, Inbound):
        with suppress(MessageErased):
            await commit_with_retry(
                asker,
                lambda latest: Changeset(latest, close_undeliverable_question(latest, at, message.id)),
                store.commit,
            )
