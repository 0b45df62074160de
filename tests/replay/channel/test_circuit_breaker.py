import pytest

from sendledger import Failure
from sendledger.domain.channel import Paused, Resumed
from sendledger.replay.channel.circuit_breaker import CircuitBreaker

OUTAGE = Failure("transient", "connection refused", not_posted=True, outage=True)
TIMEOUT = Failure("transient", "no response")
AUTH = Failure("auth", "invalid token", not_posted=True)


@pytest.fixture
def breaker():
    return CircuitBreaker(lambda: "config hash", lambda: None)


def fail_call(breaker, chat, failure=TIMEOUT, generation=None, is_repeated=False):
    return breaker.record_failure(failure, chat, generation, 1.0, is_repeated=is_repeated)


def start_trial(breaker):
    breaker.allow_trial()
    breaker.start_trial()
    return breaker.generation


@pytest.mark.parametrize("failure", [OUTAGE, TIMEOUT])
def test_second_chat_pauses_the_channel_once(breaker, failure):
    assert [fail_call(breaker, chat, failure) for chat in "aabc"] == [None, None, Paused(1.0, "outage", failure), None]
    assert (breaker.state, breaker.is_admitting, breaker.needs_backoff) == ("open", False, True)


def test_first_failure_stops_calls_without_a_pause(breaker):
    fail_call(breaker, "a")
    assert (breaker.is_admitting, breaker.pause, breaker.needs_backoff) == (False, None, False)
    assert breaker.record_response(start_trial(breaker), 2.0) is None
    assert breaker.state == "closed"


def test_repeated_failure_of_one_chat_leaves_the_circuit_closed(breaker):
    assert [fail_call(breaker, "a", is_repeated=True) for _ in range(3)] == [None] * 3
    assert breaker.state == "closed"


def test_failures_with_a_response_in_between_do_not_pause_the_channel(breaker):
    fail_call(breaker, "a")
    breaker.record_response(None, 2.0)
    assert fail_call(breaker, "b") is None


def test_earlier_call_admits_one_trial_but_does_not_close_the_circuit(breaker):
    fail_call(breaker, "a")
    breaker.record_response(None, 2.0)
    breaker.replace_call()
    assert (breaker.state, breaker.is_admitting) == ("open", True)
    breaker.start_trial()
    assert not breaker.is_admitting


def test_trial_for_an_earlier_failure_does_not_close_the_circuit(breaker):
    fail_call(breaker, "a")
    stale_generation = start_trial(breaker)
    breaker.set_pause(None)
    fail_call(breaker, "b")
    breaker.record_response(stale_generation, 2.0)
    assert breaker.state == "open"


@pytest.mark.parametrize("is_repeated", [False, True])
def test_failed_trial_reopens_the_circuit_and_backs_off_unless_its_chat_was_failing(breaker, is_repeated):
    breaker.set_pause(pause := Paused(0.0, "outage", OUTAGE))
    assert fail_call(breaker, "a", generation=start_trial(breaker), is_repeated=is_repeated) is None
    assert (breaker.state, breaker.pause, breaker.needs_backoff) == ("open", pause, not is_repeated)
    assert breaker.record_response(start_trial(breaker), 2.0) == Resumed(2.0, "a successful call")


def test_auth_pause_ends_with_a_trial_but_not_with_an_earlier_call(breaker):
    assert breaker.record_auth_failure(AUTH, 2.0) == Paused(2.0, "auth", AUTH, "config hash")
    assert breaker.record_response(None, 3.0) is None
    breaker.replace_call()
    assert (breaker.is_admitting, breaker.blocking_failure) == (False, AUTH)
    start_trial(breaker)
    assert (breaker.record_auth_failure(AUTH, 4.0), breaker.blocking_failure) == (None, AUTH)
    assert breaker.record_response(start_trial(breaker), 5.0) == Resumed(5.0, "a successful call")
