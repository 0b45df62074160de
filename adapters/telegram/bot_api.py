"""The Bot API client."""

import json
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import msgspec
from msgspec.structs import replace
from yarl import URL

from ...domain.limits import MIB
from ...domain.target import Target
from ..call import Call, PlatformError
from ..http import Http, Upload, base_url
from .errors import classify, may_follow_post

_MAX_BATCH_BYTES = 128 * MIB
"""Fits 100 updates of the maximum size, because a rejected batch would be redelivered for a day."""


class _Envelope(msgspec.Struct, gc=False):
    ok: bool
    result: msgspec.Raw


class BotApi:
    def __init__(self, http: Http, token: str, api_url: str) -> None:
        self.bot_id = int(token.partition(":")[0])
        self._http = http
        self._method_url = base_url(api_url) / f"bot{token}"
        self._file_url = base_url(api_url) / "file" / f"bot{token}"
        self._urls: dict[str, URL] = {}

    async def invoke[T](
        self,
        method: str,
        fields: Mapping[str, Any],
        into: type[T],
        *,
        call: Call | None = None,
        target: Target | None = None,
        uploads: Mapping[str, Upload] | None = None,
        timeout: float | None = None,
    ) -> T:
        """Call `method` with `fields` and `uploads`, and return its result as `into`. Raise `PlatformError`.

        A request that cannot post has no `call`. Its `target` confines a rate limit to that chat.
        """
        url = self._urls.get(method) or self._urls.setdefault(method, self._method_url / method)
        started_at = time.monotonic()
        if uploads:
            form = {name: _encode_form_value(value) for name, value in fields.items()} | dict(uploads)
            response = await self._http.request("POST", url, call=call, form=form, timeout=timeout)
        else:
            response = await self._http.request("POST", url, call=call, json=fields, timeout=timeout)
        envelope = response.parse(_Envelope) if response.ok else None
        if envelope is not None and envelope.ok:
            with suppress(msgspec.DecodeError):
                return msgspec.json.decode(envelope.result, type=into)
        failure = classify(response, call.target if call else target)
        if method == "sendRichMessage" and failure.http_status == 404:  # A relay may omit the description.
            failure = replace(failure, kind="invalid_payload")
        can_post = call is not None and call.unit.action == "send" and not method.endswith("Draft")
        if can_post and may_follow_post(failure, time.monotonic() - started_at):
            failure = replace(failure, not_posted=False)
        raise PlatformError(failure)

    async def get_updates(self, fields: Mapping[str, Any], timeout: float) -> list[Any]:
        url = self._method_url / "getUpdates"
        response = await self._http.request("POST", url, json=fields, timeout=timeout, limit=_MAX_BATCH_BYTES)
        is_error = not response.ok
        with suppress(ValueError):
            match parse_json(response.body):
                case {"ok": True, "result": list(batch)}:
                    return batch
                case {"ok": False, "error_code": int()}:
                    is_error = True
        # The body of a success is omitted from the failure, because it contains users' messages.
        raise PlatformError(classify(response, None) if is_error else response.failure("malformed getUpdates body"))

    async def download(self, file_path: str) -> bytes:
        return await self._http.download(self._file_url / file_path)


def parse_json(body: bytes) -> Any:
    """Use `json`, because msgspec rejects a whole batch for one lone surrogate in one update."""
    return json.loads(body.decode(errors="surrogateescape"))


def _encode_form_value(value: object) -> str:
    return value if isinstance(value, str) else msgspec.json.encode(value).decode()
