"""Corrections after a run has been replaced, by another worker or by a restore."""

from contextlib import closing

from sendledger import Failure
from sendledger.messages.inbound.replies import Replies
from sendledger.testkit import Sandbox
from sendledger.testkit.simulation.backup import restore_backup_on_exit


def test_reply_that_replaced_run_records_after_the_lookup_is_corrected(monkeypatch):
    replaced_runs, record = [], Replies.record

    async def record_after_replaced_run(self, draft, **options):
        if replaced_runs:
            await replaced_runs.pop().reply("old answer")
        return await record(self, draft, **options)

    async def handler(inbound):
        if inbound.attempt == 1:
            replaced_runs.append(inbound)
            raise RuntimeError("the first attempt fails")
        await inbound.reply("new answer")

    monkeypatch.setattr(Replies, "record", record_after_replaced_run)
    with closing(Sandbox()) as sandbox:
        sandbox.start(lambda messages: messages.on_message(handler))
        sandbox.say("ada", "hello")
        assert sandbox.platform.calls.count(("edit", "ada")) == 1
        assert sandbox.platform.texts() == ["new answer"]


def test_correction_that_a_restore_discards_is_an_edit_again():
    async def handler(inbound):
        await inbound.reply(f"answer {inbound.attempt}", timeout=0)
        if inbound.attempt == 1:
            raise RuntimeError("the first attempt fails")

    with closing(Sandbox()) as sandbox:
        sandbox.start(lambda messages: messages.on_message(handler), reconcile=False, idempotency_window=3600)
        sandbox.platform.say("ada", "hello")
        sandbox.env.scheduler.run(60, lambda: bool(sandbox.env.log.inbound))
        with restore_backup_on_exit(sandbox.env):
            sandbox.settle()
        sandbox.platform.fail(Failure("rate_limit", "slow down", not_posted=True, retry_after=10))
        sandbox.crash()
        sandbox.settle()
        assert sandbox.platform.texts() == ["answer 2"]
