"""Rendering, redaction and inbound helpers that several adapters share."""
