"""The Prometheus metrics, and the count of Milepost's own faults that requests survive.

Every label has a bounded set of values.
"""

import traceback
from functools import lru_cache
from importlib.metadata import version

import structlog
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Info, generate_latest

from milepost.core.errors import ProxyError

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
BUCKET_SECONDS = (0.01, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600)
MAX_CACHED_SERIES = 16_384


class _Counter(Counter):
    """A counter that caches its series, since finding one by its labels costs more than a count."""

    labels = lru_cache(MAX_CACHED_SERIES)(Counter.labels)


class _Histogram(Histogram):
    """A histogram that caches its series, as `_Counter` does."""

    labels = lru_cache(MAX_CACHED_SERIES)(Histogram.labels)


class Metrics:
    """Every metric of one proxy. Each is declared with its name, its help text and its labels."""

    def __init__(self) -> None:
        self._registry = CollectorRegistry()
        build = Info("milepost_build", "The release", registry=self._registry)
        build.info({"version": version("milepost")})

        self.requests = self._counter(
            "requests", "Requests that ended", "backend", "route", "status"
        )
        self.prompt_tokens = self._counter(
            "prompt_tokens", "Prompt tokens that backends reported", "backend"
        )
        self.cached_tokens = self._counter(
            "cached_tokens", "Prompt tokens that backends did not read", "backend"
        )
        self.predicted_tokens = self._counter(
            "predicted_tokens", "Reuse that Milepost predicted", "backend"
        )
        self.gained_tokens = self._counter(
            "gained_tokens", "Prefill spared, against a direct connection", "backend"
        )
        self.lost_tokens = self._counter(
            "lost_tokens", "Prefill added, against a direct connection", "backend"
        )
        self.lookups = self._counter(
            "cache_lookups", "Served prompts: hit, miss or unknown", "backend", "result"
        )
        self.misses = self._counter(
            "cache_misses", "Served prompts that missed, by cause", "backend", "cause"
        )
        self.retries = self._counter("retries", "Requests that a backend failed to take", "backend")
        self.failures = self._counter(
            "failures", "Faults in Milepost that a request survived", "phase"
        )

        self.steps = self._counter("steps", "Steering steps that were begun", "backend", "step")
        self.saved_bytes = self._counter(
            "saved_bytes", "Bytes of checkpoints that were written", "backend"
        )
        self.thinned_bytes = self._counter(
            "thinned_bytes", "Bytes that thinning wrote again", "backend"
        )
        self.step_seconds = self._counter(
            "step_seconds", "Time in saves, thinning and restores", "backend", "step"
        )

        self.up = self._gauge("backend_up", "1 if the backend is usable", "backend")
        self.in_flight = self._gauge("in_flight", "Requests at a backend", "backend")
        self.waiting = self._gauge("waiting", "Requests that wait in Milepost")
        self.waiting_by_reason = self._gauge(
            "waiting_by_reason", "The same, by what they wait for", "reason"
        )
        self.wait_seconds = self._histogram(
            "wait_seconds", "Waits that ended, by their last reason", "reason"
        )
        self.shared = self._gauge("state_shared", "1 while state is shared through Redis")
        self.store_bytes = self._gauge("store_bytes", "What saved checkpoints take up")
        self.first_byte = self._histogram(
            "first_byte_seconds",
            "From a routed request's arrival to the first byte of its answer",
            "backend",
        )

    def survive(self, phase: str) -> "Survive":
        """Return a `with` block in which a fault of Milepost's own fails no request."""
        return Survive(phase, self.failures)

    def render(self) -> bytes:
        """Return every metric in Prometheus's text format."""
        return generate_latest(self._registry)

    def _counter(self, name: str, meaning: str, *labels: str) -> Counter:
        return _Counter(f"milepost_{name}", meaning, labels, registry=self._registry)

    def _gauge(self, name: str, meaning: str, *labels: str) -> Gauge:
        return Gauge(f"milepost_{name}", meaning, labels, registry=self._registry)

    def _histogram(self, name: str, meaning: str, *labels: str) -> _Histogram:
        return _Histogram(
            f"milepost_{name}", meaning, labels, buckets=BUCKET_SECONDS, registry=self._registry
        )


class Survive:
    """A context manager that counts, logs and swallows a fault of Milepost's own.

    A `ProxyError` is meant for the client, so it passes, and so does a cancellation. This is a
    class because a generator would cost several times as much.
    """

    __slots__ = ("_failures", "_phase")

    def __init__(self, phase: str, failures: Counter) -> None:
        self._phase = phase
        self._failures = failures

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> bool:
        if not isinstance(error, Exception) or isinstance(error, ProxyError):
            return False
        self._failures.labels(self._phase).inc()
        log_fault(self._phase, error)
        return True


def log_fault(phase: str, error: Exception) -> ProxyError:
    """Log a fault of Milepost's own, and return the error to show a client.

    Only its type and place are logged, since its message may quote the prompt.
    """
    frame = traceback.extract_tb(error.__traceback__)[-1]
    at = f"{frame.filename}:{frame.lineno}"
    structlog.get_logger().error("phase failed", phase=phase, error=type(error).__name__, at=at)
    return ProxyError(500, "internal_error", "Milepost failed on this request. Its log says where.")
