"""Extends the environment to a live message: its producer, and a chat in which messages are edited and deleted.

The producer posts a preview and edits it. At any point it can record the final, or exit without one. It is the owner
until then, so its calls have the same faults as a worker's.
"""

from functools import lru_cache, partial
from typing import Any

from msgspec.structs import astuple, replace

from ...adapters.support.previews import INTERRUPTED
from ...domain.batch import Unit
from ...domain.clock import Backoff
from ...domain.content import Body
from ...domain.failure import Failure
from ...domain.live.decider import PreviewUpdate, create_preview_call, get_live
from ...domain.live.events import FinalRecorded, LiveOpened, PreviewCall
from ...domain.outbound import reservation
from ...domain.outbound.events import AttemptStarted, Released
from ...domain.outbound.intent import Intent
from ...domain.outbound.state import IntentRecorded, Outbound
from ...domain.value import Value
from ..machines.environment import BUSY, PREVIEW_RENDERER, REJECTIONS, STREAM_ID
from .abstraction import move_call
from .bounds import LATE_ARRIVAL_TICKS
from .outbound import INTENT, OBSERVATION, OutboundModel, Steps
from .search import Step
from .system_state import NOW, CallResult, PendingCall, Request, SystemState

PREVIEW_TEXTS = ("one", "one two")
NOT_FOUND = Failure("not_found", "the message was deleted", not_posted=True)


class LiveModel(OutboundModel):
    rejections = (BUSY, REJECTIONS[0])

    @property
    def _final_pages(self) -> list[str]:
        return [f"one two three, page {index}" for index in range(self._bounds.parts)]

    def create_initial_state(self) -> SystemState:
        message = IntentRecorded(NOW.wall, INTENT, "producer").create_state(STREAM_ID, 1)
        # Order is checked for a plain send.
        return SystemState(message.apply(LiveOpened(NOW.wall, "partial")), is_later_message_posted=True)

    def abstract_state(self, state: SystemState) -> SystemState:
        """Renumber the stream version. `_advance_time` caps the ages, and the bounds limit every counter."""
        message = state.message

        def abstract_call(call: PendingCall) -> PendingCall:
            return replace(call, action=replace(call.action, version=int(call.action.version == message.version)))

        return replace(
            state,
            message=replace(message, version=1, job=replace(message.job, enqueued_version=1), posted_at=0.0),
            owner_call=state.owner_call and abstract_call(state.owner_call),
            stale_calls=tuple(map(abstract_call, state.stale_calls)),
            last_events=(),
        )

    def _advance_time(self, state: SystemState) -> SystemState:
        return SystemState(*map(_advance_times, astuple(state)))

    def check_invariants(self, state: SystemState) -> None:
        message, history, texts = state.message, state.history, _list_texts(state)
        assert texts or not state.posts, "P7: all text is deleted, and nothing replaces it"
        if not self.is_terminal(state) or history.has_failed_cleanup or history.resent_indexes:
            return
        if message.status == "sent":
            assert sorted(texts) == sorted(self._final_pages), f"P7: the message is sent, but the chat shows {texts}"
        elif message.status != "unknown_after_send" and not message.parts:
            unmarked = [text for text in texts if text in PREVIEW_TEXTS]
            # Every preview shows the first page, so only a later page of an abandoned final can continue one.
            later_pages = map(PREVIEW_RENDERER.append_interrupted_marker, self._final_pages[1:])
            is_allowed = len(unmarked) <= any(page in texts for page in later_pages)
            assert is_allowed, f"P7: the message is {message.status}, and leaves {unmarked} unmarked"

    # The producer and the workers

    def iter_normal_steps(self, state: SystemState) -> Steps:
        yield from super().iter_normal_steps(state)
        live = get_live(state.message)
        if not live.is_open or state.owner_call is not None:
            return
        if live.call_count < len(PREVIEW_TEXTS):
            yield Step("the producer updates the preview", partial(self._update_preview, state))
        final = FinalRecorded(NOW.wall, replace(INTENT, body=Body("\n\n".join(self._final_pages))))
        yield Step("the producer finishes", partial(self._append, state, [final, Released(NOW.wall)]))
        yield Step(
            "the producer exits", partial(self._append, state, reservation.release(state.message, NOW.wall, "exit"))
        )

    def _update_preview(self, state: SystemState) -> SystemState:
        update = PreviewUpdate(0, Unit(text=PREVIEW_TEXTS[get_live(state.message).call_count]))
        return self._start_call(state, create_preview_call(state.message, update, OBSERVATION, self._policy))

    def _render(self, message: Outbound) -> list[Unit]:
        if (live := get_live(message)).can_finalize_in_place(NOW.wall, None):
            return PREVIEW_RENDERER.plan_final_edits(message.id, message.intent.body, live.previews)
        return [Unit(text=page) for page in self._final_pages]

    def _get_result(self, call: PendingCall) -> object:
        """A preview's post returns one part, and its edit returns None."""
        if isinstance(call.action.start_event, PreviewCall) and isinstance(call.result, tuple):
            return None if call.action.unit.target_part else call.result[0]
        return call.result

    # The platform

    def _check_post(self, state: SystemState, request: Request) -> None:
        """A live message's copies are counted once its cleanup has finished."""

    def _accept_request(self, state: SystemState, call: PendingCall, failure: Failure | None = None) -> SystemState:
        return super()._accept_request(state if call is state.owner_call else _mark_late(state), call, failure)

    def _deliver_delayed_request(self, state: SystemState, request: Request) -> SystemState:
        return super()._deliver_delayed_request(_mark_late(state), request)

    def _apply_request(self, state: SystemState, request: Request) -> tuple[SystemState, CallResult]:
        if (target_part := request.unit.target_part) is None:
            return super()._apply_request(state, request)
        [target] = (post for post in state.posts if post.platform_id == target_part.platform_id)
        text = None if request.unit.action == "delete" else request.unit.text
        if target.text is None:
            return state, NOT_FOUND if text else (target_part,)
        state = replace(
            state, posts=tuple(replace(post, text=text) if post is target else post for post in state.posts)
        )
        # A late edit can remove text, and the terminal states show whether that is repaired.
        is_visible = any(
            other.startswith(target.text.removesuffix(INTERRUPTED).strip()) for other in _list_texts(state)
        )
        assert is_visible or state.history.has_late_effect, f"P7: {target.text!r} is removed without a replacement"
        return state, (target_part,)


def _list_texts(state: SystemState) -> list[str]:
    return [post.text for post in state.posts if post.text is not None]


def _mark_late(state: SystemState) -> SystemState:
    return replace(state, history=replace(state.history, has_late_effect=True))


@lru_cache(maxsize=100_000, typed=True)
def _advance_times(value: Any) -> Any:
    """Return `value` one tick later, with each age capped at the longest duration that it is compared with."""
    match value:
        case AttemptStarted() | PreviewCall():
            return move_call(value, max(value.at - 1, -LATE_ARRIVAL_TICKS))
        case Backoff():
            return Backoff(0.0, value.seconds - 1) if value.seconds > 1 else None
        case Request():
            return replace(value, age=min(value.age + 1, LATE_ARRIVAL_TICKS))
        case tuple():
            return tuple(map(_advance_times, value))
        case Value() if not isinstance(value, Unit | Intent):
            return type(value)(*map(_advance_times, astuple(value)))
    return value
