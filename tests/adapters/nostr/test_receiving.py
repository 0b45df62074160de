"""Authentication, withheld events, rate limits and rumor kinds, against a fake relay."""

import json
from itertools import count

import nostr_sdk as sdk
import pytest
from aiohttp import web
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from sendledger.adapters import PlatformError
from sendledger.adapters.nostr import Nostr, receiver
from tests.adapters.nostr.fake_server import FakeRelay
from tests.adapters.nostr.local_server import BOT, SECRET
from tests.support.file_host import serve_public_files
from tests.support.listeners import (
    SETTINGS,
    SHORT_LEASE_SECONDS,
    create_recording_engine,
    get_listener_problem,
    wait_for_first_failure,
)
from tests.support.wait import wait_until

PERSON = sdk.Keys.generate()


def build_event(kind, content, *tags):
    return sdk.EventBuilder(sdk.Kind(kind), content).tags([sdk.Tag.parse(tag) for tag in tags])


def build_wrap(content, *tags, kind=14):
    rumor = build_event(kind, content, *tags).finalize_unsigned(PERSON.public_key())
    return json.loads(sdk.nip59_make_gift_wrap(PERSON, BOT.public_key(), rumor).as_json())


def create_engine(database_url, *relays):
    adapter = Nostr(SECRET, [relay.socket_url for relay in relays], **SETTINGS)
    return create_recording_engine(database_url, adapter, lease=SHORT_LEASE_SECONDS)


@pytest.fixture(autouse=True)
def _shorten_retry_delay(monkeypatch):
    monkeypatch.setattr(receiver, "MIN_RETRY_SECONDS", 0.05)


@pytest.mark.parametrize("mode", ["strfry", "hint", "silent"])
async def test_stored_and_live_events_are_received_after_authentication(sqlite_url, mode):
    async with FakeRelay(mode) as relay:
        await relay.store(build_wrap("stored"))
        messages, received = create_engine(sqlite_url, relay)
        async with messages:
            await wait_until(lambda: received)
            await relay.store(build_wrap("live"))
            await wait_until(lambda: len(received) == 2)
    assert ([inbound.text for inbound in received], len(relay.calls("serve"))) == (["stored", "live"], 1)


async def test_challenge_on_idle_connection_repeats_the_query(sqlite_url):
    async with FakeRelay() as relay:
        await relay.store(build_wrap("first"))
        messages, received = create_engine(sqlite_url, relay)
        async with messages:
            await wait_until(lambda: received)
            relay.mode = "late"
            await relay.store(build_wrap("withheld"))
            await relay.send_challenges()
            await wait_until(lambda: len(received) == 2)
    assert received[1].text == "withheld"


@pytest.mark.parametrize(
    ("mode", "cause"), [("late", "withholds"), ("silent", "rejected the authentication"), ("strfry", "auth-required")]
)
async def test_withholding_relay_is_in_health_until_it_serves_wraps(sqlite_url, mode, cause):
    async with FakeRelay() as working_relay, FakeRelay(mode) as relay:
        relay.accepts_authentication = False
        messages, received = create_engine(sqlite_url, working_relay, relay)

        async def is_healthy():
            return await get_listener_problem(messages) is None

        async with messages:
            problem = await wait_until(lambda: get_listener_problem(messages))
            assert "relays[1]" in problem and cause in problem and "relays[0]" not in problem
            relay.mode = "open"
            await wait_until(is_healthy)
            assert (received, await messages.state.list(direction="inbound")) == ([], [])
    assert [event["kind"] for event in relay.events.values()].count(1059) == 1


async def test_paging_resumes_after_the_requested_delay(sqlite_url):
    request_numbers = count(1)
    async with FakeRelay() as relay:
        relay.page_size = 2
        relay.find_delay = lambda frame: "150" if frame[0] == "REQ" and next(request_numbers) == 3 else None
        for number in range(5):
            await relay.store(build_wrap(str(number)))
        messages, received = create_engine(sqlite_url, relay)
        async with messages:
            await wait_until(lambda: len(received) == 5)
    (rejected_at, rejected), (repeated_at, repeated) = [item for item in relay.frames if item[1][0] == "REQ"][2:4]
    assert repeated[2] == rejected[2] and repeated_at - rejected_at >= 0.15


async def test_live_event_is_delivered_while_paging_is_rate_limited(sqlite_url):
    async with FakeRelay() as relay:
        relay.find_delay = lambda frame: "600000" if frame[0] == "REQ" and "until" in frame[2] else None
        messages, received = create_engine(sqlite_url, relay)
        async with messages:
            await wait_until(lambda: any(relay.find_delay(frame) for _, frame in relay.frames))
            await relay.store(build_wrap("live"))
            assert (await wait_until(lambda: received))[0].text == "live"


@pytest.mark.parametrize(("delay", "expected"), [("2500", 2.5), ("soon", None)])
async def test_rate_limited_send_has_the_requested_delay(sqlite_url, delay, expected):
    async with FakeRelay() as relay:
        await relay.store(json.loads(build_event(10050, "", ["relay", relay.socket_url]).finalize(PERSON).as_json()))
        relay.find_delay = lambda frame: delay if frame[0] == "EVENT" else None
        async with create_engine(sqlite_url, relay)[0] as messages:
            failure = await wait_for_first_failure(messages, f"chat:{PERSON.public_key().to_hex()}")
    assert (failure.kind, failure.not_posted, failure.retry_after) == ("rate_limit", True, expected)


@pytest.mark.parametrize(("content", "expected"), [("+", "👍"), ("", "👍"), ("-", "👎"), ("🎉", "🎉")])
def test_reaction_targets_the_last_event_tag(content, expected):
    wrap = build_wrap(content, ["e", "a" * 64], ["e", "b" * 64], kind=7)
    (event,) = Nostr(SECRET, ["ws://127.0.0.1"]).receiver.translate(wrap)
    assert (event.kind, event.platform_id, event.value) == ("reaction", "b" * 64, expected)


async def test_file_is_downloaded_and_decrypted(monkeypatch):
    key, nonce, adapter = bytes(range(32)), bytes(range(16)), Nostr(SECRET, ["ws://127.0.0.1"])
    files = {"blob": web.Response(body=AESGCM(key).encrypt(nonce, b"pixels", None)), "other": web.Response(body=b"x")}
    tags = [["file-type", "image/png"], ["encryption-algorithm", "aes-gcm"]]
    tags += [["decryption-key", key.hex()], ["decryption-nonce", nonce.hex()]]
    async with serve_public_files(monkeypatch, files) as url:
        events = [adapter.receiver.translate(build_wrap(f"{url}/{name}", *tags, kind=15))[0] for name in files]
        (file,), (other_file,) = (event.body.attachments for event in events)
        assert (events[0].kind, file.kind, await adapter.receiver.download(file)) == ("message", "image", b"pixels")
        with pytest.raises(PlatformError, match="do not decrypt"):
            await adapter.receiver.download(other_file)
    await adapter.close()
