"""A personal Zalo account, through a Node sidecar around zca-js. Experimental."""

from .adapter import ZaloPersonal

__all__ = ["ZaloPersonal"]
