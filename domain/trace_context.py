"""The trace context that is stored with a message. No decider reads it."""

from .value import Value


class TraceContext(Value, frozen=True):
    """The two headers of W3C Trace Context. They are parsed, and ignored if malformed, when a span is started."""

    traceparent: str
    tracestate: str = ""
