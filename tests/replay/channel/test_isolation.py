"""Faults of one chat, outages and auth pauses, on virtual time and with the default delays."""

import asyncio
from itertools import pairwise

import pytest
from msgspec.structs import replace

from sendledger import Failure
from sendledger.adapters import Adapter, PlatformError
from sendledger.adapters.qa import QA
from tests.support.engines import create_rejection, revoke_credentials

ALWAYS = float("inf")
LATENCY_SECONDS = 0.1
SERVER_ERROR = Failure("transient", "HTTP 500")
BAD_GATEWAY = Failure("transient", "HTTP 502", outage=True)
UNCERTAIN_LIMIT = create_rejection("rate_limit", retry_after=20, is_scope_uncertain=True)
HANG = None
CHAT_FAULTS = {
    "hang": HANG,
    "500": SERVER_ERROR,
    "502": BAD_GATEWAY,
    "503 with retry_after": replace(BAD_GATEWAY, retry_after=20),
    "429": UNCERTAIN_LIMIT,
}


@pytest.fixture
def sandbox(sendledger_sandbox):
    return sendledger_sandbox


class Harness:
    """A channel without reconciliation. `faults` maps a chat id, an address, "*" or "probe" to a failure or `HANG`."""

    def __init__(self, sandbox, **settings):
        self.sandbox, self.platform = sandbox, sandbox.platform
        self.faults = {}
        self.requests = []
        """The start time and the address of each send."""
        self.failure_times = []
        sandbox.platform.latency = LATENCY_SECONDS
        sandbox.start(self._inject_faults, reconcile=False, **settings)

    def _inject_faults(self, messages):
        adapter = messages.channels["qa"]
        send, probe = adapter.send, adapter.probe

        async def send_with_faults(call):
            self.requests.append((self.sandbox.now, address := adapter.format_target(call.target)))
            call.mark_written()
            await self._raise_fault(address, call.target.id, "*")
            return await send(call)

        async def probe_with_faults():
            await self._raise_fault("probe")
            await probe()

        adapter.send, adapter.probe = send_with_faults, probe_with_faults

    async def _raise_fault(self, *keys):
        for fault in (self.faults[key] for key in keys if key in self.faults):
            try:
                await asyncio.sleep(ALWAYS if fault is HANG else LATENCY_SECONDS)
                raise PlatformError(fault)
            finally:
                self.failure_times.append(self.sandbox.now)

    def enqueue(self, addresses):
        self.sandbox.run(lambda messages: messages.enqueue_many([messages.draft(f"qa:{to}", "hi") for to in addresses]))

    def measure_max_latency(self, seconds, interval=0.5, address="healthy{}"):
        """Send to a new conversation at each interval, and return the longest time that a send took."""

        async def measure_send(messages, index):
            await asyncio.sleep(index * interval)
            started_at = self.sandbox.now
            assert (await messages.send(f"qa:{address.format(index)}", "hello", timeout=600)).status == "sent"
            return self.sandbox.now - started_at

        indexes = range(round(seconds / interval))
        return max(self.sandbox.run(lambda messages: asyncio.gather(*(measure_send(messages, i) for i in indexes))))

    def list_request_times(self, address):
        return [at for at, other in self.requests if other == address]

    def get_pause(self):
        return self.sandbox.run(lambda messages: messages.state.channel("qa")).pause

    def count_events(self, type):
        return len(self.sandbox.env.log.list_events("channel:qa", type))


@pytest.mark.parametrize("fault", CHAT_FAULTS.values(), ids=CHAT_FAULTS)
@pytest.mark.parametrize("thread_count", [1, 20])
def test_faulty_chat_does_not_delay_other_chats(sandbox, fault, thread_count):
    harness = Harness(sandbox, concurrency=10, timeout=5)
    harness.faults["faulty"] = fault
    harness.enqueue([f"faulty/{index % thread_count}" for index in range(20)])
    assert harness.measure_max_latency(25) <= 3 * LATENCY_SECONDS
    assert (harness.count_events("paused"), harness.count_events("cooldown_started")) == (0, 0)


def test_faulty_thread_does_not_delay_other_threads_of_its_chat(sandbox):
    harness = Harness(sandbox, timeout=5)
    harness.faults["group/faulty"] = HANG
    harness.enqueue(["group/faulty"] * 5)
    assert harness.measure_max_latency(20, address="group/{}") <= 3 * LATENCY_SECONDS


def test_faulty_chat_backs_off_and_recovers(sandbox):
    harness = Harness(sandbox)
    harness.faults["faulty"] = SERVER_ERROR
    harness.enqueue(["faulty"] * 30)
    sandbox.advance(30)
    request_count = len(harness.requests)
    assert 7 <= request_count <= 9
    harness.faults.clear()
    sandbox.settle()
    assert len(harness.platform.texts("faulty")) == 30 - request_count


@pytest.mark.parametrize("fault", [BAD_GATEWAY, HANG], ids=["502", "hang"])
@pytest.mark.parametrize("interval", [0.01, 0.3, 7], ids=["heavy", "moderate", "light"])
def test_outage_admits_no_call_after_the_first_failure(sandbox, fault, interval):
    harness = Harness(sandbox, timeout=5, concurrency=20)
    harness.faults = {"*": fault, "probe": fault}
    for index in range(8 if interval > 1 else 40):
        harness.enqueue([index])
        sandbox.advance(interval)
    sandbox.advance(15)
    assert max(at for at, _ in harness.requests) <= harness.failure_times[0]
    assert harness.get_pause().reason == "outage"
    request_count = len(harness.requests)
    harness.faults.clear()
    sandbox.settle()
    assert (len(harness.platform.texts()), harness.get_pause()) == (index + 1 - request_count, None)


@pytest.mark.parametrize("chat_count", [3, 200])
def test_outage_that_the_probe_misses_admits_only_trials_with_backoff(sandbox, chat_count):
    harness = Harness(sandbox, concurrency=10)
    harness.faults["*"] = BAD_GATEWAY
    harness.enqueue([index % chat_count for index in range(200)])
    sandbox.advance(30)
    assert len(harness.requests) <= min(10, chat_count) + 8
    assert harness.get_pause().reason == "outage"


def test_trial_goes_to_a_healthy_chat_before_a_failing_one(sandbox):
    harness = Harness(sandbox)
    harness.faults = {"faulty": BAD_GATEWAY, "probe": BAD_GATEWAY}
    harness.enqueue(["faulty"] * 2)
    sandbox.advance(2)
    harness.enqueue(["healthy"])
    harness.faults = {"faulty": HANG}
    sandbox.advance(5)
    assert [address for _, address in harness.requests] == ["faulty", "healthy", "faulty"]


def test_pause_by_two_faulty_chats_does_not_delay_a_healthy_one(sandbox):
    harness = Harness(sandbox, timeout=5)
    harness.faults = {"a": HANG, "b": HANG}
    harness.enqueue("ab" * 20)
    sandbox.advance(60)
    assert harness.get_pause().reason == "outage"
    assert harness.measure_max_latency(20) <= 3 * LATENCY_SECONDS


def test_isolated_failures_cost_only_their_own_calls(sandbox):
    harness = Harness(sandbox, concurrency=10)
    for skip in (30, 100, 100):
        harness.platform.fail(BAD_GATEWAY, skip=skip)
    harness.enqueue([index % 50 for index in range(400)])
    sandbox.settle()
    assert len(harness.platform.texts()) == 397
    assert harness.requests[-1][0] - harness.requests[0][0] <= 1.05 * 400 / 10 * LATENCY_SECONDS


def test_rate_limit_of_uncertain_scope_widens_at_the_third_chat(sandbox):
    harness = Harness(sandbox)
    harness.faults["*"] = UNCERTAIN_LIMIT
    for chat in "abcd":
        harness.enqueue([chat])
        sandbox.advance(1)
    assert ([address for _, address in harness.requests], harness.count_events("cooldown_started")) == (list("abc"), 1)


def test_rate_limit_of_a_chat_never_widens(sandbox):
    harness = Harness(sandbox)
    harness.faults = dict.fromkeys("abcd", create_rejection("rate_limit", retry_after=600, is_chat_scoped=True))
    harness.enqueue("abcd")
    sandbox.advance(1)
    assert harness.measure_max_latency(1) <= 2 * LATENCY_SECONDS


def test_method_cooldown_delays_that_method_in_every_chat_and_no_other(sandbox):
    harness = Harness(sandbox)
    first, second = [sandbox.run(lambda messages, to=to: messages.send(to, "old")) for to in ("qa:ann", "qa:bob")]
    harness.platform.fail(create_rejection("rate_limit", retry_after=20, is_method_scoped=True), method="edit")
    started_at = sandbox.now
    sandbox.run(lambda messages: messages.edit(first, "new", timeout=1))
    assert harness.measure_max_latency(2) <= 2 * LATENCY_SECONDS
    assert sandbox.run(lambda messages: messages.edit(second, "new")).receipt.sent_at >= started_at + 20


def test_auth_pause_is_probed_with_backoff_and_ends_without_a_send(sandbox):
    harness = Harness(sandbox)
    revoke_credentials(harness.platform)
    queued = sandbox.run(lambda messages: messages.send("qa:ann", "hello"))
    sandbox.advance(1)
    sandbox.run(lambda messages: messages.state.cancel(queued.id))
    sandbox.run(lambda _: asyncio.sleep(60))
    assert 3 <= harness.platform.calls.count(("probe", "")) <= 5
    harness.platform.clear_faults()
    sandbox.run(lambda _: asyncio.sleep(130))
    assert (harness.get_pause(), len(harness.requests)) == (None, 1)


def test_stored_auth_pause_is_probed_at_the_start(sandbox):
    harness = Harness(sandbox, backoff=600, max_backoff=600)
    harness.platform.fail(create_rejection("auth"))
    assert sandbox.run(lambda messages: messages.send("qa:ann", "first")).status == "queued"
    sandbox.crash()
    assert sandbox.run(lambda messages: messages.send("qa:ann", "second")).status == "sent"


@pytest.mark.parametrize(("has_probe", "pause_count"), [(True, 2), (False, 1)])
def test_auth_pause_that_the_probe_cannot_confirm_ends_with_a_send(sandbox, monkeypatch, has_probe, pause_count):
    if not has_probe:
        monkeypatch.setattr(QA, "probe", Adapter.probe)
    harness = Harness(sandbox)
    harness.faults["*"] = create_rejection("auth")
    harness.enqueue(["ann"])
    sandbox.advance(70)
    intervals = [later - earlier for earlier, later in pairwise(harness.list_request_times("ann"))]
    assert min(intervals) >= 2 and intervals[-1] >= 8
    assert (harness.get_pause().reason, harness.count_events("paused")) == ("auth", pause_count)
    harness.faults.clear()
    sandbox.settle()
    assert (harness.platform.texts(), harness.get_pause()) == (["hi"], None)


def test_chat_that_alone_rejects_the_credentials_stops_pausing_the_channel(sandbox):
    harness = Harness(sandbox)
    harness.faults["faulty"] = create_rejection("auth")
    harness.enqueue(["faulty"])
    sandbox.advance(1)
    harness.enqueue(["healthy"] * 3)
    sandbox.advance(10)
    assert harness.measure_max_latency(30) <= 2 * LATENCY_SECONDS
    assert harness.get_pause() is None
