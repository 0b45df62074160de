"""Settings, addresses and error classification. These tests need no server."""

import json
import sys

import pytest

from sendledger.adapters import InvalidConfig, InvalidMessage
from sendledger.adapters.http import Response
from sendledger.adapters.matrix import Matrix
from sendledger.adapters.matrix.api import classify_error
from sendledger.adapters.support.redaction import Secrets

URL = "http://127.0.0.1:1"


@pytest.mark.parametrize(
    ("status", "body", "expected"),
    [
        (429, {"errcode": "M_LIMIT_EXCEEDED", "retry_after_ms": 2500}, ("rate_limit", True, 2.5)),
        (403, {"errcode": "M_USER_DEACTIVATED"}, ("auth", True, None)),
        (413, {"errcode": "M_TOO_LARGE"}, ("invalid_payload", True, None)),
        (500, {"errcode": "M_UNKNOWN"}, ("transient", False, None)),
        (502, "Bad Gateway", ("transient", False, None)),
    ],
)
def test_error_classification(status, body, expected):
    failure = classify_error(Response(status, {}, json.dumps(body).encode(), Secrets()))
    assert (failure.kind, failure.not_posted, failure.retry_after) == expected


@pytest.mark.parametrize("address", ["#alias:example.org", "@ada:example.org", "!", "!a:b/thread", "!a b"])
def test_address_must_be_room_id(address):
    with pytest.raises(InvalidMessage, match="room id"):
        Matrix("token", URL).parse_target(address)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"token": ""}, "empty"),
        ({"token": "two\nlines"}, "malformed"),
        ({"api_url": "example.org"}, "api_url"),
        ({"accept_invites_from": "@ada:example.org"}, "list of user ids"),
        ({"encryption_store": "keys"}, r"sendledger\[matrix\]"),
    ],
)
def test_invalid_setting_is_named(settings, cause, monkeypatch):
    monkeypatch.setitem(sys.modules, "nio", None)
    with pytest.raises(InvalidConfig, match=cause):
        Matrix(**{"token": "token", "api_url": URL} | settings)
