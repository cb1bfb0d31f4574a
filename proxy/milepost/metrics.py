"""Prometheus metrics, and the count of faults that requests survive. Every label has a bounded set of values."""

import traceback
from functools import lru_cache
from importlib.metadata import version

import structlog
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Info, generate_latest

from milepost.core.errors import ProxyError

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
SECONDS = (0.01, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600)
SERIES = 16_384


class _Counter(Counter):
    """Remembers its series, since finding one by its labels costs more than counting."""

    labels = lru_cache(SERIES)(Counter.labels)


class _Histogram(Histogram):
    labels = lru_cache(SERIES)(Histogram.labels)


class Metrics:
    def __init__(self) -> None:
        self._registry = CollectorRegistry()
        Info("milepost_build", "The release", registry=self._registry).info({"version": version("milepost")})
        self.requests = self._counter("requests", "Requests that ended", "backend", "route", "status")
        self.prompt_tokens = self._counter("prompt_tokens", "Prompt tokens that backends reported", "backend")
        self.cached_tokens = self._counter("cached_tokens", "Prompt tokens that backends did not read", "backend")
        self.predicted_tokens = self._counter("predicted_tokens", "Reuse that Milepost predicted", "backend")
        self.gained_tokens = self._counter("gained_tokens", "Prefill spared, against a direct connection", "backend")
        self.lost_tokens = self._counter("lost_tokens", "Prefill added, against a direct connection", "backend")
        self.lookups = self._counter("cache_lookups", "Served prompts: hit, miss or unknown", "backend", "result")
        self.misses = self._counter("cache_misses", "Served prompts that missed, by cause", "backend", "cause")
        self.retries = self._counter("retries", "Requests that a backend failed to take", "backend")
        self.failures = self._counter("failures", "Faults in Milepost that a request survived", "phase")
        self.steps = self._counter("steps", "Steering steps that were begun", "backend", "step")
        self.saved_bytes = self._counter("saved_bytes", "Bytes of checkpoints that were written", "backend")
        self.thinned_bytes = self._counter("thinned_bytes", "Bytes that thinning wrote again", "backend")
        self.step_seconds = self._counter("step_seconds", "Time in saves, thinning and restores", "backend", "step")
        self.up = Gauge("milepost_backend_up", "1 if the backend is usable", ["backend"], registry=self._registry)
        self.in_flight = Gauge("milepost_in_flight", "Requests at a backend", ["backend"], registry=self._registry)
        self.waiting = Gauge("milepost_waiting", "Requests that wait in Milepost", registry=self._registry)
        self.waiting_by_reason = Gauge(
            "milepost_waiting_by_reason", "The same, by what they wait for", ["reason"], registry=self._registry
        )
        self.wait_seconds = _Histogram(
            "milepost_wait_seconds",
            "Waits that ended, by their last reason",
            ["reason"],
            buckets=SECONDS,
            registry=self._registry,
        )
        self.shared = Gauge("milepost_state_shared", "1 while state is shared through Redis", registry=self._registry)
        self.store_bytes = Gauge("milepost_store_bytes", "What saved checkpoints take up", registry=self._registry)
        self.first_byte = _Histogram(
            "milepost_first_byte_seconds",
            "From a routed request's arrival to the first byte of its answer",
            ["backend"],
            buckets=SECONDS,
            registry=self._registry,
        )

    def survive(self, phase: str) -> "Survive":
        """Give a block in which a fault of Milepost's own is counted and logged, and fails no request."""
        return Survive(phase, self.failures)

    def _counter(self, name: str, meaning: str, *labels: str) -> Counter:
        return _Counter(f"milepost_{name}", meaning, labels, registry=self._registry)

    def render(self) -> bytes:
        return generate_latest(self._registry)


class Survive:
    """A context manager. It is a class because a generator would cost several times as much."""

    __slots__ = ("_failures", "_phase")

    def __init__(self, phase: str, failures: Counter) -> None:
        self._phase, self._failures = phase, failures

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> bool:
        if not isinstance(error, Exception) or isinstance(error, ProxyError):
            return False
        self._failures.labels(self._phase).inc()
        log_fault(self._phase, error)
        return True


def log_fault(phase: str, error: Exception) -> ProxyError:
    """Log a fault's type and place, since its message may quote the prompt. Give the error for a client."""
    frame = traceback.extract_tb(error.__traceback__)[-1]
    at = f"{frame.filename}:{frame.lineno}"
    structlog.get_logger().error("phase failed", phase=phase, error=type(error).__name__, at=at)
    return ProxyError(500, "internal_error", "Milepost failed on this request. Its log says where.")
