"""Names a handler's replies, questions and steps, so that a rerun derives the same names.

A rerun skips the body of a completed step. Whatever that body creates is therefore named and numbered within the
step's own scope, and leaves the numbering outside it unchanged.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_current_scope: ContextVar[Scope] = ContextVar("scope")


class Scope:
    def __init__(self, prefix: str = "", *, is_repeatable: bool = True) -> None:
        self.prefix = prefix
        self.is_repeatable = is_repeatable
        """False within a step that is not idempotent."""
        self._counts: dict[tuple[str, str], int] = {}

    def count_occurrence(self, kind: str, name: str = "") -> int:
        """Return how often this scope has now used `name` for a `kind` of thing."""
        count = self._counts[kind, name] = self._counts.get((kind, name), 0) + 1
        return count

    def allocate_name(self, kind: str, name: str) -> str:
        """Return `name` with the scope's prefix, and with `#2`, `#3` and so on if it repeats."""
        occurrence = self.count_occurrence(kind, name)
        return f"{self.prefix}{name}" + ("" if occurrence == 1 else f"#{occurrence}")


def get_scope() -> Scope | None:
    """Return None at the top level of a handler."""
    return _current_scope.get(None)


@contextmanager
def enter_scope(name: str, *, is_repeatable: bool = True) -> Iterator[None]:
    """`name` is the full name of what a rerun may skip."""
    parent = get_scope()
    token = _current_scope.set(
        Scope(f"{name}/", is_repeatable=is_repeatable and (parent is None or parent.is_repeatable))
    )
    try:
        yield
    finally:
        _current_scope.reset(token)
