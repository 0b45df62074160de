"""Hides platform requests from OpenTelemetry's HTTP client instrumentation, because a URL can contain a credential."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def suppress_http_instrumentation() -> Iterator[None]:
    """Give a request that starts in the block no span and no propagation headers. Never imports OpenTelemetry."""
    context_api = sys.modules.get("opentelemetry.context")
    # OpenTelemetry's instrumentation packages read this key, although the API package has no public name for it.
    key = getattr(context_api, "_SUPPRESS_HTTP_INSTRUMENTATION_KEY", None)
    if context_api is None or key is None:
        yield
        return
    token = context_api.attach(context_api.set_value(key, True))
    try:
        yield
    finally:
        context_api.detach(token)
