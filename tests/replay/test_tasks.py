import asyncio

from sendledger.replay import tasks
from sendledger.replay.redacted_logging import flush_repeat_counts
from sendledger.replay.tasks import TaskSupervisor


async def test_exception_of_a_task_is_logged_with_its_name(caplog):
    async def fail():
        raise ValueError("unexpected")

    supervisor = TaskSupervisor()
    supervisor.spawn("example", fail())
    await supervisor.wait()
    [record] = caplog.records
    assert (record.failed_task, "ValueError: unexpected" in record.getMessage()) == ("example", True)


async def test_keep_running_restarts_until_the_function_returns(monkeypatch, caplog):
    monkeypatch.setattr(tasks, "RESTART_DELAY_SECONDS", 0)
    divisors = iter([0, 0, 1])

    async def divide():
        return 1 / next(divisors)

    await TaskSupervisor().keep_running("example", divide)
    flush_repeat_counts()
    assert ([getattr(record, "repeat_count", 0) for record in caplog.records], list(divisors)) == ([0, 1], [])


async def test_cancel_selects_by_name_and_stop_ends_the_rest():
    supervisor = TaskSupervisor()
    first, second = (supervisor.spawn(name, asyncio.Event().wait()) for name in ("first", "second"))
    supervisor.cancel("first")
    await asyncio.wait([first])
    assert not second.done()
    await supervisor.stop()
    assert second.cancelled()
