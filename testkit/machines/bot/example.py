"""Runs one script against the bot in a new sandbox, and formats a script as the test that does the same."""

import asyncio
import traceback
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import pytest

from ....messages import Messages
from ...sandbox.sandbox import Sandbox, Setup
from .actions import SETTLE, Action, Fail, InapplicableAction, Redeliver, Say, Script, Updates

FAILURE_TYPES = (Exception, SystemExit, pytest.fail.Exception)


@dataclass(frozen=True)
class BotUnderTest:
    bot: Messages | Setup
    check: Callable[[Sandbox], object] | None
    reset: Callable[[], object] | None
    start_options: Mapping[str, Any]


class Counterexample(NamedTuple):
    script: Script
    error: BaseException
    boundaries: list[str]
    """The boundaries that were crossed."""
    boundary_counts: list[int]
    """For each action, how many boundaries were crossed before it."""

    @property
    def signature(self) -> object:
        """Equal for failures that have the same type and location, and for `check_invariants` the same category."""
        frame = traceback.extract_tb(self.error.__traceback__)[-1]
        category = str(self.error).partition(":")[0] if frame.name == Sandbox.check_invariants.__name__ else None
        return type(self.error), frame.filename, frame.lineno, category


class Example:
    def __init__(self, subject: BotUnderTest) -> None:
        self.sandbox = Sandbox()
        self.script: Script = ()
        self._subject = subject
        self._updates: Updates = {}
        self._boundary_counts: list[int] = []

    def start(self) -> None:
        subject = self._subject
        if subject.reset is not None:
            _reject_coroutine("reset", subject.reset())
        self.sandbox.start(subject.bot, raise_errors=True, **subject.start_options)

    def perform(self, action: Action) -> None:
        self._record(action, len(self.sandbox.boundaries))
        action.perform(self.sandbox, self._updates)

    def settle(self) -> None:
        """Call `check`. If it passes, the script has a `settle()` there, which advances time equally."""
        boundary_count = len(self.sandbox.boundaries)
        self.check()
        self._record(SETTLE, boundary_count)

    def check(self) -> None:
        self.sandbox.check_invariants()
        if self._subject.check is not None:
            result = self._subject.check(self.sandbox)
            _reject_coroutine("check", result)
            if result is not None:
                raise TypeError(f"check must assert its condition and return None, got {result!r}")

    def create_counterexample(self, error: BaseException) -> Counterexample:
        return Counterexample(self.script, error, self.sandbox.boundaries, self._boundary_counts)

    def close(self) -> None:
        self.sandbox.close()

    def _record(self, action: Action, boundary_count: int) -> None:
        self.script += (action,)
        self._boundary_counts.append(boundary_count)


def _reject_coroutine(parameter: str, result: object) -> None:
    if asyncio.iscoroutine(result):
        result.close()
        raise TypeError(f"{parameter} must be a plain function: the sandbox runs the event loop")


def run_script(subject: BotUnderTest, script: Script) -> Counterexample | None:
    """Return None if `script` passes or has an inapplicable action. A counterexample ends at the failing action."""
    with closing(Example(subject)) as example:
        example.start()
        try:
            for action in script:
                example.perform(action)
            example.check()
        except InapplicableAction:
            return None
        except FAILURE_TYPES as error:
            return example.create_counterexample(error)
        return None


def format_test(subject: BotUnderTest, script: Script, namespace: Mapping[str, object]) -> str:
    """Return the source of a pytest test that runs `script`. It uses the names that objects have in `namespace`."""
    options = {
        name: _find_name(value, namespace) if callable(value) else repr(value)
        for name, value in subject.start_options.items()
    }
    is_application = isinstance(subject.bot, Messages)
    arguments = [_find_name(subject.bot, namespace) or ("messages" if is_application else "setup")]
    arguments += [] if is_application else ["raise_errors=True"]
    arguments += [f"{name}={source or name}" for name, source in options.items()]

    statements = ["sandbox = sendledger_sandbox"]
    if subject.reset is not None:
        statements.append(f"{_find_name(subject.reset, namespace) or 'reset'}()")
    statements.append(f"sandbox.start({', '.join(arguments)})")
    numbers: dict[int, int] = {}
    for action in script:
        if isinstance(action, Say) and Redeliver(action.number) in script:
            numbers[action.number] = len(numbers) + 1
            statements.append(f"update_{len(numbers)} = {action.format()}")
        elif isinstance(action, Redeliver):
            statements.append(Redeliver(numbers[action.number]).format())
        else:
            statements.append(action.format())
    statements.append("sandbox.check_invariants()")
    if subject.check is not None:
        statements.append(f"{_find_name(subject.check, namespace) or 'check'}(sandbox)")

    imports = "from sendledger import Failure\n\n\n" if any(isinstance(action, Fail) for action in script) else ""
    return f"{imports}def test_regression(sendledger_sandbox):\n" + "".join(f"    {line}\n" for line in statements)


def _find_name(value: object, namespace: Mapping[str, object]) -> str | None:
    """Return an expression for `value`: a variable, an attribute of one, or a method of either."""
    variables = dict(namespace)
    for variable_name, variable in namespace.items():
        # This bypasses a proxy's attribute hooks, which may raise.
        with suppress(AttributeError, TypeError):
            attributes = object.__getattribute__(variable, "__dict__")
            variables |= {f"{variable_name}.{name}": attribute for name, attribute in attributes.items()}
    # pytest's assertion rewriting adds variables whose names start with "@".
    names = {id(candidate): name for name, candidate in reversed(variables.items()) if not name.startswith("@")}
    if id(value) not in names and (owner := getattr(value, "__self__", None)) is not None and id(owner) in names:
        return f"{names[id(owner)]}.{getattr(value, '__name__', '')}"
    return names.get(id(value))
