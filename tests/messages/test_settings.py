"""Settings and addresses at the edge of their range have the effect that they describe."""

import pytest

from sendledger import InvalidConfig, Messages, Poll, Reply
from tests.support.engines import create_qa


async def test_empty_silent_marker_suppresses_nothing(sqlite_url):
    async with Messages(sqlite_url, {"qa": create_qa(silent_marker="")}) as messages:
        poll = await messages.send("qa:ann", poll=Poll("Lunch?", ("Yes", "No")), relation=Reply())
        marker = await messages.send("qa:ann", "NO_REPLY", relation=Reply())
    assert (poll.status, marker.status) == ("sent", "sent")


async def test_route_after_start_is_rejected(sqlite_url):
    async with Messages(sqlite_url, {"qa": create_qa()}) as messages:
        with pytest.raises(InvalidConfig, match="before the engine starts"):
            messages.route(lambda envelope: "session")
