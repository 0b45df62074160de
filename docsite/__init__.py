"""Builds the manual in docs/ into a site that works offline."""
