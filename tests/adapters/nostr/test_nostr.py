"""Nostr-specific behaviour: the stored event, the recipient's relays, and sender authentication."""

import json

import nostr_sdk as sdk
import pytest

from sendledger import InvalidConfig, Messages, mention
from sendledger.adapters.nostr import Nostr
from tests.adapters.nostr.local_server import SECRET, LocalRelay
from tests.support.engines import FAST_RETRY
from tests.support.wait import wait_until


@pytest.fixture
async def relay():
    async with LocalRelay(lambda builder: builder.default_filter_limit(4).max_filter_limit(4)) as relay:
        yield relay


@pytest.fixture
def create_messages(sqlite_url):
    def build(relay, *other_urls, received=None):
        messages = Messages(sqlite_url, {"nostr": relay.adapter(*other_urls, rate_limit=False, grace=0, **FAST_RETRY)})
        if received is not None:

            @messages.on_message
            async def handle_message(inbound):
                received.append(inbound.text)

        return messages

    return build


async def test_encrypted_event_is_stored_before_first_attempt(create_messages, relay):
    relay.proxy.drop_response_containing = b'["OK"'
    async with create_messages(relay) as messages:
        sent = await messages.send(f"nostr:{relay.person.public_key().to_bech32()}", "for your eyes")
        await messages.until_idle()
        state, history = await messages.state.get(sent.id), await messages.state.history(sent.id)
    (wrap,), (rumor,) = await relay.list_wraps(), await relay.list_rumors()
    assert "for your eyes" not in json.dumps(wrap) and rumor["content"] == "for your eyes"
    assert (state.attempts, state.receipt.primary_id) == (2, rumor["id"])
    assert state.receipt.primary.raw == {"wrap": wrap["id"], "relays": [relay.url]}
    stored_index = next(index for index, entry in enumerate(history) if wrap["sig"] in repr(entry.event))
    assert stored_index < next(
        index for index, entry in enumerate(history) if type(entry.event).__name__ == "AttemptStarted"
    )


async def test_equal_texts_have_distinct_ids_and_increasing_timestamps(create_messages, relay):
    async with create_messages(relay) as messages:
        for _ in range(2):
            await messages.send(f"nostr:{relay.address}", "again")
    first, second = await relay.list_rumors()
    assert first["id"] != second["id"] and first["created_at"] < second["created_at"]


async def test_mention_is_a_nostr_uri(create_messages, relay):
    async with create_messages(relay) as messages:
        await messages.send(f"nostr:{relay.address}", f"{mention(relay.address, 'Ada')} {mention('7', 'Bob')}")
    (rumor,) = await relay.list_rumors()
    assert rumor["content"] == f"nostr:{relay.person.public_key().to_bech32()} @Bob"


async def test_recipient_without_inbox_list_is_not_found(create_messages, relay):
    async with create_messages(relay) as messages:
        result = await messages.send(f"nostr:{sdk.Keys.generate().public_key().to_hex()}", "hi")
    assert (result.status, result.failure.kind) == ("failed", "not_found")


@pytest.mark.parametrize(("scheme", "kind"), [("ws", "not_found"), ("wss", "permission")])
async def test_unencrypted_or_private_recipient_relay_is_rejected(create_messages, relay, scheme, kind):
    async with LocalRelay() as private, create_messages(relay) as messages:
        await relay.publish_inbox_list(f"{scheme}://127.0.0.1:{private.proxy.port}")
        result = await messages.send(f"nostr:{relay.address}", "hi")
    assert (result.status, result.failure.kind, private.proxy.written) == ("failed", kind, b"")


async def test_one_relay_outage_does_not_stop_channel(create_messages, relay):
    received = []
    async with (
        LocalRelay() as offline_relay,
        offline_relay.proxy.down(),
        create_messages(relay, offline_relay.url, received=received) as messages,
    ):
        await relay.publish_inbox_list(offline_relay.url, relay.url)
        sent = await messages.send(f"nostr:{relay.address}", "hi")
        await relay.say(relay.create_rumor("hello"))
        assert await wait_until(lambda: received) == ["hello"]
    assert sent.receipt.primary.raw["relays"] == [relay.url]


async def test_backfill_paginates_in_order_and_drops_forged_wraps(create_messages, relay):
    texts, received = [f"missed {number}" for number in range(9)], []
    await relay.say(relay.create_rumor("forged"), sealed_by=sdk.Keys.generate())
    for text in texts:
        await relay.say(relay.create_rumor(text))
    async with create_messages(relay, received=received):
        await wait_until(lambda: texts[-1] in received)
    assert received == texts


async def test_authenticates_when_relay_requires_it(create_messages):
    received, auth_policy = [], sdk.LocalRelayBuilderNip42(mode=sdk.LocalRelayBuilderNip42Mode.READ)
    async with LocalRelay(lambda builder: builder.nip42(auth_policy)) as relay:
        assert (await relay.request("REQ", "all", {}))[-1][2].startswith("auth-required:")
        relay.url = f"ws://127.0.0.1:{relay.proxy.upstream_port}"  # The relay verifies the signed URL.
        await relay.say(relay.create_rumor("hello"))
        async with create_messages(relay, received=received):
            assert await wait_until(lambda: received) == ["hello"]


def test_config_errors_omit_key_and_name_missing_extra(monkeypatch):
    with pytest.raises(InvalidConfig, match=r"^secret_key must be an nsec, or 64 hex digits$"):
        Nostr(SECRET[:-1], ["ws://127.0.0.1"])
    monkeypatch.setattr("sendledger.adapters.support.settings.find_spec", lambda name: None)
    with pytest.raises(InvalidConfig, match=r"sendledger\[nostr\]"):
        Nostr(SECRET, ["ws://127.0.0.1"])
