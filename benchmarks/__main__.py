"""Times sendledger beside its peers. Databases go in the temporary directory (TMPDIR)."""

import argparse

from rich.console import Console

from . import report
from .runner import run_scenario
from .scenarios import SCENARIOS


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "scenarios", nargs="*", metavar="SCENARIO", help=f"{', '.join(SCENARIOS)}; by default all but soak"
    )
    parser.add_argument("--quick", action="store_true", help="a tenth of the messages, once: a check, not a result")
    parser.add_argument("--runs", type=int, metavar="N", help="measurements of each implementation (3; the backlog 1)")
    parser.add_argument("--size", type=int, metavar="N", help="messages in each measurement, instead of the scenario's")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.scenarios if name not in SCENARIOS]:
        parser.error(f"unknown scenario {unknown[0]!r}: choose from {', '.join(SCENARIOS)}")
    for name in ("runs", "size"):
        if (value := getattr(arguments, name)) is not None and value < 1:
            parser.error(f"--{name} must be at least 1, got {value}")

    names = arguments.scenarios or [name for name, scenario in SCENARIOS.items() if scenario.is_default]
    chosen = [SCENARIOS[name] for name in names]
    console, target_results = Console(highlight=False, markup=False), []
    console.print(report.describe_environment(chosen))
    for scenario in chosen:
        scenario = scenario.scale_down() if arguments.quick else scenario
        scenario = scenario.resize(arguments.size) if arguments.size else scenario
        with console.status(scenario.name):
            results = run_scenario(scenario, arguments.runs or scenario.runs)
        console.print(report.render_metrics(scenario, results))
        target_results += [(scenario.name, target.evaluate(results)) for target in scenario.targets]
    console.print(report.render_targets(target_results))


if __name__ == "__main__":
    main()
