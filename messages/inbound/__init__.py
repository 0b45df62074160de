"""The handler registry, and the objects that handlers receive."""
