"""The engine's logger, and the functions that redact credentials from error text before it is logged or stored."""

import atexit
import logging
import os
from traceback import format_exception
from weakref import WeakSet

from ..adapters.support.redaction import Secrets, redact_all
from .log_deduplication import DeduplicationFilter

log = logging.getLogger("sendledger")

_DEDUPLICATION_FILTER = DeduplicationFilter(log)
log.addFilter(_DEDUPLICATION_FILTER)
os.register_at_fork(after_in_child=_DEDUPLICATION_FILTER.reset)

_REGISTERED_SECRETS: WeakSet[Secrets] = WeakSet()


@atexit.register
def flush_repeat_counts() -> None:
    """Log how often each suppressed warning or error was repeated."""
    _DEDUPLICATION_FILTER.flush()


def register_secrets(secrets: Secrets) -> None:
    """Redact `secrets` from all error text. A hook's exception can contain any channel's credential."""
    _REGISTERED_SECRETS.add(secrets)


def redact(text: str) -> str:
    # Many channels can share their credentials, and each pass over the text is expensive.
    return redact_all({secrets.values: secrets for secrets in tuple(_REGISTERED_SECRETS)}.values(), text)


def get_message_logger(id: str) -> logging.LoggerAdapter[logging.Logger]:
    """Return a logger whose records have the attribute `message_id`."""
    return logging.LoggerAdapter(log, {"message_id": id})


def format_error(error: BaseException) -> str:
    return sanitize_error_text(f"{type(error).__name__}: {error}".removesuffix(": "))


def sanitize_error_text(reason: object) -> str:
    """Redact and truncate error text from user code or a platform, so that it can be stored."""
    return truncate_for_storage(redact(str(reason)))


def format_redacted_traceback(error: BaseException) -> str:
    """Use this instead of `exc_info`, which would pass the unredacted exception to log handlers."""
    return redact("".join(format_exception(error))).rstrip()


def truncate_for_storage(detail: str) -> str:
    """Truncate `detail`, and remove the NUL characters and lone surrogates that a database or the codec rejects."""
    return detail[:1000].replace("\0", "").encode(errors="replace").decode()
