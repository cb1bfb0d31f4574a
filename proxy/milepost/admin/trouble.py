"""Say in a sentence why nothing can be served, and why a request failed."""

from milepost.admin.backends import can_serve
from milepost.fleet.pools import Backend, Fleet, Health
from milepost.gateway.failed import BACKEND_ERROR, Failure

MAX_NAMED_BACKENDS = 3

# By the error's code. docs/api.md lists them all.
EXPLANATIONS = {
    BACKEND_ERROR: "The engine answered with an error. Its reason is in the log.",
    "backend_died": "The engine stopped before the end of its answer.",
    "backend_failed": "The engine took the request, and gave no answer.",
    "backend_stalled": "The engine made no progress on it.",
    "backends_drained": "Every backend that could serve it was drained.",
    "no_backend": "No backend that could serve it was up.",
    "client_stalled": "The client stopped reading the answer.",
    "internal_error": "Milepost had a fault of its own. The log has it.",
    "invalid_api_key": "Its key was missing or wrong.",
    "invalid_json": "Its body was not JSON.",
    "model_not_found": "It named a model that no backend serves.",
    "queue_full": "Too many requests were waiting already.",
    "queue_timeout": "It waited for longer than --queue-timeout.",
    "request_crashes_engine": "It crashed the engine, and is refused for now.",
    "request_too_large": "Its body was larger than --max-body.",
    "route_not_allowed": "Its route is closed. --pass opens one.",
    "shutting_down": "Milepost was stopping.",
}


def explain_failure(failure: Failure) -> str:
    """Explain a failed request, with nothing that its client or its engine wrote."""
    return EXPLANATIONS.get(failure.code, f"Milepost refused it, with the error {failure.code}.")


def is_working(backend: Backend) -> bool:
    """Tell whether a request that was sent to a backend now could expect an answer."""
    return can_serve(backend) and not backend.frozen.is_set()


def outage(fleet: Fleet) -> str | None:
    """Say why no backend can serve, or return None if one can."""
    backends = list(fleet.backends.values())
    if any(map(is_working, backends)):
        return None
    if not backends:
        return "Nothing can be served: there is no backend."
    reasons = [f"{backend.name} {_trouble(backend)}" for backend in backends[:MAX_NAMED_BACKENDS]]
    if len(backends) > MAX_NAMED_BACKENDS:
        reasons.append(f"and {len(backends) - MAX_NAMED_BACKENDS} more are out")
    return f"Nothing can be served: {'; '.join(reasons)}."


def _trouble(backend: Backend) -> str:
    if backend.draining:
        return "is drained"
    if backend.frozen.is_set():
        return "is frozen"
    if backend.health is Health.DOWN:
        return "is down"
    if backend.health in (Health.LOADING, Health.UNKNOWN):
        return "is starting"
    return "has no model"
