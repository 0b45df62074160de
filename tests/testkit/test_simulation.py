import asyncio
import gc
import os
import subprocess
import sys
from contextlib import closing

import pytest
from msgspec.structs import replace
from sqlalchemy import Table

from sendledger.adapters import Unit
from sendledger.ops.cli import main
from sendledger.testkit.simulation import EDGES, UNREACHABLE, simulate
from sendledger.testkit.simulation.environment import SimulationEnvironment
from sendledger.testkit.simulation.fake_platform import FakePlatform, SimulatedAdapter
from sendledger.testkit.simulation.operator import Operator

SEEDS = range(240)


@pytest.mark.timeout(600)
def test_fixed_seeds_hold_invariants_and_cover_reachable_edges():
    covered = set()
    for seed in SEEDS:
        outcome = simulate(seed)
        assert not outcome.broken, f"see: sendledger simulate --start {seed} --seeds 1"
        covered.update(outcome.edges)

    assert [str(edge) for edge in EDGES if edge not in covered and edge not in UNREACHABLE] == []
    assert [str(edge) for edge in UNREACHABLE if edge in covered or edge not in EDGES] == []


def test_trace_depends_only_on_seed():
    script = (
        "from sendledger.testkit.simulation import simulate; print(*(simulate(n).digest for n in range(7, -1, -1)))"
    )
    expected_digests = [simulate(seed).digest for seed in range(8)]

    for hash_seed in ("1", "2"):
        environment = os.environ | {"PYTHONHASHSEED": hash_seed}
        assert (
            subprocess.check_output([sys.executable, "-c", script], env=environment, text=True).split()
            == expected_digests[::-1]
        )
    assert len(set(expected_digests)) == 8


def test_killed_process_runs_no_finally_block_until_close():
    env, executed = SimulationEnvironment(0, min_timer_delay=0.0), []
    process = env.spawn("worker")

    async def work():
        try:
            await process.create_future()
        finally:
            executed.append("finally")

    process.create_task(work())
    env.scheduler.run(1)
    env.kill(process, "on request")
    env.scheduler.run(100)
    assert executed == []
    env.close()
    assert executed == ["finally"]


def test_close_finishes_tasks_of_process_that_resumes_during_close():
    env = SimulationEnvironment(0, min_timer_delay=0.0)
    process = env.spawn("worker")
    process.is_frozen = True
    task = process.create_task(asyncio.sleep(1))
    env.external.call_later(5, process.resume)
    env.external.create_task(asyncio.sleep(10))
    env.close()

    assert task.cancelled()


def test_operator_ignores_other_payload_under_same_key():
    with closing(SimulationEnvironment(0, min_timer_delay=0.0)) as env:
        platform = FakePlatform(env, "one", {"reconcile": False})
        operator = Operator(env, [platform])
        messages = env.create_messages(env.external, {"one": SimulatedAdapter(platform)})
        platform.scripted_faults = ["lost_response"]

        async def send_and_resolve():
            async with messages:
                state = await messages.state.get((await messages.send("one:ada", "m1p0")).id)
                await operator.resolve(replace(state, units=(Unit(text="m2p0"),)))
            return state.id

        task = env.external.create_task(send_and_resolve())
        env.scheduler.run(60, task.done)
        assert operator.resend_counts == {task.result(): 1}


def run_command(capsys, *arguments):
    with pytest.raises(SystemExit) as exit:
        main(["simulate", *arguments])
    return exit.value.code, *capsys.readouterr()


def test_command_output_is_independent_of_job_count(capsys):
    single_job_result = run_command(capsys, "--seeds", "3", "--start", "5")

    assert single_job_result[0] == 0
    assert "outbound: " in single_job_result[1] and "job: " in single_job_result[1]
    assert single_job_result[1].splitlines()[-1].startswith("3 of 3 seeds ")
    assert run_command(capsys, "--seeds", "3", "--start", "5", "--jobs", "2") == single_job_result


def test_command_prints_seed_and_trace_of_violation(capsys, monkeypatch):
    monkeypatch.setattr("sendledger.adapters.support.redaction.Secrets.redact", lambda self, text: text)
    status, stdout, stderr = run_command(capsys, "--seeds", "3")

    assert status == 1
    assert "intent_recorded" in stdout
    seed = next(line for line in stdout.splitlines() if line.startswith("seed ")).split()[1].rstrip(":")
    assert f"seed {seed}: P9" in stdout
    assert f"--start {seed} --seeds 1" in stderr


def test_command_reports_exception_of_seed_before_running_next_seed(capsys, monkeypatch):
    outputs = []

    def raise_error(seed):
        outputs.append(capsys.readouterr().out)
        raise KeyError(seed)

    monkeypatch.setattr("sendledger.testkit.simulation.simulate", raise_error)
    status, stdout, stderr = run_command(capsys, "--seeds", "2", "--start", "4")

    assert status == 1
    assert outputs[1].startswith("Traceback") and "seed 4: error: the simulator raised KeyError(4)" in outputs[1]
    assert "seed 5: error" in stdout and "0 of 2 seeds" in stdout
    assert "--start 4 --seeds 1" in stderr


def test_seeds_with_rebuilds_retain_no_new_tables():
    def count_tables():
        gc.collect()
        return sum(type(item) is Table for item in gc.get_objects())

    simulate(1)
    table_count = count_tables()
    simulate(2)
    assert count_tables() == table_count
