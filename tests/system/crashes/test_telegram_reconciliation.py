"""The `exactly-once` and `shared-token` benchmarks, with fewer messages and short timeouts."""

from dataclasses import replace

import pytest

from benchmarks.crash_workload import Workload, run_workload
from benchmarks.scenarios import SCENARIOS
from sendledger import Messages

WORKLOAD = Workload(
    count=72,
    kill_count=2,
    private_chat_count=8,
    supergroup_count=2,
    channel_options={"rate_limit": False, "timeout": 3, "settle": 0.5},
)


async def describe_faults(outcome, kinds, database_url):
    """Return a line for each fault of `kinds`, followed by the history of its message."""
    state, lines = Messages(database_url).state, []
    for kind in kinds:
        for label in outcome.faults[kind]:
            lines.append(f"{kind}: {label}")
            if label in outcome.message_ids:
                lines += [f"    {entry.event}"[:300] for entry in await state.history(outcome.message_ids[label])]
    return "\n".join(lines)


@pytest.mark.parametrize(("name", "has_other_program"), [("exactly-once", False), ("shared-token", True)])
async def test_scenario_meets_its_targets(name, has_other_program, database_url, tmp_path):
    outcome = await run_workload(replace(WORKLOAD, has_other_program=has_other_program), database_url, tmp_path)

    kinds = [target.metric for target in SCENARIOS[name].targets]
    faults = await describe_faults(outcome, kinds, database_url)
    assert not faults, faults
    assert outcome.statistics["probes"] and outcome.statistics["502s"]


async def test_kill_without_reconciliation_is_counted_as_held(database_url, tmp_path):
    options = WORKLOAD.channel_options | {"reconcile": False}
    workload = replace(WORKLOAD, count=24, kill_count=1, channel_options=options)
    metrics = (await run_workload(workload, database_url, tmp_path)).compute_metrics()

    assert metrics["held"] > 0
    assert (metrics["probes"], metrics["placeholders"], metrics["lost"], metrics["duplicated"]) == (0, 0, 0, 0)


async def test_resend_without_reconciliation_is_counted_as_doubled(database_url, tmp_path):
    options = WORKLOAD.channel_options | {"reconcile": False, "on_unknown": "resend"}
    workload = replace(WORKLOAD, count=24, kill_count=1, channel_options=options)
    outcome = await run_workload(workload, database_url, tmp_path)

    assert outcome.faults["duplicated"] and outcome.faults["wrong receipts"]
