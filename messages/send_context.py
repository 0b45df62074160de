"""`SendContext`: a send whose steps the caller runs explicitly."""

import logging
from collections.abc import Callable
from typing import Self, Unpack

from ..domain.batch import Batch
from ..domain.errors import IllegalMove
from ..domain.event import Event
from ..domain.failure import Failure
from ..domain.live.events import LiveOpened
from ..domain.live.state import Live
from ..domain.outbound import operator_commands, reservation, retry_policy
from ..domain.outbound.events import Failed, Released
from ..domain.outbound.result import SendResult, build_send_result, is_finished, is_posted_or_finished
from ..domain.outbound.state import Outbound
from ..domain.receipt import Receipt
from ..replay.redacted_logging import get_message_logger, sanitize_error_text
from .construction import EngineCreated
from .engine import Engine
from .live.previews import Previews, select_mode
from .options import EditOptions, check_options
from .validation import WAIT_SECONDS, check_text, check_timeout
lazy from .client import Messages


class SendContext(EngineCreated):
    """A recorded message, reserved by this worker until the block ends.

    If the process dies or the block ends early, the replayer runs the remaining steps. If the block raises before
    `send`, the message fails. Any step raises `StoreError` if the database fails, or `MessageErased` after an erasure.
    """

    id: str
    """The message's id."""

    def _initialize(self, messages: Messages, engine: Engine, state: Outbound) -> Self:
        self.id = state.id
        self._replayer, self._store = engine.running, engine.store
        self._adapter = engine.adapters[state.intent.channel]
        self._messages, self._state = messages, state
        self._previews = Previews(self._replayer)
        return self

    @property
    def attempt(self) -> int:
        """The number of attempts so far. It can start above zero if the key was used before, as in a rerun."""
        return self._state.attempts

    @property
    def previous_receipt(self) -> Receipt | None:
        """The receipt of what has been posted so far, if anything."""
        return self._state.receipt

    @property
    def cancelled(self) -> bool:
        """Whether the message was cancelled, as of the latest step."""
        return self._state.status == "cancelled"

    @property
    def logger(self) -> logging.LoggerAdapter[logging.Logger]:
        """A logger whose records carry the message id."""
        return get_message_logger(self.id)

    @property
    def result(self) -> SendResult:
        """The result as of the latest step."""
        return build_send_result(self._state)

    @property
    def preview(self) -> Live | None:
        """The state of the previews, or None before `preview_update`."""
        return self._previews.get_latest_state(self._state).live

    async def preview_update(self, text: str) -> None:
        """Show `text` as a preview, which the message replaces. Raises `InvalidMessage` for invalid text."""
        text, intent = check_text(text), self._state.intent
        if self._state.live is None:
            mode = select_mode(self._adapter, intent, "partial")
            await self._update(
                lambda state, at: [LiveOpened(at, mode, has_final_content=True)] if state.is_reserved else []
            )
            self._previews.start(self._state, plain=intent.body.plain)
        self._previews.replace_text(text)

    async def render(self) -> Batch | None:
        """Run the `before_send` hooks, and record and return the batch of units.

        Returns None if there is nothing to send, or if the key was first recorded with hooks that this process lacks.
        """
        self._state = await self._replayer.render(self._state)
        return self._state.batch

    async def send(self, timeout: float = WAIT_SECONDS) -> SendResult:
        """Queue the message, and return its result once every unit is posted or after `timeout` seconds."""
        check_timeout(timeout)
        await self._update(reservation.queue)
        return await self._wait(timeout, is_posted_or_finished)

    async def commit(self, timeout: float = WAIT_SECONDS) -> SendResult:
        """Send if necessary, commit the receipt, and return the result within `timeout` seconds."""
        check_timeout(timeout)
        await self.release()
        return await self._wait(timeout, is_finished)

    async def edit(self, text: str, **options: Unpack[EditOptions]) -> SendResult:
        """Send if necessary, then replace the text with `text`. The rest is as for `Messages.edit`."""
        check_options("edit", options, EditOptions)
        await self.send()
        return await self._messages.edit(self.id, text, **options)

    async def delete(self) -> SendResult:
        """Send if necessary, then delete the message. The rest is as for `Messages.delete`."""
        await self.send()
        return await self._messages.delete(self.id)

    async def fail(self, reason: str) -> SendResult:
        """Fail the unsent units with `reason` and return the result. Raises `IllegalMove` during or after the send."""
        failure = Failure("cancelled", sanitize_error_text(reason), not_posted=True)

        def decide(state: Outbound, at: float) -> list[Event]:
            if state.status == "sending":
                raise IllegalMove(f"{state.id} has the status 'sending', and the call in flight may still post it")
            return [retry_policy.create_terminal_event(state, failure, at)]

        await self._update(decide)
        return self.result

    async def cancel(self) -> SendResult:
        """Cancel the message and return its result. Raises `IllegalMove` if its status does not allow that."""
        await self._update(lambda state, at: operator_commands.cancel(state, at, "its sender"))
        return self.result

    async def release(self, error: BaseException | None = None) -> None:
        """End the reservation, leaving the remaining steps to the replayer. `error` is what the block raised."""

        def decide(state: Outbound, at: float) -> list[Event]:
            is_unqueued = state.job.owner_worker_id and state.status == "pending" and not state.job.is_queued
            if isinstance(error, Exception) and is_unqueued:
                detail = f"its send context raised {type(error).__name__}"
                return [Failed(at, Failure("cancelled", detail, not_posted=True, code="context_raised")), Released(at)]
            return reservation.release(state, at, "its send context ended")

        with self._replayer.release_on_error(self.id):
            await self._update(decide)

    async def _update(self, decide: Callable[[Outbound, float], list[Event]]) -> None:
        await self._previews.stop()
        self._state = await self._replayer.update(self._state, decide)

    async def _wait(self, timeout: float, until: Callable[[Outbound], bool]) -> SendResult:
        result = await self._replayer.wait_for_result(self._state, timeout, until)
        # A message that a tombstone kept from being recorded is done, and has no stream to reload.
        if self._state.job.state != "done":
            self._state = await self._store.reload(self._state)
        return result
