"""The base class of the adapters that call their platform through one HTTP connection pool."""

from collections.abc import Iterable, Sequence
from typing import Unpack

from ..domain.options import AdapterOptions
from .base import Adapter
from .http import Http
from .transport.foreign_responses import ErrorFormat


class HttpAdapter(Adapter):
    """An `Adapter` that owns an `Http`, and closes it."""

    def __init__(
        self,
        error_format: ErrorFormat | None,
        /,
        *,
        secrets: Iterable[str | None],
        connection: Sequence[object],
        **options: Unpack[AdapterOptions],
    ) -> None:
        """`error_format` recognises the platform's error responses. The rest is passed to `Adapter`."""
        super().__init__(secrets=secrets, connection=connection, **options)
        self._http = Http(self.secrets, timeout=self.options.timeout, error_format=error_format)

    async def close(self) -> None:
        await self._http.close()
