"""The model of reconciliation checks that the outbound and live machines share, including their placeholders."""

from ...domain.actions import CallPlatform
from ...domain.live.events import PreviewSought
from ...domain.outbound import events as e
from ...domain.outbound.reconciliation import get_placeholder_limit
from ...domain.outbound.state import Outbound
from ...domain.receipt import Verdict
from ...store.changeset import Changeset
from .base import DeciderMachine
from .environment import NO_RESPONSE

NEEDS_PLACEHOLDER = Verdict("unresolved", detail="a message has to be read", needs_placeholder=True)


class ReconcilingMachine(DeciderMachine[Outbound]):
    def __init__(self) -> None:
        super().__init__()
        self._lost_placeholders: list[e.PlaceholderStarted] = []
        self._placeholder_count = 0
        self._has_requested_placeholder = False

    def record(self, changeset: Changeset[Outbound]) -> None:
        before, has_sought = changeset.before, any(isinstance(event, PreviewSought) for event in changeset.events)
        if has_sought or (before is not None and before.status != changeset.after.status):
            self._lost_placeholders, self._placeholder_count, self._has_requested_placeholder = [], 0, False
        super().record(changeset)

    def start_check(self, call: CallPlatform, result: object) -> None:
        """Record the start of the check `call`, which will return `result`, and verify what it is allowed to do."""
        check, start_event = call.check, call.start_event
        assert check is not None
        assert check.may_post_placeholder == (start_event is not None), "a placeholder is allowed but not recorded"
        assert check.may_post_placeholder == self._has_requested_placeholder, "a placeholder does not follow a request"
        assert check.lost_placeholder_count == len(self._lost_placeholders), "a lost placeholder is not searched for"
        for lost in self._lost_placeholders:
            assert self.clock >= lost.deadline + self.policy.options.settle, "a lost placeholder can still arrive"
        limit = get_placeholder_limit(len(self._lost_placeholders))
        if isinstance(start_event, e.PlaceholderStarted):
            self.append(start_event)
            self._placeholder_count += 1
            assert self._placeholder_count <= limit, f"one search exceeds {limit} placeholders"
            self._lost_placeholders += [start_event] if result == NO_RESPONSE else []
        self._has_requested_placeholder = result == NEEDS_PLACEHOLDER and self._placeholder_count < limit
