"""The circuits of the chats whose last call got no response, or had its credentials rejected.

A circuit covers the conversation that failed, and the whole chat once a second of its threads has failed. It spaces
those calls by exponential backoff, and a response to one of them closes it. A healthy chat has no state here.
"""

from collections.abc import Callable
from dataclasses import dataclass
from math import inf

from ...domain.failure import Failure
from ...domain.options import ChannelOptions
from ...domain.target import Target
from ..retry import MAX_RETRY_SECONDS

MAX_CIRCUITS = 10_000
"""Beyond this number, the circuit with the oldest failure is discarded."""
IDLE_SECONDS = 60.0
"""A circuit is discarded when its next call is overdue by this time plus `timeout`, unless the channel is paused."""


@dataclass(slots=True)
class ChatCircuit:
    thread: str | None
    retry_at: float
    covers_all_threads: bool = False
    failed_retry_count: int = 0
    auth_failed_at: float = inf
    """When a rejection of the credentials in this chat last counted against the account."""

    def covers(self, target: Target) -> bool:
        return self.covers_all_threads or target.thread == self.thread


class ChatCircuits:
    def __init__(self, options: ChannelOptions, draw_jitter: Callable[[], float]) -> None:
        self.next_trial_at = 0.0
        """While the channel is paused, the failing chats share one backoff, which ends at this time."""
        self._failed_trial_count = 0
        self._resumed_at = self._last_response_at = -inf
        self._is_paused = False
        self._circuits: dict[str, ChatCircuit] = {}
        self._options = options
        self._draw_jitter = draw_jitter

    def get_circuit(self, chat: str, now: float) -> ChatCircuit | None:
        circuit = self._circuits.get(chat)
        if circuit is None or self._is_paused:
            return circuit
        if now > max(circuit.retry_at, self._resumed_at) + self._options.timeout + IDLE_SECONDS:
            del self._circuits[chat]
            return None
        return circuit

    def set_paused(self, is_paused: bool, now: float) -> None:
        self._is_paused, self._resumed_at, self.next_trial_at, self._failed_trial_count = is_paused, now, 0.0, 0

    def record_response(self, target: Target, now: float) -> None:
        if not self._circuits:
            return
        if not self._is_paused:
            self._last_response_at = now
        if (circuit := self._circuits.get(target.id)) is not None and circuit.covers(target):
            del self._circuits[target.id]

    def record_failure(self, target: Target, failure: Failure, now: float, *, is_retry: bool) -> None:
        """`is_retry` means that the call began after the circuit opened. Concurrent calls do not add to the backoff."""
        circuit = self._open_circuit(target, now)
        # Only a call that may leave another unknown outcome needs a long backoff.
        max_seconds = inf if failure.is_ambiguous else MAX_RETRY_SECONDS
        if is_retry and self._is_paused:
            self.next_trial_at = now + min(self._compute_backoff(self._failed_trial_count), max_seconds)
            self._failed_trial_count += 1
        elif is_retry:
            circuit.retry_at = now + min(self._compute_backoff(circuit.failed_retry_count), max_seconds)
            circuit.failed_retry_count += 1

    def record_auth_failure(self, target: Target, now: float, min_retry_seconds: float) -> bool:
        """Return whether the rejection concerns only this chat, because another has accepted the credentials since."""
        circuit = self._open_circuit(target, now)
        if self._is_paused or self._last_response_at <= circuit.auth_failed_at:
            circuit.auth_failed_at = now
            return False
        circuit.retry_at = now + max(self._compute_backoff(circuit.failed_retry_count), min_retry_seconds)
        circuit.failed_retry_count += 1
        return True

    def _open_circuit(self, target: Target, now: float) -> ChatCircuit:
        circuit = self._circuits.pop(target.id, None) or ChatCircuit(target.thread, now)
        self._circuits[target.id] = circuit
        if len(self._circuits) > MAX_CIRCUITS:
            del self._circuits[next(iter(self._circuits))]
        circuit.covers_all_threads |= target.thread != circuit.thread
        circuit.retry_at = max(circuit.retry_at, now)
        return circuit

    def _compute_backoff(self, failure_count: int) -> float:
        return self._options.compute_backoff(failure_count, self._draw_jitter())
