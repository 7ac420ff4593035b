"""Spans for a request and for each of its calls, named as in OpenTelemetry's GenAI conventions.

They hold names, counts and costs, and no text of a caller or an expert. The current span travels as
its `traceparent`, which is also what a call sends on.
"""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from importlib.metadata import entry_points, version
from typing import TYPE_CHECKING, Any

from opentelemetry.trace import Span, SpanKind, StatusCode, Tracer, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from experts.core.errors import Failure
from experts.core.expert import Outcome
from experts.core.types import TRACE_HEADERS, Output
from experts.specs.base import Spec
from experts.specs.kinds import ChatSpec
from foe_service.core.errors import InputError

if TYPE_CHECKING:
    from opentelemetry.sdk.trace import TracerProvider

SERVICE = "foe-service"
TOKENS = {
    "input_tokens": "gen_ai.usage.input_tokens",
    "output_tokens": "gen_ai.usage.output_tokens",
    "cached_input_tokens": "gen_ai.usage.cache_read.input_tokens",
    "cache_write_tokens": "gen_ai.usage.cache_creation.input_tokens",
}

_PROPAGATOR = TraceContextTextMapPropagator()
_CURRENT: ContextVar[tuple[Tracer, Span] | None] = ContextVar("span", default=None)


def provider_from_environment() -> "TracerProvider | None":
    """Set up the SDK, if its usual variables name an exporter or an endpoint."""
    default = "otlp" if _otlp_setting("ENDPOINT") else "none"
    names = {name.strip() for name in (os.getenv("OTEL_TRACES_EXPORTER") or default).split(",")}
    if names == {"none"}:
        return None
    from opentelemetry.sdk.resources import SERVICE_NAME, OTELResourceDetector, Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    service = OTELResourceDetector().detect().attributes.get(SERVICE_NAME, SERVICE)
    provider = TracerProvider(resource=Resource.create({SERVICE_NAME: service}))
    for name in names - {"none"}:
        provider.add_span_processor(BatchSpanProcessor(_exporter(name)))
    return provider


def _otlp_setting(name: str) -> str | None:
    return os.getenv(f"OTEL_EXPORTER_OTLP_TRACES_{name}") or os.getenv(f"OTEL_EXPORTER_OTLP_{name}")


def _exporter(name: str) -> Any:
    if name == "otlp":
        name = "otlp_proto_grpc" if _otlp_setting("PROTOCOL") == "grpc" else "otlp_proto_http"
    for entry in entry_points(group="opentelemetry_traces_exporter", name=name):
        return entry.load()()
    package = f"opentelemetry-exporter-{name.replace('_', '-')}"
    raise InputError(f"the OTEL_ variables ask for the exporter {name!r}; install {package}")


def tracer_of(provider: "TracerProvider") -> Tracer:
    return provider.get_tracer(SERVICE, version(SERVICE))


def request_span(tracer: Tracer | None, model: str, is_chat: bool) -> AbstractContextManager[None]:
    return _span(tracer, SpanKind.SERVER, is_chat, SERVICE, model) if tracer else nullcontext()


def call_span(name: str, spec: Spec) -> AbstractContextManager[None]:
    """Open a span for one call, if it is part of a request that has one."""
    if not (current := _CURRENT.get()):
        return nullcontext()
    is_chat, model = isinstance(spec, ChatSpec), getattr(spec, "model", name)
    return _span(current[0], SpanKind.CLIENT, is_chat, spec.kind or "", model, {"foe.expert": name})


def is_traced() -> bool:
    return _CURRENT.get() is not None


def note(cost: float, outcomes: Sequence[Outcome], more: Mapping[str, Any] | None = None) -> None:
    """Put a cost and the tokens of these outcomes on the current span. All failing is an error."""
    if not (current := _CURRENT.get()):
        return
    span, outputs = current[1], [each for each in outcomes if isinstance(each, Output)]
    attributes = {"foe.cost": float(cost), **(more or {})}
    for field, name in TOKENS.items():
        counts = [count for output in outputs if (count := getattr(output, field)) is not None]
        attributes[name] = sum(counts) if counts else None
    span.set_attributes({name: value for name, value in attributes.items() if value is not None})
    if not outputs and outcomes and isinstance(failure := outcomes[-1], Failure):
        _fail(span, str(failure.fault))


@contextmanager
def _span(
    tracer: Tracer,
    kind: SpanKind,
    is_chat: bool,
    provider: str,
    model: str,
    more: Mapping[str, str] | None = None,
) -> Iterator[None]:
    operation = "chat" if is_chat else "predict"
    attributes = {
        "gen_ai.operation.name": operation,
        "gen_ai.provider.name": provider,
        "gen_ai.request.model": model,
        **(more or {}),
    }
    parent = _PROPAGATOR.extract(dict(TRACE_HEADERS.get()))
    span, headers = (
        tracer.start_span(f"{operation} {model}", parent, kind, attributes),
        dict[str, str](),
    )
    _PROPAGATOR.inject(headers, set_span_in_context(span))
    current, passed_on = _CURRENT.set((tracer, span)), TRACE_HEADERS.set(tuple(headers.items()))
    try:
        yield
    except BaseException as error:
        _fail(span, type(error).__name__)  # not its words, which may quote an input
        raise
    finally:
        TRACE_HEADERS.reset(passed_on)
        _CURRENT.reset(current)
        span.end()


def _fail(span: Span, cause: str) -> None:
    span.set_attribute("error.type", cause)
    span.set_status(StatusCode.ERROR)
