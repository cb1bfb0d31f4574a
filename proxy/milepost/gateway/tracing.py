"""OpenTelemetry spans for each request, its phases, and the store's saves and restores.

While tracing is on, the functions that do these things are wrapped, as OpenTelemetry's own
instrumentations wrap a library's. While it is off, this module is not even imported, so the path of
a request has no line of it.

A span has names, counts and the types of errors. It never has an error's message, which may quote
the prompt.
"""

import asyncio
import logging
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from contextlib import ExitStack, asynccontextmanager, contextmanager
from importlib.metadata import version
from typing import Any

import structlog
from multidict import CIMultiDict
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace import Span, SpanKind, StatusCode, Tracer
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from milepost.core.errors import ProxyError
from milepost.core.plan import Restore, Save
from milepost.core.request import Lease
from milepost.gateway import handler
from milepost.gateway.context import Context
from milepost.gateway.exchange import Attempt, Exchange
from milepost.gateway.failures import suspects
from milepost.gateway.phases import relay
from milepost.metrics import Metrics
from milepost.store.io.executor import PlanExecutor
from milepost.store.upkeep.steering import Steering

log = structlog.get_logger()

TRACES_PATH = "/v1/traces"
FLUSH_TIMEOUT = 3.0  # seconds for which a stop waits for the receiver
PROPAGATOR = TraceContextTextMapPropagator()

Attributes = Mapping[str, str | int | None]  # those that are None are left out
# Returns a span's attributes once its function has ended, from that function's first arguments.
Describe = Callable[..., Attributes]
AsyncFunction = Callable[..., Awaitable[Any]]


@asynccontextmanager
async def tracing(endpoint: str, metrics: Metrics) -> AsyncIterator[None]:
    """Send spans to an OTLP/HTTP receiver for the length of the block.

    The SDK sends them from a thread of its own, and drops them if the receiver falls behind.
    """
    own = Resource.create({"service.name": "milepost", "service.version": version("milepost")})
    resource = own.merge(OTELResourceDetector().detect())  # so that OTEL_SERVICE_NAME wins
    provider = TracerProvider(resource=resource, shutdown_on_exit=False)
    exporter = OTLPSpanExporter(endpoint.removesuffix(TRACES_PATH) + TRACES_PATH)
    provider.add_span_processor(BatchSpanProcessor(exporter))
    with _sdk_logs_forwarded():
        try:
            with ExitStack() as stack:
                _Spans(provider.get_tracer("milepost"), metrics).wrap_all(stack)
                yield
        finally:
            # A daemon, so that a receiver which hangs cannot keep the process from ending.
            flushing = threading.Thread(target=provider.shutdown, daemon=True)
            flushing.start()
            await asyncio.to_thread(flushing.join, FLUSH_TIMEOUT)


class _Spans:
    """Wraps functions so that each call is a span, whose parent is the span that it runs in."""

    def __init__(self, tracer: Tracer, metrics: Metrics) -> None:
        self._tracer = tracer
        self._metrics = metrics

    def wrap_all(self, stack: ExitStack) -> None:
        """Wrap every traced function, until the stack is closed."""

        def wrap(owner: object, name: str, wrapper: Callable[..., Any], *options: Any) -> None:
            original = getattr(owner, name)
            setattr(owner, name, wrapper(original, *options))
            stack.callback(setattr, owner, name, original)

        wrap(handler.Handler, "_handle", self._request)
        wrap(handler, "read", self._awaited, "read", _describe_body)
        wrap(suspects, "identify_safely", self._awaited, "identify", _describe_prompt)
        wrap(handler, "choose", self._awaited, "choose", _describe_choice)
        wrap(handler, "prepare", self._awaited, "prepare", _describe_backend)
        wrap(handler, "relay", self._awaited, "relay", _describe_answer, SpanKind.CLIENT)
        wrap(handler, "learn", self._called, "learn", _describe_miss)
        wrap(Steering, "run", self._awaited, "plan", _describe_plan)
        wrap(PlanExecutor, "_save", self._awaited, "save", _describe_save)
        wrap(PlanExecutor, "_restore", self._awaited, "restore", _describe_restore)
        wrap(relay, "upstream_headers", _propagating)

    def _request(self, handle: AsyncFunction) -> AsyncFunction:
        """Wrap the whole of a request, which continues its client's trace if there is one."""

        async def traced(own: handler.Handler, exchange: Exchange) -> Any:
            options = {"kind": SpanKind.SERVER, "context": _clients_trace(exchange)}
            with self._span("request", _describe_request, (exchange,), **options) as span:
                response = await handle(own, exchange)
                if exchange.dialect:  # any other path is the client's own text
                    span.update_name(f"POST {exchange.path}")
                if exchange.answer.error or exchange.answer.status >= 500:
                    _mark_failed(span, exchange.answer.error or str(exchange.answer.status))
                return response

        return traced

    def _awaited(
        self,
        function: AsyncFunction,
        name: str,
        describe: Describe,
        kind: SpanKind = SpanKind.INTERNAL,
    ) -> AsyncFunction:
        async def traced(*arguments: Any, **options: Any) -> Any:
            with self._span(name, describe, arguments, kind=kind):
                return await function(*arguments, **options)

        return traced

    def _called(
        self, function: Callable[..., Any], name: str, describe: Describe
    ) -> Callable[..., Any]:
        def traced(*arguments: Any, **options: Any) -> Any:
            with self._span(name, describe, arguments):
                return function(*arguments, **options)

        return traced

    @contextmanager
    def _span(
        self, name: str, describe: Describe, arguments: tuple[Any, ...], **options: Any
    ) -> Iterator[Span]:
        """Run a block as the current span, and describe that when the block ends."""
        with self._tracer.start_as_current_span(
            name, record_exception=False, set_status_on_exception=False, **options
        ) as span:
            try:
                yield span
            except ProxyError as error:
                _mark_failed(span, error.code)
                raise
            except Exception as error:
                _mark_failed(span, type(error).__name__)
                raise
            finally:
                with self._metrics.survive("record"):
                    described = describe(*arguments).items()
                    span.set_attributes({key: item for key, item in described if item is not None})


def _mark_failed(span: Span, error_type: str) -> None:
    span.set_status(StatusCode.ERROR)
    span.set_attribute("error.type", error_type)


def _clients_trace(exchange: Exchange) -> Any:
    """Return the trace that a request's `traceparent` names, or an empty context for a new one.

    `tracestate` is left out, since it is free text.
    """
    return PROPAGATOR.extract({"traceparent": exchange.http.headers.get("traceparent", "")})


def _propagating(make_headers: Callable[..., CIMultiDict[str]]) -> Callable[..., CIMultiDict[str]]:
    """Wrap the making of a backend's headers, so that the engine's spans lie under `relay`."""

    def traced(*arguments: Any, **options: Any) -> CIMultiDict[str]:
        headers = make_headers(*arguments, **options)
        PROPAGATOR.inject(headers)
        return headers

    return traced


def _describe_request(exchange: Exchange) -> Attributes:
    model = None
    if exchange.pool and exchange.pool.listed:  # any other name is the client's own text
        model = exchange.pool.model
    return {
        "http.request.method": exchange.http.method,
        "http.response.status_code": exchange.answer.status,
        "gen_ai.request.model": model,
        "milepost.request_id": exchange.id,
        "milepost.tenant": exchange.caller.tenant_name or None,
    }


def _describe_body(_context: Context, exchange: Exchange) -> Attributes:
    return {"http.request.body.size": len(exchange.body)}


def _describe_prompt(_context: Context, exchange: Exchange) -> Attributes:
    if exchange.identity is None:
        return {}
    return {"milepost.prompt_tokens": exchange.identity.prompt.tokens}


def _describe_choice(_context: Context, exchange: Exchange) -> Attributes:
    attempt = exchange.attempts.latest
    if attempt is None or attempt.exchange is None:  # that attempt is an earlier one
        return {}
    reuse = attempt.lease.candidate.reuse
    return {"milepost.backend": attempt.backend.name, "milepost.predicted_reuse": reuse}


def _describe_backend(_context: Context, _exchange: Exchange, attempt: Attempt) -> Attributes:
    return {"milepost.backend": attempt.backend.name}


def _describe_answer(
    _context: Context, _exchange: Exchange, attempt: Attempt, *_: object
) -> Attributes:
    status = attempt.received.status
    return {"milepost.backend": attempt.backend.name, "http.response.status_code": status}


def _describe_miss(_context: Context, _exchange: Exchange, attempt: Attempt) -> Attributes:
    reply = attempt.received.reply
    cause = None
    if attempt.diagnosis:
        cause = attempt.diagnosis.cause
    return {
        "gen_ai.usage.input_tokens": reply.prompt_tokens,
        "gen_ai.usage.cache_read.input_tokens": reply.cached_tokens,
        "gen_ai.usage.output_tokens": reply.output_tokens,
        "milepost.miss_cause": cause,
    }


def _describe_plan(_steering: Steering, lease: Lease, *_: object) -> Attributes:
    return {"milepost.backend": lease.candidate.backend}


def _describe_save(executor: PlanExecutor, step: Save) -> Attributes:
    written = executor.progress.written.get(step.file.name)
    if written is None:  # it failed, or was left out
        return {"milepost.slot": step.slot}
    sizes = {"milepost.tokens": written.tokens, "milepost.bytes": written.size}
    return {"milepost.slot": step.slot, **sizes}


def _describe_restore(_executor: PlanExecutor, step: Restore) -> Attributes:
    return {"milepost.slot": step.slot, "milepost.tokens": step.file.tokens}


class _LogForwarder(logging.Handler):
    """Puts the SDK's complaints into Milepost's log, which has one format and never blocks."""

    def emit(self, record: logging.LogRecord) -> None:
        """Log one record as a warning."""
        log.warning("tracing", message=record.getMessage())


@contextmanager
def _sdk_logs_forwarded() -> Iterator[None]:
    logger = logging.getLogger("opentelemetry")
    forwarder = _LogForwarder(logging.WARNING)
    logger.addHandler(forwarder)
    try:
        yield
    finally:
        logger.removeHandler(forwarder)
