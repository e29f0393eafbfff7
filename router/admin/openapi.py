"""/openapi.json, generated from the declared operations."""

import re
from importlib.metadata import version
from types import UnionType
from typing import Any, get_args

import msgspec
from quart import Response, current_app

from messages.admin import ErrorResponse
from router.admin.api import Admin, AdminApi, Operation

api = AdminApi("openapi")

_PARAMETER = re.compile(r"<(?:\w+:)?(\w+)>")


@api.operation("GET", "/openapi.json")
async def get_openapi(admin: Admin) -> dict[str, Any]:
    """This document."""
    apis = [
        blueprint for blueprint in current_app.iter_blueprints() if isinstance(blueprint, AdminApi)
    ]
    return document([operation for each in apis for operation in each.operations])


def _alternatives(kind: Any) -> tuple[Any, ...]:
    """msgspec describes no union of structs without tags."""
    return get_args(kind) if isinstance(kind, UnionType) else (kind,)


def document(operations: list[Operation]) -> dict[str, Any]:
    used = [ErrorResponse, *(kind for each in operations for kind in (each.request, each.response))]
    types = [each for kind in used if kind not in (None, Response) for each in _alternatives(kind)]
    schemas, components = msgspec.json.schema_components(
        types, ref_template="#/components/schemas/{name}"
    )

    def content(kind: Any) -> dict[str, Any]:
        if kind is Response:
            return {"content": {"text/plain": {"schema": {"type": "string"}}}}
        first, *others = (schemas[types.index(each)] for each in _alternatives(kind))
        schema = {"anyOf": [first, *others]} if others else first
        return {"content": {"application/json": {"schema": schema}}}

    paths: dict[str, dict[str, Any]] = {}
    for operation in operations:
        path = _PARAMETER.sub(r"{\1}", operation.path)
        entry = {
            "operationId": operation.name,
            "description": operation.description,
            "parameters": [
                {"name": name, "schema": msgspec.json.schema(kind)}
                | ({"in": "path", "required": True} if f"{{{name}}}" in path else {"in": "query"})
                for name, kind in operation.parameters.items()
            ],
            "responses": {
                str(operation.status): {"description": "Success.", **content(operation.response)},
                "default": {"description": "An error.", **content(ErrorResponse)},
            },
        }
        if operation.request is not None:
            entry["requestBody"] = {"required": True, **content(operation.request)}
        paths.setdefault(path, {})[operation.method.lower()] = entry
    return {
        "openapi": "3.1.0",
        "info": {"title": "warmroute admin API", "version": version("warmroute")},
        "paths": paths,
        "security": [{"admin_token": []}, {}],
        "components": {
            "schemas": components,
            "securitySchemes": {"admin_token": {"type": "http", "scheme": "bearer"}},
        },
    }
