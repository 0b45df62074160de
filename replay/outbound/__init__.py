"""Consumes a channel's send queue, and renders its messages."""
