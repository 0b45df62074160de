"""`property_test`: validates its arguments, runs the machine, and reports a counterexample as a test."""

import logging
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from typing import Any

import hypothesis
from hypothesis import strategies as st
from hypothesis.stateful import run_state_machine_as_test

from ....adapters import Adapter
from ....domain.errors import InvalidMessage
from ....domain.failure import Failure
from ....messages import Messages
from ...sandbox.binding import list_listening_channels
from ...sandbox.sample_chats import find_sample_address
from ...sandbox.sandbox import Sandbox, Setup
from .actions import Utterance
from .example import BotUnderTest, Counterexample, Example, format_test, run_script
from .machine import BotMachine, CounterexampleFound, Workload
from .shrinker import Shrinker

TEMPORARY_FAILURES = (
    Failure("transient", "busy", not_posted=True),
    Failure("transient", "no response"),
    Failure("rate_limit", "slow down", not_posted=True, retry_after=3),
)
_QA_CHATS = ("ada", "bob", "eve")
_ON_START_ADVICE = "A module's lock or queue outlasts a simulated crash. If the bot has one, recreate it in on_start."
_STATE_ADVICE = "pass a reset function that restores all of the bot's state, and seed its randomness"


def property_test(
    bot: Messages | Setup,
    says: st.SearchStrategy[Utterance] | Sequence[Utterance] | None = None,
    *,
    check: Callable[[Sandbox], object] | None = None,
    reset: Callable[[], object] | None = None,
    chats: Sequence[str] | None = None,
    failures: Sequence[Failure] = TEMPORARY_FAILURES,
    seed: int = 0,
    max_examples: int = 30,
    max_steps: int = 10,
    **settings: Any,
) -> None:
    """Run `bot` through random interleavings of messages, clicks, redeliveries, faults, crashes and time.

    `says` is a strategy or a list of texts, or of dicts of arguments for `Sandbox.say`. `reset()` runs before each
    example. Each time that an example settles, `Sandbox.check_invariants` and `check(sandbox)` run. `settings` are
    passed to `Sandbox.start`. Raises `AssertionError` with the source of a short test that has the same failure, and
    `TypeError` or `ValueError` for an invalid argument.
    """
    __tracebackhide__ = True
    _validate_arguments(check, reset, failures, seed=seed, max_examples=max_examples, max_steps=max_steps)
    subject, strategy = BotUnderTest(bot, check, reset, settings), _create_strategy(says)
    with closing(Example(subject)) as example:
        example.start()
        workload = Workload(strategy, _select_chats(example.sandbox, chats), failures)
        example.check()
    with _disable_logging():
        found = _find_counterexample(subject, workload, seed, max_examples, max_steps)
        if found is None:
            return
        if (reproduced := run_script(subject, found.script)) is None:
            problem, shrunk = f"The failure did not recur when this test was repeated: {_STATE_ADVICE}.", found
        elif (shrunk := Shrinker(subject, reproduced).shrink(strategy)).script:
            problem = f"This test reproduces the failure (seed={seed}):"
        else:
            raise AssertionError(f"an example fails because of an earlier one: {_STATE_ADVICE}") from shrunk.error
    caller = sys._getframe(1)
    test = format_test(subject, shrunk.script, caller.f_globals | dict(caller.f_locals))
    summary = f"{type(shrunk.error).__name__}: {shrunk.error}".removeprefix("AssertionError: ").partition("\n")[0]
    if "bound to a different event loop" in summary or "still busy" in summary:
        summary += f"\n{_ON_START_ADVICE}"
    raise AssertionError(f"{summary or 'check failed'}\n\n{problem}\n\n{test}") from shrunk.error


def _find_counterexample(
    subject: BotUnderTest, workload: Workload, seed: int, max_examples: int, max_steps: int
) -> Counterexample | None:
    settings = hypothesis.settings(
        max_examples=max_examples,
        stateful_step_count=max_steps,
        phases=[hypothesis.Phase.generate],
        database=None,
        deadline=None,
        derandomize=False,
        suppress_health_check=list(hypothesis.HealthCheck),
        verbosity=hypothesis.Verbosity.quiet,
    )

    @hypothesis.seed(seed)
    class ConfiguredMachine(BotMachine):
        def __init__(self) -> None:
            super().__init__(subject, workload)

    try:
        run_state_machine_as_test(ConfiguredMachine, settings=settings)
    except CounterexampleFound as found:
        return found.counterexample
    return None


@contextmanager
def _disable_logging() -> Iterator[None]:
    """The engine logs each injected fault of each example, which would hide the report."""
    logger = logging.getLogger("sendledger")
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        yield
    finally:
        logger.setLevel(level)


def _validate_arguments(check: object, reset: object, failures: object, seed: object, **counts: object) -> None:
    for name, function in (("check", check), ("reset", reset)):
        if not (function is None or callable(function)):
            raise TypeError(f"{name} must be a function, got {function!r}")
    if not isinstance(failures, Sequence) or not all(isinstance(failure, Failure) for failure in failures):
        raise TypeError(f"failures must be a list of Failure objects, got {failures!r}")
    if not isinstance(seed, int):
        raise TypeError(f"seed must be an integer, got {seed!r}")
    for name, count in counts.items():
        if not isinstance(count, int) or count < 1:
            raise ValueError(f"{name} must be an integer of at least 1, got {count!r}")


def _create_strategy(says: object) -> st.SearchStrategy[Utterance]:
    if says is None:
        return st.text(min_size=1)
    if isinstance(says, st.SearchStrategy):
        return says
    if isinstance(says, str | Mapping) or not isinstance(says, Sequence) or not says:
        raise TypeError(f"says must be a Hypothesis strategy or a list that is not empty, got {says!r}")
    return st.sampled_from(says)


def _select_chats(sandbox: Sandbox, chats: Sequence[str] | None) -> Sequence[str]:
    """Return `chats`, by default three for each channel that the bot's handlers receive from."""
    platform, channels = sandbox.platform, list_listening_channels(sandbox.messages)
    if not channels:
        raise ValueError("bot must have a handler and a channel that receives")
    if chats is None:
        if not platform.channels:
            return _QA_CHATS
        return [address for name in channels for address in _list_sample_addresses(name, platform.channels[name])]
    if isinstance(chats, str) or not chats or not all(isinstance(chat, str) for chat in chats):
        raise TypeError(f"chats must be a list of addresses that is not empty, got {chats!r}")
    for chat in chats if platform.channels else ():
        if platform.parse_address(chat)[0] not in channels:
            raise ValueError(f"chats must be on the channels that the bot receives from, {channels}, got {chat!r}")
    return list(chats)


def _list_sample_addresses(channel: str, adapter: Adapter) -> list[str]:
    """Return the channel's sample address, and up to two that differ from it in one character."""
    addresses = [find_sample_address(channel, adapter)]
    target = addresses[0].removeprefix(f"{channel}:")
    for index in reversed(range(len(target))):
        for offset in (1, 2):
            variant = target[:index] + chr(ord(target[index]) + offset) + target[index + 1 :]
            with suppress(InvalidMessage):
                if variant[index].isalnum() and adapter.format_target(adapter.parse_target(variant)) == variant:
                    addresses.append(f"{channel}:{variant}")
    return addresses[:3]
