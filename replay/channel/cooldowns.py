"""Applies each delay that the platform requests to the narrowest scope: a chat, an adapter method or the account."""

from ...domain.actions import CallPlatform
from ...domain.capabilities import Capabilities
from ...domain.failure import Failure
from ...domain.receipt import REACTION_ACTIONS
from .rate_limiter import ACCOUNT, SELF_PACED_METHOD, RateLimiter, get_cooldown_key

WIDENING_CHAT_COUNT = 3
"""A cooldown of uncertain scope is widened when this many chats have one, with no successful call in between."""


def get_method_name(action: CallPlatform, capabilities: Capabilities) -> str:
    """Return a name for the adapter method that performs `action`, as the key of its cooldown and rates."""
    operation, target_part = action.operation, action.unit.target_part
    if operation in ("reconcile", "reconcile_preview"):
        return SELF_PACED_METHOD if capabilities.probes_ids and action.start_event is None else "reconcile"
    if action.unit.attachment is not None:
        return "upload"
    if target_part is None:
        return "send" if action.stream_text is None else "stream.begin"
    if target_part.kind == "preview":
        return "stream.update" if operation == "update_preview" else "stream.finalize"
    return action.unit.action


class Cooldowns:
    def __init__(self, limiter: RateLimiter, default_seconds: float) -> None:
        self._limiter = limiter
        self._default_seconds = default_seconds
        self._end_times_by_chat: dict[str, float] = {}
        """The cooldowns of uncertain scope since the last successful call."""

    def record_success(self) -> None:
        self._end_times_by_chat.clear()

    def start_cooldown(self, chat: str, method: str, failure: Failure, now: float) -> float | None:
        """Returns the length of a new account cooldown, which the other workers must observe too."""
        seconds = self._default_seconds if failure.retry_after is None else failure.retry_after
        # The `Retry-After` of a server error may concern one chat, as the error itself may.
        is_scope_uncertain = failure.is_scope_uncertain or (failure.suggests_outage and not failure.is_chat_scoped)
        if failure.is_chat_scoped or is_scope_uncertain:
            self._limiter.start_cooldown(get_cooldown_key(chat, method), seconds, now)
            if not is_scope_uncertain:
                return None
            end_times = {key: end for key, end in self._end_times_by_chat.items() if end > now} | {chat: now + seconds}
            if len(end_times) < WIDENING_CHAT_COUNT:
                self._end_times_by_chat = end_times
                return None
            seconds, self._end_times_by_chat = min(end_times.values()) - now, {}
        if failure.is_method_scoped or (is_scope_uncertain and method in REACTION_ACTIONS):
            self._limiter.start_method_cooldown(method, seconds, now)
            return None
        is_new = self._limiter.get_delay(ACCOUNT, (), now) < seconds / 2
        self._limiter.start_cooldown(ACCOUNT, seconds, now)
        return seconds if is_new else None
