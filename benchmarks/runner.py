"""Takes each measurement in a fresh process that can reach only this machine."""

import logging
import os
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from .scenario import Metrics, Results, Scenario

LOOPBACK = ("127.0.0.1", "::1", "localhost")


def run_scenario(scenario: Scenario, runs: int) -> Results:
    """Interleave the implementations, so that a slow period of the machine affects all of them."""
    results: dict[str, list[Metrics]] = {implementation.name: [] for implementation in scenario.implementations}
    for _ in range(runs):
        for implementation in scenario.implementations:
            with TemporaryDirectory(prefix="sendledger-bench-") as directory:
                metrics = run_in_new_process(implementation.measure, implementation.size, Path(directory))
                results[implementation.name].append(metrics)
    return results


def run_in_new_process[T](function: Callable[..., T], *arguments: object) -> T:
    with ProcessPoolExecutor(1, get_context("spawn"), initializer=_initialize_process) as pool:
        return pool.submit(function, *arguments).result()


def _initialize_process() -> None:
    # The fault scenarios cause a warning for each fault.
    logging.getLogger("sendledger").setLevel(logging.ERROR)
    _restrict_to_loopback()


def _restrict_to_loopback() -> None:
    # DBOS's variables can connect it to its cloud, and httpx would send even loopback requests to a proxy.
    for name in list(os.environ):
        if name.startswith("DBOS") or name.lower().endswith("_proxy"):
            del os.environ[name]
    sys.addaudithook(_reject_other_hosts)


def _reject_other_hosts(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "socket.getaddrinfo":
        host = arguments[0]
    elif event == "socket.connect" and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    else:
        return
    if host is not None and os.fsdecode(host) not in LOOPBACK:
        raise PermissionError(f"a benchmark may not contact {host!r}")
