"""The rate limiter's arithmetic and exported state, on explicit times."""

import json

import pytest

from sendledger.domain.capabilities import Rate
from sendledger.replay.channel.rate_limiter import ACCOUNT, RateLimiter

RATES = [Rate(1, 1), Rate(2, 3600)]


def list_call_times(limiter, rates, call_count):
    now, times = 0.0, []
    for _ in range(call_count):
        now += max(0.0, limiter.get_delay("chat", rates, now))
        limiter.consume("chat", rates, now)
        times.append(now)
    return times


@pytest.mark.parametrize(
    ("rates", "expected_times"),
    [
        ([Rate(2)], [0, 0.5, 1, 1.5, 2]),
        ([Rate(1, burst=3)], [0, 0, 0, 1, 2]),
        ([Rate(1), Rate(3, 60, burst=3)], [0, 1, 2, 20, 40]),
    ],
)
def test_calls_are_spaced_by_the_strictest_rate_after_its_burst(rates, expected_times):
    assert list_call_times(RateLimiter(), rates, 5) == expected_times


def test_cooldown_delays_only_its_key_and_is_never_shortened():
    limiter = RateLimiter()
    limiter.start_cooldown("chat", 30, now=0)
    limiter.start_cooldown("chat", 5, now=1)
    assert [limiter.get_delay(key, (), 10) for key in ("chat", "other", ACCOUNT)] == [20, 0, 0]


def test_state_of_idle_chats_is_dropped():
    limiter = RateLimiter()
    for index in range(10_000):
        limiter.consume(str(index), [Rate(1)], now=index)
    assert len(limiter._arrival_times) < 1100


def test_import_state_merges_each_limit_separately():
    previous, current = RateLimiter(), RateLimiter()
    for _ in range(3):
        previous.consume("chat", RATES, 0)
    current.consume("chat", RATES, 10)
    current.import_state(previous.export_state(10, 10), 10, 10)
    assert current.get_delay("chat", RATES, 10) == previous.get_delay("chat", RATES, 10) > 3000
    assert current.get_delay("chat", RATES[:1], 10) == 1


def test_export_state_has_no_chat_id_after_importing_format_1():
    previous, current = RateLimiter(lambda: "key"), RateLimiter(lambda: "key")
    previous.import_state(json.dumps({"at": 0, "booked": {"first": [5]}, "cooldowns": {"second": 9}}), 0, 0)
    lease_state = previous.export_state(0, 0)
    current.import_state(lease_state, 0, 0)
    assert ("first" in lease_state, "second" in lease_state) == (False, False)
    assert [current.get_delay(chat, RATES, 0) for chat in ("first", "second", "third")] == [5, 9, 0]
