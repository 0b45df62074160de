"""A sender's id addresses a direct chat on the platforms where the id alone identifies one."""

import pytest

from sendledger.adapters.imessage import IMessage
from sendledger.adapters.irc import IRC
from sendledger.adapters.nostr import Nostr
from sendledger.adapters.signal import Signal
from sendledger.adapters.tlon import Tlon
from tests.adapters.nostr.local_server import BOT, SECRET
from tests.adapters.signal.fake_server import ACCOUNT, GROUP, PERSON


@pytest.mark.parametrize(
    ("adapter", "user_id", "other_id"),
    [
        (Nostr(SECRET, ["ws://127.0.0.1"]), BOT.public_key().to_hex(), "7"),
        (Signal(ACCOUNT), PERSON, f"group:{GROUP}"),
        (Tlon("~nec", "code", "http://127.0.0.1"), "~zod", "chat/~zod/general"),
        (IRC("127.0.0.1", "bot", tls=False), "ada", "account:ada"),
        (IMessage(), "ada@example.com", "iMessage;+;chat123"),
    ],
    ids=["nostr", "signal", "tlon", "irc", "imessage"],
)
def test_direct_target_equals_the_parsed_address(adapter, user_id, other_id):
    assert adapter.get_direct_target(user_id) == adapter.parse_target(user_id)
    assert adapter.get_direct_target(other_id) is None
