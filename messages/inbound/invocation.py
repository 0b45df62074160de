"""The handler invocation that the current task belongs to, for integrations that are not passed its event."""

from contextvars import ContextVar
from typing import NamedTuple

from .message import InboundMessage
from .scope import Scope


class Invocation(NamedTuple):
    inbound: InboundMessage
    top_scope: Scope
    """Numbers an integration's names outside any step."""


current_invocation: ContextVar[Invocation | None] = ContextVar("current_invocation", default=None)
