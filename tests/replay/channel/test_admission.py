import asyncio

import pytest

from sendledger import Failure
from sendledger.domain.actions import BROADCAST, FINAL, PREVIEW
from sendledger.domain.capabilities import Rate
from sendledger.domain.options import ChannelOptions
from sendledger.domain.target import Target
from sendledger.replay.channel.admission import AdmissionController
from sendledger.replay.channel.chat_circuits import ChatCircuits
from sendledger.replay.channel.circuit_breaker import CircuitBreaker
from sendledger.replay.channel.rate_limiter import ACCOUNT, SELF_PACED_METHOD, RateLimiter

HOURLY = [Rate(1, 3600)]
OUTAGE = Failure("transient", "connection refused", not_posted=True, outage=True)


@pytest.fixture
def breaker():
    return CircuitBreaker(str, lambda: None)


def create_controller(breaker, concurrency=1, account_rates=(), limiter=None):
    circuits = ChatCircuits(ChannelOptions(), lambda: 0.0)
    return AdmissionController(concurrency, account_rates, limiter or RateLimiter(), breaker, circuits)


def open_circuit(breaker):
    breaker.record_failure(OUTAGE, "failed", None, 0.0, is_repeated=False)


def start_waiter(controller, chat, priority=FINAL, rates=()):
    return asyncio.create_task(
        controller.acquire(Target("direct", chat), rates, "send", priority, 3600), eager_start=True
    )


async def list_admission_order(controller, priorities_by_chat, before_release=lambda: None):
    order = []

    async def call(chat, priority):
        permit = await controller.acquire(Target("direct", chat), (), "send", priority, 3600)
        order.append(chat)
        permit.release()

    permit = controller.try_acquire("first", (), "send")
    tasks = [asyncio.create_task(call(*item), eager_start=True) for item in priorities_by_chat.items()]
    before_release()
    permit.release()
    await asyncio.gather(*tasks)
    return order


async def test_concurrency_limits_the_permits_in_use(breaker):
    controller = create_controller(breaker, concurrency=2)
    permits = [controller.try_acquire(chat, (), "send") for chat in "abc"]
    assert [permit is not None for permit in permits] == [True, True, False]
    permits[0].release()
    assert controller.is_available("c", (), "send")


async def test_waiters_are_admitted_by_priority_then_arrival(breaker):
    priorities = {"broadcast": BROADCAST, "preview": PREVIEW, "final 1": FINAL, "final 2": FINAL}
    order = await list_admission_order(create_controller(breaker), priorities)
    assert order == ["final 1", "final 2", "preview", "broadcast"]


async def test_raised_broadcast_waiter_is_admitted_once_and_early(breaker):
    controller = create_controller(breaker)
    priorities = {"a": BROADCAST, "preview": PREVIEW, "b": BROADCAST}
    order = await list_admission_order(controller, priorities, lambda: controller.raise_priority("b"))
    assert order == ["b", "preview", "a"]


async def test_rate_limited_chat_does_not_delay_another(breaker):
    controller = create_controller(breaker)
    permit = controller.try_acquire("limited", HOURLY, "send")
    limited, other = start_waiter(controller, "limited", rates=HOURLY), start_waiter(controller, "other", rates=HOURLY)
    permit.release()
    assert await other is not None
    assert not limited.done()
    limited.cancel()


async def test_rate_share_scales_the_account_burst(breaker):
    controller = create_controller(breaker, concurrency=100, account_rates=[Rate(8, 3600, burst=8)])
    controller.set_rate_share(0.25)
    assert sum(controller.try_acquire(str(index), (), "send") is not None for index in range(8)) == 2


async def test_waiter_times_out_while_the_circuit_is_open(breaker):
    open_circuit(breaker)
    assert await create_controller(breaker).acquire(Target("direct", "a"), (), "send", FINAL, 0.001) is None


async def test_half_open_circuit_admits_one_trial_and_passes_on_an_unused_one(breaker):
    controller = create_controller(breaker, concurrency=10)
    open_circuit(breaker)
    breaker.allow_trial()
    trial = controller.try_acquire("a", (), "send")
    assert (trial.is_trial, controller.try_acquire("b", (), "send")) == (True, None)
    waiter = start_waiter(controller, "b")
    trial.release()
    assert (await waiter).is_trial


async def test_permit_granted_to_a_cancelled_waiter_is_released(breaker):
    controller = create_controller(breaker)
    permit = controller.try_acquire("a", (), "send")
    waiter = start_waiter(controller, "b")
    permit.release()
    waiter.cancel()
    await asyncio.wait([waiter])
    assert controller.is_available("c", (), "send")


async def test_unused_trial_permit_of_a_closed_circuit_is_released_without_a_warning(breaker, caplog):
    open_circuit(breaker)
    breaker.allow_trial()
    permit = create_controller(breaker).try_acquire("chat", (), "send")
    breaker.set_pause(None)
    permit.release()
    assert (permit.is_trial, breaker.state, caplog.messages) == (True, "closed", [])


async def test_additional_requests_are_paced_without_delaying_sends(breaker):
    controller = create_controller(breaker, account_rates=[Rate(1, 3600)])
    controller.try_acquire("b", (), SELF_PACED_METHOD).release()
    await controller.wait_for_account_rate()
    second_request = asyncio.ensure_future(controller.wait_for_account_rate())
    await asyncio.sleep(0)
    assert second_request.cancel()
    assert controller.try_acquire("a", (), "send") is not None


async def test_additional_request_observes_an_account_cooldown(breaker):
    loop, limiter = asyncio.get_running_loop(), RateLimiter()
    started_at = loop.time()
    limiter.start_cooldown(ACCOUNT, 0.05, started_at)
    await create_controller(breaker, limiter=limiter).wait_for_account_rate()
    assert loop.time() - started_at >= 0.045


async def test_one_chat_holds_at_most_half_of_the_slots(breaker):
    controller = create_controller(breaker, concurrency=4)
    waiters = [start_waiter(controller, "busy") for _ in range(4)]
    assert await start_waiter(controller, "other") is not None
    assert [waiter.done() for waiter in waiters] == [True, True, False, False]
    for waiter in waiters:
        (await waiter).release()


async def test_method_cooldown_delays_only_that_method_and_transfers_to_the_next_worker(breaker):
    now, previous, limiter = asyncio.get_running_loop().time(), RateLimiter(), RateLimiter()
    previous.start_method_cooldown("edit", 3600, now)
    limiter.import_state(previous.export_state(now, 0.0), now, 0.0)
    controller = create_controller(breaker, limiter=limiter)
    assert [controller.is_available("a", (), method) for method in ("send", "edit", None)] == [True, False, False]


async def test_method_with_its_own_rates_delays_no_other_method(breaker):
    circuits, rates_per_method = ChatCircuits(ChannelOptions(), lambda: 0.0), {"edit": HOURLY, "delete": HOURLY}
    controller = AdmissionController(4, HOURLY, RateLimiter(), breaker, circuits, rates_per_method)
    assert controller.try_acquire("a", (), "edit")
    assert await controller.acquire(Target("direct", "b"), (), "edit", FINAL, 0.01) is None
    assert not controller.is_available("b", (), None)
    assert controller.try_acquire("c", (), "delete")
    assert controller.try_acquire("d", (), "send")
