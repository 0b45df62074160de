"""`LiveMessage`: a message that is previewed while its producer writes it.

Opening records an intent without content, reserved by this worker. Written text stays in memory, where the previewer
or the block sender reads it. Finishing records the complete content, the final, which the replayer delivers like any
other message. A rerun with the same key takes over a message that has no final, and increments its generation. Only
the producer of the current generation owns the message, and the first final to be recorded wins.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import NamedTuple, Self, Unpack

from msgspec.structs import replace

from ...adapters.support.previews import PLACEHOLDER
from ...domain.errors import IllegalMove, InvalidMessage, MessageErased, NotFound, NotRunning, StoreError
from ...domain.event import Event
from ...domain.ids import derive_id
from ...domain.live.events import FinalRecorded, LiveInterrupted, LiveOpened, LiveTakenOver
from ...domain.live.transitions import LivePhase
from ...domain.options import LiveMode
from ...domain.outbound.deduplication import is_duplicate
from ...domain.outbound.events import Released, Suppressed
from ...domain.outbound.intent import Intent
from ...domain.outbound.result import SendResult, build_send_result, is_finished
from ...domain.outbound.state import Outbound
from ...domain.relation import Reply
from ...domain.tombstone import Tombstone
from ...store.changeset import Changeset
from ..attachments import Attachable
from ..construction import EngineCreated, create_instance
from ..engine import Engine
from ..enqueue import append_intent, resolve_tombstone
from ..options import FinalOptions, SendOptions, check_options
from ..streams.consumer import Stream, consume_stream, discard_stream
from ..streams.output import Section, StreamOutput
from ..validation import WAIT_SECONDS, Draft, check_text, check_timeout, expand_iterators, preload_attachments
from .blocks import BlockSender
from .previews import Previews, select_mode

_NO_CONTENT: SendOptions = {"attachments": (), "buttons": (), "poll": None, "native": None}
_NO_RELATION: SendOptions = {"reply_to": None, "relation": None}


class FinalOutcome(NamedTuple):
    message: Outbound
    """The message whose result the producer gets."""
    is_superseded: bool


class DraftFactory:
    """Builds the drafts of one message key, and waits for its result. A handler's replies use a subclass."""

    def __init__(self, engine: Engine, build: Callable[[str, SendOptions], Draft], options: SendOptions) -> None:
        self.engine = engine
        self.options = expand_iterators(options)
        self._build = build

    def build_draft(self, text: str, options: SendOptions) -> Draft:
        return self._build(text, self.options | options)

    def check_options(self, options: SendOptions) -> None:
        """Reject invalid options now, instead of after the whole text has been written."""
        self.build_draft(PLACEHOLDER, options)

    async def wait_for_result(self, state: Outbound, timeout: float, until: Callable[[Outbound], bool]) -> SendResult:
        return await self.engine.running.wait_for_result(state, timeout, until)

    async def resolve_reuse(self, draft: Draft | None, recorded: Outbound, *, is_streamed: bool) -> FinalOutcome:
        """Called if `draft` is not recorded, because `recorded` has its key. It is None after a skipped stream."""
        return FinalOutcome(
            recorded, draft is not None and not is_duplicate(recorded, draft.intent, is_live_final=True)
        )

    async def find_streamed_text(self, recorded: Outbound) -> str | None:
        """Return the text that replaces a stream for the key of `recorded`, or None if the stream must be read."""
        return None

    def enter_stream_scope(self) -> AbstractContextManager[None]:
        """Wraps each stream, whether it is read or skipped."""
        return nullcontext()

    async def will_resume(self) -> bool:
        """Return whether a producer that is ending without a final only waits, and runs again later."""
        return False


class LiveMessage(EngineCreated):
    """A message that is previewed while it is written. `Messages.live` and `InboundMessage.live` yield one.

    Writing never waits for the platform. Only the final is guaranteed, and previews follow the rate limit.

    The writing methods raise `InvalidMessage` for invalid content, `IllegalMove` once the message is finished, and
    `NotRunning` once the engine has stopped.
    """

    id: str
    """The message's id."""
    result: SendResult | None
    """Set once the message is finished."""

    def _initialize(self, factory: DraftFactory, state: Outbound, tombstone: Tombstone | None = None) -> Self:
        self.id, self.result = state.id, None
        self._has_later_messages = False
        """Other messages follow the previews in the chat, so the final is sent as a new message."""
        self._factory, self._state, self._tombstone = factory, state, tombstone
        engine, live = factory.engine, state.live
        self._replayer, self._store, self._now = engine.running, engine.store, engine.runtime.now
        self._generation = live.generation if live and live.awaits_final else None
        """None if the final is already recorded."""
        self._is_streamed = False
        self._is_replayed = False
        """A stream was skipped, so the text is that of the recorded reply, and writes are ignored."""
        self._attachments: list[Attachable] = []
        self._previews = Previews(self._replayer)
        self._stream_sections: list[Section] = []
        self._blocks: BlockSender | None = None
        if is_owner := self._generation is not None:
            self._previews.start(state, plain=bool(factory.options.get("plain")))
        if live and live.mode == "block":
            adapter, buffer = engine.adapters[state.intent.channel], self._previews.buffer
            self._blocks = BlockSender(buffer, self._store, adapter, self._build_block_draft, is_owner=is_owner)
        return self

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, _: object, error: BaseException | None, __: object) -> None:
        try:
            if error is None and self.result is None:
                await self.finish()
        except BaseException as finish_error:
            error = finish_error
            raise
        finally:
            await self.interrupt(f"its producer raised {type(error).__name__}")

    @property
    def text(self) -> str:
        """The text written so far."""
        return self._previews.buffer.text

    @property
    def phase(self) -> LivePhase:
        """The current state in the live message's lifecycle."""
        live = self._previews.get_latest_state(self._state).live
        return "finalized" if live is None else live.phase

    async def append(self, text: str) -> None:
        """Add `text` to the end of the message."""
        self._check_open()
        if not self._is_replayed:
            self._previews.append_text(check_text(text))

    async def update(self, text: str) -> None:
        """Replace everything written so far with `text`."""
        self._check_open()
        if not self._is_replayed:
            self._previews.replace_text(check_text(text))

    async def progress(self, text: str) -> None:
        """Show `text` as a status line until more text is written."""
        self._check_open()
        self._previews.set_progress(check_text(text))

    async def attach(self, attachment: Attachable) -> None:
        """Add `attachment`, a `File`, a `Path` or a URL, to the final. A file is read at once."""
        self._check_open()
        attachments = preload_attachments([attachment])
        self._factory.check_options({"attachments": attachments})
        self._attachments += attachments

    async def feed(self, pieces: Stream) -> None:
        """Write each of `pieces`: append a string, show a `Progress`, attach a `File`, and skip None.

        `pieces` can also be a model SDK's stream. Raises `IncompleteStream` if that ends without its final event.
        If an earlier run of the handler has streamed this reply, `pieces` is closed unread and `text` is that reply's.
        """
        is_recorded = self._generation is None and not self._is_replayed and self.result is None
        if is_recorded and (text := await self._factory.find_streamed_text(self._state)) is not None:
            self._previews.replace_text(text)
            self._is_replayed = True
        with self._factory.enter_stream_scope():
            if self._is_replayed:
                await discard_stream(pieces)
            else:
                await consume_stream(pieces, StreamOutput(self, self._stream_sections))
        self._is_streamed = True

    async def finish(
        self,
        text: str | None = None,
        *,
        error: bool = False,
        fresh: bool = False,
        timeout: float = WAIT_SECONDS,
        **options: Unpack[FinalOptions],
    ) -> SendResult:
        """Record the final, `text` or else the text so far, and return its result within `timeout` seconds.

        With `error` or `fresh` it is a new message instead of an edit of the preview, and `error` requires `text`.
        Raises `MessageErased` if the message was erased after it was opened.
        """
        check_timeout(timeout)
        checked = check_options("finish", options, FinalOptions)
        self._check_open()
        if self._is_replayed:
            outcome = await self._replay_final()
        else:
            outcome = await self._record_final(text, checked, is_error=error, is_fresh=fresh)
        result = await self._factory.wait_for_result(outcome.message, timeout, _is_chat_up_to_date)
        if self._blocks and not error and result.status == "sent" and result.id == self.id:
            result = await self._blocks.find_first_unsent() or result
        with suppress(NotFound):
            self._state = await self._store.reload(self._state)
        self.result = replace(result, superseded=outcome.is_superseded)
        return self.result

    async def cancel(self) -> SendResult:
        """Send nothing, delete the previews, and return the result."""
        self._check_open()
        await self._close(Suppressed(self._now(), "withdrawn by its producer"))
        self.result = await self._replayer.wait_for_result(self._state, WAIT_SECONDS, _is_chat_up_to_date)
        return self.result

    async def interrupt(self, reason: str) -> None:
        """Record `reason` and mark the previews as interrupted, unless finished. A rerun can still take over."""
        if self.result is None:
            with suppress(StoreError, NotRunning, MessageErased), self._replayer.release_on_error(self.id, self._owns):
                await self._stop()
                is_suspended = self._owns(self._state) and await self._factory.will_resume()
                reason = "its handler waits for an answer" if is_suspended else reason
                await self._close(LiveInterrupted(self._now(), reason, is_suspended))
            self.result = build_send_result(self._state)

    async def _stop(self) -> None:
        """Stop showing new text. The message stays open."""
        if self._blocks is not None:
            self._blocks.stop()
        await self._previews.stop()
        self._state = self._previews.get_latest_state(self._state)

    async def _replay_final(self) -> FinalOutcome:
        await self._stop()
        if self._blocks:
            await self._blocks.flush()
        return await self._factory.resolve_reuse(None, self._state, is_streamed=True)

    async def _record_final(
        self, text: str | None, options: SendOptions, *, is_error: bool, is_fresh: bool
    ) -> FinalOutcome:
        if is_error and text is None:
            raise InvalidMessage("finish(error=True) needs a text of its own")
        options = expand_iterators(options)
        if self._attachments:
            others = preload_attachments((self._factory.options | options).get("attachments", ()))
            options["attachments"] = [*self._attachments, *(file for file in others if file not in self._attachments)]
        # Validated first, so that an invalid final leaves the message unchanged.
        draft = complete_draft = self._build_final_draft(self.text if text is None else text, options)
        if text is not None and not is_error:
            await self.update(text)
        await self._stop()
        if self._tombstone is not None:
            self._state = resolve_tombstone(draft, self._tombstone)
            return FinalOutcome(self._state, is_superseded=False)
        if self._blocks and not is_error:
            remainder = await self._blocks.flush()
            draft = draft if self._generation is None else self._build_final_draft(remainder, options)
        initial, intent = self._state.intent, draft.intent
        # An edit cannot change what a message replies to, or its origin.
        is_fresh = is_fresh or (intent.relation, intent.origin) != (initial.relation, initial.origin)
        if self._blocks and self._blocks.ids:
            intent = _remove_reply_reference(intent)
        intent = replace(intent, tags=tuple(dict.fromkeys(initial.tags + intent.tags)))
        is_streamed = self._is_streamed and not is_error
        complete_text = complete_draft.intent.body.text if self._blocks else None
        is_fresh = is_fresh or self._has_later_messages
        final = FinalRecorded(self._now(), intent, is_error, is_fresh, is_streamed, complete_text)
        while (reclaim_events := self._decide_on_reclaim()) or self._owns(self._state):
            changeset = Changeset(self._state, [*reclaim_events, final, Released(final.at)])
            changeset.blobs = draft.contents
            self._state = await self._store.append_or_reload(changeset)
        self.result = build_send_result(self._state)
        if self._generation is not None and is_duplicate(self._state, complete_draft.intent, is_live_final=True):
            return FinalOutcome(self._state, is_superseded=False)
        return await self._factory.resolve_reuse(complete_draft, self._state, is_streamed=is_streamed)

    def _build_final_draft(self, text: str, options: SendOptions) -> Draft:
        if options.get("reply_to") is not None or options.get("relation") is not None:
            options = _NO_RELATION | options
        draft, initial = self._factory.build_draft(text, options), self._state.intent
        if (draft.intent.cause, draft.intent.session_key) != (initial.cause, initial.session_key):
            raise InvalidMessage("the relation of a final cannot change its session or the message that it follows")
        return draft

    def _build_block_draft(self, text: str, name: str, is_first: bool) -> Draft:
        draft = self._factory.build_draft(text, _NO_CONTENT)
        intent = replace(draft.intent if is_first else _remove_reply_reference(draft.intent), key=f"{self.id}:{name}")
        return draft._replace(id=derive_id(self.id, name), intent=intent)

    def _decide_on_reclaim(self) -> list[Event]:
        """A stalled process that was presumed dead may still record its final, unless a rerun has taken over."""
        live = self._state.live
        if live is None or not live.is_interrupted or live.generation != self._generation:
            return []
        return [LiveTakenOver(self._now(), self._replayer.worker_id, live.mode)]

    async def _close(self, event: Event) -> None:
        await self._stop()
        self._state = await self._replayer.update(self._state, lambda state, _: [event] if self._owns(state) else [])

    def _owns(self, state: Outbound) -> bool:
        return state.live is not None and state.live.is_open and state.live.generation == self._generation

    def _check_open(self) -> None:
        if self.result is not None:
            raise IllegalMove(f"the live message {self.id} is finished")
        if self._factory.engine.replayer is not self._replayer:
            raise NotRunning("the engine has stopped")


async def open_live_message(factory: DraftFactory, requested_mode: LiveMode | None) -> LiveMessage:
    """Record the message, or take over an earlier run's."""
    engine, draft = factory.engine, factory.build_draft("", _NO_CONTENT)
    replayer, store, now = engine.running, engine.store, engine.runtime.now()
    if factory.options.keys() & _NO_CONTENT.keys():
        factory.check_options({})
    mode = select_mode(engine.adapters[draft.intent.channel], draft.intent, requested_mode)

    def take_over(state: Outbound, at: float) -> list[Event]:
        if state.live is None or not state.live.awaits_final:
            return []
        # A reply that a backup shows as interrupted may have been finished after the backup was made.
        restored = [draft.restored] if draft.restored and not state.live.is_restored else []
        return [LiveTakenOver(at, replayer.worker_id, mode), *restored]

    changeset = draft.create_changeset(now, replayer.worker_id).add(LiveOpened(now, mode))
    with replayer.reserve(draft.id):
        if (conflict := await append_intent(store, draft, changeset)) is None:
            return create_instance(LiveMessage, factory, changeset.after)
        if isinstance(conflict, Tombstone):
            return create_instance(LiveMessage, factory, resolve_tombstone(draft, conflict), conflict)
        return create_instance(
            LiveMessage, factory, await replayer.update(await store.get(draft.id, Outbound), take_over)
        )


async def reopen_live_message(live: LiveMessage, factory: DraftFactory, requested_mode: LiveMode | None) -> LiveMessage:
    """Take over the previews of `live` with another mode and options. `factory` must derive the key of `live`."""
    await live._stop()
    reopened = await open_live_message(factory, requested_mode)
    reopened._has_later_messages = live._has_later_messages
    return reopened


def mark_previews_stale(live: LiveMessage) -> None:
    """Make `live` send its final as a new message, because other messages follow its previews in the chat."""
    live._has_later_messages = True


def _remove_reply_reference(intent: Intent) -> Intent:
    """Only the first block is shown as a reply to the inbound message."""
    if not isinstance(intent.relation, Reply):
        return intent
    return replace(intent, relation=replace(intent.relation, reply_to=None, quote=None))


def _is_chat_up_to_date(state: Outbound) -> bool:
    """Cleanup that only follows up on an unknown outcome does not delay the result."""
    has_visible_cleanup = state.live is not None and state.live.cleanup_task in ("delete", "mark_interrupted")
    return is_finished(state) and not (state.job.state == "cleanup" and has_visible_cleanup)
