"""`InboundMessage`: the argument of a handler."""

import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from typing import Any, Self, Unpack, overload

from msgspec.structs import replace

from ...adapters import PlatformError
from ...domain.content import Attachment, AttachmentKind
from ...domain.errors import InvalidMessage
from ...domain.event import Event
from ...domain.failure import Failure
from ...domain.inbound import commands
from ...domain.inbound.events import DeadLettered, HandlerFailed, SessionReset
from ...domain.inbound.incoming import Incoming, IncomingKind
from ...domain.inbound.state import Inbound
from ...domain.message import Message, Sender
from ...domain.options import LiveMode
from ...domain.outbound.result import SendResult
from ...domain.target import Target
from ...domain.value import Json
from ...replay.channel.runtime import ChannelRuntime
from ...replay.inbound.handler_context import HandlerContext
from ...replay.inbound.handler_runner import log_dead_letter
from ...replay.redacted_logging import get_message_logger, sanitize_error_text
from ..admin.transcripts import SentReply, read_replies, read_transcript
from ..construction import EngineCreated, create_instance
from ..engine import Engine
from ..live.message import LiveMessage
from ..options import ClickEditOptions, LiveReplyOptions, ReplyOptions, SendOptions, check_options
from ..streams.consumer import Stream, is_stream
from ..validation import WAIT_SECONDS, check_text
from .await_guard import require_await
from .cancellation import cancel_turns, list_earlier_turn_ids
from .clicks import ClickedMessage, require_click
from .questions import Answer, Approval, People, QuestionRequest, Questions, add_answer_details
from .reactions import send_handler_reaction
from .replies import Replies
from .scope import get_scope
from .steps import DEFAULT_ATTEMPTS, DEFAULT_TIMEOUT_SECONDS, ExceptionTypes, StepOptions, StepRequest, Steps

ANSWER_TIMEOUT_SECONDS = 3600.0


class IncomingFile(EngineCreated):
    """An inbound attachment. Its bytes are downloaded only by `read`."""

    kind: AttachmentKind
    """The type of media, such as `image`."""
    name: str
    """Chosen by the sender, so never use it as a path."""
    content_type: str
    """The MIME type that the sender or the platform declares."""
    size: int | None
    """In bytes, if the platform reports it."""

    def _initialize(self, attachment: Attachment, channel: ChannelRuntime) -> Self:
        self.kind, self.name = attachment.kind, attachment.name
        self.content_type, self.size = attachment.content_type, attachment.size
        self._attachment, self._channel = attachment, channel
        return self

    async def read(self) -> bytes:
        """Download and return the bytes. Raises `PlatformError` if the download fails."""
        receiver = self._channel.adapter.receiver
        assert receiver is not None
        data = await self._channel.call_with_timeout(receiver.download(self._attachment))
        if isinstance(data, Failure):
            raise PlatformError(data)
        return data


class InboundMessage(EngineCreated):
    """An inbound event, with the methods that reply to it. Any of them raises `StoreError` if the database fails.

    If the event is erased while its handler runs, a later reply is not recorded or sent, and its status is
    `suppressed`. A step, a question, `ack`, `nack` and `give_up` can then raise `MessageErased`.
    """

    id: str
    """The event's id in the ledger."""
    attempt: int
    """1 on the first run, and higher on a rerun."""
    channel: str
    """The name of the channel that received the event."""
    address: str
    """The conversation, as `channel:target`."""
    session: str
    """The session key, which by default is the address."""
    event: Incoming
    """The event as the adapter parsed it."""
    kind: IncomingKind
    """The event's type, such as `message` or `command`."""
    target: Target
    """The chat that a reply goes to."""
    sender: Sender
    """The event's author. If the platform names none, it has the id of the chat, and `event.sender` is None."""
    raw: Json | None
    """The platform's payload."""
    value: str | None
    """A command's name, a button's value, or a reaction."""
    arguments: str
    """The text after a command's name."""
    text: str
    """For an album, and in `collect` mode, the text of all of the turn's events."""
    attachments: list[IncomingFile]
    """The files of all of the turn's events."""

    def _initialize(self, engine: Engine, context: HandlerContext, replies: Replies, questions: Questions) -> Self:
        self._engine = engine
        self._context = context
        self._replies = replies
        self._questions = questions
        self._steps = Steps(context)
        self._clicked_message = ClickedMessage(engine, context, replies)
        self._has_reset_session = False
        envelope = context.state.envelope
        events = [state.envelope.incoming for state in (context.state, *context.collected)]
        incoming = context.state.select_handled_event(context.collected).envelope.incoming
        if context.collected:
            incoming = replace(incoming, mentioned=any(event.mentioned for event in events))
        self.id, self.attempt = context.state.id, context.attempt
        self.channel, self.address, self.session = envelope.channel, envelope.address, envelope.session
        self.event, self.kind, self.target, self.raw = incoming, incoming.kind, incoming.target, incoming.raw
        self.sender = incoming.sender or Sender(incoming.target.id, incoming.target.label)
        self.value, self.arguments = incoming.value, incoming.arguments
        self.text = "\n".join(event.body.text for event in events if event.body.text)
        files = (file for event in events for file in event.body.attachments)
        self.attachments = [create_instance(IncomingFile, file, context.channel) for file in files]
        return self

    @property
    def message(self) -> Message:
        """The event as a `Message`."""
        return self._context.state.message

    @property
    def logger(self) -> logging.LoggerAdapter[logging.Logger]:
        """A logger whose records carry the message id."""
        return get_message_logger(self.id)

    @overload
    async def reply(
        self,
        text: str = "",
        *,
        name: str | None = None,
        quote: str | None = None,
        ephemeral: bool = False,
        timeout: float = WAIT_SECONDS,
        **options: Unpack[ReplyOptions],
    ) -> SendResult: ...

    @overload
    async def reply(
        self,
        text: Stream,
        *,
        name: str | None = None,
        quote: str | None = None,
        ephemeral: bool = False,
        timeout: float = WAIT_SECONDS,
        **options: Unpack[LiveReplyOptions],
    ) -> SendResult: ...

    async def reply(
        self,
        text: str | Stream = "",
        *,
        name: str | None = None,
        quote: str | None = None,
        ephemeral: bool = False,
        timeout: float = WAIT_SECONDS,
        **options: Any,
    ) -> SendResult:
        """Send `text`, a string or a stream, to the event's chat, and return the result within `timeout` seconds.

        A reply is sent once however often the handler runs. It is identified by `name`, or else by its order. `quote`
        is an excerpt of the event to quote. Only the sender sees an `ephemeral` reply. Raises `InvalidMessage` for
        invalid content or options, and for `ephemeral` in a group where the channel cannot honour it.
        """
        if not is_stream(text):
            checked = self._check_options("reply", options, ReplyOptions, ephemeral)
            return await self._replies.send(text, name, quote, timeout, checked)
        check_options("reply with a stream", options, LiveReplyOptions)
        async with self.live(name=name, quote=quote, ephemeral=ephemeral, **options) as live:
            await live.feed(text)
            return await live.finish(timeout=timeout)

    @asynccontextmanager
    async def live(
        self,
        *,
        name: str | None = None,
        quote: str | None = None,
        mode: LiveMode | None = None,
        ephemeral: bool = False,
        **options: Unpack[LiveReplyOptions],
    ) -> AsyncIterator[LiveMessage]:
        """Yield a reply as a `LiveMessage` in `mode`, which a rerun takes over. The rest is as for `reply`."""
        checked = self._check_options("live", options, LiveReplyOptions, ephemeral)
        async with await self._replies.open_live(name, quote, mode, checked) as live:
            yield live

    async def progress(self, text: str) -> None:
        """Show `text` as a status line, which the next reply replaces. Raises `InvalidMessage` for invalid text."""
        await self._replies.show_progress(text)

    async def add_reaction(self, emoji: str, *, timeout: float = WAIT_SECONDS) -> SendResult:
        """Add the bot's reaction `emoji` to the event's message, once however often the handler runs.

        Returns the result within `timeout` seconds: `suppressed` on a channel without reactions, and `failed` if the
        platform rejects the emoji.
        """
        scope = self._replies.top_scope
        return await send_handler_reaction(self._engine, self._context, scope, "add_reaction", emoji, timeout)

    async def remove_reaction(self, emoji: str, *, timeout: float = WAIT_SECONDS) -> SendResult:
        """Remove the bot's reaction `emoji` from the event's message. The rest is as for `add_reaction`."""
        scope = self._replies.top_scope
        return await send_handler_reaction(self._engine, self._context, scope, "remove_reaction", emoji, timeout)

    async def edit_message(
        self, text: str | None = None, *, timeout: float = WAIT_SECONDS, **options: Unpack[ClickEditOptions]
    ) -> SendResult:
        """Replace the text and buttons of the message whose button was clicked, once however often the handler runs.

        Without `text`, only the buttons change. Where the message cannot be edited, `text` is sent as a reply. Raises
        `InvalidMessage` if the event is not a click, or for invalid content.
        """
        return await self._clicked_message.edit(text, timeout, check_options("edit_message", options, ClickEditOptions))

    async def show_toast(self, text: str) -> None:
        """Show the plain `text` to the person who clicked, as a short notification, or else as a reply.

        The reply is ephemeral if the channel has that. Raises `InvalidMessage` if the event is not a click.
        """
        require_click(self.event, "show_toast")
        if not (text := check_text(text)).strip():
            raise InvalidMessage(f"the text of a toast must not be blank, got {text!r}")
        capabilities = self._context.channel.adapter.capabilities
        name = (get_scope() or self._replies.top_scope).allocate_name("toast", "#toast")

        async def try_show_toast() -> bool:
            return await self._engine.running.try_show_toast(self._context.state, text)

        if not (capabilities.toasts and await self.run_step("show_toast", try_show_toast, idempotent=True)):
            await self.reply(text, name=name, plain=True, ephemeral=capabilities.ephemeral)

    async def replies(self) -> list[SentReply]:
        """Return the replies that this run and earlier runs have recorded."""
        return await self._engine.store.read(lambda session: read_replies(session, self.id))

    @overload
    async def run_step[T](
        self, name: str, function: Callable[..., Awaitable[T]], /, *args: object, **options: Unpack[StepOptions]
    ) -> T: ...

    @overload
    async def run_step[T](
        self, name: str, function: Callable[..., T], /, *args: object, **options: Unpack[StepOptions]
    ) -> T: ...

    @require_await
    async def run_step[T](
        self,
        name: str,
        function: Callable[..., Awaitable[T] | T],
        /,
        *args: object,
        idempotent: bool,
        timeout: float = DEFAULT_TIMEOUT_SECONDS,
        attempts: int = DEFAULT_ATTEMPTS,
        backoff: float = 1.0,
        retry_on: ExceptionTypes | None = None,
        reconcile: Callable[..., object] | None = None,
        result_type: Any = None,
    ) -> T:
        """Call `function(*args)` and record its result, or return the result that an earlier run recorded for `name`.

        An interrupted step runs again if it is `idempotent`. Otherwise `reconcile(*args)` returns its result or
        `NOT_RUN`, or else an operator decides. A function with a parameter `idempotency_key` gets the step's key.

        A step has `attempts` calls of `timeout` seconds each, with delays that double from `backoff`. The exceptions
        in `retry_on` are retried: by default all if it is idempotent, and otherwise none. A failure raises `StepError`.
        The result is stored as JSON, and decoded as `result_type`, which defaults to the function's annotation.
        """
        request = StepRequest(
            name, function, args, idempotent, timeout, attempts, backoff, retry_on, reconcile, result_type
        )
        result: T = await self._steps.run(request)
        return result

    @require_await
    async def ask(
        self,
        question: str,
        *,
        yes: str = "Yes",
        no: str = "No",
        to: str | None = None,
        person: People | None = None,
        timeout: float = ANSWER_TIMEOUT_SECONDS,
        name: str | None = None,
    ) -> Approval:
        """Send `question`, and return whether it is approved, by a button labelled `yes` or `no` or by a typed answer.

        It goes to this chat or to the address `to`. The sender may answer, or the person in the direct chat `to`, or
        else the user ids in `person`. `name` identifies it across reruns. The result is false after `timeout` seconds,
        or if the question cannot be sent. Raises `InvalidMessage` if there is nobody to ask, and `QuestionChanged`.
        """
        request = QuestionRequest("approval", question, (yes, no), to, person, timeout, name)
        event = await self._questions.ask(request)
        return add_answer_details(Approval(event.approved), event)

    @require_await
    async def ask_text(
        self,
        question: str,
        *,
        to: str | None = None,
        person: People | None = None,
        timeout: float = ANSWER_TIMEOUT_SECONDS,
        name: str | None = None,
    ) -> Answer:
        """Send `question`, and return the text of the next message. The rest is as for `ask`."""
        return await self._ask_for_answer(QuestionRequest("text", question, (), to, person, timeout, name))

    @require_await
    async def ask_choice(
        self,
        question: str,
        choices: Sequence[str],
        *,
        to: str | None = None,
        person: People | None = None,
        timeout: float = ANSWER_TIMEOUT_SECONDS,
        name: str | None = None,
    ) -> Answer:
        """Send `question`, and return the one of `choices` that is clicked or typed. The rest is as for `ask`."""
        if isinstance(choices, str):
            raise InvalidMessage(f"choices must be a list of strings, got the string {choices!r}")
        return await self._ask_for_answer(QuestionRequest("choice", question, choices, to, person, timeout, name))

    async def transcript(self, limit: int = 50) -> list[Message]:
        """Return the session's last `limit` messages, oldest first, up to this event and this run's questions."""
        ids, dialogue_ids = [self.id, *(state.id for state in self._context.collected)], [*self._questions.passed_ids]
        viewer_id, has_reset = None if self.event.sender is None else self.sender.id, self._has_reset_session
        return await self._engine.store.read(
            lambda session: read_transcript(session, self.session, limit, ids, dialogue_ids, has_reset, viewer_id)
        )

    async def reset_session(self, *, keep_event: bool = False) -> None:
        """Make later transcripts of the session start after this event and its replies, or with it if `keep_event`.

        Nothing is deleted. A second call or a rerun changes nothing.
        """
        await self._context.record_if_running(
            lambda state, at: [] if state.session_reset else [SessionReset(at, bool(keep_event))]
        )
        self._has_reset_session = True

    async def cancel_running(self) -> int:
        """End the session's running, waiting and queued turns that precede this event, and return their number.

        It waits a few seconds for a running handler to stop. A rerun cancels no other turns, and gets the same number.
        """
        store, state = self._engine.store, self._context.state

        async def list_turn_ids() -> list[str]:
            return await store.read(lambda session: list_earlier_turn_ids(session, state))

        ids: list[str] = await self.run_step("cancel_running", list_turn_ids, idempotent=True)
        with self._context.suspend_timeout():
            return await cancel_turns(store, ids, self.id)

    async def typing(self) -> None:
        """Show the typing indicator once, if the platform has one."""
        await self._context.show_typing()

    async def give_up(self, error: object) -> None:
        """Make the event a dead letter with `error`, with no rerun or failure notice. Return after calling it."""
        detail = sanitize_error_text(error)

        def decide(state: Inbound, at: float) -> list[Event]:
            if not commands.is_running(state, self.attempt):
                return []
            return [HandlerFailed(at, detail), *commands.finish(state, DeadLettered(at))]

        await self._replies.finish()
        if (state := await self._context.record(decide)).status == "dead_letter":
            log_dead_letter(state)

    async def ack(self) -> None:
        """Allow the event to be acknowledged to the platform. A second call does nothing."""
        await self._context.record(commands.ack)

    async def nack(self, error: object) -> None:
        """Fail this attempt with `error`, and ask the platform to redeliver the event. Does nothing after an ack."""
        detail = sanitize_error_text(error)
        if not (await self._context.record(lambda state, at: commands.nack(state, at, detail))).acked:
            self._context.nack_error = f"nacked: {detail}"

    async def _ask_for_answer(self, request: QuestionRequest) -> Answer:
        event = await self._questions.ask(request)
        return add_answer_details(Answer(event.text or ""), event)

    def _check_options(
        self, method: str, options: Mapping[str, object], options_type: type, ephemeral: bool
    ) -> SendOptions:
        """Return a reply's options, with the `visible_to` that `ephemeral` implies."""
        checked = check_options(method, options, options_type)
        if ephemeral and checked.get("visible_to") is not None:
            raise InvalidMessage(f"pass ephemeral=True or visible_to, not both: got {checked['visible_to']!r}")
        if not (ephemeral and self.event.is_group_chat):
            return checked
        if self.event.sender is None:
            raise InvalidMessage("ephemeral=True requires an event that has a sender")
        return checked | {"visible_to": self.sender.id}
