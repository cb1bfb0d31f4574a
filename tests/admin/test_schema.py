"""Schemathesis against the published document."""

import asyncio
import json
import re
import urllib.request

import schemathesis
from hypothesis import HealthCheck, Phase, given, settings, strategies
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi.checks import content_type_conformance, response_schema_conformance

from milepost.admin.routes import ROUTES
from rig.engines import LlamaEngine, PagedCache, SlotCache, VllmEngine
from rig.simulated import conversation, rigged
from tests.support.admin import admin, latest

CHECKS = [not_a_server_error, response_schema_conformance, content_type_conformance]
MESSAGES = conversation(100, [100], "schema")[0]


def explore(url, stub, known):
    with urllib.request.urlopen(f"{url}/admin/openapi.json") as response:
        schema = schemathesis.openapi.from_dict(json.load(response))
    answered = set()
    # Last come the routes that take away what the others are tried on.
    for route in sorted(ROUTES, key=lambda route: (route.method == "DELETE", -len(route.path))):
        for mode in schemathesis.GenerationMode:

            @settings(
                max_examples=20,
                derandomize=True,
                database=None,
                deadline=None,
                phases=[Phase.generate],
                suppress_health_check=list(HealthCheck),
            )
            @given(schema[route.path][route.method].as_strategy(generation_mode=mode), strategies.booleans())
            def attempt(case, real):
                if isinstance(case.body, dict) and case.operation.path == "/admin/backends":
                    case.body["url"] = stub  # Milepost must be pointed at nothing else
                elif real and isinstance(case.body, dict) and case.operation.path in ("/admin/warm", "/admin/explain"):
                    case.body, case.query = {"messages": MESSAGES}, {}
                if real and (name := re.search("{(.*)}", case.operation.path)):
                    case.path_parameters = {name[1]: known[case.operation.path.split("/")[2]]}
                if case.call_and_validate(base_url=url, checks=CHECKS).status_code < 300:
                    answered.add((case.method.upper(), case.operation.path))

            attempt()
    return answered


async def test_no_admin_call_gets_a_server_error_or_an_answer_outside_the_schema():
    engines = [LlamaEngine(SlotCache(2)) for _ in range(2)]
    async with rigged(*engines) as rig, VllmEngine(PagedCache()) as stub:
        await rig.chat(MESSAGES)
        request = await latest(rig.proxy)
        rig.proxy.update(require_key=True)
        key = await admin(rig.proxy, "POST", "keys", {"user": "ann"})
        known = {"backends": "B", "chains": request["chain"], "requests": request["id"], "keys": key["id"]}
        answered = await asyncio.to_thread(explore, rig.proxy.url, stub.url, known)
    assert answered == {(route.method, route.path) for route in ROUTES}
