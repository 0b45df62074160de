"""Runs the production engine on virtual time, under faults that a seed chooses, and checks its invariants."""

from .run import Outcome, simulate
from .transition_coverage import EDGES, UNREACHABLE, EdgeName

__all__ = ["EDGES", "UNREACHABLE", "EdgeName", "Outcome", "simulate"]
