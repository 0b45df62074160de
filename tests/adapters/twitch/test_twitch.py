"""Twitch-specific behaviour: rate limits, dropped messages, tokens and reconnects."""

import pytest

from sendledger import InvalidConfig, Messages, mention
from sendledger.adapters import PlatformError
from sendledger.adapters.twitch import subscriptions
from tests.adapters.twitch.fake_server import PERSON, ROOM, TwitchServer, build_frame
from tests.support.engines import FAST_RETRY
from tests.support.listeners import SETTINGS, SHORT_LEASE_SECONDS, create_recording_engine, get_listener_problem
from tests.support.wait import wait_until


@pytest.fixture
async def server():
    async with TwitchServer() as server:
        yield server


@pytest.fixture
def messages(server, sqlite_url):
    return Messages(sqlite_url, {"tw": server.adapter(channels=["404", ROOM], rate_limit=False, grace=0, **FAST_RETRY)})


async def get_first_failure(messages):
    async with messages:
        id = (await messages.enqueue(f"tw:{ROOM}", "hi")).id

        async def get_failure():
            return (await messages.state.get(id)).failure

        return await wait_until(get_failure)


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("msg_ratelimit", ("rate_limit", True, 30, False)),
        ("msg_slowmode", ("rate_limit", True, 30, True)),
        ("msg_duplicate", ("rate_limit", True, 30, True)),
        ("msg_rejected", ("permission", False, None, False)),
        ("automod_held", ("permission", False, None, False)),
        ("never_seen_before", ("permission", True, None, False)),
    ],
)
async def test_drop_code_classification(messages, server, code, expected):
    server.drop(code)
    failure = await get_first_failure(messages)
    assert (failure.kind, failure.not_posted, failure.retry_after, failure.is_chat_scoped) == expected
    assert code in failure.detail and not server.messages


async def test_429_with_nonempty_bucket_waits_for_chat_window(messages, server):
    server.throttle(1, remaining=799)
    failure = await get_first_failure(messages)
    assert (failure.kind, failure.not_posted, failure.retry_after) == ("rate_limit", True, 30)


@pytest.mark.parametrize(("moderator", "limit"), [(False, 20), (True, 100)])
def test_rate_limit_is_below_platform_limit(moderator, limit):
    (rate,) = TwitchServer().adapter(moderator=moderator).rates
    assert rate.burst + rate.count * 30 / rate.seconds < limit


async def test_revoked_token_is_refreshed_and_missing_channel_fails(messages, server):
    async with messages:
        missing = await messages.send("tw:404", "hi")
        server.tokens.clear()
        sent = await messages.send(f"tw:{ROOM}", "hi")
    assert (missing.status, missing.failure.kind, sent.status) == ("failed", "not_found", "sent")
    assert (len(server.calls("token")), len(server.messages)) == (2, 1)


@pytest.mark.parametrize(("settings", "cause"), [({}, "lacks user:read:chat"), ({"refresh_token": "old"}, "Invalid")])
async def test_check_reports_missing_scope_or_revoked_grant(server, settings, cause):
    server.scopes.remove("user:read:chat")
    twitch = server.adapter(**settings)
    with pytest.raises(PlatformError, match=f"auth: .*{cause}"):
        await twitch.check()
    await twitch.close()


async def test_reconnect_loses_no_event_and_shared_chat_is_dropped(messages, server):
    received = []

    @messages.on_message
    async def handle_message(inbound):
        received.append(inbound.text)

    async with messages:
        await server.say("from another channel", source_broadcaster_user_id="5005")
        (id,) = server.subscribed
        await server.push(
            build_frame("session_reconnect", session={"reconnect_url": f"{server.socket_url}?session={id}"})
        )
        await wait_until(lambda: received)
        await server.say("after")
        await wait_until(lambda: "after" in received and len(server.sockets) == 1)
    assert received == ["during the reconnect", "after"]
    assert [call.status for call in server.calls("subscribe") if call.status != 403] == [202]
    assert not any("Authorization" in call.headers for call in server.calls("events"))


async def test_reply_with_rejected_parent_is_sent_without_it(messages, server):
    async with messages:
        sent = await messages.send(f"tw:{ROOM}", "hi", reply_to="gone")
    assert (sent.status, [post["message"] for post in server.messages]) == ("sent", ["hi"])


def create_listener(server, database_url, channels):
    server.channels.update(channels)
    return create_recording_engine(
        database_url, server.adapter(channels=channels, **SETTINGS), lease=SHORT_LEASE_SECONDS
    )


@pytest.mark.usefixtures("idle_clock")
async def test_joins_are_rate_limited_across_a_reconnect(server, sqlite_url, monkeypatch):
    monkeypatch.setattr(subscriptions, "JOIN_WINDOW_SECONDS", 0.4)
    async with create_listener(server, sqlite_url, [str(id) for id in range(1, 31)])[0]:
        await wait_until(lambda: len(server.joined) == 30)
        await server.close_sockets(1001)
        await wait_until(lambda: len(server.joined) == 60)
    times = server.join_times
    assert min(later - earlier for earlier, later in zip(times, times[20:], strict=False)) >= 0.4


async def test_messages_arrive_while_joins_wait(server, sqlite_url, monkeypatch):
    monkeypatch.setattr(subscriptions, "JOIN_WINDOW_SECONDS", 600)
    messages, received = create_listener(server, sqlite_url, [ROOM, *map(str, range(1, 30))])
    async with messages:
        await wait_until(lambda: len(server.joined) == 20)
        await server.say("\x01ACTION waves\x01")
        await wait_until(lambda: received)
    assert (received[0].text, len(server.join_times)) == (f"* U{PERSON} waves", 20)


async def test_rate_limited_channel_does_not_drop_the_others(server, sqlite_url):
    server.fail(429, {"status": 429, "message": "too many joins"}, on="subscribe")
    messages, received = create_listener(server, sqlite_url, ["1", ROOM])
    async with messages:
        problem = await wait_until(lambda: get_listener_problem(messages))
        await server.say("hello")
        await wait_until(lambda: received)
    assert (problem, len(server.sessions)) == ("not receiving from channels[0]: rate_limit (HTTP 429)", 1)


@pytest.mark.usefixtures("idle_clock")
async def test_revoked_channel_is_reported_and_resubscribed(server, sqlite_url, monkeypatch):
    monkeypatch.setattr(subscriptions, "MIN_RETRY_SECONDS", 0.1)
    monkeypatch.setattr(subscriptions, "MAX_RETRY_SECONDS", 0.3)
    messages, received = create_listener(server, sqlite_url, [ROOM, "1"])

    async def is_healthy():
        return await get_listener_problem(messages) is None

    async with messages:
        await wait_until(lambda: len(server.joined) == 2)
        await server.revoke("1")
        assert "channels[1]" in await wait_until(lambda: get_listener_problem(messages))
        await server.say("hello")
        await wait_until(lambda: received)
        server.channels.add("1")
        await wait_until(is_healthy)
    assert (len(server.joined), len(server.sessions)) == (2, 1)


@pytest.mark.usefixtures("idle_clock")
async def test_subscription_with_lost_response_is_not_a_failure(server, sqlite_url, monkeypatch):
    monkeypatch.setattr(subscriptions, "MIN_RETRY_SECONDS", 0.01)
    server.fail(503, on="subscribe", posted=True)
    messages, _ = create_listener(server, sqlite_url, ["1", ROOM])

    async def is_healthy():
        health = await messages.state.hearing("chat")
        return health and health.last_good_at and health.problem is None

    async with messages:
        await wait_until(lambda: len(server.join_times) == 3)
        await wait_until(is_healthy)
    assert [call.status for call in server.calls("subscribe")] == [503, 202, 409]


async def test_mention_is_the_name(messages, server):
    async with messages:
        await messages.send(f"tw:{ROOM}", f"{mention(PERSON, 'Ada_1')} {mention(PERSON, 'a b')}")
    assert server.messages[0]["message"] == "@Ada_1 @\u200ba b"


@pytest.mark.parametrize("settings", [{"refresh_token": ""}, {"channels": [12826]}, {"channels": "12826"}])
def test_invalid_setting_is_named(settings):
    with pytest.raises(InvalidConfig, match=next(iter(settings))):
        TwitchServer().adapter(**settings)
