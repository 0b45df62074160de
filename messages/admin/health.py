"""Channel health for `sendledger status`, `/health` and the metrics, and the credential check of a channel."""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
from functools import partial
from math import inf
from typing import Literal, NamedTuple

from sqlalchemy import select

from ...adapters import Adapter, PlatformError
from ...domain.channel import CHANNEL_STREAM_PREFIX, ChannelState, Paused, PausedByOperator, get_channel_stream
from ...domain.outbound.state import get_send_queue
from ...domain.receipt import Receipt
from ...projections import job_queue
from ...replay.channel.rate_limiter import get_longest_method_cooldown
from ...replay.cluster.hook_routing import describe_missing_hooks
from ...replay.inbound.listener import ListenerHealth, decode_listener_health, get_listener_lease
from ...replay.redacted_logging import format_error, format_redacted_traceback, log, register_secrets
from ...replay.redacted_logging import redact as redact
from ...store import leases, schema, stream_reader
from ...store.async_event_store import AsyncEventStore
from ...store.maintenance.stream_erasure import list_streams
from ...store.sql import CompiledStatement, SqlSession
from .statistics import read_backlogs

type ChannelProblem = Literal["locked", "paused", "dead_worker", "deaf", "unattended", "needs_hooks", "unavailable"]
"""A reason that a channel needs attention.

- `locked`: a stalled process holds the write lock.
- `paused`: an operator or a failure has paused it.
- `dead_worker`: its worker has crashed or is unresponsive, and no other has the channel.
- `deaf`: its listener fails, or the listener's process has died.
- `unattended`: messages are due, and no worker has the channel.
- `needs_hooks`: its messages require hooks that no worker has.
- `unavailable`: this process could not create its adapter from the configuration file.
"""

MAX_LISTED_CHANNELS = 20

_SERVICES = CompiledStatement(select(schema.workers.c.duties))
"""Of every worker that has not stopped cleanly, whether or not it is alive."""


class ChannelHealth(NamedTuple):
    """The state of one channel, from `State.get_health`."""

    channel: str
    problems: dict[ChannelProblem, str]
    """A description of each problem. Empty if the channel is healthy."""
    has_worker: bool
    """Whether a live worker has the channel."""
    listening: bool
    """Whether a live worker holds the lease of its listener."""
    last_good_poll: float | None
    """The time of the listener's last successful poll, in Unix seconds."""
    poll_problem: str | None
    """The listener's last error."""
    pause: Paused | PausedByOperator | None
    """An operator's pause takes precedence, since it outlasts any other."""
    cooldown_seconds: float
    """The longest remaining delay that the platform has requested, for the channel or for one API method."""
    waiting: int
    """The number of messages that are due and have no outcome, including staged ones."""
    oldest_wait_seconds: float
    """How long the oldest of those has been due."""


class HealthSummary(NamedTuple):
    listed: list[ChannelHealth]
    """The channels with a problem come first, and of those, the ones with the rarest problem."""
    counts: dict[str, int]
    """The number of channels by problem. One without a problem counts as `ready` or `without a worker`."""


def summarize_health(channels: Collection[ChannelHealth]) -> HealthSummary:
    """Select up to `MAX_LISTED_CHANNELS` of `channels` for display, and count all of them."""
    counts: Counter[str] = Counter()
    for health in channels:
        counts.update(health.problems.keys() or {"ready" if health.has_worker else "without a worker"})
    listed = sorted(channels, key=lambda health: min(map(counts.__getitem__, health.problems), default=inf))
    return HealthSummary(listed[:MAX_LISTED_CHANNELS], dict(counts.most_common()))


async def read_health(
    store: AsyncEventStore, channels: Iterable[str], errors: Mapping[str, str]
) -> dict[str, ChannelHealth]:
    """`errors` has the reason for each unavailable channel."""
    backend = store.sync_store.database.backend
    stalled_writer = await store.run_admin_work(backend.describe_stalled_writer, opens_store=False)
    registry = leases.WorkerRegistry("", backend.create_liveness_detector())
    return await store.read(
        partial(_read_health, registry, {*channels, *errors}, errors, stalled_writer, store.runtime.now())
    )


def _read_health(
    registry: leases.WorkerRegistry,
    channels: set[str],
    errors: Mapping[str, str],
    stalled_writer: str | None,
    now: float,
    session: SqlSession,
) -> dict[str, ChannelHealth]:
    # In one snapshot, a worker that starts or stops meanwhile is not reported as dead.
    with session.backend.read_snapshot(session):
        lease_records, workers = leases.read_leases(session), registry.list_live_workers(session, now)
        registered = {name for (names,) in session.run(_SERVICES) for name in _get_channel_names(names.splitlines())}
    served = {name for worker in workers.values() for name in _get_channel_names(worker.services)}
    states = _read_channel_states(session)
    paused = {name for name, state in states.items() if state.operator_pause}
    names = sorted(channels | registered | paused | _get_channel_names(lease_records))
    nonempty_queues = job_queue.read_due_times(session)
    backlogs, cooldowns = read_backlogs(session, names, now), _get_method_cooldowns(lease_records, now)

    def read_channel(name: str) -> ChannelHealth:
        state, backlog = states.get(name) or ChannelState(get_channel_stream(name)), backlogs[name]
        lease = lease_records.get(get_listener_lease(name), leases.UNOWNED)
        listener, is_listening = decode_listener_health(lease.state) or ListenerHealth(), lease.worker in workers
        problems: dict[ChannelProblem, str] = {"locked": stalled_writer} if stalled_writer else {}
        if name in errors:
            problems["unavailable"] = errors[name]
        # A channel is often removed because its token was revoked, and nothing would ever end that pause.
        is_removed = bool(workers) and not (name in channels or name in registered or backlog.size)
        if (pause := state.operator_pause or (None if is_removed else state.pause)) is not None:
            problems["paused"] = f"by {pause.by}" if isinstance(pause, PausedByOperator) else str(pause.failure)
        if name in registered and name not in served:
            problems["dead_worker"] = "its worker has crashed or is unresponsive, and no other has the channel"
        if is_listening and listener.problem:
            problems["deaf"] = listener.problem
        elif lease.worker is not None and not is_listening:
            problems["deaf"] = "the listener's process has exited or is unresponsive"
        if backlog.size and name not in served:
            problems["unattended"] = "messages are waiting, and no worker is running"
        has_jobs = get_send_queue(name) in nonempty_queues
        if has_jobs and (missing_hooks := describe_missing_hooks(session, name, workers.values())):
            problems["needs_hooks"] = missing_hooks
        listener_fields = (is_listening, listener.last_good_at, problems.get("deaf") or listener.problem)
        cooldown = max(state.get_remaining_cooldown(now), cooldowns.get(name, 0.0))
        return ChannelHealth(name, problems, name in served, *listener_fields, pause, cooldown, *backlog)

    return {name: read_channel(name) for name in names}


async def list_paused_channels(store: AsyncEventStore) -> list[str]:
    return sorted(name for name, state in (await store.read(_read_channel_states)).items() if state.is_paused)


def _read_channel_states(session: SqlSession) -> dict[str, ChannelState]:
    """Return the state of each channel that has a readable stream, by name."""
    states = stream_reader.load_states(session, list_streams(session, CHANNEL_STREAM_PREFIX))
    prefix_length = len(CHANNEL_STREAM_PREFIX)
    return {stream[prefix_length:]: state for stream, state in states.items() if isinstance(state, ChannelState)}


def _get_method_cooldowns(lease_records: Mapping[str, leases.LeaseRecord], now: float) -> dict[str, float]:
    """Return the longest remaining cooldown of an API method, by channel."""
    cooldowns: dict[str, float] = defaultdict(float)
    for name, record in lease_records.items():
        if record.state and name.startswith(get_send_queue("")):
            channel = name.split(":")[1]
            cooldowns[channel] = max(cooldowns[channel], get_longest_method_cooldown(record.state, now))
    return cooldowns


def _get_channel_names(names: Iterable[str]) -> set[str]:
    """The name of a service or a lease is `KIND:CHANNEL`, with a third part for a shard."""
    prefixes = (get_send_queue(""), get_listener_lease(""))
    return {name.split(":")[1] for name in names if name.startswith(prefixes)}


async def check_channel(adapter: Adapter, latest: Receipt | None) -> tuple[bool, str]:
    """Run the checks of `adapter` and close it. Return whether they passed, and a detail without secrets.

    `latest` is the receipt of the channel's latest message, if there is one.
    """
    try:
        async with asyncio.timeout(adapter.options.timeout):
            details = [await adapter.check(), await adapter.check_reconciliation(latest)]
            return True, adapter.secrets.redact("; ".join(filter(None, details)))
    except PlatformError as error:
        return False, adapter.secrets.redact(str(error.failure))
    except TimeoutError:
        return False, f"no response in {adapter.options.timeout:g} s"
    except Exception as error:
        register_secrets(adapter.secrets)
        return False, format_error(error)
    finally:
        await adapter.close()


def log_unexpected_error(operation: str, error: Exception) -> None:
    """Log the traceback of `error`, with the secrets of every channel redacted."""
    log.error("%s failed\n%s", operation, format_redacted_traceback(error))
