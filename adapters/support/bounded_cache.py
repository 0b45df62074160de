"""Limits the size of a dictionary that serves as a cache."""

MAX_CACHE_SIZE = 10_000


def put_bounded[K, T](cache: dict[K, T], key: K, value: T) -> None:
    """Set `cache[key]`, and evict the least recently set entry if `cache` exceeds `MAX_CACHE_SIZE`."""
    cache.pop(key, None)
    cache[key] = value
    if len(cache) > MAX_CACHE_SIZE:
        del cache[next(iter(cache))]
