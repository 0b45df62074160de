"""Every address is rejected or identifies one conversation. The contract suite fuzzes each adapter's targets."""

from hypothesis import given
from hypothesis import strategies as st

from sendledger import InvalidMessage, Messages
from sendledger.adapters.qa import QA
from sendledger.adapters.telegram import Telegram
from tests.system.fuzz.settings import fuzz_settings

MESSAGES = Messages(channels={"qa": QA(), "tg": Telegram("1:a", "http://127.0.0.1:1")})

fragments = st.sampled_from([*":/#@-²\0\n\ud800 1", "100", "name", "9" * 600]) | st.text(max_size=3)
addresses = st.builds(str.__add__, st.sampled_from(["qa:", "tg:", ""]), st.lists(fragments, max_size=5).map("".join))


@fuzz_settings(100)
@given(addresses)
def test_address_is_rejected_or_round_trips(address):
    try:
        intent = MESSAGES.draft(address, "Hello").intent
    except InvalidMessage:
        return
    assert MESSAGES.draft(intent.address, "Hello").intent.target == intent.target
