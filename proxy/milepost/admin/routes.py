"""The one table of admin routes, from which the server and the OpenAPI document are both made."""

from typing import Any

from milepost.admin import backends, chains, in_progress, keys, prompts, reports, schemas, usage
from milepost.admin.calls import Route

InferenceBody = dict[str, Any]

ROUTES = (
    Route("GET", "/admin/backends", "list_backends", backends.list_backends, schemas.Paging),
    Route(
        "POST",
        "/admin/backends",
        "add_backend",
        backends.add_backend,
        body=schemas.NewBackend,
        status=201,
    ),
    Route("GET", "/admin/backends/{name}", "show_backend", backends.show_backend),
    Route("DELETE", "/admin/backends/{name}", "remove_backend", backends.remove_backend),
    Route("POST", "/admin/backends/{name}/drain", "drain", backends.drain),
    Route("POST", "/admin/backends/{name}/resume", "resume", backends.resume),
    Route(
        "POST",
        "/admin/backends/{name}/pressure",
        "press",
        backends.relieve_pressure,
        body=schemas.PressureLevel,
    ),
    Route("GET", "/admin/chains", "list_chains", chains.list_chains, schemas.ChainFilter),
    Route("GET", "/admin/chains/{id}", "show_chain", chains.show_chain),
    Route("DELETE", "/admin/chains/{id}", "forget_chain", chains.forget_chain),
    Route("PUT", "/admin/chains/{id}/pin", "pin_chain", chains.pin_chain, body=schemas.PinRequest),
    Route("DELETE", "/admin/chains/{id}/pin", "unpin_chain", chains.unpin_chain),
    Route("POST", "/admin/warm", "warm", prompts.warm, schemas.WarmQuery, InferenceBody),
    Route(
        "POST",
        "/admin/explain",
        "explain",
        prompts.explain,
        schemas.PromptQuery,
        InferenceBody,
        is_logged=False,
    ),
    Route("GET", "/admin/requests", "list_requests", reports.list_requests, schemas.RequestFilter),
    Route("GET", "/admin/requests/{id}", "show_request", reports.show_request),
    Route("GET", "/admin/failures", "list_failures", reports.list_failures, schemas.Paging),
    Route("GET", "/admin/running", "list_running", in_progress.list_running, schemas.Paging),
    Route("GET", "/admin/queue", "list_waiting", in_progress.list_waiting, schemas.Paging),
    Route("GET", "/admin/stats", "show_stats", reports.show_stats),
    *keys.ROUTES,
    *usage.ROUTES,
)
