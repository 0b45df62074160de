"""Feishu, and its international edition Lark."""

from .adapter import Feishu

__all__ = ["Feishu"]
