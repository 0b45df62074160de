"""Delivers the replies of a rerun that differ from the recorded ones.

Such a reply is first withheld, because it may only reword what the chat shows. It is delivered as a correction when the
run sends something new or ends. If the run first reaches a reply or a question that is unchanged, it has converged with
the earlier run, and the withheld reply is delivered only before a question whose answer could depend on it.

A correction is an edit or a new message, whose key is the recorded reply's id plus a number. Those messages are the
only state, so a later run finds what the chat shows by reading them in order.
"""

import asyncio
import re
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from typing import NamedTuple

from ...adapters.markdown import has_user_mention
from ...domain.errors import IllegalMove, KeyReused, MessageErased
from ...domain.event import Event
from ...domain.ids import derive_id
from ...domain.inbound.events import QuestionOpened, ReplyCorrected, ReplySuperseded
from ...domain.outbound.deduplication import is_duplicate
from ...domain.outbound.events import Cancelled
from ...domain.outbound.result import build_send_result
from ...domain.outbound.state import Outbound
from ...domain.relation import Reply
from ...domain.silent_marker import is_silent_marker
from ...projections.message_index import load_caused_messages
from ...projections.search import Search, search
from ...replay.inbound.handler_context import HandlerContext
from ...store.sql import SqlSession
from ..engine import Engine
from ..enqueue import record_intent
from ..validation import WAIT_SECONDS, Draft

CORRECTION_TAG = "correction"
STREAMED_TAG = "correction:streamed"


class RecordedReply(NamedTuple):
    """A reply with its corrections applied."""

    original: Outbound
    shown: Outbound
    """The message that shows the reply: the original, or the last correction that is a new message."""
    latest: Outbound
    """`shown`, or its last edit."""
    correction_count: int = 0

    @property
    def streamed_text(self) -> str | None:
        """None unless the text came from a stream."""
        live, intent = self.latest.live, self.latest.intent
        if live is None:
            return intent.body.text if STREAMED_TAG in intent.tags else None
        return (live.complete_text or intent.body.text) if live.is_streamed else None

    def has_content(self, draft: Draft) -> bool:
        intent = self.latest.intent
        revision = draft.replace_intent(action=intent.action, target_message_id=intent.target_message_id)
        return is_duplicate(self.latest, revision.intent, is_live_final=True)


@dataclass(slots=True)
class _WithheldReply:
    draft: Draft
    target_id: str
    """The recorded reply that it replaces."""
    withheld_at: float
    is_named: bool
    is_streamed: bool
    is_due: bool
    """False if only an approval or a choice causes its delivery."""


class Corrections:
    """The differences between one handler invocation and the earlier ones."""

    def __init__(self, engine: Engine, context: HandlerContext) -> None:
        self._engine = engine
        self._context = context
        self._withheld: dict[str, _WithheldReply] = {}
        self._passed_ids: set[str] = set()
        """The messages that have the content of this run's replies."""
        self._passed_corrections: dict[str, Outbound] = {}
        """Those of them that are corrections, by the id of the corrected reply."""
        self._use_counts: defaultdict[str, int] = defaultdict(int)
        """By id, how often this run has used a reply's name."""
        self._lock = asyncio.Lock()

    async def read_reply(self, original: Outbound) -> RecordedReply:
        reply = RecordedReply(original, original, original)
        for number in count(1):
            id = _identify_correction(original, number)[0]
            if not isinstance(correction := (await self._engine.store.load([id])).get(id), Outbound):
                break
            if correction.intent.action == "send":
                reply = reply._replace(shown=correction, latest=correction)
            elif await self._wait_for_edit(correction):
                reply = reply._replace(latest=correction)
            reply = reply._replace(correction_count=number)
        return reply

    def count_use(self, id: str) -> None:
        self._use_counts[id] += 1

    def add_new_reply(self, id: str) -> None:
        self._passed_ids.add(id)

    def add_unchanged_reply(self, reply: RecordedReply) -> None:
        self._add_passed(reply.original, reply.latest)
        self.mark_converged()

    def mark_converged(self) -> None:
        for withheld in self._withheld.values():
            withheld.is_due = False

    async def withhold(self, draft: Draft, reply: RecordedReply, *, is_named: bool, is_streamed: bool) -> None:
        context, shown = self._context, reply.shown
        await context.record(lambda _, at: [ReplySuperseded(at, draft.id, draft.intent.body)])
        # A correction must not undo an operator's cancellation.
        is_cancelled = shown.status == "cancelled" and not shown.is_suppressed
        # Within one run, the first use of a name wins. A replaced worker can record a reply that this run took as new.
        is_own = self._use_counts[draft.id] > 1 and reply.latest.id in self._passed_ids
        is_rerun = context.attempt > 1 and not is_own and draft.id not in self._withheld
        if is_rerun and draft.intent.send_at is None and not is_cancelled:
            now = self._engine.runtime.now()
            self._withheld[draft.id] = _WithheldReply(draft, draft.id, now, is_named, is_streamed, not is_named)

    def is_due(self, id: str) -> bool:
        return id in self._withheld and self._withheld[id].is_due

    def set_target(self, id: str, target_id: str) -> None:
        """Make the withheld reply `id` replace the recorded reply `target_id`."""
        self._withheld[id].target_id = target_id

    async def has_diverged_before(self, question: QuestionOpened) -> bool:
        """Return whether this run's replies differ from those that the chat had when `question` was sent."""
        async with self._lock:
            if self._select_withheld(question):
                return True
            question_id, passed_ids = question.derive_message_id(self._context.state.id), [*self._passed_ids]

        def read(session: SqlSession) -> bool:
            question_position = _read_last_position(session, [question_id])
            return 0 < question_position < _read_last_position(session, passed_ids)

        return bool(passed_ids) and await self._engine.store.read(read)

    async def deliver_withheld(self, question: QuestionOpened | None = None) -> bool:
        """Enqueue the corrections that are due, or that must precede `question`. Return whether there were any."""
        async with self._lock:
            selected = self._select_withheld(question)
            # Raised if another attempt has replaced this one, or the event is erased.
            with suppress(IllegalMove, KeyReused, MessageErased):
                for withheld in selected:
                    await self._deliver(withheld)
                    del self._withheld[withheld.draft.id]
            return bool(selected)

    async def wait_until_shown(self, timeout: float) -> bool:
        """Return whether the chat shows every correction of this run's replies within `timeout` seconds."""
        wait_for_result = self._engine.running.wait_for_result
        results = await asyncio.gather(*(wait_for_result(each, timeout) for each in self._passed_corrections.values()))
        return all(result.status == "sent" for result in results)

    def _add_passed(self, original: Outbound, latest: Outbound) -> None:
        self._passed_ids.add(latest.id)
        if latest.id != original.id:
            self._passed_corrections[original.id] = latest

    def _select_withheld(self, question: QuestionOpened | None) -> list[_WithheldReply]:
        is_decision = question is not None and question.kind != "text"
        return [withheld for withheld in self._withheld.values() if withheld.is_due or is_decision]

    async def _deliver(self, withheld: _WithheldReply) -> None:
        store = self._engine.store
        reply = await self.read_reply(await store.get(withheld.target_id, Outbound))
        if reply.has_content(withheld.draft):
            self._add_passed(reply.original, reply.latest)
            return
        messages = await store.read(lambda session: load_caused_messages(session, reply.shown.id))
        revisions = [each for each in messages if each.intent.target_message_id and not _is_correction(each)]
        if any(revision.accepted_at >= withheld.withheld_at for revision in revisions):
            return  # The handler has itself edited or deleted the reply since.
        if reply.shown.restored is not None:
            # Its outcome is unknown until it is recovered. A new message could repeat an edit that the restore lost.
            with self._context.suspend_timeout():
                await self._engine.running.wait_for_result(reply.shown, WAIT_SECONDS)
            reply = reply._replace(shown=await store.reload(reply.shown))
        number = reply.correction_count + 1
        if not revisions and self._can_edit(withheld, reply.shown):
            edit = await self._record(withheld, reply, number, is_edit=True)
            if await self._wait_for_edit(edit) or not await self._cancel_failed_edit(edit):
                return
            number += 1
        await self._record(withheld, reply, number, is_edit=False)

    def _can_edit(self, withheld: _WithheldReply, shown: Outbound) -> bool:
        intent, adapter = withheld.draft.intent, self._engine.adapters[shown.intent.channel]
        if withheld.is_named or not (adapter.capabilities.edit and adapter.capabilities.receipt_ids):
            return False
        answers = (question.answer for question in self._context.state.questions if question.answer)
        # An answer may have been based on this text, which must remain as the person saw it.
        if any(answer.inbound_id and answer.at >= shown.accepted_at for answer in answers):
            return False
        live, bodies = shown.live, (shown.intent.body, intent.body)
        has_blocks = live is not None and live.mode == "block" and live.complete_text != shown.intent.body.text
        return (
            build_send_result(shown).status in ("sent", "queued")
            and not has_blocks
            and not any(body.attachments or body.poll or body.native or body.mentions for body in bodies)
            and not any(has_user_mention(body, adapter.dialect) for body in bodies)
            and bool(intent.body.text.strip())
            and not is_silent_marker(intent.body.text, adapter.options.silent_marker)
            and (intent.relation, intent.origin) == (shown.intent.relation, shown.intent.origin)
        )

    async def _record(self, withheld: _WithheldReply, reply: RecordedReply, number: int, *, is_edit: bool) -> Outbound:
        context, (id, key) = self._context, _identify_correction(reply.original, number)
        tags = (*withheld.draft.intent.tags, CORRECTION_TAG, *([STREAMED_TAG] if withheld.is_streamed else []))
        draft = withheld.draft._replace(id=id).replace_intent(key=key, tags=tags)
        if is_edit:
            relation = Reply(inbound=context.state.id)
            draft = draft.replace_intent(action="edit", target_message_id=reply.shown.id, relation=relation)
        await context.record_if_running(lambda _, at: [ReplyCorrected(at, reply.original.id, id, is_edit)])
        self._add_passed(reply.original, correction := await record_intent(self._engine.store, draft))
        return correction

    async def _cancel_failed_edit(self, edit: Outbound) -> bool:
        """Keep an operator from retrying an edit that a new message replaces. Return False if one already has."""

        def decide(latest: Outbound, at: float) -> list[Event]:
            return [Cancelled(at, "a correction")] if latest.status == "failed" else []

        latest = await self._engine.running.update(await self._engine.store.reload(edit), decide)
        return latest.status == "cancelled"

    async def _wait_for_edit(self, edit: Outbound) -> bool:
        """Return False if it has failed. A deferred edit leaves the queue, so a later message could overtake it."""
        with self._context.suspend_timeout():
            result = await self._engine.running.wait_for_result(edit, WAIT_SECONDS)
        return result.status in ("sent", "queued", "unknown")


def _identify_correction(original: Outbound, number: int) -> tuple[str, str]:
    """Return its id and its key."""
    key = f"{original.id}:correction:{number}"
    return derive_id(original.intent.channel, original.intent.conversation, key), key


def _is_correction(message: Outbound) -> bool:
    """By key, because a handler can give `CORRECTION_TAG` to its own edit."""
    return re.fullmatch(r"[0-9a-f]{24}:correction:\d+", message.intent.key or "") is not None


def _read_last_position(session: SqlSession, ids: Iterable[str]) -> int:
    """Return the log position of the newest of the messages `ids`, or 0 if none exists."""
    return max((summary.position for id in ids for summary in search(session, Search(id=id))), default=0)
