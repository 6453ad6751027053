"""W3C trace context, and an OpenTelemetry span for each transfer that carries one."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from kvd.protocol.errors import ConfigError
from kvd.protocol.inspection import Step

# Version ff and ids of all zeros are invalid. Only versions after 00 may have further fields.
_TRACEPARENT = re.compile(
    r"(?!ff|00.{54})[0-9a-f]{2}-(?!0{32})([0-9a-f]{32})-(?!0{16})([0-9a-f]{16})-[0-9a-f]{2}(?:-.*)?"
)
_EXPORT_SECONDS = 2  # a collector that is down delays a stop by about this much


class Parent(NamedTuple):
    trace_id: str
    parent_span_id: str


def parse_traceparent(header: str) -> Parent | None:
    """None for a malformed header, which the standard says to ignore."""
    match = _TRACEPARENT.fullmatch(header.strip(" \t"))
    return Parent(match[1], match[2]) if match else None


@contextmanager
def span_exporter(endpoint: str) -> Iterator[Callable[[Step, str], None]]:
    """An observer for the journal. A thread sends the spans over OTLP, from a bounded queue."""
    try:
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
        from opentelemetry.sdk.resources import Resource
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor
        from opentelemetry.trace import SpanKind, StatusCode
        from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator
    except ImportError as error:
        raise ConfigError(f"[tracing] needs kvd installed with its `otel` extra: {error}") from None

    provider = TracerProvider(resource=Resource.create({"service.name": "kvd"}), shutdown_on_exit=False)
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(endpoint, timeout=_EXPORT_SECONDS)))
    tracer, propagator = provider.get_tracer("kvd"), TraceContextTextMapPropagator()

    def export(step: Step, traceparent: str) -> None:
        if not step.trace_id:
            return
        began = int(step.began * 1e9)
        span = tracer.start_span(
            f"kvd.{step.operation}",
            propagator.extract({"traceparent": traceparent}),
            SpanKind.SERVER,
            {"kvd.request_id": step.request_id, "kvd.bytes": step.bytes},
            start_time=began,
        )
        if step.error:
            span.set_status(StatusCode.ERROR, step.error)
        span.end(began + int((step.seconds or 0) * 1e9))

    try:
        yield export
    finally:
        provider.shutdown()
