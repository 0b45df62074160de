"""Writes the log of a long-running command to stderr, as text or as JSON Lines."""

import json
import logging
import re
import sys
from types import TracebackType
from typing import Annotated, Literal

import typer
lazy from opentelemetry import trace

from ...domain.formatting import format_timestamp
from . import output
lazy from ...messages.admin.health import redact

LogFormat = Annotated[Literal["text", "json"], typer.Option(help="The format of the log on stderr.")]

log = logging.getLogger("sendledger")

_EXTRA_FIELDS = ("message_id", "repeat_count")
_TRACEBACK_START = re.compile(r"^( +\+ Exception Group )?Traceback \(most recent call last\):$", re.MULTILINE)


def log_to_stderr(level: int, log_format: LogFormat = "text") -> None:
    """`text` does nothing if the user's module has configured logging. `json` replaces its terminal handlers."""
    if log_format == "json":
        for logger in (logging.root, log):
            for handler in [*filter(_writes_to_terminal, logger.handlers)]:
                logger.removeHandler(handler)
        (logging.root if log.propagate else log).addHandler(_JsonHandler())
        log.setLevel(log.level or level)
        logging.captureWarnings(True)
        sys.excepthook = _log_uncaught_exception
    elif not logging.root.handlers:
        logging.root.addHandler(_TextHandler())
        log.setLevel(level)


def report_fatal_error(error: Exception) -> None:
    if any(isinstance(handler, _JsonHandler) for handler in (*logging.root.handlers, *log.handlers)):
        log.critical("%s", error)
    else:
        output.print_stderr(f"error: {error}")


def _log_uncaught_exception(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
    log.critical("uncaught exception", exc_info=(kind, error, traceback))


def _writes_to_terminal(handler: logging.Handler) -> bool:
    return isinstance(handler, _StderrHandler) or getattr(handler, "stream", None) in (sys.stdout, sys.stderr)


class _StderrHandler(logging.Handler):
    """Redacts every record, because those of the application and of other libraries can contain a credential too."""

    def emit(self, record: logging.LogRecord) -> None:
        try:
            for line in self.format_lines(record, redact(self.format(record))):
                output.print_stderr(line)
        except Exception:
            self.handleError(record)

    def format_lines(self, record: logging.LogRecord, text: str) -> list[str]:
        raise NotImplementedError


class _TextHandler(_StderrHandler):
    def format_lines(self, record: logging.LogRecord, text: str) -> list[str]:
        first, *rest = text.split("\n")
        return [f"{format_timestamp(record.created)} {record.levelname} {first}", *(f"    {line}" for line in rest)]


class _JsonHandler(_StderrHandler):
    def format_lines(self, record: logging.LogRecord, text: str) -> list[str]:
        fields: dict[str, object] = {
            "time": format_timestamp(record.created),
            "level": record.levelname,
            "logger": record.name,
            "message": text,
        }
        # The engine formats its own tracebacks, so they are found in the text and not in `exc_info`.
        if traceback := _TRACEBACK_START.search(text):
            fields |= {"message": text[: traceback.start()].rstrip(), "exception": text[traceback.start() :]}
        fields |= {name: getattr(record, name) for name in _EXTRA_FIELDS if hasattr(record, name)}
        span = trace.get_current_span().get_span_context()
        if span.is_valid and "repeat_count" not in fields:
            fields |= {"trace_id": trace.format_trace_id(span.trace_id), "span_id": trace.format_span_id(span.span_id)}
        return [json.dumps(fields, default=str)]
