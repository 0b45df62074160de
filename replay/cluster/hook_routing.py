"""Routes each message to a worker that has its producer's hooks.

An intent records the names of its producer's hooks, and a worker never processes a message unless it has them all.
That rule alone gives safety. For progress, every worker publishes its hook names, and each computes from the same
rows which workers should hold a channel's leases:

- A worker whose hooks are a proper subset of another's holds none.
- If the remaining workers have different hooks, they hold the leases in rotation, one hook set at a time.
"""

from collections.abc import Iterable, Mapping, Sequence

from ...domain.outbound.state import get_send_queue
from ...projections import job_queue
from ...store.leases import Worker
from ...store.sql import SqlSession

ROTATION_SECONDS = 5.0

type HookSet = frozenset[str]


def drop_dominated_workers(hooks_by_worker: Mapping[str, HookSet]) -> dict[str, HookSet]:
    hook_sets = set(hooks_by_worker.values())
    return {worker: hooks for worker, hooks in hooks_by_worker.items() if not any(hooks < other for other in hook_sets)}


def select_by_rotation(hooks_by_worker: Mapping[str, HookSet], required: Sequence[HookSet], now: float) -> list[str]:
    """Return the workers that satisfy one of the `required` hook sets. `now` selects which one."""
    groups = [[worker for worker, hooks in hooks_by_worker.items() if needed <= hooks] for needed in required]
    groups = [group for group in groups if 0 < len(group) < len(hooks_by_worker)]
    return groups[int(now // ROTATION_SECONDS) % len(groups)] if groups else list(hooks_by_worker)


def list_channel_workers(channel: str, workers: Iterable[Worker]) -> list[Worker]:
    """Return those of `workers` that serve `channel`. They may hold none of its leases while it is idle."""
    return [worker for worker in workers if get_send_queue(channel) in worker.services]


def list_unavailable_hooks(session: SqlSession, channel: str, workers: Iterable[Worker]) -> list[HookSet]:
    """Return the hook sets that ready messages of `channel` need and that none of `workers` has."""
    available = {worker.hooks for worker in list_channel_workers(channel, workers)}
    required = job_queue.list_required_hooks(session, get_send_queue(channel))
    return [needed for needed in required if not any(needed <= hooks for hooks in available)]


def describe_missing_hooks(session: SqlSession, channel: str, workers: Iterable[Worker]) -> str | None:
    """Describe the messages of `channel` that wait for a worker with their producer's hooks, if there are any."""
    queue = get_send_queue(channel)
    descriptions = [
        f"{job_queue.count_jobs_requiring(session, queue, hooks):,} waiting for a worker with the hooks "
        + ", ".join(sorted(hooks))
        for hooks in list_unavailable_hooks(session, channel, workers)
    ]
    return "; ".join(descriptions) or None
