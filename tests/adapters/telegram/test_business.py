"""Which messages in business chats reach a handler."""

import pytest

from sendledger import InvalidConfig
from sendledger.adapters.telegram import Telegram
from tests.support.telegram_server import TOKEN
from tests.support.wait import wait_until

OWNER, STRANGER, CUSTOMER = 1, 2, 7


def say(server, connection_id, sender):
    server.chats.business_owners |= {"own": OWNER, "foreign": STRANGER}
    message = {"message_id": 1, "date": 1, "text": "hello", "business_connection_id": connection_id}
    server.inject({"business_message": message | {"chat": {"id": sender, "type": "private"}, "from": {"id": sender}}})


@pytest.fixture
def list_handled_addresses(server, create_messages):
    async def run_bot(**options):
        async def record_address(inbound):
            addresses.append(inbound.address)

        messages, addresses = create_messages(**options), []
        messages.on_message(record_address)
        async with messages:
            await wait_until(lambda: not server.updates.pending)
            await messages.until_idle()
            assert await messages.state.list(direction="outbound") == []
        return sorted(addresses)

    return run_bot


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, ["tg:7@foreign", "tg:7@own", "tg:7@removed"]),
        ({"allow_users": [OWNER, CUSTOMER]}, ["tg:7@own"]),
        ({"business_accounts": [OWNER]}, ["tg:7@own"]),
        ({"business_accounts": [str(OWNER)], "allow_users": [CUSTOMER]}, ["tg:7@own"]),
        ({"business_accounts": {OWNER}}, ["tg:7@own"]),
        ({"business_accounts": []}, []),
    ],
)
async def test_only_allowed_accounts_are_served(server, list_handled_addresses, options, expected):
    for connection_id in ("own", "foreign", "removed"):
        say(server, connection_id, CUSTOMER)
    assert await list_handled_addresses(**options) == expected


async def test_failed_owner_lookup_loses_no_message(server, list_handled_addresses):
    say(server, "own", CUSTOMER)
    server.fail(502, method="getBusinessConnection")
    assert await list_handled_addresses(business_accounts=[OWNER]) == ["tg:7@own"]


async def test_reply_for_one_account_is_not_answered_for_another(server, list_handled_addresses):
    say(server, "own", STRANGER)
    say(server, "foreign", OWNER)
    assert "tg:1@foreign" not in await list_handled_addresses()


async def test_working_reaction_is_skipped(server, list_handled_addresses):
    say(server, "own", CUSTOMER)
    assert await list_handled_addresses(working_reaction="👀") == ["tg:7@own"]


@pytest.mark.parametrize("value", ["123", b"123", 123, ["@ann"], [True]])
def test_business_accounts_must_be_user_ids(value):
    with pytest.raises(InvalidConfig, match="business_accounts"):
        Telegram(TOKEN, business_accounts=value)
