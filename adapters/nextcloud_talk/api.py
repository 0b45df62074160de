"""The client of Nextcloud's OCS and WebDAV APIs."""

import re
import time
from base64 import b64encode
from collections.abc import Container
from hashlib import sha256
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace
from yarl import URL

from ...domain.content import Attachment
from ...domain.receipt import ReceiptPart, Verdict
from ..call import Call, PlatformError
from ..http import Http, Response
from ..support.message_metadata import CLOCK_SKEW_SECONDS
from ..support.redaction import Secrets
from ..transport.foreign_responses import match_any, match_json_fields

TALK_PATH = "apps/spreed/api/v1"
UPLOAD_DIRECTORY = "sendledger"
_MAX_HISTORY_PAGES = 50
_ERROR_FORMAT = match_any(match_json_fields(ocs=dict), lambda body: b"http://sabredav.org/ns" in body)
"""Matches the OCS envelope, or the XML of a WebDAV error."""


class ChatMessage(Struct, rename="camel"):
    id: int
    timestamp: int = 0
    actor_type: str = ""
    actor_id: str = ""
    reference_id: str = ""
    system_message: str = ""


class _Room(Struct, rename="camel"):
    actor_id: str
    message_expiration: int = 0


def derive_reference_id(call: Call) -> str:
    return sha256(call.key.encode()).hexdigest()


def parse_ocs_data[T](response: Response, data_type: type[T]) -> T:
    try:
        return msgspec.convert(response.json(dict[str, Any])["ocs"]["data"], data_type)
    except LookupError, TypeError, msgspec.ValidationError:
        raise PlatformError(response.failure("response body is not an OCS envelope of the expected type")) from None


class OcsApi:
    def __init__(self, url: URL, secrets: Secrets, timeout: float, user: str | None, password: str | None) -> None:
        headers = {"OCS-APIRequest": "true", "Accept": "application/json"}
        if user is not None:
            secrets.add(basic := b64encode(f"{user}:{password}".encode()).decode())
            headers["Authorization"] = f"Basic {basic}"
        self._url, self._user = url, user or ""
        self.http = Http(secrets, headers=headers, timeout=timeout, error_format=_ERROR_FORMAT)

    async def request(
        self, method: str, path: str, *, allowed_statuses: Container[int] = (), **options: Any
    ) -> Response:
        """Raise `PlatformError` unless the status is 2xx or in `allowed_statuses`. `options` go to `Http.request`."""
        response = await self.http.request(method, self._url / "ocs/v2.php" / path, **options)
        if response.ok or response.status in allowed_statuses:
            return response
        failure = response.failure()
        if response.status == 412:  # The lobby is enabled.
            failure = replace(failure, kind="permission")
        elif response.status == 422:  # A federated host failed or timed out, possibly after posting.
            failure = replace(failure, kind="transient", not_posted=False)
        raise PlatformError(failure)

    async def upload(self, call: Call, attachment: Attachment) -> str:
        """Upload `attachment` and return its path. Each file has its own directory, so equal names do not collide."""
        name = re.sub(r"[/\\\x00-\x1f]", "_", attachment.name).strip(". ") or "file"
        root, path = self._url / "remote.php/dav/files" / self._user, f"{UPLOAD_DIRECTORY}/{call.key}"
        for directory in UPLOAD_DIRECTORY, path:
            response = await self.http.request("MKCOL", root / directory)
            if response.status != 405:  # 405: the directory exists.
                response.raise_for_status()
        response = await self.http.request("PUT", root / path / name, data=await call.read(attachment))
        response.raise_for_status()
        return f"/{path}/{name}"

    async def find_message(self, call: Call) -> Verdict:
        """Search history for the unit's `referenceId`, from the newest message back to the first attempt."""
        token, since = call.target.id, call.first_attempt_at - CLOCK_SKEW_SECONDS
        room = parse_ocs_data(await self.request("GET", f"apps/spreed/api/v4/room/{token}"), _Room)
        expected, last_message_id = (derive_reference_id(call), "users", room.actor_id), 0
        for _ in range(_MAX_HISTORY_PAGES):
            params = {"lookIntoFuture": 0, "limit": 200, "setReadMarker": 0, "lastKnownMessageId": last_message_id}
            response = await self.request("GET", f"{TALK_PATH}/chat/{token}", params=params, allowed_statuses=[304])
            page = [] if response.status == 304 else parse_ocs_data(response, list[ChatMessage])
            for message in page:
                if (message.reference_id, message.actor_type, message.actor_id) == expected:
                    return Verdict("sent", (ReceiptPart(str(message.id), thread=call.thread),))
                if message.system_message == "history_cleared" and message.timestamp >= since:
                    return Verdict("unresolved", detail="the conversation's history was cleared")
            if response.status == 304 or (page and page[-1].timestamp < since):
                if 0 < room.message_expiration <= time.time() - since:
                    return Verdict("unresolved", detail="the message may have expired from the conversation")
                return Verdict("not_sent")
            # A page can have no visible messages and still be followed by older pages.
            last_message_id = int(response.headers["X-Chat-Last-Given"])
        return Verdict("unresolved", detail=f"not found in the newest {_MAX_HISTORY_PAGES} pages of history")
