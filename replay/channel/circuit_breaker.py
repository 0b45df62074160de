"""The account's circuit breaker. It stops a channel's calls during an outage, or while its credentials are rejected.

    closed       calls are admitted
    open         a call failed, and the adapter's read-only probe has not succeeded since
    half_open    the probe succeeded, so one real call is admitted as a trial
    auth_failed  the credentials were rejected, and the probe has not succeeded since

One failure does not show whether its chat or the platform is at fault, so the circuit opens without a pause. The
channel is paused only if the probe fails too, or the next result is a failure in another chat.

While the circuit is open or half-open, each earlier call that ends with a response admits one trial in its place. A
busy channel therefore keeps its throughput, and the calls at risk never outnumber the permits at the first failure.
The response to any trial closes the circuit.

This class has no timer and does no I/O. `Prober` runs the probes, and `ChannelRuntime` records each pause as an event.
"""

from collections.abc import Callable
from typing import Literal, get_args

from transitions import Machine

from ...domain.channel import Paused, PausedByOperator, Resumed
from ...domain.failure import Failure

type CircuitState = Literal["closed", "open", "half_open", "auth_failed"]

_TRANSITIONS = [
    ["close", "*", "closed"],
    ["trip", "*", "open"],
    ["reject_credentials", "*", "auth_failed"],
    ["pass_probe", "open", "half_open"],
    ["pass_probe", "auth_failed", "half_open"],
]


class CircuitBreaker:
    state: CircuitState = "closed"
    trigger: Callable[[str], bool]
    """Added by the machine."""

    def __init__(self, get_config_hash: Callable[[], str], on_change: Callable[[], None]) -> None:
        self.pause: Paused | None = None
        self.operator_pause: PausedByOperator | None = None
        """While it is set, no call is admitted in any state."""
        self.last_failure: Failure | None = None
        self.needs_backoff = False
        """The next probe waits for a backoff."""
        self.generation = 0
        """Incremented when the circuit leaves `closed`, so that a trial counts only for the failure that it tests."""
        self._available_trials = 0
        self._last_failed_chat: str | None = None
        """None if a call has had a response since."""
        self._get_config_hash = get_config_hash
        self._on_change = on_change
        self._machine: Machine | None = None
        """Created at the first transition, because that costs more than all the rest of an idle channel."""

    @property
    def is_admitting(self) -> bool:
        return self.operator_pause is None and (self.state == "closed" or self._available_trials > 0)

    @property
    def is_auth_paused(self) -> bool:
        return self.pause is not None and self.pause.reason == "auth"

    @property
    def blocking_failure(self) -> Failure | None:
        """Why no caller should wait for a call: an operator's pause, or the rejection of the credentials.

        A rejection does not count while a trial or the first probe after a start may still succeed.
        """
        if self.operator_pause is not None:
            return self.operator_pause.failure
        return self.pause.failure if self.pause is not None and self.state == "auth_failed" else None

    def accepts(self, is_trial: bool) -> bool:
        """Return whether a permit that was granted earlier may still be used."""
        return self.operator_pause is None and (self.state == "closed" or (is_trial and self.state == "half_open"))

    def set_pause(self, pause: Paused | None, *, needs_backoff: bool = True) -> None:
        self.pause, self.last_failure, self._last_failed_chat = pause, None if pause is None else pause.failure, None
        if pause is None:
            self._transition("close")
        else:
            self._transition("reject_credentials" if self.is_auth_paused and needs_backoff else "trip", needs_backoff)

    def allow_trial(self) -> None:
        if self.state in ("open", "auth_failed"):
            self._transition("pass_probe", available_trials=max(1, self._available_trials))

    def start_trial(self) -> None:
        self._available_trials -= 1

    def abandon_trial(self, generation: int | None) -> None:
        """Make a trial available again, because its permit was released without a result."""
        if self._is_current(generation) and (self.state == "half_open" or self.pause is None):
            self._available_trials += 1

    def replace_call(self) -> None:
        """Make a trial available in place of an earlier call, which has had a response and released its permit."""
        if self.state != "closed" and not self.is_auth_paused:
            self._available_trials += 1

    def keep_auth_pause(self) -> None:
        self._transition("reject_credentials", needs_backoff=True)

    def record_response(self, generation: int | None, at: float) -> Resumed | None:
        """Apply a definite response. `generation` is None unless the call was a trial. Returns the event to record."""
        self._last_failed_chat = None
        if self.state == "auth_failed" or not self._is_current(generation):
            return None
        was_paused = self.pause is not None
        self.set_pause(None)
        return Resumed(at, "a successful call") if was_paused else None

    def record_auth_failure(self, failure: Failure, at: float) -> Paused | None:
        if not self.is_auth_paused:
            self.set_pause(Paused(at, "auth", failure, self._get_config_hash()))
            return self.pause
        if self.state != "auth_failed":
            self.keep_auth_pause()
        return None

    def record_failure(
        self, failure: Failure, chat: str, generation: int | None, at: float, *, is_repeated: bool
    ) -> Paused | None:
        """Apply a failure that suggests an outage. `is_repeated` means that `chat` was already failing."""
        if self.pause is None:
            self.last_failure = failure
            if self._last_failed_chat not in (None, chat):
                self.set_pause(Paused(at, "outage", failure), needs_backoff=not is_repeated)
                return self.pause
            self._last_failed_chat = chat
            if not is_repeated:
                self._transition("trip")
        elif self._is_current(generation) and self.state == "half_open":
            self.last_failure = failure
            if self.is_auth_paused:
                self.keep_auth_pause()
            else:
                self._transition("trip", needs_backoff=not is_repeated)
        return None

    def _is_current(self, generation: int | None) -> bool:
        return generation == self.generation and self.state != "closed"

    def _transition(self, trigger: str, needs_backoff: bool = False, available_trials: int = 0) -> None:
        self.generation += self.state == "closed"
        self.needs_backoff, self._available_trials = needs_backoff, available_trials
        if self._machine is None:
            self._machine = Machine(
                self,
                list(get_args(CircuitState.__value__)),
                initial="closed",
                transitions=_TRANSITIONS,
                auto_transitions=False,
                after_state_change=self._on_change,
            )
        self.trigger(trigger)
