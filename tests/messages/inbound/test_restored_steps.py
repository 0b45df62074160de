"""Steps that are not idempotent, in a ledger that was restored from a backup."""

import asyncio

from sendledger import NOT_RUN
from sendledger.testkit.simulation.backup import restore_backup_on_exit


def start_turn(sandbox, handler):
    sandbox.start(lambda messages: messages.on_message(handler), settle=0.5)
    sandbox.platform.say("ada", "hello")
    sandbox.advance(1)


def get_held_step(sandbox):
    [inbound] = sandbox.env.log.inbound.values()
    return inbound.held_step


def test_not_run_is_not_trusted_if_restore_lost_the_arguments(sandbox):
    refunds, amounts = [], iter([20, 10])

    async def find_refund(amount):
        return None if amount in refunds else NOT_RUN

    async def handler(inbound):
        await asyncio.sleep(2)
        await inbound.run_step(
            "refund", refunds.append, next(amounts), idempotent=False, timeout=1, reconcile=find_refund
        )

    start_turn(sandbox, handler)
    with restore_backup_on_exit(sandbox.env):
        sandbox.settle()
    sandbox.crash()
    sandbox.settle()
    assert (refunds, get_held_step(sandbox)) == ([20], "refund")


def test_not_run_is_trusted_after_restore_if_step_has_no_arguments(sandbox):
    refunds = []

    async def handler(inbound):
        await asyncio.sleep(2)
        await inbound.run_step(
            "refund", lambda: refunds.append(10), idempotent=False, timeout=1, reconcile=lambda: NOT_RUN
        )

    start_turn(sandbox, handler)
    with restore_backup_on_exit(sandbox.env):
        pass
    sandbox.crash()
    sandbox.settle()
    assert (refunds, get_held_step(sandbox)) == ([10], None)


def test_late_arrival_window_restarts_for_step_that_is_running_in_backup(sandbox):
    call_times, refunds = [], []

    async def refund():
        call_times.append(sandbox.now)
        if len(call_times) > 1:  # The first request is lost.
            sandbox.env.external.call_later(9, refunds.append, 10)
        await asyncio.sleep(9.5 if len(call_times) > 1 else 60)

    async def handler(inbound):
        await inbound.run_step(
            "refund", refund, idempotent=False, timeout=10, reconcile=lambda: None if refunds else NOT_RUN
        )

    start_turn(sandbox, handler)
    with restore_backup_on_exit(sandbox.env):
        sandbox.advance(11)
        assert (len(call_times), refunds) == (2, [])
    sandbox.crash()
    sandbox.settle()
    assert (len(call_times), refunds, get_held_step(sandbox)) == (2, [10], None)
