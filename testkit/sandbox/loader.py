"""Imports an application whose credentials are not in the environment."""

import os
from collections.abc import Callable

from ...domain.errors import InvalidConfig
from ...messages import Messages
from ...messages.config_reloader import requires_every_channel
from ...messages.loader import find_unset_variable, load_application

PLACEHOLDERS = (
    "123456:placeholder",
    "xoxb-placeholder.placeholder.placeholder",
    "xapp-placeholder",
    "1" * 64,
    "https://placeholder.invalid/?method=chatbot&token=placeholder",
    "sqlite:///placeholder.db",
)
"""Values in the formats that the adapters require. None is a valid credential."""


def load_bot(target: str) -> Messages:
    """Import the `Messages` object `MODULE:NAME`, with a placeholder for each unset variable that stops the import.

    Raises `InvalidInput` if there is no such object, and `InvalidConfig` if no placeholder is valid.
    """
    return load_with_placeholders(lambda: load_application(target))[0]


def load_with_placeholders[T](load: Callable[[], T]) -> tuple[T, list[str]]:
    """Return the result of `load`, and the environment variables that were set during it. `load` may be repeated."""
    candidates: list[dict[str, str]] = [{}]
    rejections: list[str] = []
    while candidates:
        variables = candidates.pop(0)
        try:
            return _load_with_variables(load, variables), list(variables)
        except Exception as error:
            if (name := find_unset_variable(error)) is not None and name not in variables:
                candidates = [variables | {name: PLACEHOLDERS[0]}]
            elif not variables:
                raise
            elif not isinstance(error, InvalidConfig):
                error.add_note(f"these environment variables are not set, and had placeholders: {', '.join(variables)}")
                raise
            elif str(error) not in rejections:
                # A new error means that the previous one is fixed, so the search continues from these values.
                rejections.append(str(error))
                changes = [variables | {name: value} for name in reversed(variables) for value in PLACEHOLDERS]
                candidates = [change for change in changes if change != variables] + candidates
    reasons = "; ".join(rejections)
    raise InvalidConfig(f"set {', '.join(variables)} to a well-formed test value. With placeholders: {reasons}")


def _load_with_variables[T](load: Callable[[], T], variables: dict[str, str]) -> T:
    os.environ.update(variables)
    try:
        with requires_every_channel.set(True):
            return load()
    finally:
        for name in variables:
            os.environ.pop(name, None)
