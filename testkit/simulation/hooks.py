"""The workers' hooks, and the checks that no message bypasses the hooks of its producer."""

import asyncio
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Literal, NamedTuple

from ...adapters import Call
from ...domain.message import Message
from ...domain.outbound.result import SendResult
from ...messages import Messages
from .environment import SimulationEnvironment
from .loop import Process
from .outbound_workload import InjectedError

VETOED_TEXT = re.compile(r"\bm[49]p\d")
"""Matches the text of two of the senders."""


class HookSet(NamedTuple):
    """One application's hooks. Each has the four after-hooks."""

    name: str
    pattern: re.Pattern[str] | None = None
    """What its `before_send` converts to upper case. That hook also vetoes `VETOED_TEXT`. None if it has none."""


AUDIT = HookSet("audit")
FIRST = HookSet("first", re.compile("filling|_word"))
SECOND = HookSet("second", re.compile("some"))

type Configuration = tuple[HookSet, ...]

MIXED_CONFIGURATIONS: Sequence[Sequence[Configuration]] = (
    ((FIRST,), ()),
    ((FIRST,), (SECOND,)),
    ((FIRST,), (SECOND,), ()),
    ((FIRST,), (FIRST, SECOND), ()),
)


class Deployment:
    """Gives each worker one of `configurations`. A producer is identified by its commit, not by the intent's fields."""

    def __init__(self, env: SimulationEnvironment, configurations: Sequence[Configuration]) -> None:
        self.requires_every_configuration = False
        self._env = env
        self._configurations = configurations
        self._by_process: dict[str, Configuration] = {}
        self._completed: set[tuple[str, str, str]] = set()
        """The hook set's name, the message id and the status, for each after-hook call."""
        self._rng = env.create_rng("hooks")

    def list_missing_configurations(self, processes: Collection[Process]) -> list[Configuration]:
        running = {self._by_process[process.name] for process in processes}
        return [hooks for hooks in self._configurations if self.requires_every_configuration and hooks not in running]

    def register_hooks(self, process: Process, messages: Messages, configuration: Configuration | None) -> None:
        if configuration is None:
            configuration = self._rng.choice(self._configurations)
        self._by_process[process.name] = configuration
        self._env.add_trace(process.name, f"starts with the hooks {[hook_set.name for hook_set in configuration]}")
        for hook_set in configuration:
            if hook_set.pattern is not None:
                messages.before_send(_bind_hook(hook_set, _filter_text, hook_set.pattern))
            for register, status in (
                (messages.after_send_success, "committing"),
                (messages.after_commit, "sent"),
                (messages.on_failed, "failed"),
                (messages.on_unknown, "unknown_after_send"),
            ):
                register(_bind_hook(hook_set, self._record_outcome, hook_set.name, status))

    def check_request(self, call: Call) -> Iterator[str]:
        """Describe each `before_send` hook whose effect is missing from the text that the platform receives."""
        producers = self._list_producers(call.message_id)
        # A preview may keep text from before a takeover. The final is the last producer's alone.
        authors = producers if call.is_preview else producers[-1:]
        for hook_set in authors[-1] if authors else ():
            if hook_set.pattern is None or not all(hook_set in author for author in authors):
                continue
            if match := hook_set.pattern.search(call.unit.text) or VETOED_TEXT.search(call.unit.text):
                yield f"{call.message_id} is sent with {match[0]!r}, without the before_send of {hook_set.name}"

    def check_after_hooks(self) -> Iterator[tuple[str, str]]:
        invariant = "P10" if len(self._configurations) > 1 else "P2"
        for id, state in self._env.log.outbound.items():
            for hook_set in self._list_producers(id)[-1] if state.intent.reaction is None else ():
                if state.status != "cancelled" and (hook_set.name, id, state.status) not in self._completed:
                    yield invariant, f"{id} is {state.status}, and the after-hook of {hook_set.name} never ran"

    def _list_producers(self, id: str) -> list[Configuration]:
        events = self._env.log.list_events(id, "intent_recorded", "live_taken_over")
        return [self._by_process[event.process] for event in events]

    async def _record_outcome(self, name: str, status: str, message: Message, result: SendResult) -> None:
        await asyncio.sleep(self._rng.choice((0, 0.05)))
        self._completed.add((name, result.id, status))
        if self._rng.random() < 0.03:
            raise InjectedError


def _filter_text(pattern: re.Pattern[str], message: Message) -> str | Literal[False]:
    text = message.body.text
    return False if VETOED_TEXT.search(text) else pattern.sub(lambda match: match[0].upper(), text)


def _bind_hook[T](hook_set: HookSet, function: Callable[..., T], *arguments: object) -> Callable[..., T]:
    """Return a function that is named after `hook_set`, because the engine identifies a hook by its name."""

    def call_hook(*hook_arguments: object) -> T:
        return function(*arguments, *hook_arguments)

    call_hook.__name__ = hook_set.name
    return call_hook
