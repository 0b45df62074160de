"""Classifies Discord's error responses."""

from msgspec import Struct, field
from msgspec.structs import replace

from ...domain.failure import FailureKind
from ..call import PlatformError
from ..http import Response

# These JSON error codes override the HTTP status.
_CODES_BY_KIND: dict[FailureKind, tuple[int, ...]] = {
    "rate_limit": (20016, 20022, 20028, 20029, 30034, 30046, 40003, 40062),
    "auth": (40001, 50014),
    # 200000 and 240000 are moderation filters, which would also block a fallback.
    "permission": (
        *(20001, 20012, 20024, 30010, 40002, 40007, 50001, 50005, 50007, 50009, 50013, 50021, 50083, 50278),
        *(90001, 160002, 160005, 160009, 200000, 240000),
    ),
    # 50027, an expired interaction token, has status 401 and must not pause the channel.
    "not_found": (40058, 50008, 50024, 50027, 50033),
    "invalid_payload": (10014, 20009, 40005, 50045, 400001),
    "transient": (40004, 40006, 40333, 110000, 110001),
}
_KIND_BY_CODE = {code: kind for kind, codes in _CODES_BY_KIND.items() for code in codes}
_ACCOUNT_WIDE, _OVERLOADED = 40003, 130000


class UnknownMessage(PlatformError):
    """The message has been deleted."""


class MissingPermissions(PlatformError):
    """The bot can view the channel, and lacks another permission."""


class InteractionUnavailable(PlatformError):
    """The interaction's token has expired, was never activated by a response, or has no follow-ups left."""


_ERROR_CLASS_BY_CODE: dict[int, type[PlatformError]] = {
    10008: UnknownMessage,
    50013: MissingPermissions,
    **dict.fromkeys((10015, 10062, 40094, 50027), InteractionUnavailable),
}


class _ErrorResponse(Struct):
    message: str
    code: int = 0
    errors: object = None
    retry_after: float | None = None
    is_global: bool = field(default=False, name="global")


def create_error(response: Response) -> PlatformError:
    if (error := response.parse(_ErrorResponse)) is None:
        return PlatformError(response.failure())
    failure = response.failure(f"{error.message} ({error.code}) {error.errors or ''}")
    if error.code == _OVERLOADED:
        return PlatformError(replace(failure, kind="transient", not_posted=False, outage=True))
    if failure.not_posted:
        failure = replace(failure, kind=_KIND_BY_CODE.get(error.code, failure.kind))
    if failure.kind == "rate_limit":
        is_chat_scoped = not error.is_global and error.code != _ACCOUNT_WIDE
        failure = replace(failure, retry_after=error.retry_after or failure.retry_after, is_chat_scoped=is_chat_scoped)
    return (
        _ERROR_CLASS_BY_CODE.get(error.code, PlatformError)(failure) if failure.not_posted else PlatformError(failure)
    )
