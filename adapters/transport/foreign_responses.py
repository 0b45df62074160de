"""Recognises and classifies foreign responses: those of a proxy, firewall or captive portal instead of the platform."""

import re
from collections.abc import Callable, Mapping
from typing import Literal

import msgspec

from ...domain.failure import Failure

type ErrorFormat = Callable[[bytes], bool]
"""Whether the body of an error response has the platform's own format."""

type BodyFormat = Literal["json", "text", "file"]
"""The body of a successful response. A `file` can have any content and come from any host, so it is never foreign."""

_REJECTED_BEFORE_PROCESSING = frozenset(
    {301, 307, 308, *range(400, 409), *range(410, 418), 421, 425, 426, 428, 431, 451, 511}
)
"""A proxy can send any other status, including 200, 302 and 303, after it has forwarded the request."""

_MAX_TRACKED_CALLS = 1024
_JSON_START = re.compile(rb'\s*(?:[{\["]|(?:null|true|false|-?\d+)?\s*\Z)')
_HTML_START = re.compile(rb"(?:\xef\xbb\xbf)?\s*<(?:!doctype html|!--|html|head|body|meta|script|title|h1)", re.I)


def match_json_fields(**field_types: type) -> ErrorFormat:
    """Return the format of a JSON object that has each of these fields, with the given type."""
    return match_json_type(msgspec.defstruct("Error", list(field_types.items())))


def match_json_type(error_type: type) -> ErrorFormat:
    """Return the format of a JSON body that decodes as `error_type`."""

    def is_match(body: bytes) -> bool:
        try:
            msgspec.json.decode(body, type=error_type)
        except msgspec.DecodeError, UnicodeDecodeError, RecursionError:
            return False
        return True

    return is_match


def match_any(*error_formats: ErrorFormat) -> ErrorFormat:
    """Return the union of `error_formats`. Without arguments, it matches no body."""
    return lambda body: any(is_match(body) for is_match in error_formats)


def is_html(headers: Mapping[str, str], body: bytes) -> bool:
    """Some platforms label JSON or plain text as HTML, so `Content-Type` alone is insufficient."""
    is_labelled = headers.get("Content-Type", "").lower().startswith("text/html")
    return bool(_HTML_START.match(body)) or (is_labelled and body[:256].lstrip().startswith(b"<"))


def is_foreign(
    status: int, headers: Mapping[str, str], body: bytes, body_format: BodyFormat, error_format: ErrorFormat | None
) -> bool:
    """Without an `error_format`, only HTML, redirects and the statuses reserved for proxies are recognised."""
    # A 429 requires the same delay whoever sends it, and several platforms send it without their error format.
    if body_format == "file" or status in (304, 429):
        return False
    if status < 300:
        requires_json = body_format == "json" and error_format is not None
        return not _JSON_START.match(body) if requires_json else is_html(headers, body)
    if status < 400 or status in (407, 511):
        return True
    return is_html(headers, body) if error_format is None else not error_format(body)


class ForeignResponseClassifier:
    """Classifies a foreign response as an outage, unless the evidence shows that it is specific to one request."""

    def __init__(self) -> None:
        self._success_count = 0
        self._success_count_at_rejection: dict[str, int] = {}

    def record_success(self, call_key: str) -> None:
        self._success_count += 1
        self._success_count_at_rejection.pop(call_key, None)

    def classify(
        self, status: int, detail: str, retry_after: float | None, call_key: str | None, is_large: bool
    ) -> Failure:
        """Return the failure for a foreign response. `is_large` is whether the request may exceed a proxy's limit."""
        if status == 413 and is_large:
            return Failure("invalid_payload", f"{detail} (the request exceeds a proxy's size limit)", not_posted=True)
        not_posted = status in _REJECTED_BEFORE_PROCESSING
        outage = not (not_posted and call_key is not None and self._record_rejection(call_key))
        detail = f"{detail} (not a response of the platform: check api_url and any proxy)"
        return Failure("transient", detail, not_posted, retry_after, outage=outage)

    def _record_rejection(self, call_key: str) -> bool:
        """Return whether another call succeeded since this one was last rejected, as under a content filter."""
        counts = self._success_count_at_rejection
        previous_count = counts.pop(call_key, self._success_count)
        counts[call_key] = self._success_count
        if len(counts) > _MAX_TRACKED_CALLS:
            del counts[next(iter(counts))]
        return previous_count < self._success_count
