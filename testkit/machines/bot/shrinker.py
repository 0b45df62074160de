"""Shrinks a failing script by editing its actions, which takes far fewer runs than shrinking its random choices."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import combinations
from random import Random

from hypothesis import HealthCheck, Verbosity, find, settings
from hypothesis.errors import Flaky, NoSuchExample
from hypothesis.strategies import SearchStrategy

from .actions import RERUN_BOUNDARY, SETTLE, Action, Call, Press, Say, Script, Utterance
from .example import BotUnderTest, Counterexample, run_script

MAX_RUNS = 400
_MAX_PAIRWISE_LENGTH = 10
"""The number of pairs grows quadratically, so only a script of at most this length has pairs of actions deleted."""
_SIMPLER_CALLS = {"advance": SETTLE} | dict.fromkeys(("crash", "crash_at"), Call("crash_at", (RERUN_BOUNDARY,)))
"""By the name of a call, a replacement that depends less on timing, and so on the other actions."""
_FIND_SETTINGS = settings(
    max_examples=30,
    database=None,
    derandomize=False,
    suppress_health_check=list(HealthCheck),
    verbosity=Verbosity.quiet,
)


class Shrinker:
    def __init__(self, subject: BotUnderTest, counterexample: Counterexample) -> None:
        self._subject, self._best = subject, counterexample
        self._results: dict[str, Counterexample | None] = {}

    def shrink(self, says: SearchStrategy[Utterance]) -> Counterexample:
        self._name_boundaries()
        self._delete_actions()
        self._shrink_utterances(says)
        for index, action in enumerate(self._best.script):
            if isinstance(action, Call) and action.name in _SIMPLER_CALLS:
                self._try_script(_replace_action(self._best.script, index, _SIMPLER_CALLS[action.name]))
            elif isinstance(action, Press):
                # A press of an older message is inapplicable once the later messages are deleted.
                self._try_script(_replace_action(self._best.script, index, replace(action, index=-1)))
        self._delete_actions()
        return self._best

    def _reproduce(self, script: Script) -> Counterexample | None:
        """Return the counterexample of `script`, if it has the original failure."""
        if (key := repr(script)) not in self._results and len(self._results) < MAX_RUNS:
            result = run_script(self._subject, script)
            self._results[key] = result if result and result.signature == self._best.signature else None
        return self._results.get(key)

    def _try_script(self, script: Script) -> bool:
        if (result := self._reproduce(script)) is not None:
            self._best = result
        return result is not None

    def _name_boundaries(self) -> None:
        """Replace the number of a boundary with its name, which does not depend on the other actions."""
        for index in reversed(range(len(self._best.script))):
            script, _, boundaries, boundary_counts = self._best
            match script[index : index + 1]:
                case [Call("crash_at", [int(number)])] if boundary_counts[index] + number <= len(boundaries):
                    name = boundaries[boundary_counts[index] + number - 1]
                    self._try_script(_replace_action(script, index, Call("crash_at", (name,))))

    def _delete_actions(self) -> None:
        while any(map(self._try_script, _iter_shorter_scripts(self._best.script))):
            self._name_boundaries()

    def _shrink_utterances(self, says: SearchStrategy[Utterance]) -> None:
        """Equal utterances are replaced together, because the failure may depend on their equality."""
        utterances = {
            repr(action.utterance): action.utterance for action in self._best.script if isinstance(action, Say)
        }
        for original in utterances.values():
            substitute = partial(_replace_utterance, self._best.script, original)

            def is_failing(utterance: Utterance, substitute: partial[Script] = substitute) -> bool:
                return self._reproduce(substitute(utterance)) is not None

            with suppress(NoSuchExample, Flaky):
                simplest = find(says, is_failing, settings=_FIND_SETTINGS, random=Random(0))
                if len(repr(simplest)) <= len(repr(original)):
                    self._try_script(substitute(simplest))


def _iter_shorter_scripts(script: Script) -> Iterator[Script]:
    """Yield `script` without each of its halves, quarters and so on, and then without each pair of actions."""
    size = len(script)
    while size:
        yield from (script[:start] + script[start + size :] for start in range(0, len(script), size))
        size //= 2
    if len(script) <= _MAX_PAIRWISE_LENGTH:
        for first, second in combinations(range(len(script)), 2):
            yield script[:first] + script[first + 1 : second] + script[second + 1 :]


def _replace_action(script: Script, index: int, action: Action) -> Script:
    return (*script[:index], action, *script[index + 1 :])


def _replace_utterance(script: Script, original: Utterance, utterance: Utterance) -> Script:
    return tuple(
        replace(action, utterance=utterance) if isinstance(action, Say) and action.utterance == original else action
        for action in script
    )
