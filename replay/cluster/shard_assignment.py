"""Maps the shards of a queue that this worker owns to their leases."""

from collections.abc import Collection, Iterable, Sequence

from ...store.changeset import Lease
from ...store.sql import SHARDS


def get_lease_names(queue: str, count: int) -> list[str]:
    return [queue] if count == 1 else [f"{queue}:{index}" for index in range(count)]


class ShardAssignment:
    """If a queue has fewer leases than shards, each lease covers several shards."""

    def __init__(self, queue: str, names: Sequence[str]) -> None:
        self.queue = queue
        self.leases: dict[int, Lease] = {}
        """Keyed by shard index."""
        self._names = names

    @property
    def shard_mask(self) -> int:
        return sum(1 << shard for shard in self.leases)

    def add(self, leases: Iterable[Lease]) -> None:
        for lease in leases:
            self.leases |= dict.fromkeys(range(self._names.index(lease.name), SHARDS, len(self._names)), lease)

    def remove(self, names: Collection[str]) -> None:
        self.leases = {shard: lease for shard, lease in self.leases.items() if lease.name not in names}
