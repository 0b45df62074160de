"""`sendledger simulate`."""

from collections import Counter
from collections.abc import Iterator
from traceback import format_exc
from typing import Annotated
lazy from multiprocessing import get_context

import typer

from ...domain.errors import InvalidInput
from ...domain.formatting import format_count
from .options import EXIT_FAILED
from .output import print_lines, print_stderr, show_progress
lazy from ...testkit import simulation
lazy from ...testkit.exhaustive import SCENARIOS, Bounds, check_scenario
lazy from ...testkit.simulation import EDGES, UNREACHABLE, EdgeName, Outcome


def run_simulation(
    seeds: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="How many seeds to run.  [default: 200]")
    ] = None,
    start: Annotated[int | None, typer.Option(min=0, metavar="SEED", help="The first seed.  [default: 0]")] = None,
    jobs: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="How many processes to use.  [default: 1]")
    ] = None,
    exhaustive: Annotated[
        bool, typer.Option("--exhaustive", help="Instead of seeds, check every state within the following bounds.")
    ] = False,
    parts: Annotated[int | None, typer.Option(min=1, metavar="N", help="The message's parts.  [default: 2]")] = None,
    workers: Annotated[int | None, typer.Option(min=1, metavar="N", help="Workers.  [default: 2]")] = None,
    faults: Annotated[int | None, typer.Option(min=0, metavar="N", help="Faults.  [default: 3]")] = None,
    live_faults: Annotated[
        int | None, typer.Option(min=0, metavar="N", help="Faults of a live message.  [default: 1]")
    ] = None,
    commands: Annotated[int | None, typer.Option(min=0, metavar="N", help="Operator commands.  [default: 0]")] = None,
) -> None:
    """Run the engine on virtual time under crashes and faults, and check its invariants."""
    seed_options = _omit_unset(seeds=seeds, start=start, jobs=jobs)
    bounds = _omit_unset(parts=parts, workers=workers, faults=faults, live_faults=live_faults, commands=commands)
    for name, value in (seed_options if exhaustive else bounds).items():
        option = f"--{name.replace('_', '-')} {value}"
        raise InvalidInput(f"{option} {'cannot be used with' if exhaustive else 'requires'} --exhaustive")
    if exhaustive:
        _check_all_states(Bounds(**bounds))
    else:
        _check_seeds(**seed_options)


def _omit_unset(**options: int | None) -> dict[str, int]:
    return {name: value for name, value in options.items() if value is not None}


def _check_all_states(bounds: Bounds) -> None:
    print_lines(
        f"bounds: {format_count(bounds.parts, 'part')}, {format_count(bounds.workers, 'worker')}, "
        f"{format_count(bounds.faults, 'fault')} ({bounds.live_faults} for a live message), "
        f"{format_count(bounds.commands, 'operator command')}"
    )
    total_count = 0
    for scenario in SCENARIOS:
        state_count, counterexample = check_scenario(scenario, bounds)
        if counterexample is not None:
            print_lines(f"{scenario.name}: {counterexample.violation}")
            print_lines(*(f"{number:3}. {step}" for number, step in enumerate(counterexample.steps, 1)))
            raise typer.Exit(EXIT_FAILED)
        print_lines(f"{scenario.name}: {state_count:,} states")
        total_count += state_count
    print_lines(f"all {total_count:,} states satisfy every invariant, and can reach a terminal state")


def _check_seeds(seeds: int = 200, start: int = 0, jobs: int = 1) -> None:
    covered: set[EdgeName] = set()
    failed_seeds: list[int] = []
    with show_progress("Simulating") as on_progress:
        for done, outcome in enumerate(_run_seeds(range(start, start + seeds), jobs), 1):
            covered.update(outcome.edges)
            if outcome.broken:
                if not failed_seeds:
                    print_lines(*outcome.trace.splitlines())
                print_lines(*(f"seed {outcome.seed}: {violation}" for violation in outcome.broken))
                failed_seeds.append(outcome.seed)
            on_progress(done, seeds)
    _report_coverage(covered)
    print_lines(f"{seeds - len(failed_seeds):,} of {format_count(seeds, 'seed')} satisfied every invariant")
    if failed_seeds:
        print_stderr(f"to run the first failure again: sendledger simulate --start {failed_seeds[0]} --seeds 1")
        raise typer.Exit(EXIT_FAILED)


def _run_seeds(seeds: range, jobs: int) -> Iterator[Outcome]:
    if jobs == 1:
        yield from map(_run_seed, seeds)
        return
    with get_context("spawn").Pool(jobs) as pool:
        yield from pool.imap(_run_seed, seeds)


def _run_seed(seed: int) -> Outcome:
    """Report an exception as a failure of `seed`, so that the other seeds still run. Only a failure has a trace."""
    try:
        outcome = simulation.simulate(seed)
    except Exception as error:
        return Outcome(seed, [f"error: the simulator raised {error!r}"], Counter(), digest="", trace=format_exc())
    return outcome if outcome.broken else outcome._replace(trace="")


def _report_coverage(covered: set[EdgeName]) -> None:
    reachable = [edge for edge in EDGES if edge not in UNREACHABLE]
    for table, total in Counter(edge.table for edge in reachable).items():
        count = sum(edge.table == table and edge in covered for edge in reachable)
        unreachable_count = sum(edge.table == table for edge in UNREACHABLE)
        print_lines(f"{table}: took {count} of {total} edges ({unreachable_count} more cannot be reached)")
    missed = [edge for edge in reachable if edge not in covered]
    # A short run misses most, and a list of them would obscure the result.
    if len(missed) <= 20:
        print_lines(*(f"not taken: {edge}" for edge in missed))
