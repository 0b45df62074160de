"""Tlon, through an Urbit ship's HTTP API."""

from .adapter import Tlon

__all__ = ["Tlon"]
