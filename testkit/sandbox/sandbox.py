"""Runs an application's handlers on simulated channels and virtual time, in a process that a test can crash."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from functools import partial
from inspect import iscoroutinefunction
from math import inf
from typing import Any

from ...adapters.qa import QA, Update
from ...adapters.qa.platform import Method
from ...domain.errors import NotRunning
from ...domain.inbound.incoming import Incoming
from ...domain.inbound.state import Inbound
from ...domain.receipt import REACTION_ACTIONS
from ...messages import Messages
from ...messages.inbound.handlers import UserHandler
from ...messages.inbound.message import InboundMessage
from ...messages.injection import MessagesWithRuntime
from ..simulation.environment import DATABASE_URL, SimulatedRuntime, SimulationEnvironment
from ..simulation.loop import Process
from .binding import Binding
from .boundaries import BoundaryCrashes
from .invariants import BotInvariants
from .platform import SimulatedPlatform

type Setup = Callable[[Messages], object]

TIMEOUT_SECONDS = 3600.0
MAX_TIME_SKIP_SECONDS = 60.0
"""An idle process is frozen for up to this long at a time, so that simulating a day is fast."""
_STEP_SECONDS = 0.25


class _Platform(SimulatedPlatform):
    def __init__(self, env: SimulationEnvironment) -> None:
        super().__init__(now=env.read_wall_clock)
        self._env = env

    @property
    def has_unrecorded_update(self) -> bool:
        if self.channels:
            return super().has_unrecorded_update
        log = self._env.log
        recorded_ids = {state.envelope.incoming.event_id for state in log.inbound.values()} | log.erased_event_ids
        return any(isinstance(entry, Update) and entry.id not in recorded_ids for entry in self._feed)

    async def serve[T](self, method: Method, chat: str, effect: Callable[[], T]) -> T:
        await self._cross_boundary("before", method, chat)
        result = await super().serve(method, chat, effect)
        await self._cross_boundary("after", method, chat)
        return result

    async def _cross_boundary(self, side: str, method: Method, chat: str) -> None:
        process = self._env.current_process
        if method in ("send", "edit", "delete", *REACTION_ACTIONS) and not process.is_dead:
            self._env.faults.on_boundary(process, f"{side} the platform's {method} in {chat!r}", "")
        if process.is_dead:
            await process.create_future()


class Sandbox:
    """A bot on a simulated platform. Virtual time advances only during the calls of its methods.

    Its attribute `platform` reads the chats, clicks buttons and injects faults.
    """

    def __init__(self) -> None:
        self.env = SimulationEnvironment(0, min_timer_delay=0.0)
        self.platform = _Platform(self.env)
        self.crashes = self.env.faults = BoundaryCrashes(self.env)
        self._invariants = BotInvariants(self.env.log, self.platform)
        self._on_start: Callable[[], object] | None = None
        self._create_messages: Callable[[SimulatedRuntime], Messages]
        self._handler_errors: list[BaseException] = []
        self._cleanup = ExitStack()
        self._engine: tuple[Process, Messages] | None = None
        self._is_closed = False

    @property
    def now(self) -> float:
        """The virtual time, in Unix seconds."""
        return self.env.read_wall_clock()

    @property
    def messages(self) -> Messages:
        """The `Messages` object of the running process. Await its methods only in `run` or in a handler."""
        return self._running_engine[1]

    @property
    def boundaries(self) -> list[str]:
        """The name of each boundary that the bot has crossed, in order."""
        return [*self.crashes.names]

    def start(
        self,
        setup: Messages | Setup | None = None,
        *,
        raise_errors: bool | None = None,
        on_start: Callable[[], object] | None = None,
        **settings: Any,
    ) -> None:
        """Start the bot. `setup` is the application's `Messages` object, each of whose channels is then simulated.

        Otherwise `setup(messages)` registers handlers and hooks, and is called again after each crash. That bot has one
        channel, `qa`, with `settings`. With `raise_errors`, the default for a `Messages` object, a handler's exception
        is raised by the method that is advancing time. `on_start()` is called before each process starts, to recreate
        what a real crash would discard, such as a module's lock. Raises `TypeError` for an invalid `setup` or unused
        `settings`, and `NotRunning` if the sandbox or the `Messages` object is running.
        """
        self._require_open()
        if self._engine is not None:
            raise NotRunning("the sandbox is running already")
        if iscoroutinefunction(on_start) or not (on_start is None or callable(on_start)):
            raise TypeError(f"on_start must be a plain function, got {on_start!r}")
        self._on_start = on_start
        if isinstance(setup, Messages):
            if settings:
                raise TypeError(f"a Messages object has its own channel settings, got {', '.join(settings)}")
            binding = self._cleanup.enter_context(Binding(setup, self.platform))
            middleware = [] if raise_errors is False else [self._record_error]
            self._create_messages = lambda runtime: binding.bind(DATABASE_URL, runtime, middleware)
        elif iscoroutinefunction(setup):
            raise TypeError("setup must be a plain function: it only registers handlers and hooks")
        elif setup is None or callable(setup):
            self._create_messages = partial(self._create_qa_messages, setup, bool(raise_errors), settings)
        else:
            raise TypeError(f"setup must be a Messages object or a function, got {setup!r}")
        self._start_process()

    def say(self, chat: str, text: str = "", **fields: Any) -> Update:
        """Deliver a user's `text` in `chat`, then `settle()`. Returns the `Update`, with any other `fields` set."""
        update = self.platform.say(chat, text, **fields)
        self.settle()
        return update

    def deliver(self, channel: str, incoming: Incoming) -> Update:
        """Deliver `incoming`, such as a recorded `envelope.incoming`, unchanged on `channel`, then `settle()`."""
        update = self.platform.deliver(channel, incoming)
        self.settle()
        return update

    def run[T](self, work: Callable[[Messages], Awaitable[T]]) -> T:
        """Return the result of `work(messages)` in the bot's process. After a crash it is called again."""

        async def call(messages: Messages) -> T:
            return await work(messages)

        while True:
            process, messages = self._running_engine
            if self._run_until_done(process, task := process.create_task(call(messages))):
                return task.result()
            self._start_process()

    def settle(self) -> None:
        """Advance time until only scheduled messages and unanswered questions remain.

        Raises `AssertionError` if that takes more than an hour of virtual time.
        """
        deadline = self.env.now + TIMEOUT_SECONDS
        self._run_for(_STEP_SECONDS)
        while self._is_busy():
            assert self.env.now < deadline, f"the bot is still busy after {TIMEOUT_SECONDS:g} s, or has no handler"
            self._run_for(_STEP_SECONDS)

    def advance(self, seconds: float) -> None:
        """Advance virtual time by `seconds`. While the bot is idle, a timer can fire up to a minute late."""
        if not isinstance(seconds, int | float) or not 0 <= seconds < inf:
            raise ValueError(f"seconds must be a finite number of at least 0, got {seconds!r}")
        end = self.env.now + seconds
        while (remaining := end - self.env.now) > 0:
            self._run_for(min(remaining, _STEP_SECONDS))
            if remaining > 2 and not self._is_busy():
                process = self._running_engine[0]
                process.is_frozen = True
                self.env.scheduler.run(min(remaining - 2, MAX_TIME_SKIP_SECONDS))
                process.resume()

    def crash(self) -> None:
        """Kill the bot's process without running its `finally` blocks, and start another on the same database."""
        self.env.kill(self._running_engine[0], "on request")
        self._start_process()

    def crash_at(self, boundary: int | str) -> None:
        """Crash at a later boundary: the point before or after a commit or a platform call. Does not advance time.

        `1` is the next boundary. A string selects the next one whose name has all of its words, as in
        `"after outbound.intent_recorded"`. Raises `ValueError` unless it starts with `before` or `after`.
        """
        self.crashes.add(boundary)

    def check_invariants(self) -> None:
        """Call `settle()`, then raise `AssertionError` if a message or an event is lost, duplicated or out of order."""
        self.settle()
        if violation := next(self._invariants.iter_violations(), None):
            raise AssertionError(violation)

    def close(self) -> None:
        """Cancel every task and delete the database. The application's `Messages` object is then as it was."""
        self._is_closed = True
        with self._cleanup:
            self.env.close()

    def _require_open(self) -> None:
        if self._is_closed:
            raise NotRunning("the sandbox is closed: create a new one")

    @property
    def _running_engine(self) -> tuple[Process, Messages]:
        self._require_open()
        if self._engine is None:
            raise NotRunning("the sandbox is not running: call start() first")
        return self._engine

    def _create_qa_messages(
        self, setup: Setup | None, raise_errors: bool, settings: dict[str, Any], runtime: SimulatedRuntime
    ) -> Messages:
        channels = {"qa": QA(platform=self.platform, **settings)}
        messages = MessagesWithRuntime(DATABASE_URL, channels, webhooks=None, runtime=runtime)
        if raise_errors:
            messages.middleware(self._record_error)
        if setup is not None:
            setup(messages)
        return messages

    async def _record_error(self, inbound: InboundMessage, call_next: UserHandler) -> object:
        try:
            return await call_next(inbound)
        except asyncio.CancelledError, GeneratorExit:
            raise
        except BaseException as error:  # Includes the exception of `pytest.fail`.
            if not self.env.current_process.is_dead:
                error.add_note(f"raised by the handler of {inbound.address}, on attempt {inbound.attempt}")
                self._handler_errors.append(error)
            raise

    def _run_scheduler(self, seconds: float, until: Callable[[], bool]) -> None:
        self.env.scheduler.run(seconds, lambda: until() or bool(self._handler_errors))
        if self._handler_errors:
            raise self._handler_errors.pop()

    def _start_process(self) -> None:
        if self._on_start is not None:
            self._on_start()
        process = self.env.spawn("bot")
        messages = self._create_messages(SimulatedRuntime(self.env, process))
        self._invariants.trace_sends(messages)
        self._engine = process, messages
        if self._run_until_done(process, start_task := process.create_task(messages.__aenter__())):
            start_task.result()
        else:
            self._start_process()

    def _run_until_done(self, process: Process, task: asyncio.Task[Any]) -> bool:
        self._run_scheduler(TIMEOUT_SECONDS, lambda: task.done() or process.is_dead)
        assert task.done() or process.is_dead, f"the call has not returned after {TIMEOUT_SECONDS:g} s"
        return task.done()

    def _run_for(self, seconds: float) -> None:
        process, end = self._running_engine[0], self.env.now + seconds
        self._run_scheduler(seconds, lambda: process.is_dead)
        if process.is_dead:
            self._start_process()
            self._run_for(max(_STEP_SECONDS, end - self.env.now))

    def _is_busy(self) -> bool:
        inbound = self.env.log.inbound.values()
        due = [state for state in self.env.log.outbound.values() if (state.intent.send_at or 0) <= self.now]
        return (
            self.platform.has_unrecorded_update
            or any(state.job.state != "done" and not self._awaits_answer(state) for state in inbound)
            or any(state.job.state not in ("done", "reserved") for state in due)
        )

    def _awaits_answer(self, state: Inbound) -> bool:
        return state.wait_deadline is not None and state.wait_deadline > self.now
