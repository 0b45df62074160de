"""`crash_test`: reruns a scenario with a crash at each boundary."""

import asyncio
from collections.abc import Callable
from contextlib import closing
from functools import partial
from typing import Any

from ...messages import Messages
from .crash_descriptions import describe_boundary, list_source_locations
from .sandbox import Sandbox, Setup


def crash_test(setup: Messages | Setup, scenario: Callable[[Sandbox], object], **settings: Any) -> list[str]:
    """Run `scenario` once without a crash, then once with a crash at each boundary. Returns the boundaries.

    A boundary is the point before or after a commit or a platform call. `setup` and `settings` are passed to
    `Sandbox.start`. Raises `AssertionError` for the first boundary at which `scenario` fails, with the line that the
    bot had reached.
    """
    run_scenario = partial(_run_scenario, setup, scenario, settings)
    boundaries = run_scenario(0)
    for crash_number in range(1, len(boundaries) + 1):
        run_scenario(crash_number)
    return boundaries


def _run_scenario(
    setup: Messages | Setup, scenario: Callable[[Sandbox], object], settings: dict[str, Any], crash_number: int
) -> list[str]:
    with closing(Sandbox()) as sandbox:
        if crash_number:
            sandbox.crash_at(crash_number)
        sandbox.start(setup, **settings)
        try:
            if asyncio.iscoroutine(coroutine := scenario(sandbox)):
                coroutine.close()
                raise TypeError("scenario must be a plain function: the sandbox runs the event loop")
        except KeyboardInterrupt:
            raise
        except BaseException as error:  # Includes the exceptions of `pytest.fail` and `pytest.raises`.
            if not 0 < crash_number <= len(sandbox.boundaries):
                raise
            raise AssertionError(_format_failure(sandbox, crash_number)) from error
        return sandbox.boundaries


def _format_failure(sandbox: Sandbox, crash_number: int) -> str:
    boundary, process = sandbox.boundaries[crash_number - 1], sandbox.crashes.killed_processes[crash_number]
    locations = [f"The bot was at {location}" for location in list_source_locations(process)]
    return "\n".join(
        [
            f"a crash {boundary} fails the scenario: the chats show {sandbox.platform.texts()}",
            *(locations or ["No handler was running."]),
            f"It was killed just {describe_boundary(boundary)}.",
            f"To repeat only this crash, call sandbox.crash_at({crash_number}) before sandbox.start.",
        ]
    )
