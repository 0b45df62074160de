"""What must hold for any bot once its sandbox is idle. The checks compare the ledger with the platform's contents."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple, override

from ...domain.batch import get_unit_key
from ...domain.outbound.state import Outbound
from ...messages import Messages
from ...messages.client import get_engine
from ...messages.engine import Engine
from ...messages.inbound.invocation import current_invocation
from ...messages.inbound.scope import get_scope
from ...messages.options import SendOptions
from ...messages.validation import Destination, Draft, DraftBuilder
from ..simulation.committed_log import CommittedEvent, CommittedLog
from .platform import SimulatedPlatform

_REORDERING_EVENTS = ("held", "retried", "overtaken", "deferred", "resend_chosen", "late_arrival_possible")


class _HandlerSend(NamedTuple):
    """Identifies a send across the attempts of a handler."""

    inbound_id: str
    step_prefix: str
    address: str
    text: str
    file_names: tuple[str | None, ...]


type _MessageIds = dict[_HandlerSend, dict[int, set[str]]]
"""By handler attempt, the ids of the messages that it built for each send."""


class _TracingDraftBuilder(DraftBuilder):
    def __init__(self, engine: Engine, message_ids: _MessageIds) -> None:
        super().__init__(engine.adapters, engine.runtime, engine.hooks, engine.channels.errors)
        self._message_ids = message_ids

    @override
    def build_draft_for(self, destination: Destination, text: str, options: SendOptions) -> Draft:
        draft = super().build_draft_for(destination, text, options)
        if (invocation := current_invocation.get()) is not None and draft.intent.cause != invocation.inbound.id:
            inbound, scope, intent = invocation.inbound, get_scope(), draft.intent
            file_names = tuple(attachment.name for attachment in intent.body.attachments)
            send = _HandlerSend(inbound.id, scope.prefix if scope else "", intent.address, text, file_names)
            self._message_ids[send][inbound.attempt].add(draft.id)
        return draft


class BotInvariants:
    def __init__(self, log: CommittedLog, platform: SimulatedPlatform) -> None:
        self._log, self._platform = log, platform
        self._message_ids: _MessageIds = defaultdict(lambda: defaultdict(set))

    def trace_sends(self, messages: Messages) -> None:
        """Record which handler attempts build each message. The ledger has no record of a send whose key exists."""
        engine = get_engine(messages)
        engine.draft_builder = _TracingDraftBuilder(engine, self._message_ids)

    def iter_violations(self) -> Iterator[str]:
        yield from self._check_inbound_events()
        yield from self._check_handler_order()
        yield from self._check_handler_sends()
        yield from self._check_posts()
        yield from self._check_post_order()

    def _check_inbound_events(self) -> Iterator[str]:
        event_ids = set()
        for state in self._log.inbound.values():
            envelope = state.envelope
            subject = f"the event {envelope.incoming.body.text!r} in {envelope.address}"
            if (event_id := (envelope.address, envelope.incoming.event_id)) in event_ids:
                yield f"duplicate: {subject} is recorded twice"
            event_ids.add(event_id)
            if state.status == "dead_letter" and not (state.held_step or state.crashes):
                yield f"lost: {subject} is a dead letter: {state.error}"

    def _check_handler_order(self) -> Iterator[str]:
        start_positions = defaultdict(list)
        for state in self._log.inbound.values():
            if not state.envelope.concurrent and (starts := self._list_handler_starts(state.id)):
                start_positions[state.envelope.address].append(starts[0].position)
        for address, positions in start_positions.items():
            if positions != sorted(positions):
                yield f"order: the handlers in {address} start in another order than their events arrived"

    def _list_handler_starts(self, id: str) -> list[CommittedEvent]:
        """Omit a start of the fast path that was retracted, or that a crash may have kept from being retracted."""
        starts = self._log.list_events(id, "handler_started")
        if starts and starts[0].committed_at == self._log.streams[id][0].committed_at:
            for ending in self._log.list_events(id, "handed_over", "handler_failed", "asked")[:1]:
                if ending.fields.get("is_retraction") or ending.fields.get("crashed"):
                    return starts[1:]
        return starts

    def _check_handler_sends(self) -> Iterator[str]:
        for send, ids_by_attempt in self._message_ids.items():
            states = (self._log.outbound.get(id) for id in set().union(*ids_by_attempt.values()))
            posted_count = sum(bool(state and state.parts and state.intent.action == "send") for state in states)
            if posted_count > max(map(len, ids_by_attempt.values())):
                yield (
                    f"duplicate: {send.text!r} appears {posted_count} times in {send.address}, because a rerun of its "
                    "handler sent it again: use inbound.reply, or a key that is derived from inbound.id"
                )

    def _check_posts(self) -> Iterator[str]:
        visible_counts = Counter(message.key for message in self._platform.shown())
        for state in self._log.outbound.values():
            subject = f"{state.intent.body.text!r} in {state.intent.address}"
            if state.status == "failed" and state.failure and state.failure.kind == "invalid_payload":
                if not self._platform.was_injected(state.failure):
                    yield f"lost: {subject} has failed: {state.failure}"
            elif state.status == "sent" and state.intent.action == "send":
                # An operator can resolve a message as sent although it does not appear.
                is_resolved = bool(self._log.list_events(state.id, "held"))
                if not is_resolved and any(self._platform.find(key) is None for key in _list_keys(state)):
                    yield f"lost: {subject} is recorded as sent, but never appeared"
            is_resent = bool(self._log.list_events(state.id, "resend_chosen"))
            if not is_resent and any(visible_counts[get_unit_key(state.id, unit)] > 1 for unit in state.units):
                yield f"duplicate: {subject} appears more than once"

    def _check_post_order(self) -> Iterator[str]:
        """A scheduled or live message, and one whose history records a reordering, may appear at any position."""
        indexes = {message.key: index for index, message in enumerate(self._platform.shown())}
        posts: dict[str, list[tuple[int, Outbound]]] = defaultdict(list)
        for state in self._log.outbound.values():
            is_reserved = self._log.streams[state.id][0].fields.get("holder")
            if not (is_reserved or state.intent.send_at or self._log.list_events(state.id, *_REORDERING_EVENTS)):
                posts[state.intent.address] += [(indexes[key], state) for key in _list_keys(state) if key in indexes]
        for address, entries in posts.items():
            for (first_index, first), (second_index, second) in pairwise(entries):
                if first_index > second_index:
                    yield f"order: {second.intent.body.text!r} overtakes {first.intent.body.text!r} in {address}"


def _list_keys(state: Outbound) -> list[str]:
    """Return the key of each unit that posts a new platform message. A live message may reuse its previews instead."""
    units = (unit for unit in state.units if unit.action == "send" and unit.index not in state.skipped)
    return [] if state.live else [get_unit_key(state.id, unit) for unit in units]
