"""The methods of `Messages` that record messages, revisions and cancellations without a running engine."""

from collections.abc import Awaitable, Callable, Iterable
from functools import partial
from typing import Unpack

from ..domain.errors import InvalidMessage
from ..domain.outbound.result import SendResult, build_send_result
from ..domain.outbound.state import Outbound
from ..domain.receipt import Action
from ..store.async_event_store import AsyncEventStore
from .admin.state import DEFAULT_ACTOR
from .broadcast import BroadcastDraftFactory, BroadcastProgress, Recipient, record_broadcast
from .engine import Engine
from .enqueue import record_intents
from .lookup import MessageRef
from .options import BroadcastOptions, EditOptions, SendOptions, check_options
from .producer import Producer, run_without_loop
from .revisions import build_revision_draft
from .transactions import ProducerFactory
from .validation import Draft, check_name

type _Operation = Callable[[Producer], Awaitable[Outbound]]


class EnqueueMethods:
    """No method needs a running engine. The `_sync` methods need no event loop, and are safe across threads and forks.

    With a `connection` of SQLAlchemy, Django, psycopg or sqlite3, an operation commits or rolls back with that
    connection's transaction. It raises `InvalidInput` if the connection is to another database.
    """

    _engine: Engine
    _producers: ProducerFactory

    async def enqueue(
        self, to: str, text: str = "", *, connection: object = None, **options: Unpack[SendOptions]
    ) -> SendResult:
        """Record a message as `send` does, in the transaction of `connection` if set. Return without waiting."""
        draft = self._engine.draft_builder.build_draft(to, text, options)
        return await self._run(lambda producer: producer.record(draft), connection)

    def enqueue_sync(
        self, to: str, text: str = "", *, connection: object = None, **options: Unpack[SendOptions]
    ) -> SendResult:
        """Do the same as `enqueue`, without an event loop."""
        draft = self._engine.draft_builder.build_draft(to, text, options)
        return self._run_sync(lambda producer: producer.record(draft), connection)

    async def enqueue_edit(
        self, sent: MessageRef, text: str, *, connection: object = None, **options: Unpack[EditOptions]
    ) -> SendResult:
        """Record an edit as `edit` does, in the transaction of `connection` if set. Return without waiting."""
        checked = check_options("enqueue_edit", options, EditOptions)
        return await self._run(partial(self._record_revision, "edit", sent, text, checked), connection)

    def enqueue_edit_sync(
        self, sent: MessageRef, text: str, *, connection: object = None, **options: Unpack[EditOptions]
    ) -> SendResult:
        """Do the same as `enqueue_edit`, without an event loop."""
        checked = check_options("enqueue_edit_sync", options, EditOptions)
        return self._run_sync(partial(self._record_revision, "edit", sent, text, checked), connection)

    async def enqueue_delete(
        self, sent: MessageRef, *, key: str | None = None, connection: object = None
    ) -> SendResult:
        """Record a delete as `delete` does, in the transaction of `connection` if set. Return without waiting."""
        return await self._run(partial(self._record_revision, "delete", sent, "", {"key": key}), connection)

    def enqueue_delete_sync(self, sent: MessageRef, *, key: str | None = None, connection: object = None) -> SendResult:
        """Do the same as `enqueue_delete`, without an event loop."""
        return self._run_sync(partial(self._record_revision, "delete", sent, "", {"key": key}), connection)

    async def enqueue_cancel(
        self, message: MessageRef, *, by: str = DEFAULT_ACTOR, connection: object = None
    ) -> SendResult:
        """Cancel the outbound `message`, and return its current result. Raises `IllegalMove` if it is sent.

        No attempt starts after the commit, which is that of `connection` if set. An attempt in flight can still post
        the message; otherwise the message is cancelled when that attempt ends.
        """
        return await self._run(partial(_cancel_message, message, by), connection)

    def enqueue_cancel_sync(
        self, message: MessageRef, *, by: str = DEFAULT_ACTOR, connection: object = None
    ) -> SendResult:
        """Do the same as `enqueue_cancel`, without an event loop."""
        return self._run_sync(partial(_cancel_message, message, by), connection)

    def draft(self, to: str, text: str = "", **options: Unpack[SendOptions]) -> Draft:
        """Validate the arguments of `send` without recording anything, and return a draft for `enqueue_many`."""
        return self._engine.draft_builder.build_draft(to, text, options).check_encoding()

    async def enqueue_many(self, drafts: Iterable[Draft], *, dry_run: bool = False) -> list[SendResult]:
        """Record `drafts` in order and return their results. `dry_run` only returns those already recorded."""
        async with self._engine.open_store() as store:
            return await record_intents(store, list(drafts), dry_run=dry_run)

    async def broadcast(
        self,
        recipients: Iterable[Recipient],
        text: str = "",
        *,
        by: str = "code",
        progress: Callable[[int], None] | None = None,
        **options: Unpack[BroadcastOptions],
    ) -> BroadcastProgress:
        """Enqueue `text` at low priority for each of `recipients`, and return the broadcast's progress.

        A recipient is an address or an `(address, text)` pair. `key` is required, and the same key resumes the
        broadcast. `by` names the actor. `progress` is called with the number recorded so far.
        """
        checked = check_options("broadcast", options, BroadcastOptions)
        if (key := checked.get("key")) is None:
            raise InvalidMessage("a broadcast needs a key, so that it can be resumed and cancelled")
        if progress is not None and not callable(progress):
            raise InvalidMessage(f"progress must be a function or None, got {progress!r}")
        by = check_name("actor `by`", by)
        factory = BroadcastDraftFactory(self._engine.draft_builder, key, text, checked)
        async with self._engine.open_store() as store:
            return await record_broadcast(store, factory, recipients, by, progress)

    async def _record_revision(
        self, action: Action, sent: MessageRef, text: str, options: SendOptions, producer: Producer
    ) -> Outbound:
        draft = await build_revision_draft(self._engine.draft_builder, producer, action, sent, text, options)
        return await producer.record(draft)

    async def _run(self, operation: _Operation, connection: object) -> SendResult:
        async with self._engine.open_store() as store:
            return await self._apply(operation, connection, store)

    def _run_sync(self, operation: _Operation, connection: object) -> SendResult:
        return run_without_loop(self._apply(operation, connection, None))

    async def _apply(self, operation: _Operation, connection: object, store: AsyncEventStore | None) -> SendResult:
        return build_send_result(await operation(await self._producers.create_producer(connection, store)))


async def _cancel_message(message: MessageRef, actor: str, producer: Producer) -> Outbound:
    actor = check_name("actor `by`", actor)
    return await producer.cancel(await producer.get(message), actor)
