"""A global tracer provider that lasts for one test."""

from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.util._once import Once


def reset_tracer_provider(monkeypatch):
    """Let this test set the global provider, which OpenTelemetry allows once per process."""
    monkeypatch.delenv("OTEL_SDK_DISABLED", raising=False)
    monkeypatch.setattr(trace, "_TRACER_PROVIDER", None)
    monkeypatch.setattr(trace, "_TRACER_PROVIDER_SET_ONCE", Once())


def set_tracer_provider(exporter, **options):
    provider = TracerProvider(shutdown_on_exit=False, **options)
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    trace.set_tracer_provider(provider)
    return exporter


def start_span(name="request"):
    """Return a context manager with a current span of the application's."""
    return trace.get_tracer("application").start_as_current_span(name)


class SpanStore(InMemorySpanExporter):
    def list_spans(self, name=None):
        """Return the engine's finished spans, in the order of their start."""
        spans = [span for span in self.get_finished_spans() if span.instrumentation_scope.name == "sendledger"]
        return sorted((span for span in spans if name in (None, span.name)), key=lambda span: span.start_time)

    def list_names(self):
        return [span.name for span in self.list_spans()]

    def get_span(self, name):
        [span] = self.list_spans(name)
        return span

    def get_trace_ids(self):
        return {span.context.trace_id for span in self.list_spans()}
