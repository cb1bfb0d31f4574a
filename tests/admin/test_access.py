import re

import pytest

from milepost.admin.access import check_access
from milepost.admin.routes import ROUTES
from milepost.config import Settings
from milepost.core.errors import ProxyError
from rig.engines import PagedCache, PlainEngine
from rig.simulated import rigged
from tests.support.admin import admin

EVERY_ROUTE = [(route.method, re.sub("{.*}", "A", route.path)) for route in ROUTES]
EVERY_ROUTE += [("GET", "/admin/"), ("GET", "/admin"), ("GET", "/admin/openapi.json"), ("OPTIONS", "/admin/stats")]


@pytest.mark.parametrize("credentials", [{}, {"Authorization": "Bearer client"}, {"x-api-key": "roo"}])
async def test_every_admin_route_is_refused_without_the_admin_key(credentials):
    async with rigged(PlainEngine(PagedCache()), admin_key="root", api_key="client") as rig:
        for method, path in EVERY_ROUTE:
            response = await rig.http.request(method, rig.proxy.url + path, headers=credentials)
            assert response.status == 401, path
            assert not [name for name in response.headers if name.lower().startswith("access-control")]
        assert (await admin(rig.proxy, "GET", "backends", **{"x-api-key": "root"}))["items"][0]["state"] == "up"
        assert (await rig.http.get(f"{rig.proxy.url}/v1/models", headers={"x-api-key": "root"})).status == 401


@pytest.mark.parametrize(
    ("settings", "headers", "code"),
    [
        ({}, {"Host": "localhost:8800"}, None),
        ({"host": "::1"}, {"Host": "[::1]:8800", "Origin": "http://[::1]:8800"}, None),
        ({"host": "0.0.0.0"}, {"Host": "localhost:8800"}, "admin_key_needed"),
        ({}, {"Host": "rebound.example:8800"}, "foreign_host"),
        ({}, {"Host": "127.0.0.1.example"}, "foreign_host"),
        ({}, {"Host": "[bad"}, "foreign_host"),
        ({}, {}, "foreign_host"),
        ({}, {"Host": "localhost:8800", "Origin": "http://localhost:3000"}, "foreign_origin"),
        ({}, {"Host": "localhost:8800", "Origin": "null"}, "foreign_origin"),
        ({"admin_key": "k"}, {"Host": "nas", "Origin": "https://other.example", "x-api-key": "k"}, "foreign_origin"),
        ({"admin_key": "k", "host": "0.0.0.0"}, {"Host": "nas", "Origin": "https://nas", "x-api-key": "k"}, None),
    ],
)
def test_admin_access_depends_on_the_request_s_headers_and_the_configured_keys(settings, headers, code):
    try:
        check_access(headers, Settings((), **settings))
        refused = None
    except ProxyError as refusal:
        refused = refusal.code
    assert refused == code
