"""The inbound pipeline: receives platform events, records them, and runs their handlers."""
