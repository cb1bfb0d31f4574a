"""Answer requests under /admin/: check access, find the route, read its input and run it."""

import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple
from urllib.parse import unquote

import msgspec
import structlog
from aiohttp import web

from milepost.admin.access import check_access
from milepost.admin.calls import Call, Route
from milepost.admin.openapi import document
from milepost.admin.page import dashboard
from milepost.admin.routes import ROUTES
from milepost.core.errors import ProxyError, quoted
from milepost.gateway.context import Context
from milepost.gateway.phases.read import BOM, read_body
from milepost.metrics import log_fault

log = structlog.get_logger()

COMMON_HEADERS = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"}
DASHBOARD_PATH = "/admin"
OPENAPI_PATH = "/admin/openapi.json"


class _Match(NamedTuple):
    """A route whose path fits a request's."""

    route: Route
    subject: str  # the name or id in the path, if the route has one


class Admin:
    """Serves the admin API, its OpenAPI document and the dashboard."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._dashboard = dashboard()
        self._openapi = msgspec.json.encode(document(ROUTES))
        self._routes = [(_path_pattern(route), route) for route in ROUTES]

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        """Answer one request under /admin/. A refusal or a fault becomes an error in JSON."""
        path = request.rel_url.raw_path.rstrip("/")
        try:
            check_access(request.headers, self._context.settings, request.version)
            return await self._answer(request, path)
        except ProxyError as error:
            wants_dashboard = request.method == "GET" and path == DASHBOARD_PATH
            if wants_dashboard and error.status == 401:
                return self._dashboard_response(401)  # the page asks for the key
            return _error_response(error)
        except ConnectionError:
            raise
        except Exception as error:
            return _error_response(log_fault("admin", error))

    async def _answer(self, request: web.BaseRequest, path: str) -> web.Response:
        """Answer a caller that has access."""
        method = request.method
        if method == "HEAD":
            method = "GET"
        if method == "GET" and path == DASHBOARD_PATH:
            return self._dashboard_response(200)
        if method == "GET" and path == OPENAPI_PATH:
            return _json_response(self._openapi)

        route, subject = self._find_route(method, path)
        call = await self._read_call(request, route, subject)
        await self._context.warm.wait()
        await self._context.state.sync()  # so that a balancer may pick any replica
        answer = await route.handler(self._context, call)
        if route.is_logged and method != "GET":
            log.info("admin", action=route.operation, subject=call.subject or None)
        return _json_response(msgspec.json.encode(answer), route.status)

    def _find_route(self, method: str, path: str) -> _Match:
        """Return the route for a method and a path, or raise a 405 or a 404."""
        by_method: dict[str, _Match] = {}
        for pattern, route in self._routes:
            if found := pattern.fullmatch(path):
                subject = ""
                if found.groups():
                    subject = unquote(found[1])
                by_method[route.method] = _Match(route, subject)
        if method in by_method:
            return by_method[method]

        allowed = ", ".join(by_method)
        if path in (DASHBOARD_PATH, OPENAPI_PATH):
            allowed = "GET"
        if allowed:
            message = f"This route takes {allowed}."
            raise ProxyError(405, "method_not_allowed", message, {"Allow": allowed})
        message = f"There is no admin route {quoted(path)}. See {OPENAPI_PATH}."
        raise ProxyError(404, "not_found", message)

    async def _read_call(self, request: web.BaseRequest, route: Route, subject: str) -> Call:
        """Read a request's query and body, and check them against the route's types."""
        fields: Any = {}
        if route.body:
            fields = await self._read_json(request)
        raw_query = dict(request.query)
        if route.path == "/admin/warm" and isinstance(fields, dict):
            # These may be given in the body too, since no inference request has such fields.
            raw_query |= {name: fields.pop(name) for name in ("pin", "ttl") if name in fields}
        query = _convert(raw_query, route.query, "query", strict=False)
        body = _convert(fields, route.body, "body")
        return Call(request, subject, query, body, fields)

    async def _read_json(self, request: web.BaseRequest) -> Any:
        """Return a request's body, decoded. An empty one stands for `{}`."""
        context = self._context
        data = await read_body(request, context.settings.max_body, context.executor, lambda _: None)
        try:
            return msgspec.json.decode(data.removeprefix(BOM) or b"{}")
        except (ValueError, RecursionError) as error:
            message = f"The body is not usable JSON: {error}."
            raise ProxyError(400, "invalid_json", message) from None

    def _dashboard_response(self, status: int) -> web.Response:
        headers = COMMON_HEADERS | {"Content-Security-Policy": self._dashboard.policy}
        if status == 401:
            headers["WWW-Authenticate"] = "Bearer"
        html = self._dashboard.html
        return web.Response(status=status, body=html, content_type="text/html", headers=headers)


def _path_pattern(route: Route) -> re.Pattern[str]:
    """Return a pattern for a route's path, with a group in place of its `{parameter}`."""
    return re.compile(re.sub(r"{\w+}", "([^/]+)", route.path))


def _convert(given: object, wanted_type: Any, what: str, *, strict: bool = True) -> Any:
    """Convert a query or a body to its route's type. Return None if the route takes none."""
    if not wanted_type:
        return None
    try:
        return msgspec.convert(given, wanted_type, strict=strict)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise ProxyError(400, f"invalid_{what}", f"The {what} is wrong: {error}.") from None


def _error_response(error: ProxyError) -> web.Response:
    body = json.dumps({"error": {"message": str(error), "code": error.code}}).encode()
    response = _json_response(body, error.status, error.headers)
    if error.close:
        response.force_close()
    return response


def _json_response(
    body: bytes, status: int = 200, extra_headers: Mapping[str, str] | None = None
) -> web.Response:
    headers = {**COMMON_HEADERS, **(extra_headers or {})}
    return web.Response(status=status, body=body, content_type="application/json", headers=headers)
