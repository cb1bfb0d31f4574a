"""Answer requests under /admin/."""

import json
import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote

import msgspec
import structlog
from aiohttp import web

from milepost.admin.access import check_access
from milepost.admin.calls import Call
from milepost.admin.openapi import document
from milepost.admin.page import dashboard
from milepost.admin.routes import ROUTES, Route
from milepost.core.errors import ProxyError, quoted
from milepost.gateway.context import Context
from milepost.gateway.reading import BOM, read_body
from milepost.metrics import log_fault

log = structlog.get_logger()

ALWAYS = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"}
PAGE, OPENAPI = "/admin", "/admin/openapi.json"


class Admin:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._dashboard = dashboard()
        self._openapi = msgspec.json.encode(document(ROUTES))
        self._routes = [(re.compile(re.sub(r"{\w+}", "([^/]+)", route.path)), route) for route in ROUTES]

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        path = request.rel_url.raw_path.rstrip("/")
        try:
            check_access(request.headers, self._context.settings, request.version)
            return await self._answer(request, path)
        except ProxyError as error:
            if error.status == 401 and path == PAGE and request.method == "GET":
                return self._page(401)  # it asks for the key
            return _failure(error)
        except ConnectionError:
            raise
        except Exception as error:
            return _failure(log_fault("admin", error))

    async def _answer(self, request: web.BaseRequest, path: str) -> web.Response:
        method = "GET" if request.method == "HEAD" else request.method
        if method == "GET" and path in (PAGE, OPENAPI):
            return self._page(200) if path == PAGE else _json(self._openapi)
        matches = {
            route.method: (route, found) for pattern, route in self._routes if (found := pattern.fullmatch(path))
        }
        if method not in matches:
            if allowed := ", ".join(["GET"] if path in (PAGE, OPENAPI) else matches):
                raise ProxyError(405, "method_not_allowed", f"This route takes {allowed}.", {"Allow": allowed})
            raise ProxyError(404, "not_found", f"There is no admin route {quoted(path)}. See {OPENAPI}.")
        route, found = matches[method]
        call = await self._read(request, route, unquote(found[1]) if found.groups() else "")
        await self._context.warm.wait()
        await self._context.state.sync()  # so that it does not matter which replica a balancer picks
        answer = await route.handler(self._context, call)
        if method != "GET" and route.path != "/admin/explain":
            log.info("admin", action=route.operation, subject=call.subject or None)
        return _json(msgspec.json.encode(answer), route.status)

    async def _read(self, request: web.BaseRequest, route: Route, subject: str) -> Call:
        fields: Any = {}
        if route.body:
            data = await read_body(request, self._context.settings.max_body, self._context.executor, lambda _: None)
            try:
                fields = msgspec.json.decode(data.removeprefix(BOM) or b"{}")
            except (ValueError, RecursionError) as error:
                raise ProxyError(400, "invalid_json", f"The body is not usable JSON: {error}.") from None
        query = dict(request.query)
        if route.path == "/admin/warm" and isinstance(fields, dict):  # no inference request has these fields
            query |= {name: fields.pop(name) for name in ("pin", "ttl") if name in fields}
        checked = _convert(query, route.query, "query", strict=False), _convert(fields, route.body, "body")
        return Call(request, subject, *checked, fields)

    def _page(self, status: int) -> web.Response:
        headers = ALWAYS | {"Content-Security-Policy": self._dashboard.policy}
        headers |= {"WWW-Authenticate": "Bearer"} if status == 401 else {}
        return web.Response(status=status, body=self._dashboard.html, content_type="text/html", headers=headers)


def _convert(given: object, kind: Any, what: str, strict: bool = True) -> Any:
    try:
        return msgspec.convert(given, kind, strict=strict) if kind else None
    except (msgspec.ValidationError, UnicodeError) as error:
        raise ProxyError(400, f"invalid_{what}", f"The {what} is wrong: {error}.") from None


def _failure(error: ProxyError) -> web.Response:
    body = json.dumps({"error": {"message": str(error), "code": error.code}}).encode()
    response = _json(body, error.status, error.headers)
    if error.close:
        response.force_close()
    return response


def _json(body: bytes, status: int = 200, headers: Mapping[str, str] | None = None) -> web.Response:
    return web.Response(
        status=status, body=body, content_type="application/json", headers={**ALWAYS, **(headers or {})}
    )
