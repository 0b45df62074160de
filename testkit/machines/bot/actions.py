"""The actions of a script. Each performs one `Sandbox` call, and formats that call as a Python statement."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from msgspec.structs import fields

from ....adapters.qa import Update
from ....adapters.qa.platform import Method
from ....domain.failure import Failure
from ...sandbox.sandbox import Sandbox

type Utterance = str | Mapping[str, Any]
"""A text, or the keyword arguments of `Sandbox.say`."""
type Updates = dict[int, Update]
"""The result of each `Say`, by its `number`."""


class InapplicableAction(Exception):
    """The update or the button that an action refers to does not exist, because an earlier action was removed."""


@dataclass(frozen=True)
class Say:
    number: int
    chat: str
    utterance: Utterance

    def perform(self, sandbox: Sandbox, updates: Updates) -> None:
        updates[self.number] = sandbox.platform.say(self.chat, **self._arguments)

    def format(self) -> str:
        keywords = self._arguments
        return _format_call("sandbox.platform.say", self.chat, keywords.pop("text", ""), **keywords)

    @property
    def _arguments(self) -> dict[str, Any]:
        return {"text": self.utterance} if isinstance(self.utterance, str) else dict(self.utterance)


@dataclass(frozen=True)
class Redeliver:
    number: int

    def perform(self, sandbox: Sandbox, updates: Updates) -> None:
        if self.number not in updates:
            raise InapplicableAction
        sandbox.platform.redeliver(updates[self.number])

    def format(self) -> str:
        return f"sandbox.platform.redeliver(update_{self.number})"


@dataclass(frozen=True)
class Press:
    chat: str
    index: int
    """Negative, so that the action still applies when the chat's earlier messages are removed from the script."""
    label: str
    sender: str | None

    def perform(self, sandbox: Sandbox, updates: Updates) -> None:
        try:
            sandbox.platform.press(sandbox.platform.shown(self.chat)[self.index], self.label, sender=self.sender)
        except LookupError:
            raise InapplicableAction from None

    def format(self) -> str:
        sender = "" if self.sender is None else f", sender={self.sender!r}"
        return f"sandbox.platform.press(sandbox.platform.shown({self.chat!r})[{self.index}], {self.label!r}{sender})"


@dataclass(frozen=True)
class Fail:
    failure: Failure
    method: Method

    def perform(self, sandbox: Sandbox, updates: Updates) -> None:
        sandbox.platform.fail(self.failure, method=self.method)

    def format(self) -> str:
        optional = (field for field in fields(self.failure) if not field.required)
        values = {
            field.name: value for field in optional if (value := getattr(self.failure, field.name)) != field.default
        }
        failure = _format_call("Failure", self.failure.kind, self.failure.detail, **values)
        return f"sandbox.platform.fail({failure}, method={self.method!r})"


@dataclass(frozen=True)
class LoseAnswer:
    method: Method

    def perform(self, sandbox: Sandbox, updates: Updates) -> None:
        sandbox.platform.lose_answer(method=self.method)

    def format(self) -> str:
        return _format_call("sandbox.platform.lose_answer", method=self.method)


@dataclass(frozen=True)
class Call:
    """A call of the `Sandbox` method `name`."""

    name: str
    arguments: tuple[float | str, ...] = ()

    def perform(self, sandbox: Sandbox, updates: Updates) -> None:
        getattr(sandbox, self.name)(*self.arguments)

    def format(self) -> str:
        return _format_call(f"sandbox.{self.name}", *self.arguments)


type Action = Say | Redeliver | Press | Fail | LoseAnswer | Call
type Script = tuple[Action, ...]

SETTLE = Call("settle")
CRASH = Call("crash")
RERUN_BOUNDARY = "before inbound.handled"
"""A crash here repeats all of a handler's effects, so it is the most likely to reveal a bug."""


def _format_call(function: str, /, *arguments: object, **keywords: object) -> str:
    formatted = [*map(repr, arguments), *(f"{name}={value!r}" for name, value in keywords.items())]
    return f"{function}({', '.join(formatted)})"
