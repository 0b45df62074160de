"""Reads a file of messages, and validates all of it before any row is recorded."""
