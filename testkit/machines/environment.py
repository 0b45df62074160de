"""What the Hypothesis machines and the exhaustive check share: a channel, its failures, the append and some checks."""

from collections.abc import Iterable

from ...adapters.markdown import PLAIN
from ...adapters.support.previews import PreviewRenderer
from ...domain.actions import HookKind, Policy
from ...domain.batch import Unit
from ...domain.capabilities import Capabilities
from ...domain.event import Aggregate, Event
from ...domain.failure import Failure
from ...domain.options import ChannelOptions
from ...domain.outbound.result import build_send_result
from ...domain.outbound.state import Outbound
from ...domain.transition_oracle import find_transition_error
from ...store.changeset import Changeset

STREAM_ID = "0" * 24
REJECTIONS = (Failure("permission", "blocked", not_posted=True), Failure("invalid_payload", "bad", not_posted=True))
BUSY = Failure("transient", "busy", not_posted=True)
NO_RESPONSE = Failure("unknown", "no response")
CAPABILITIES = Capabilities(text_limit=40, edit=True, reconcile=True)
PREVIEW_RENDERER = PreviewRenderer(CAPABILITIES, PLAIN)


class ChannelModel:
    """The `UnitRules` and `HookAvailability` of a channel that uploads media and has one post-send hook."""

    def needs_preparation(self, unit: Unit) -> bool:
        return unit.kind == "media"

    def label_repeat(self, unit: Unit) -> list[Unit]:
        return [unit]

    def render_fallback(self, unit: Unit) -> list[Unit]:
        return [Unit(text="plain")]

    def split_rejected(self, unit: Unit) -> list[Unit]:
        return [Unit(text="caption"), Unit("media")] if unit.kind == "media" else []

    def append_interrupted_marker(self, markup: str) -> str:
        return PREVIEW_RENDERER.append_interrupted_marker(markup)

    def has_hooks(self, kind: HookKind) -> bool:
        return kind == "after_send_success"

    def satisfies(self, required_hooks: object) -> bool:
        return True


def create_policy(options: ChannelOptions, capabilities: Capabilities = CAPABILITIES) -> Policy:
    return Policy("worker", options, capabilities, ChannelModel(), ChannelModel())


def create_changeset[S: Aggregate](state: S, events: Iterable[Event]) -> Changeset[S]:
    """Fold `events` into `state`. Raises `AssertionError` if the oracle disagrees with a transition."""
    changeset = Changeset(state)
    for event in events:
        before = changeset.after
        error = find_transition_error(before, event, changeset.add(event).after)
        assert error is None, error
    return changeset


def check_send_result(state: Outbound) -> None:
    """Check that the result which a caller gets agrees with the receipts."""
    result = build_send_result(state)
    is_fully_sent = bool(state.units) and {part.index for part in state.parts} == set(range(len(state.units)))
    assert (result.status == "sent") == is_fully_sent, f"the result is {result.status}, with {is_fully_sent=}"
    assert not (is_fully_sent and result.failure), "a fully sent message reports a failure"
    if result.status in ("failed", "suppressed", "partial_failed"):
        is_partial = result.status == "partial_failed"
        assert bool(state.parts) == is_partial, f"the result is {result.status}, with {len(state.parts)} receipts"
