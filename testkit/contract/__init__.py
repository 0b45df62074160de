"""The adapter contract suite. It tests what an adapter declares through the real engine, and inspects the platform."""

from .context import ContractViolation
from .harness import Harness, Seen
from .suite import AdapterContract, proofs_for, prove

__all__ = ["AdapterContract", "ContractViolation", "Harness", "Seen", "proofs_for", "prove"]
