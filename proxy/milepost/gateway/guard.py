"""Milepost is never worse than a direct connection: a fault in its own cleverness must not fail a request."""

import traceback

import structlog

from milepost.gateway.refusal import Refusal
from milepost.metrics import Metrics

log = structlog.get_logger()


class survive:  # noqa: N801 - it reads as a function, and a generator would cost several times as much
    __slots__ = ("_metrics", "_phase")

    def __init__(self, phase: str, metrics: Metrics) -> None:
        self._phase, self._metrics = phase, metrics

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> bool:
        if not isinstance(error, Exception) or isinstance(error, Refusal):
            return False
        self._metrics.failures.labels(self._phase).inc()
        log_fault(self._phase, error)
        return True


def log_fault(phase: str, error: Exception) -> None:
    # An exception's message may quote the prompt, so only its type and place are logged.
    frame = traceback.extract_tb(error.__traceback__)[-1]
    log.error("phase failed", phase=phase, error=type(error).__name__, at=f"{frame.filename}:{frame.lineno}")
