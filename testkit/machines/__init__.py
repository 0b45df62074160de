"""Hypothesis state machines that drive the deciders. Subclass one to add rules and invariants."""
