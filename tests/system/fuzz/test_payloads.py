"""A malformed webhook body raises only sendledger errors. The contract suite checks this for every adapter."""

import pytest

from sendledger.testkit.contract import prove
from tests.adapters.telegram import test_contract
from tests.system.fuzz.settings import SCALE


class RichUpdates(test_contract.TestWebhook):
    """Adds the optional message fields that a plain text lacks, so that they are mutated too."""

    __test__ = False
    fuzz_examples = 80 * SCALE

    async def say(self, text):
        user, file = {"id": 7, "is_bot": False, "first_name": "Ada"}, self.server.add_file("a.png", b"png")
        extra_fields = {
            "entities": [
                {"type": "mention", "offset": 0, "length": 4},
                {"type": "text_mention", "offset": 4, "length": 2, "user": user},
            ],
            "photo": [file | {"width": 1, "height": 1}],
            "reply_to_message": {"message_id": 1, "date": 1, "from": user, "chat": {"id": 7, "type": "private"}},
            "message_thread_id": 5,
            "is_topic_message": True,
            "media_group_id": "1",
        }
        return self.build_webhook(self.server.say(self.address, text, user=7, **extra_fields))


@pytest.mark.parametrize("proof", ["payloads", "webhook_payloads"])
def test_mutated_telegram_update_is_recorded_or_rejected(proof):
    prove(RichUpdates(), proof)
