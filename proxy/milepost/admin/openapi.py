"""The OpenAPI document."""

import re
from collections.abc import Sequence
from importlib.metadata import version
from typing import Any, get_type_hints

from msgspec.json import schema, schema_components

from milepost.admin.routes import Route
from milepost.admin.schemas import Failure, PinRequest


def document(routes: Sequence[Route]) -> dict[str, Any]:
    answers = [get_type_hints(route.handler)["return"] for route in routes]
    kinds = list(dict.fromkeys([Failure, *answers, *(route.body for route in routes if route.body)]))
    references, components = schema_components(kinds, ref_template="#/components/schemas/{name}")
    content = {kind: {"application/json": {"schema": each}} for kind, each in zip(kinds, references, strict=True)}
    paths: dict[str, dict[str, Any]] = {}
    for route, answer in zip(routes, answers, strict=True):
        operation = paths.setdefault(route.path, {})[route.method.lower()] = {
            "operationId": route.operation,
            "summary": route.handler.__doc__,
            "parameters": _parameters(route),
            "responses": {
                str(route.status): {"description": "Done.", "content": content[answer]},
                "default": {"description": "Refused, with the cause.", "content": content[Failure]},
            },
        }
        if route.body:
            operation["requestBody"] = {"required": route.body is not PinRequest, "content": content[route.body]}
    keys = {
        "bearer": {"type": "http", "scheme": "bearer"},
        "header": {"type": "apiKey", "in": "header", "name": "x-api-key"},
    }
    return {
        "openapi": "3.1.0",
        "info": {"title": "Milepost admin API", "version": version("milepost")},
        "paths": paths,
        "components": {"schemas": components, "securitySchemes": keys},
        "security": [{name: []} for name in keys],
    }


def _parameters(route: Route) -> list[dict[str, Any]]:
    in_path = {"in": "path", "required": True, "schema": {"type": "string", "minLength": 1}}
    parameters = [{"name": name, **in_path} for name in re.findall(r"{(\w+)}", route.path)]
    if route.query:
        for name, shape in schema(route.query)["$defs"][route.query.__name__]["properties"].items():
            parameters.append({"name": name, "in": "query", "schema": shape.get("anyOf", [shape])[0]})
    return parameters
