"""The state machine whose rules generate a script, and perform it as they go."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import NamedTuple

from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule

from ....adapters.qa.platform import Method
from ....domain.failure import Failure
from .actions import CRASH, RERUN_BOUNDARY, Action, Call, Fail, LoseAnswer, Press, Redeliver, Say, Utterance
from .example import FAILURE_TYPES, BotUnderTest, Counterexample, Example

MAX_CRASHES = 3
MAX_FAULTS = 5
"""These limits for one example are below the default `handler_attempts` and `max_attempts`."""

_usually_true = st.sampled_from([True, True, False])
_indexes = st.integers(0, 7)
_boundaries = st.one_of(
    st.just(RERUN_BOUNDARY),
    st.sampled_from(["before inbound.step_completed", "after outbound.intent_recorded", "after send"]),
    st.integers(1, 30),
)
_delays = st.sampled_from([0, 0, 0.02, 0.1, 0.5, 2])
_methods = st.sampled_from(["send", "send", "edit"])


class Workload(NamedTuple):
    says: st.SearchStrategy[Utterance]
    chats: Sequence[str]
    failures: Sequence[Failure]


class CounterexampleFound(BaseException):
    """Not an `Exception`, so that Hypothesis stops at once, and neither replays nor shrinks the example."""

    def __init__(self, counterexample: Counterexample) -> None:
        self.counterexample = counterexample


class BotMachine(RuleBasedStateMachine):
    """No draw depends on the bot's state: a rule that selects a button or an update reduces an index to the range."""

    def __init__(self, subject: BotUnderTest, workload: Workload) -> None:
        super().__init__()
        self._workload = workload
        self._example = Example(subject)
        self._is_running = False
        self._say_count = self._crash_count = self._fault_count = 0

    @initialize(data=st.data(), has_crash=_usually_true, has_fault=st.booleans(), is_concurrent=_usually_true)
    def start(self, data: st.DataObject, has_crash: bool, has_fault: bool, is_concurrent: bool) -> None:
        """Hypothesis disables random rules in each example, so the first step has those that reveal most bugs."""
        self._example.start()
        self._is_running = True
        if has_fault:
            self.inject_fault(data, "send")
        if has_crash:
            self.crash_at(data.draw(_boundaries))
        (self.say_in_every_chat if is_concurrent else self.say)(data, delay=0)
        self.advance(data.draw(_delays))

    def teardown(self) -> None:
        try:
            if self._is_running:
                self.settle()
        finally:
            self._example.close()

    @rule(data=st.data(), delay=_delays)
    def say(self, data: st.DataObject, delay: float) -> None:
        self._say(data.draw(st.sampled_from(self._workload.chats)), data.draw(self._workload.says))
        self.advance(delay)

    @rule(data=st.data(), delay=_delays)
    def say_in_every_chat(self, data: st.DataObject, delay: float) -> None:
        """Equal messages are the most likely to contend for one resource."""
        utterance = data.draw(self._workload.says)
        for chat in self._workload.chats:
            self._say(chat, utterance)
            self.advance(delay)

    @rule(data=st.data(), boundary=_boundaries)
    def crash_during_turn(self, data: st.DataObject, boundary: int | str) -> None:
        self.crash_at(boundary)
        self.say(data, delay=0)
        self.settle()

    @rule(index=_indexes, sender_index=_indexes, click_count=st.integers(1, 2), waits=st.booleans())
    def press(self, index: int, sender_index: int, click_count: int, waits: bool) -> None:
        if waits or not self._list_presses(sender_index):
            self.settle()
        if presses := self._list_presses(sender_index):
            for _ in range(click_count):
                self._perform(presses[index % len(presses)])

    @rule(data=st.data(), index=_indexes, delay=_delays)
    def press_in_every_chat(self, data: st.DataObject, index: int, delay: float) -> None:
        self.say_in_every_chat(data, delay=0)
        self.settle()
        for chat in dict.fromkeys(press.chat for press in self._list_presses(0)):
            if presses := [press for press in self._list_presses(0) if press.chat == chat]:
                self._perform(presses[index % len(presses)])
                self.advance(delay)

    @rule(index=_indexes)
    def redeliver(self, index: int) -> None:
        self._perform(Redeliver(self._say_count - index % self._say_count))

    @rule(data=st.data(), method=_methods)
    def inject_fault(self, data: st.DataObject, method: Method) -> None:
        faults: list[Action] = [LoseAnswer(method), *(Fail(failure, method) for failure in self._workload.failures)]
        fault = data.draw(st.sampled_from(faults))
        if self._fault_count < MAX_FAULTS:
            self._fault_count += 1
            self._perform(fault)

    @rule()
    def crash(self) -> None:
        self._crash(CRASH)

    @rule(boundary=_boundaries)
    def crash_at(self, boundary: int | str) -> None:
        self._crash(Call("crash_at", (boundary,)))

    @rule(seconds=st.sampled_from([0.01, 1, 10, 70, 3700]))
    def advance(self, seconds: float) -> None:
        """By default, a waiting handler is evicted after 60 s, and its question expires after 3,600 s."""
        if seconds:
            self._perform(Call("advance", (seconds,)))

    @rule()
    def settle(self) -> None:
        with self._catch_failure():
            self._example.settle()

    def _say(self, chat: str, utterance: Utterance) -> None:
        if not isinstance(utterance, str | dict):
            raise TypeError(f"says must generate a str or a dict of arguments for say, got {utterance!r}")
        self._say_count += 1
        self._perform(Say(self._say_count, chat, utterance))

    def _crash(self, action: Call) -> None:
        if self._crash_count < MAX_CRASHES:
            self._crash_count += 1
            self._perform(action)

    def _list_presses(self, sender_index: int) -> list[Press]:
        """Return a press of each visible button, newest first. In a group, it is by a person who was asked there."""
        platform, presses = self._example.sandbox.platform, []
        for message in reversed(platform.shown()):
            if buttons := [button for button in chain.from_iterable(message.buttons) if button.url is None]:
                shown, senders = platform.shown(message.chat), self._list_senders(message.chat)
                index, sender = shown.index(message) - len(shown), senders[sender_index % len(senders)]
                presses += [Press(message.chat, index, button.label, sender) for button in buttons]
        return presses

    def _list_senders(self, chat: str) -> list[str | None]:
        """None is the chat's default sender."""
        sandbox = self._example.sandbox
        if sandbox.platform.channels:
            address, is_direct = chat, sandbox.platform.parse_address(chat)[1].kind == "direct"
        else:
            address, is_direct = f"qa:{chat}", not chat.startswith("#")
        questions = (question for state in sandbox.env.log.inbound.values() for question in state.questions)
        asked = {
            id
            for question in questions
            if question.is_open and question.opened.address == address
            for id in question.opened.user_ids
        }
        return [None] if is_direct else [*sorted(asked), None]

    def _perform(self, action: Action) -> None:
        with self._catch_failure():
            self._example.perform(action)

    @contextmanager
    def _catch_failure(self) -> Iterator[None]:
        try:
            yield
        except FAILURE_TYPES as error:
            self._is_running = False
            raise CounterexampleFound(self._example.create_counterexample(error)) from None
