"""Classifies Bot API error responses."""

import dataclasses

from msgspec import Struct
from msgspec.structs import replace

from ...domain.failure import Failure, FailureKind
from ...domain.target import Target
from ..http import Response
from .targets import is_shared

# The server rewrites many 403 and 404 errors to 400, so only the description distinguishes them.
_BAD_REQUEST_PHRASES: dict[FailureKind, tuple[str, ...]] = {
    "not_found": (
        "chat not found",
        "user not found",
        "thread not found",
        "message to be replied not found",
        "message to edit not found",
        "message to delete not found",
        "message to react not found",
        "message_id_invalid",
        "peer_id_invalid",
        "topic_deleted",
        "chat was deactivated",
    ),
    "permission": (
        "not enough rights",
        "have no rights",
        "need administrator rights",
        "chat_write_forbidden",
        "chat_restricted",
        "topic_closed",
        "message can't be deleted",
        "message can't be edited",
    ),
}
_TDLIB_MIN_RETRY_DELAY_SECONDS = 1
_TDLIB_RETRY_BUDGET_SECONDS = 8
_DROPPED_REQUEST_RETRY_AFTER_SECONDS = 5


class _Parameters(Struct, frozen=True):
    retry_after: float | None = None
    migrate_to_chat_id: int | None = None


class _ErrorResponse(Struct):
    error_code: int
    description: str = ""
    parameters: _Parameters = _Parameters()


def classify(response: Response, target: Target | None) -> Failure:
    error = response.parse(_ErrorResponse)
    if error is None:
        return response.failure()
    if response.ok and 400 <= error.error_code < 600:  # A relay can replace the status with 200.
        response = dataclasses.replace(response, status=error.error_code)
    failure = response.failure(error.description)
    description = error.description.lower()
    if response.status == 429:
        retry_after = error.parameters.retry_after or failure.retry_after
        if target is None:
            return replace(failure, retry_after=retry_after)
        # A group has a low limit of its own. In a private chat, the bot's overall limit gives the same response.
        return replace(failure, retry_after=retry_after, is_chat_scoped=True, is_scope_uncertain=not is_shared(target))
    if response.status == 404:  # The token is part of the path. An old self-hosted server lacks newer methods.
        return replace(failure, kind="invalid_payload" if "method not found" in description else "auth")
    if response.status != 400:
        return failure
    if (new_chat_id := error.parameters.migrate_to_chat_id) is not None:
        return replace(failure, kind="not_found", new_target=Target("group", str(new_chat_id)))
    if description == "logged out":  # Sends that were in flight at the logout get this response too.
        return replace(failure, kind="auth", not_posted=False)
    if "message was not sent" in description:  # The other items of its album may have been posted.
        return replace(failure, kind="unknown", not_posted=False)
    for kind, phrases in _BAD_REQUEST_PHRASES.items():
        if any(phrase in description for phrase in phrases):
            return replace(failure, kind=kind)
    return failure


def may_follow_post(failure: Failure, elapsed_seconds: float) -> bool:
    """Return whether `failure` is a 429 that the server can also give for a message that it has posted.

    TDLib repeats a request after an internal timeout or error, and reports a 429 once the sum of its delays, including
    the next one, exceeds its budget (`NetQueryDelayer::delay`). The Bot API server answers a request that it drops with
    a fixed delay (`PromiseDeleter`).
    """
    if failure.kind != "rate_limit" or failure.retry_after is None:
        return False
    was_repeated = elapsed_seconds >= _TDLIB_MIN_RETRY_DELAY_SECONDS
    has_exceeded_budget = elapsed_seconds + failure.retry_after > _TDLIB_RETRY_BUDGET_SECONDS
    return (was_repeated and has_exceeded_budget) or failure.retry_after == _DROPPED_REQUEST_RETRY_AFTER_SECONDS
