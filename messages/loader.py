"""Imports an application's `Messages` object."""

import os
import sys
from importlib import import_module
from pathlib import Path
from traceback import walk_tb

from ..domain.errors import InvalidConfig, InvalidInput
from .client import Messages


def load_application(target: str) -> Messages:
    """Import `MODULE:NAME`. Call it outside an event loop, because the module may run its own on import."""
    module, _, name = target.partition(":")
    if not all(part.isidentifier() for part in (*module.split("."), name)):
        raise InvalidInput(f"{target!r} is not MODULE:NAME, as in bot:messages")
    if sys.path[:1] != [directory := str(Path.cwd())]:
        sys.path.insert(0, directory)
    try:
        imported = import_module(module)
    except ModuleNotFoundError as error:
        if f"{module}.".startswith(f"{error.name}."):
            path = f"{module.replace('.', '/')}.py"
            raise InvalidInput(f"cannot import {module}: there is no {path} in the directory {directory}") from None
        raise InvalidInput(f"cannot import {module}: {error}") from None
    except KeyError as error:
        if (variable := find_unset_variable(error)) is None:
            raise
        raise InvalidConfig(f"cannot import {module}: the environment variable {variable} is not set") from None
    if not isinstance(application := getattr(imported, name, None), Messages):
        targets = [f"{module}:{key}" for key, value in vars(imported).items() if isinstance(value, Messages)]
        suggestion = f": use {' or '.join(targets)}" if targets else ""
        raise InvalidInput(f"{module} has no Messages object named {name!r}{suggestion}")
    return application


def find_unset_variable(error: BaseException | None) -> str | None:
    """Return the name in the failed `os.environ[name]` that is `error`, or that led to it."""
    while error is not None:
        frames = [frame for frame, _ in walk_tb(error.__traceback__)]
        if isinstance(error, KeyError) and frames and frames[-1].f_locals.get("self") is os.environ:
            return str(error.args[0])
        error = error.__context__
    return None
