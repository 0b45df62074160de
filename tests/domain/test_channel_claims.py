"""The claims in a channel's stream."""

import pytest

from sendledger.domain.channel import ChannelState, ClaimRequested

FIRST = ClaimRequested(0.0, "resource", "first", 10.0)


@pytest.mark.parametrize(
    ("requests", "expected"),
    [
        ([(9.0, "resource", "second", 19.0)], [("first", 10.0)]),
        ([(10.0, "resource", "second", 20.0)], [("second", 20.0)]),
        ([(9.0, "resource", "first", 19.0)], [("first", 19.0)]),
        ([(1.0, "resource", "first", 0.0), (2.0, "resource", "second", 12.0)], [("second", 12.0)]),
        ([(1.0, "resource", "second", 0.0)], [("first", 10.0)]),
        ([(9.0, "other", "second", 19.0)], [("first", 10.0), ("second", 19.0)]),
        ([(10.0, "other", "second", 20.0)], [("second", 20.0)]),
    ],
    ids=["denied", "expired", "renewed", "released", "released by another owner", "other resource", "pruned"],
)
def test_resource_has_one_owner_until_release_or_expiry(requests, expected):
    state = ChannelState("channel:qa").apply(FIRST)
    for fields in requests:
        state = state.apply(ClaimRequested(*fields))
    assert [(claim.owner, claim.expires_at) for claim in state.claims] == expected
