"""Sets up OpenTelemetry's SDK, if its environment variables name a collector."""

import logging
import os
import threading
from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING

import structlog

from router.process.logs import FLUSH_SECS, flush_at_exit

if TYPE_CHECKING:
    from opentelemetry.trace import Tracer

_EXPORTERS = {
    "http/protobuf": "opentelemetry.exporter.otlp.proto.http.trace_exporter",
    "grpc": "opentelemetry.exporter.otlp.proto.grpc.trace_exporter",
}

# They warn of each malformed trace header, and quote it, so any client could fill the log.
_HEADER_READERS = ("opentelemetry.trace", "opentelemetry.baggage", "opentelemetry.propagators")

_log = structlog.get_logger()


@cache
def tracer() -> "Tracer | None":
    """A platform may set these variables for every program, so a fault only turns tracing off."""
    switched_off = _variable("OTEL_SDK_DISABLED") == "true" or "otlp" not in (
        _variable("OTEL_TRACES_EXPORTER") or "otlp"
    )
    if switched_off or not _exporter_setting("ENDPOINT"):
        return None
    try:
        return _start(_exporter_setting("PROTOCOL") or "http/protobuf")
    except ImportError:
        cause = "OpenTelemetry is not installed: pip install 'warmroute[otel]'"
    except (ValueError, OSError) as error:
        cause = str(error)
    _log.warning("tracing is off", cause=cause)
    return None


def _start(protocol: str) -> "Tracer":
    from opentelemetry.sdk.resources import SERVICE_NAME, OTELResourceDetector, Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    if protocol not in _EXPORTERS:
        raise ValueError(f"OTEL_EXPORTER_OTLP_PROTOCOL must be {' or '.join(_EXPORTERS)}")
    for name in _HEADER_READERS:
        logging.getLogger(name).setLevel(logging.ERROR)
    resource = Resource.create({SERVICE_NAME: "warmroute"}).merge(OTELResourceDetector().detect())
    provider = TracerProvider(resource=resource, shutdown_on_exit=False)
    exporter = import_module(_EXPORTERS[protocol]).OTLPSpanExporter()
    provider.add_span_processor(BatchSpanProcessor(exporter))

    def flush() -> None:
        """The SDK's own would wait for as long as a dead collector is retried."""
        (flushing := threading.Thread(target=provider.force_flush, daemon=True)).start()
        flushing.join(FLUSH_SECS)

    flush_at_exit(flush)
    return provider.get_tracer("warmroute")


def _exporter_setting(name: str) -> str:
    return _variable(f"OTEL_EXPORTER_OTLP_TRACES_{name}") or _variable(f"OTEL_EXPORTER_OTLP_{name}")


def _variable(name: str) -> str:
    return os.environ.get(name, "").strip().lower()
