"""Answers a slash command or a click through its `response_url`, which works without membership of the chat.

Slack accepts five uses of a URL within 30 minutes, and then responds with `used_url` or `expired_url`.
"""

import re

from yarl import URL

from ...domain.receipt import ReceiptPart
from ...domain.value import Json
from ..call import Call, PlatformError
from ..support.credentials import CredentialCipher, redact_failure
from . import requests
from .api import WebApi
from .errors import classify_error

_CONTEXT_KEY = "encrypted_response_url"
_ERROR_CODE = re.compile(rb"[a-z]{2,20}(?:_[a-z]{2,20}){1,6}")


def is_error_code(body: bytes) -> bool:
    """Return whether `body` is an error code as plain text, which a response URL can return in place of JSON."""
    return _ERROR_CODE.fullmatch(body) is not None


class ResponseUrls:
    def __init__(self, api: WebApi, bot_token: str) -> None:
        self._api, self._cipher = api, CredentialCipher(bot_token)

    def build_context(self, raw: Json) -> Json:
        """Return the fields of `Incoming.context` that store the response URL of `raw`, if it has one."""
        match raw:
            case {"response_url": str(url)} | {"response_urls": [{"response_url": str(url)}, *_]}:
                if self._api.is_slack_url(URL(url)):
                    return {_CONTEXT_KEY: self._cipher.encrypt(url)}
        return {}

    def find_url(self, call: Call) -> URL | None:
        """A preview needs an id for its edits. An ephemeral response is shown only to the user who interacted."""
        context = call.reply_context
        if call.is_preview or call.intent.body.visible_to not in (None, context.get("user")):
            return None
        url = self._cipher.decrypt(context.get(_CONTEXT_KEY, ""))
        return URL(url) if url else None

    async def post_message(self, call: Call, url: URL) -> ReceiptPart:
        """Post `call.unit` to a result of `find_url`. Slack returns no id for it."""
        is_public = call.intent.body.visible_to is None
        request: Json = requests.build_content(call.unit) | {"replace_original": False}
        if is_public:
            request |= requests.build_metadata(call) | requests.build_thread_fields(call)
        request["response_type"] = "in_channel" if is_public else "ephemeral"
        await redact_failure(url.raw_path_qs, self._post_request(call, url, request))
        return ReceiptPart(thread=request.get("thread_ts"))

    async def _post_request(self, call: Call, url: URL, request: Json) -> None:
        response = await self._api.http.request("POST", url, call=call, json=request, body_format="text")
        match response.parse(object):
            case {"ok": False, "error": str(code)}:
                raise PlatformError(classify_error(code, None, response.retry_after))
        if not response.ok and is_error_code(response.body):
            raise PlatformError(classify_error(response.body.decode(), None, response.retry_after))
        response.raise_for_status()
