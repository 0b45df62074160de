"""Checks that adapters' constructors share."""

import re
from importlib.util import find_spec

from ...domain.errors import InvalidConfig


def require_extra(extra: str, *modules: str) -> None:
    """Raise `InvalidConfig`, with the command that installs `extra`, unless all `modules` are installed."""
    if not all(map(find_spec, modules)):
        raise InvalidConfig(f'this channel needs an extra: pip install "sendledger[{extra}]"')


def require_token(token: object, name: str, hint: str, pattern: str = r"[!-~]+") -> None:
    """Raise `InvalidConfig` with `name` and `hint` unless `token` matches `pattern`. The error omits the token."""
    if not isinstance(token, str) or not re.fullmatch(pattern, token, re.ASCII):
        raise InvalidConfig(f"{name} is {'malformed' if token else 'empty'}: {hint}")
