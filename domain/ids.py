"""Message ids: 24 hexadecimal digits."""

from hashlib import blake2b


def derive_id(*scope: str) -> str:
    """Return a deterministic id for `scope`. Stream ids are unique, so the log rejects a duplicate."""
    return blake2b("\0".join(scope).encode(), digest_size=12).hexdigest()


def generate_id(at: float, random_bits: int) -> str:
    """Return a random id with a timestamp prefix, so that new rows are adjacent in the database's indexes."""
    return f"{int(at * 1000) % (1 << 44):011x}{random_bits % (1 << 52):013x}"
