"""Per-channel admission control, rate limiting and circuit breaking."""
