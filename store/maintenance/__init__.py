"""Rebuilding, verifying, erasing and copying a ledger."""
