"""Values, events, state tables and policies. No I/O, clock or randomness."""
