"""The OpenAPI document, made from the schemas that the routes themselves use."""

from importlib.metadata import version
from typing import Any

import msgspec

from tailrace.service.http.routes import GENERATING, HEALTH, QUERIES, READY
from tailrace.service.openai.replies import ErrorBody


def document(guarded: bool) -> dict[str, Any]:
    """`guarded` says that the server has an API key, so routes are marked as needing it."""
    operations = (*GENERATING, *QUERIES, HEALTH, READY)
    types = [ErrorBody, *(t for o in operations for t in (o.response, o.body) if t)]
    schemas, components = msgspec.json.schema_components(
        types, ref_template="#/components/schemas/{name}"
    )

    def content(kind: object) -> dict[str, Any]:
        return {"application/json": {"schema": schemas[types.index(kind)]}}

    paths = {}
    for operation in operations:
        success = content(operation.response)
        if operation in GENERATING:
            success["text/event-stream"] = {}
        described: dict[str, Any] = {
            "summary": operation.summary,
            "responses": {
                "200": {"description": "Success", "content": success},
                "default": {"description": "An error", "content": content(ErrorBody)},
            },
        }
        if operation.body:
            described["requestBody"] = {"required": True, "content": content(operation.body)}
        if "{name" in operation.path:
            name = {"name": "name", "in": "path", "required": True, "schema": {"type": "string"}}
            described["parameters"] = [name]
        if guarded and operation not in (HEALTH, READY):
            described["security"] = [{"key": []}]
        paths[operation.path.replace(":path", "")] = {
            "post" if operation.body else "get": described
        }
    return {
        "openapi": "3.1.0",
        "info": {"title": "Tailrace", "version": version("tailrace")},
        "paths": paths,
        "components": {
            "schemas": components,
            "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}},
        },
    }
