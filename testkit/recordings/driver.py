"""Feeds a recording to the production engine, in the order of its log.

An event is delivered at its recorded time. If its outcome does not depend on timing, it may be delivered up to
`BATCH_SECONDS` earlier, with other turns that it overlapped in the recording, so that their commits are shared. A
message that the replay cannot produce, such as one from before the start or from outside any handler, is copied.
"""

import asyncio
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from functools import partial
from heapq import heappop, heappush
from itertools import count, groupby
from typing import Any

from msgspec.structs import replace

from ...adapters import Call
from ...domain.inbound import commands
from ...domain.inbound.incoming import Incoming
from ...domain.inbound.state import Inbound
from ...domain.outbound.state import Outbound
from ...domain.receipt import ReceiptPart
from ...domain.relation import Reply
from ...domain.tombstone import Tombstone
from ...messages import Messages
from ...messages.client import get_engine
from ...messages.inbound.handlers import UserHandler
from ...messages.inbound.invocation import current_invocation
from ...messages.inbound.message import InboundMessage
from ...replay.inbound.handler_context import HandlerContext
from ...store.append import AppendResult
from ...store.changeset import Changeset
from ...store.recorder import get_head_position
from ..sandbox.binding import list_listening_channels
from ..simulation.environment import DATABASE_URL
from ..simulation.loop import Process, ProcessKilled
from .channels import ReplayBinding
from .findings import UNFINISHED, Findings
from .host import Host
from .ledger import LedgerReader, Stream, get_sending_turn_id
from .matcher import Matcher
from .steps import RecordedSteps
from .timing import MAX_LAG_SECONDS, TimedHandler
from .transcripts import is_raced, may_lack_history
from .turn import RecordedTurn

BATCH_SECONDS = 1.0
MAX_BATCH_SIZE = 200
MAX_BUSY_SECONDS = 3600.0
_INSTANT_SECONDS = 1e-5
_STOPPED_BY = "replay"


class Driver:
    def __init__(
        self,
        messages: Messages,
        recording: LedgerReader,
        host: Host,
        findings: Findings,
        *,
        runs_steps: bool,
        crash_number: int,
    ) -> None:
        """Each turn is crashed at its boundary `crash_number`, counted from 1, unless that is 0."""
        self.runs_steps = runs_steps
        self.findings = findings
        self.matcher = Matcher(recording)
        self.posted_ids: dict[str, dict[str | None, tuple[str, ReceiptPart]]] = {}
        """The key and receipt of each platform message, by the id of an unfinished message and the platform id."""
        self._messages, self._recording, self.host, self._crash_number = messages, recording, host, crash_number
        self._options = {name: messages.channels[name].options for name in list_listening_channels(messages)}
        self._binding = ReplayBinding(messages, self)
        self._turns: dict[str, RecordedTurn] = {}
        """Those that are unfinished in the replay, or at the present position of the recording."""
        self._running: dict[str, dict[str, RecordedTurn]] = {}
        """By address and id."""
        self._finished: deque[RecordedTurn] = deque()
        self._sending_ids: set[str] = set()
        self._contexts: dict[str, HandlerContext] = {}
        self._timers: list[tuple[float, int, int, Callable[[], None]]] = []
        """Each has a time, the log position that orders equal times, and a unique number."""
        self._timer_numbers = count()
        self._member_ids: set[str] = set()
        """The events that a timer delivers, because the selection may not include them."""
        self._deliveries: list[tuple[RecordedTurn, Incoming]] = []
        self._turn_end_times: list[float] = []
        """A heap of the recorded ends that are still ahead."""
        self._copies: list[Stream] = []
        self._last_turn: RecordedTurn | None = None
        self._lag_seconds = self._end_time = 0.0

    def run(self, streams: Iterable[Stream], since: float) -> None:
        # A handler that is cancelled at the end must still find the simulated engine, not the real one.
        with self._binding, ExitStack() as stack:
            stack.callback(self.host.end_processes)
            self._start_process()
            for stream in streams:
                if isinstance(state := stream.after, Inbound | Outbound):
                    self._run_timers(state.accepted_at, stream.positions[0])
                    if isinstance(state, Outbound):
                        self._feed_outbound(stream)
                    elif state.id in self._member_ids:
                        self._member_ids.remove(state.id)
                    else:
                        self._feed_inbound(stream, is_history=state.accepted_at < since)
                elif isinstance(state, Tombstone) and state.erasure.session_boundary is not None:
                    self._copy_session_boundary(state)
            while self._timers:
                self._run_timers(*self._timers[0][:2])
            self._advance_to(self._end_time + MAX_LAG_SECONDS)
            self._run_for(MAX_BUSY_SECONDS, lambda: not (self._running or self._sending_ids))

    # The recording

    def _feed_inbound(self, stream: Stream, *, is_history: bool = False) -> None:
        turn = RecordedTurn(stream)
        state, head = turn.state, self._turns.get(turn.state.merged_into or "")
        is_in_step = head is not None and state.id not in head.state.collected and head.is_in_step(state.accepted_at)
        is_history = is_history or is_in_step or (state.merged_into is not None and head is None)
        members = [] if is_history else [self._recording.find_stream(id) for id in turn.list_member_ids()]
        if not is_history and (reason := self._find_skip_reason(turn, members)):
            self.findings.add_skipped(turn.id, reason)
            is_history = True
        if is_history or not turn.is_replayable:
            self._copy(stream, state.accepted_at, turn.address)
            return
        if self._is_timed(turn) or self._crash_number or self._follows_running_turn(turn):
            self._flush()
        if self._is_timed(turn) or self._follows_running_turn(turn) or self._is_beyond_batch(state.accepted_at):
            self._advance_to(state.accepted_at)
            self._wait_for_earlier_turns(turn, head)
        self._turns[turn.id] = self._running.setdefault(turn.address, {})[turn.id] = self._last_turn = turn
        incoming = head.translate_answer(state, self._lag_seconds) if head else state.envelope.incoming
        self._deliveries.append((turn, incoming))
        self._end_time = max(self._end_time, turn.ended_at)
        heappush(self._turn_end_times, turn.ended_at)
        self.findings.turn_count += 1
        self.findings.addresses.add(turn.address)
        for member in filter(None, members):
            self._member_ids.add(member.after.id)
            self._add_timer(member.after.accepted_at, member.positions[0], partial(self._feed_inbound, member))
        if state.is_dismissed:
            self._add_timer(turn.ended_at, stream.positions[-1], partial(self._dismiss, turn))

    def _find_skip_reason(self, turn: RecordedTurn, members: Sequence[Stream | None]) -> str | None:
        if (channel := turn.state.envelope.channel) not in self._options:
            return f"the bot has no handler that receives from the channel {channel!r}"
        if not all(member and isinstance(member.after, Inbound) for member in members):
            return "an answer or a collected message is not in the recording"
        return UNFINISHED if turn.state.job.state != "done" and not turn.is_replayable else None

    def _feed_outbound(self, stream: Stream) -> None:
        state: Outbound = stream.after
        turn = self._turns.get(self._recording.find_turn_id(state) or "")
        due_at = max(state.accepted_at, state.intent.send_at or 0)
        if turn is not None and state.status == "sent":
            self._end_time = max(self._end_time, due_at)
        if turn is not None and not turn.may_omit(stream):
            self.matcher.add_recorded(state)
        elif due_at > state.accepted_at and state.job.state == "done":
            self._add_timer(due_at, stream.positions[0], partial(self._copy_outbound, stream, due_at))
        else:
            self._copy_outbound(stream, state.accepted_at)

    def _copy_outbound(self, stream: Stream, at: float) -> None:
        # A running handler may be about to send the same message.
        if self._running:
            self._flush()
        if self._running:
            self._advance_to(at)
        if self.matcher.is_replayed(stream.after.id):
            self.matcher.add_recorded(stream.after)
        else:
            self._copy(stream, at, stream.after.intent.address)

    def _copy(self, stream: Stream, at: float, address: str) -> None:
        if address in self._running:
            self._advance_to(at)
        if stream.after.job.state == "done" or (isinstance(stream.after, Outbound) and stream.after.job.is_scheduled):
            self._copies.append(stream)
        if len(self._copies) >= MAX_BATCH_SIZE:
            self._flush()

    def _copy_session_boundary(self, tombstone: Tombstone) -> None:
        self._flush()
        erasure = replace(tombstone.erasure, position=self.host.database.read(get_head_position) + 1)
        self._copies.append(Changeset.create_stream(tombstone.id, erasure))
        self._flush()

    def _dismiss(self, turn: RecordedTurn) -> None:
        async def request_cancellation() -> None:
            if turn.replayed is not None:
                decide = partial(commands.request_cancellation, by=_STOPPED_BY)
                await get_engine(self._messages).running.update(turn.replayed, decide)

        self._advance_to(turn.ended_at)
        self._run_in_process(request_cancellation)

    def _add_timer(self, at: float, position: int, action: Callable[[], None]) -> None:
        heappush(self._timers, (at, position, next(self._timer_numbers), action))

    def _run_timers(self, until: float, position: int) -> None:
        while self._timers and self._timers[0][:2] <= (until, position):
            heappop(self._timers)[-1]()
        while self._finished and self._finished[0].ended_at < until:
            self._turns.pop(self._finished.popleft().id, None)

    # Time

    def _read_recorded_time(self) -> float:
        return self.host.now() - self._lag_seconds

    def _is_timed(self, turn: RecordedTurn) -> bool:
        dispatch = self._options[turn.state.envelope.channel].dispatch
        return turn.depends_on_timing or dispatch in ("collect", "interrupt")

    def _follows_running_turn(self, turn: RecordedTurn) -> bool:
        """Events that arrived before any of their handlers started are delivered together again."""
        running = self._running.get(turn.address)
        if not running:
            return False
        first = next(iter(running.values()))
        return first.replayed is not None or first.started_at < turn.state.accepted_at

    def _is_beyond_batch(self, at: float) -> bool:
        """Turns that did not overlap must not overlap now, because handlers can share state across conversations."""
        is_full = len(self._deliveries) >= MAX_BATCH_SIZE
        follows_end = bool(self._turn_end_times) and self._turn_end_times[0] < at
        return is_full or follows_end or at > self._read_recorded_time() + BATCH_SECONDS

    def _advance_to(self, at: float) -> None:
        self._flush()
        self._run_for(at - self._read_recorded_time())
        while self._turn_end_times and self._turn_end_times[0] < at:
            heappop(self._turn_end_times)

    def _wait_for_earlier_turns(self, turn: RecordedTurn, head: RecordedTurn | None) -> None:
        """Keep the recorded order of causes and effects, which a crash, a step or a slower handler could reverse."""
        at = turn.state.accepted_at
        earlier = [other for other in self._running.get(turn.address, {}).values() if other.ended_at < at]
        if head is not None and turn.id not in head.state.collected:
            earlier.append(head)
        started_at, may_lag = self.host.now(), self._crash_number or self.runs_steps
        timeout = MAX_BUSY_SECONDS if may_lag else MAX_LAG_SECONDS
        self._run_for(timeout, lambda: not any(other.is_running for other in earlier))
        if may_lag:
            self._lag_seconds += self.host.now() - started_at

    def _run_for(self, seconds: float, until: Callable[[], bool] | None = None) -> None:
        host, end = self.host, self.host.scheduler.now + seconds
        while (remaining := end - host.scheduler.now) > _INSTANT_SECONDS / 10 and not (until and until()):
            host.run(remaining, until)
            if host.process.is_dead:
                self._start_process()

    async def sleep_until(self, at: float) -> None:
        while (remaining := at - self._read_recorded_time()) > _INSTANT_SECONDS:
            await asyncio.sleep(remaining)

    def get_call_delay(self, recorded: Outbound) -> float:
        """Return how long the platform takes. That decides how far a turn gets before another stops or reads it."""
        turn = self._turns.get(recorded.intent.cause or "")
        is_delayed = (
            turn is not None and (turn.is_interrupted or turn.state.envelope.concurrent) and recorded.live is None
        )
        return max(0.0, recorded.posted_at - self._read_recorded_time()) if is_delayed else 0.0

    # The bot's process

    def _start_process(self) -> None:
        self.host.spawn_process(self.skip_current_turn)
        self._contexts.clear()
        self._binding.bind(DATABASE_URL, self.host, [self._run_handler])
        store = get_engine(self._messages).sync_store
        vars(store)["append"] = partial(self._append, store.append)
        task = self.host.process.create_task(self._messages.__aenter__())
        self._run_for(MAX_BUSY_SECONDS, task.done)
        if not task.cancelled():
            task.result()

    def _run_in_process(self, work: Callable[[], Any]) -> None:
        """Run `work` again after a crash, and then everything that needs no time."""
        while True:
            process = self.host.process
            task = process.create_task(work())
            self._run_for(_INSTANT_SECONDS)
            self._run_for(MAX_BUSY_SECONDS, partial(_has_ended, task, process))
            if not process.is_dead:
                task.result()
                return

    def _flush(self) -> None:
        if self._copies or self._deliveries:
            self._run_in_process(self._deliver)
            self._copies, self._deliveries = [], []

    async def _deliver(self) -> None:
        engine = get_engine(self._messages)
        # The copy of a message that the replay has produced is rejected with a version conflict.
        await asyncio.gather(*map(engine.store.append, self._copies), return_exceptions=True)
        for (channel, account), group in groupby(self._deliveries, lambda delivery: _get_inbox(delivery[0].state)):
            ingress, deliveries = engine.running.get_inbound_channel(channel).ingress, list(group)
            # The account is part of an event's id, from which its replies' ids and its questions' codes are derived.
            await ingress.ingest([incoming for _, incoming in deliveries], account)
            for turn, _ in deliveries:
                if turn.replayed is None:  # It was recorded under another id.
                    self._end_turn(turn, is_done=True)

    def _append(self, append: Callable[[Sequence[Stream]], AppendResult], changesets: Sequence[Stream]) -> AppendResult:
        self._cross_commit_boundary(changesets, "before")
        result = append(changesets)
        self.host.notify_commit()
        copy_ids = set(map(id, self._copies))
        for changeset in result.commit.changesets:
            if id(changeset) not in copy_ids:
                self._observe(changeset)
        self._cross_commit_boundary(changesets, "after")
        return result

    def _observe(self, changeset: Stream) -> None:
        if isinstance(state := changeset.after, Outbound):
            if changeset.before is None and state.intent.key is None:
                self.matcher.pair_unkeyed(state, get_sending_turn_id(changeset), self._read_recorded_time())
            self.matcher.add_replayed(state)
            if state.job.state in ("done", "scheduled", "reserved"):
                self._sending_ids.discard(state.id)
            else:
                self._sending_ids.add(state.id)
            if state.job.state == "done":
                self.posted_ids.pop(state.id, None)
        elif (turn := self._turns.get(state.id)) is not None:
            turn.replayed = state
            if turn.is_running:
                self._running.setdefault(turn.address, {})[turn.id] = turn
            else:
                self._end_turn(turn, is_done=state.job.state == "done")
            if state.cancelled_by is not None and (context := self._contexts.get(turn.id)):
                self.host.process.call_soon(context.update_state, state)

    def _end_turn(self, turn: RecordedTurn, *, is_done: bool) -> None:
        if (running := self._running.get(turn.address, {})).pop(turn.id, None) and not running:
            del self._running[turn.address]
        if is_done:
            self._finished.append(turn)

    # Handlers

    async def _run_handler(self, inbound: InboundMessage, call_next: UserHandler) -> object:
        context, turn = inbound._context, self._turns.get(inbound.id)
        inbound._steps = RecordedSteps(context, turn, self)
        self._contexts[inbound.id] = context
        if turn is not None:
            vars(inbound)["transcript"] = partial(self._read_transcript, turn, inbound.transcript)
        try:
            if turn is None or not self._is_timed(turn):
                return await call_next(inbound)
            return await TimedHandler(inbound, turn, self._recording, self.sleep_until).run(call_next)
        finally:
            if self._contexts.get(inbound.id) is context:
                del self._contexts[inbound.id]

    def _read_transcript(self, turn: RecordedTurn, read: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        if is_raced(self._recording, turn, max(turn.started_at, self._read_recorded_time())):
            self.findings.raced_ids.add(turn.id)
        if may_lack_history(self._recording, turn):
            self.findings.truncated_ids.add(turn.id)
        return read(*arguments, **options)

    async def stop_turn(self, context: HandlerContext) -> None:
        context.interrupt(_STOPPED_BY)
        await context.block_if_interrupted()

    async def skip_current_turn(self, reason: str) -> None:
        """Stop the handler, and keep the turn's recorded replies."""
        if (invocation := current_invocation.get()) is None:
            return
        id = invocation.inbound.id
        if self.findings.abandon_turn(id, f"the handler {reason}"):
            replies = self._recording.list_finished_effects(id)
            await asyncio.gather(*map(get_engine(self._messages).store.append, replies), return_exceptions=True)
        await self.stop_turn(invocation.inbound._context)

    # Crashes

    async def cross_call_boundary(self, call: Call, side: str) -> None:
        if self._crash_number and self._should_crash([call.intent], f"{side} a platform call"):
            await self.host.process.create_future()

    def _cross_commit_boundary(self, changesets: Sequence[Stream], side: str) -> None:
        if self._crash_number and (
            changesets := [changeset for changeset in changesets if changeset not in self._copies]
        ):
            topics = ", ".join(event.TOPIC for changeset in changesets for event in changeset.events)
            subjects = [
                changeset.after.intent if isinstance(changeset.after, Outbound) else changeset.after
                for changeset in changesets
            ]
            if self._should_crash(subjects, f"{side} the commit of {topics}"):
                raise ProcessKilled

    def _should_crash(self, subjects: Sequence[Any], boundary: str) -> bool:
        """Count the boundary for the turns of `subjects`, which are intents and states, and kill the process if due."""
        process = self.host.process
        for turn in () if process.is_dead else dict.fromkeys(filter(None, map(self._find_turn, subjects))):
            turn.boundary_count += 1
            if turn.boundary_count == self._crash_number:
                self.findings.crashes[turn.id] = self.findings.last_crashes[turn.address] = boundary
                process.is_dead = process.is_killed = True
        return process.is_dead

    def _find_turn(self, subject: Any) -> RecordedTurn | None:
        relation = getattr(subject, "relation", None)
        id = relation.inbound if isinstance(relation, Reply) else getattr(subject, "id", None)
        return self._turns.get(id or "", self._last_turn)


def _has_ended(task: asyncio.Task[Any], process: Process) -> bool:
    return task.done() or process.is_dead


def _get_inbox(state: Inbound) -> tuple[str, str]:
    return state.envelope.channel, state.envelope.account
