"""Milepost is never worse than a direct connection: a fault in its own cleverness must not fail a request."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager

import structlog

from milepost.gateway.refusal import Refusal
from milepost.metrics import Metrics

log = structlog.get_logger()


@contextmanager
def survive(phase: str, metrics: Metrics) -> Iterator[None]:
    try:
        yield
    except Refusal:
        raise
    except Exception as error:
        metrics.failures.labels(phase).inc()
        log_fault(phase, error)


def log_fault(phase: str, error: Exception) -> None:
    # An exception's message may quote the prompt, so only its type and place are logged.
    frame = traceback.extract_tb(error.__traceback__)[-1]
    log.error("phase failed", phase=phase, error=type(error).__name__, at=f"{frame.filename}:{frame.lineno}")
