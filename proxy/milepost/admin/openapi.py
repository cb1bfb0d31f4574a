"""Build the admin API's OpenAPI document from its table of routes."""

import re
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from typing import Any, get_type_hints

from msgspec.json import schema, schema_components

from milepost.admin.calls import Route
from milepost.admin.schemas import Failure, PinRequest

Json = dict[str, Any]

SECURITY_SCHEMES = {
    "bearer": {"type": "http", "scheme": "bearer"},
    "header": {"type": "apiKey", "in": "header", "name": "x-api-key"},
}


def document(routes: Sequence[Route]) -> Json:
    """Return the OpenAPI document that describes these routes."""
    answer_types = [get_type_hints(route.handler)["return"] for route in routes]
    body_types = [route.body for route in routes if route.body]
    types = list(dict.fromkeys([Failure, *answer_types, *body_types]))
    references, components = schema_components(types, ref_template="#/components/schemas/{name}")
    content_by_type = {
        described: {"application/json": {"schema": reference}}
        for described, reference in zip(types, references, strict=True)
    }

    paths: dict[str, Json] = {}
    for route, answer_type in zip(routes, answer_types, strict=True):
        operations = paths.setdefault(route.path, {})
        operations[route.method.lower()] = _operation(route, answer_type, content_by_type)
    return {
        "openapi": "3.1.0",
        "info": {"title": "Milepost admin API", "version": version("milepost")},
        "paths": paths,
        "components": {"schemas": components, "securitySchemes": SECURITY_SCHEMES},
        "security": [{name: []} for name in SECURITY_SCHEMES],
    }


def _operation(route: Route, answer_type: Any, content_by_type: Mapping[Any, object]) -> Json:
    """Describe one route. Its summary is its handler's docstring, on one line."""
    docstring = route.handler.__doc__ or ""
    success = {"description": "Done.", "content": content_by_type[answer_type]}
    failure = {"description": "Refused, with the cause.", "content": content_by_type[Failure]}
    operation: Json = {
        "operationId": route.operation,
        "summary": " ".join(docstring.split()),
        "parameters": _parameters(route),
        "responses": {str(route.status): success, "default": failure},
    }
    if route.body:
        is_required = route.body is not PinRequest
        operation["requestBody"] = {"required": is_required, "content": content_by_type[route.body]}
    return operation


def _parameters(route: Route) -> list[Json]:
    """Describe the parameters in a route's path and in its query."""
    in_path = {"in": "path", "required": True, "schema": {"type": "string", "minLength": 1}}
    parameters: list[Json] = [
        {"name": name, **in_path} for name in re.findall(r"{(\w+)}", route.path)
    ]
    if route.query:
        query_schema = schema(route.query)["$defs"][route.query.__name__]
        for name, field_schema in query_schema["properties"].items():
            # An optional field is "any of" its type and null, which a query cannot express.
            alternatives = field_schema.get("anyOf", [field_schema])
            parameters.append({"name": name, "in": "query", "schema": alternatives[0]})
    return parameters
