"""Tracing for the servers in `ops`, which do not import `replay`."""

from ..replay.tracing import get_tracer

__all__ = ["get_tracer"]
