"""Responses whose HTTP status alone gives the wrong classification."""

import json

import pytest

from sendledger.adapters import Failure
from sendledger.adapters.telegram.errors import may_follow_post


@pytest.mark.parametrize(
    ("code", "description", "status"), [(403, "Forbidden: bot was blocked", "failed"), (429, "Too Many", "sent")]
)
async def test_error_with_status_200_is_classified_by_error_code(server, messages, code, description, status):
    body = {"ok": False, "error_code": code, "description": description, "parameters": {"retry_after": 0.01}}
    server.fail(200, body=json.dumps(body))
    assert (await messages.send("tg:5", "Hello")).status == status
    assert not server.calls("editMessageLiveLocation")


@pytest.mark.parametrize(
    ("elapsed_seconds", "retry_after", "expected"),
    [(7, 8, True), (1, 30, True), (0.1, 5, True), (0.1, 30, False), (2, 1, False)],
)
def test_429_may_follow_post_only_after_repetition_or_drop(elapsed_seconds, retry_after, expected):
    assert may_follow_post(Failure("rate_limit", "", retry_after=retry_after), elapsed_seconds) == expected


async def test_timeout_reported_as_429_is_unknown(server, create_messages):
    server.fail(429, retry_after=8, posted=True, stall=1.0)
    async with create_messages(timeout=20, reconcile=False) as messages:
        assert (await messages.send("tg:5", "Hello")).status == "unknown"
    assert server.texts(5) == ["Hello"]
