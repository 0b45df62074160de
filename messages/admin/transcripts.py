"""Reads the replies to a message, and the transcript of a session."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from ...domain.event import Aggregate
from ...domain.inbound.state import Inbound
from ...domain.message import Message
from ...domain.outbound.intent import Intent
from ...domain.outbound.result import SendResult, build_send_result
from ...domain.outbound.state import Outbound
from ...projections import message_index
from ...projections.listing import list_messages
from ...projections.message_index import Summary
from ...projections.search import MAX_POSITION, Search, search
from ...store import outbox
from ...store.outbox_reader import load_streams
from ...store.sql import SqlSession
from .filters import check_non_negative
from .session_boundaries import read_transcript_start

PAGE_SIZE = 200
UNSENT_STATUSES = ("failed", "cancelled", message_index.UNDELIVERABLE)


class SentReply(NamedTuple):
    """A recorded reply, with its current result."""

    key: str | None
    text: str
    result: SendResult


def read_replies(session: SqlSession, cause: str) -> list[SentReply]:
    ids = _list_effects(session, cause)
    states = _load_states(session, ids)
    return [
        SentReply(state.intent.key, state.intent.body.text, build_send_result(state))
        for id in ids
        if isinstance(state := states.get(id), Outbound) and state.has_content and state.intent.reaction is None
    ]


def read_transcript(
    session: SqlSession,
    key: str,
    limit: int,
    invocation_ids: Sequence[str] = (),
    dialogue_ids: Sequence[str] = (),
    has_passed_reset: bool = False,
    viewer_id: str | None = None,
) -> list[Message]:
    """Return the last `limit` messages of the session `key`, oldest first, with outbound edits and deletes applied.

    Each reply follows the message that it answers. With the `invocation_ids` of a running handler, the result ends
    with those inbound messages and then `dialogue_ids`, which are the questions and answers that the run has passed.
    It omits their other replies and answers, and the messages queued behind them. It starts at the session's latest
    reset before that handler, or at its own reset if this run `has_passed_reset`. An ephemeral message is
    included only if it is visible to `viewer_id`.
    """
    check_non_negative("limit", limit)
    messages: list[Message] = []
    summaries: dict[str, Summary] = {}
    due_times: dict[str, float] = {}
    answer_positions: dict[str, list[int]] = {}
    """By the id of the message whose handler asked."""
    asker_ids: dict[str, str | None] = {}
    before, reset = None, None
    while (len(messages) < limit and reset is None) or not summaries.keys() >= set(invocation_ids):
        page = list_messages(session, Search(session=key, before=before, newest_first=True, limit=PAGE_SIZE))
        summaries |= {entry.id: entry for entry in page}
        included_ids = [
            entry.id for entry in page if entry.id in dialogue_ids or _belongs_in_transcript(entry, invocation_ids)
        ]
        inbound_ids = [entry.id for entry in page if entry.direction == "inbound"]
        states = _load_states(session, list(dict.fromkeys(included_ids + inbound_ids)))
        resets = (state for id in inbound_ids if isinstance(state := states.get(id), Inbound) and state.session_reset)
        reset = reset or next(
            (each for each in resets if _applies_reset(each, summaries, invocation_ids, has_passed_reset)), None
        )
        for state in map(states.get, included_ids):
            if isinstance(state, Inbound):
                asker_id, is_click = state.merged_into, state.envelope.incoming.kind == "action"
                is_unreached = asker_id in invocation_ids and state.id not in (*invocation_ids, *dialogue_ids)
                if not (is_unreached or (is_click and not (asker_id and state.envelope.incoming.body.text))):
                    messages.append(state.message)
                    asker_ids[state.id] = asker_id
                    answer_positions.setdefault(asker_id or "", []).append(summaries[state.id].position)
            elif isinstance(state, Outbound) and _is_dialogue(state.intent, viewer_id):
                latest = find_last_revision(session, state).intent
                if latest.action != "delete" and state.has_content and not state.job.is_scheduled:
                    messages.append(replace(state.message, body=latest.body))
                    if state.intent.send_at is not None:
                        due_times[state.id] = max(state.intent.send_at, state.accepted_at)
        if len(page) < PAGE_SIZE:
            break
        before = page[-1].position

    def get_sort_key(message: Message) -> tuple[bool, float, int]:
        summary = summaries[message.id]
        if message.id in due_times:
            positions = (entry.position for entry in summaries.values() if entry.accepted_at <= due_times[message.id])
            return False, max(positions) + 0.5, summary.position
        parent = summaries.get(summary.cause or "") if summary.relation == "reply" else None
        # A reply that follows an answer belongs after that answer.
        answers = [each for each in answer_positions.get(parent.id, ()) if each < summary.position] if parent else []
        is_own_turn = message.id in invocation_ids or message.id in dialogue_ids
        return is_own_turn, max([(parent or summary).position, *answers]), summary.position

    start = read_transcript_start(session, key, summaries.get(invocation_ids[0]) if invocation_ids else None)
    if reset is not None and reset.session_reset is not None:
        start = max(start, summaries[reset.id].position + (not reset.session_reset.keeps_event))
    if start:
        messages = [
            message
            for message in messages
            if message.id in (*invocation_ids, *dialogue_ids)
            or _read_turn_position(session, summaries[message.id], asker_ids.get(message.id), summaries) >= start
        ]
    ordered = sorted(messages, key=get_sort_key)
    return ordered[max(0, len(ordered) - limit) :]


def _is_dialogue(intent: Intent, viewer_id: str | None) -> bool:
    return intent.action == "send" and intent.origin is None and intent.body.visible_to in (None, viewer_id)


def _applies_reset(
    turn: Inbound, summaries: Mapping[str, Summary], invocation_ids: Sequence[str], has_passed_reset: bool
) -> bool:
    """A rerun must read what the first run read, so a handler is not affected by a reset that follows it."""
    if not invocation_ids or turn.id == invocation_ids[0]:
        return not invocation_ids or has_passed_reset
    own_summary = summaries.get(invocation_ids[0])
    return own_summary is not None and summaries[turn.id].position < own_summary.position


def _read_turn_position(
    session: SqlSession, summary: Summary, asker_id: str | None, summaries: Mapping[str, Summary]
) -> int:
    """Return the position of the event in the same session whose turn the message belongs to, or else its own."""
    if (turn_id := asker_id or (summary.cause if summary.relation == "reply" else None)) is None:
        return summary.position
    turns = [summaries[turn_id]] if turn_id in summaries else search(session, Search(id=turn_id))
    # A tombstone has no address, and no longer has its session.
    is_own_session = (
        turns and turns[0].direction == "inbound" and (turns[0].session == summary.session or not turns[0].to)
    )
    return turns[0].position if is_own_session else summary.position


def _list_effects(session: SqlSession, cause: str) -> list[str]:
    if not outbox.has_messages(session):
        return message_index.list_ids_by_cause(session, cause)
    return [summary.id for summary in list_messages(session, Search(cause=cause, limit=MAX_POSITION))]


def _load_states(session: SqlSession, ids: Sequence[str]) -> dict[str, Aggregate]:
    return {id: stream.after for id, stream in load_streams(session, ids).items()}


def find_last_revision(session: SqlSession, original: Outbound) -> Outbound:
    """Search by cause, because a revision is not indexed under a routed session."""
    for state in reversed(message_index.load_caused_messages(session, original.id)):
        if state.intent.target_message_id == original.id and state.status not in UNSENT_STATUSES:
            return state
    return original


def _belongs_in_transcript(summary: Summary, invocation_ids: Sequence[str]) -> bool:
    if summary.direction == "outbound":
        return summary.status not in UNSENT_STATUSES and summary.cause not in invocation_ids
    if summary.relation == "action":  # It may be the answer to a question.
        return summary.status == "handled"
    if summary.relation not in ("message", "command"):
        return False
    if summary.status == "dropped":
        # A message without a mention is context. One dropped because of its sender must never reach a model.
        return summary.detail == "not_mentioned"
    return not invocation_ids or summary.id in invocation_ids or summary.status != "received"
