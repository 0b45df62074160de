"""A rate limiter for an account and each of its chats, by the generic cell rate algorithm (GCRA).

Each rate of each key has one number, its theoretical arrival time. A call is allowed once that time is no more than
the rate's burst ahead, and moves it on by one interval. A cooldown that the platform asks for delays a key, or an
adapter method, outright.

The state is exported with the channel's lease, so that the next owner keeps to the same limits. Chats are tracked by
keyed digest, so the export holds no chat id.
"""

from collections.abc import Callable, Sequence
from hashlib import blake2b
from itertools import zip_longest
from math import inf

import msgspec

from ...domain.capabilities import Rate
from ...domain.receipt import REACTION_ACTIONS

ACCOUNT = ""
"""The key of the account's own limits. Any other key is a chat id, or starts with `METHOD_KEY_PREFIX`."""
METHOD_KEY_PREFIX = "\x1f"
"""Precedes the name of an adapter method in the key of its rates."""
SELF_PACED_METHOD = "probe_ids"
"""Posts nothing and paces each of its requests, so its permit takes no token from the account's rates."""

_MIN_PRUNE_THRESHOLD = 1000


class _ExportedState(msgspec.Struct):
    """Times are in seconds after the wall time `at`."""

    at: float
    arrival_times: dict[str, list[float]] = msgspec.field(name="booked")
    cooldowns: dict[str, float] = msgspec.field(default_factory=dict)
    has_digests: bool = False
    """False in format 1, whose keys are chat ids."""
    method_cooldowns: dict[str, float] = msgspec.field(default_factory=dict)


def get_cooldown_key(chat: str, method: str | None) -> str:
    """Return the key of a cooldown that `method` causes in `chat`. A reaction's cooldown delays no message."""
    return f"{chat}{METHOD_KEY_PREFIX}reactions" if method in REACTION_ACTIONS else chat


def remove_chat_state(exported_state: str) -> str:
    """Return `exported_state` with only the account's own limits."""
    state = msgspec.json.decode(exported_state, type=_ExportedState)
    state.arrival_times = {key: times for key, times in state.arrival_times.items() if key == ACCOUNT}
    state.cooldowns = {key: seconds for key, seconds in state.cooldowns.items() if key == ACCOUNT}
    return msgspec.json.encode(state).decode()


def get_longest_method_cooldown(exported_state: str, wall_time: float) -> float:
    """Return the remaining seconds of the longest method cooldown in `exported_state`. Zero or less means none."""
    state = msgspec.json.decode(exported_state, type=_ExportedState)
    return max(state.method_cooldowns.values(), default=0.0) - max(0.0, wall_time - state.at)


class RateLimiter:
    def __init__(self, get_digest_key: Callable[[], str] = str) -> None:
        """Every worker of a channel must have the same digest key."""
        self._get_digest_key = get_digest_key
        self._arrival_times: dict[str, list[float]] = {}
        self._cooldowns: dict[str, float] = {}
        self._method_cooldowns: dict[str, float] = {}
        self._prune_threshold = _MIN_PRUNE_THRESHOLD

    def get_delay(self, key: str, rates: Sequence[Rate], now: float) -> float:
        """Return the seconds until `key` may make a call. Zero or less means now."""
        if not (rates or self._cooldowns):
            return 0.0
        key = self._digest_chat(key)
        allowed_at = self._cooldowns.get(key, now)
        for rate, arrival_time in zip(rates, self._arrival_times.get(key, ()), strict=False):
            allowed_at = max(allowed_at, arrival_time - (rate.burst - 1) * rate.seconds / rate.count)
        return allowed_at - now

    def get_method_delay(self, method: str | None, now: float) -> float:
        """Return the rest of the cooldown of `method`, or of the longest one if it is None. Zero or less means none."""
        if not (end_times := self._method_cooldowns):
            return 0.0
        return (max(end_times.values()) if method is None else end_times.get(method, now)) - now

    def consume(self, key: str, rates: Sequence[Rate], now: float) -> None:
        key = self._digest_chat(key)
        times = self._arrival_times.get(key, [])
        times += [now] * (len(rates) - len(times))
        self._arrival_times[key] = [
            max(time, now) + rate.seconds / rate.count for rate, time in zip(rates, times, strict=False)
        ]
        self._prune(now)

    def start_cooldown(self, key: str, seconds: float, now: float) -> None:
        self._extend_cooldown(self._digest_chat(key), now + seconds)
        self._prune(now)

    def start_method_cooldown(self, method: str, seconds: float, now: float) -> None:
        self._method_cooldowns[method] = max(now + seconds, self._method_cooldowns.get(method, -inf))

    def export_state(self, now: float, wall_time: float) -> str:
        arrival_times = {
            key: [time - now for time in times] for key, times in self._arrival_times.items() if max(times) > now
        }
        cooldowns = {key: end - now for key, end in self._cooldowns.items() if end > now}
        methods = {method: end - now for method, end in self._method_cooldowns.items() if end > now}
        state = _ExportedState(wall_time, arrival_times, cooldowns, has_digests=True, method_cooldowns=methods)
        return msgspec.json.encode(state).decode()

    def import_state(self, exported_state: str, now: float, wall_time: float) -> None:
        """Merge another worker's state into this one. For each rate, the later arrival time is kept."""
        state = msgspec.json.decode(exported_state, type=_ExportedState)
        exported_at = now - max(0.0, wall_time - state.at)
        get_digest = str if state.has_digests else self._digest_chat
        for key, offsets in state.arrival_times.items():
            times = [exported_at + offset for offset in offsets]
            pairs = zip_longest(times, self._arrival_times.get(get_digest(key), ()), fillvalue=-inf)
            self._arrival_times[get_digest(key)] = [max(pair) for pair in pairs]
        for key, seconds in state.cooldowns.items():
            self._extend_cooldown(get_digest(key), exported_at + seconds)
        for method, seconds in state.method_cooldowns.items():
            self.start_method_cooldown(method, seconds, exported_at)

    def _extend_cooldown(self, digest: str, end: float) -> None:
        self._cooldowns[digest] = max(end, self._cooldowns.get(digest, end))

    def _digest_chat(self, key: str) -> str:
        if key == ACCOUNT or key[0] == METHOD_KEY_PREFIX:
            return key
        return blake2b(f"{self._get_digest_key()}\0{key}".encode(errors="replace"), digest_size=6).hexdigest()

    def _prune(self, now: float) -> None:
        if len(self._arrival_times) + len(self._cooldowns) > self._prune_threshold:
            self._arrival_times = {key: times for key, times in self._arrival_times.items() if max(times) > now}
            self._cooldowns = {key: end for key, end in self._cooldowns.items() if end > now}
            self._prune_threshold = _MIN_PRUNE_THRESHOLD + 2 * (len(self._arrival_times) + len(self._cooldowns))
