"""Reads received files. A self-hosted Bot API server has no download route, and keeps them in a directory."""

import asyncio
from pathlib import Path, PurePosixPath

from msgspec import Struct
from msgspec.structs import replace

from ...domain.errors import InvalidConfig
from ...domain.limits import MAX_ATTACHMENT_BYTES
from ...domain.value import Json
from ..call import PlatformError, refused
from .bot_api import BotApi

_HINT = "for a self-hosted Bot API server, set files_directory to its directory on this machine"


class _File(Struct):
    file_path: str


class FileReader:
    """The server's response selects the path, so a local file is read only inside the directory named by the token."""

    def __init__(self, api: BotApi, token: str, files_directory: str | None) -> None:
        if files_directory is not None and not (isinstance(files_directory, str) and files_directory):
            raise InvalidConfig(f"files_directory must be a directory's path, got {files_directory!r}")
        self._api, self._files_directory = api, files_directory
        # The server replaces the colon on a file system that does not allow one.
        self._bot_directory_names = (token, token.replace(":", "~"))

    async def read(self, reference: Json) -> bytes:
        """Return the file that `reference` identifies, or raise `PlatformError`."""
        path = PurePosixPath((await self._api.invoke("getFile", reference, _File)).file_path)
        if path.is_absolute() or self._files_directory is not None:
            return await asyncio.to_thread(self._read_local_file, path)
        try:
            return await self._api.download(str(path))
        except PlatformError as error:
            if error.failure.http_status != 404:
                raise
            raise PlatformError(replace(error.failure, detail=f"{error.failure.detail}: {_HINT}")) from None

    def _read_local_file(self, path: PurePosixPath) -> bytes:
        """No error contains the path, because the path contains the token."""
        try:
            with self._resolve_path(path).open("rb") as file:
                content = file.read(MAX_ATTACHMENT_BYTES + 1)
        except OSError as error:
            raise refused("permission", f"cannot read the file that getFile reported: {error.strerror}") from None
        if len(content) > MAX_ATTACHMENT_BYTES:
            raise refused("invalid_payload", f"the file exceeds the limit of {MAX_ATTACHMENT_BYTES} bytes")
        return content

    def _resolve_path(self, path: PurePosixPath) -> Path:
        parent, parts = self._files_directory, path.parts
        if path.is_absolute():
            index = next((index for index, part in enumerate(parts) if part in self._bot_directory_names), None)
            if index is None:
                raise refused("permission", "getFile reported a path outside the bot's directory")
            parent, parts = parent or str(Path(*parts[:index])), parts[index + 1 :]
        for directory in (Path(parent or "", name) for name in self._bot_directory_names):
            # `is_file` is false for a device, a pipe and a path with a null character.
            if (file := directory.joinpath(*parts)).is_file():
                if not (file := file.resolve()).is_relative_to(directory.resolve()):
                    raise refused("permission", "getFile reported a path outside the bot's directory")
                return file
        raise refused("not_found", f"the file that getFile reported is missing or unreadable: {_HINT}")
