"""Tracks which rooms are encrypted, so that no plaintext is sent to them."""

from pathlib import Path

from ...domain.value import Json
from ..call import PlatformError, refused
from ..support.settings import require_extra
from .api import Homeserver
lazy from .device import Device

NOT_CONFIGURED = 'the room is encrypted: install "sendledger[matrix]" and set encryption_store'


class Encryption:
    def __init__(self, server: Homeserver, store: str | None) -> None:
        self._server = server
        self._rooms: dict[str, Json] = {}
        self.device: Device | None = None
        if store is not None:
            require_extra("matrix", "nio", "vodozemac")
            self.device = Device(server, Path(store).expanduser())

    def require_device(self) -> Device:
        if self.device is None:
            raise refused("permission", NOT_CONFIGURED)
        return self.device

    async def get_settings(self, room: str) -> Json | None:
        """Return `m.room.encryption`, or None. None is not cached, because encryption can be enabled at any time."""
        if room not in self._rooms:
            try:
                path = "rooms", room, "state", "m.room.encryption", ""
                self._rooms[room] = await self._server.request("GET", *path)
            except PlatformError as error:
                # A 404 with another errcode means that the endpoint is unsupported.
                if error.failure.detail.startswith("HTTP 404 M_NOT_FOUND"):
                    return None
                raise
        return self._rooms[room]
