"""A string is always true, so a boolean parameter of an adapter rejects it."""

import pytest

from sendledger import InvalidConfig
from sendledger.adapters.discord import Discord
from sendledger.adapters.telegram import Telegram


class ForwardingTelegram(Telegram):
    def __init__(self, token, **options):
        super().__init__(token, **options)


@pytest.mark.parametrize(
    ("adapter_class", "name"),
    [(Telegram, "reconcile"), (ForwardingTelegram, "reconcile"), (Discord, "message_content")],
)
def test_a_string_is_rejected_for_a_boolean_parameter(adapter_class, name):
    with pytest.raises(InvalidConfig, match=f"{name} must be True or False, not 'false'"):
        adapter_class("1:token", **{name: "false"})
