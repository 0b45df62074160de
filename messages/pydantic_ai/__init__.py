"""Makes each model call and tool call of a pydantic-ai agent a step of its handler. Needs the extra `pydantic-ai`."""

from .capability import SendledgerDurability

__all__ = ["SendledgerDurability"]
