"""The producer's side of a live message."""
