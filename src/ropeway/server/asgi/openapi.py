"""The OpenAPI description of a server's routes. Nothing imports this until it is asked for."""

import ast
import inspect
from collections.abc import Sequence
from functools import cache
from importlib import import_module
from importlib.metadata import version
from itertools import pairwise
from typing import Any

from pydantic import BaseModel
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue, models_json_schema
from pydantic_core import core_schema

from ropeway.core.sampling import SAMPLING_FIELDS, SamplingParams
from ropeway.server.http.described import JSON, DescribedRoute

_Json = dict[str, Any]

_ABOUT = (
    "The routes that this server has. Answers and errors have the shapes of the API that a route "
    "comes from. For a language model, null is the same as unset, and a field that is not listed "
    "is refused if it is known to change the answer, and otherwise ignored. Triton's gRPC API and "
    "the WebSocket at /v2/models/{name}/stream are not described here."
)
_TAG_OF_PREFIX = {
    "/v1/messages": "Anthropic",
    "/v1/": "OpenAI",
    "/v2": "Triton",
    "/api/": "Ollama",
    "/": "Server",
}
_KEY_SCHEMES = {
    "bearer": {"type": "http", "scheme": "bearer"},
    "header": {"type": "apiKey", "in": "header", "name": "x-api-key"},
}


def describe(routes: Sequence[DescribedRoute], has_keys: bool) -> _Json:
    names = sorted({name for route in routes for name in route.bodies})
    references, schemas = models_json_schema(
        [(_model(name), "validation") for name in names],
        ref_template="#/components/schemas/{model}",
        schema_generator=_WithDocstrings,
    )
    paths: dict[str, _Json] = {}
    for route in sorted(routes, key=lambda route: route.path_format):
        operation = _operation(route)
        if bodies := [references[_model(name), "validation"] for name in route.bodies]:
            schema = {"anyOf": bodies} if bodies[1:] else bodies[0]
            operation["requestBody"] = {"required": True, "content": {JSON: {"schema": schema}}}
        if has_keys and route.needs_key:
            operation["security"] = [{name: []} for name in _KEY_SCHEMES]
        for method in route.described_methods:
            paths.setdefault(route.path_format, {})[method.lower()] = operation
    return {
        "openapi": "3.1.0",
        "info": {"title": "Ropeway", "version": version("ropeway"), "description": _ABOUT},
        "paths": paths,
        "components": {"schemas": schemas.get("$defs", {}), "securitySchemes": _KEY_SCHEMES},
    }


def _operation(route: DescribedRoute) -> _Json:
    parameters = [
        {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
        for name in route.param_convertors
    ]
    if route.query:
        query = _model(route.query).model_json_schema(schema_generator=_WithDocstrings)
        parameters += [
            {"name": name, "in": "query", "description": field.pop("description"), "schema": field}
            for name, field in query["properties"].items()
        ]
    return {
        "summary": route.summary,
        "tags": [next(tag for at, tag in _TAG_OF_PREFIX.items() if route.path.startswith(at))],
        "parameters": parameters,
        "responses": {
            "200": {"description": "Success", "content": {t: {} for t in route.media_types}},
            "default": {"description": "An error, with its cause", "content": {JSON: {}}},
        },
    }


def _model(name: str) -> type[BaseModel]:
    module, _, attribute = name.partition(":")
    model: type[BaseModel] = getattr(import_module(f"ropeway.server.{module}"), attribute)
    return model


class _WithDocstrings(GenerateJsonSchema):
    """Describes a field by the docstring under it. Pydantic would read those at every start."""

    def model_schema(self, schema: core_schema.ModelSchema) -> JsonSchemaValue:
        described, model = super().model_schema(schema), schema["cls"]
        for name, field in described["properties"].items():
            if field.get("default", ...) is None:  # Null only stands for unset.
                del field["default"]
            texts = (_docstrings(each).get(name) for each in (*model.__mro__, SamplingParams))
            if text := next(filter(None, texts), None):
                if name in SAMPLING_FIELDS:
                    text += f" It is {SAMPLING_FIELDS[name].range.words}."
                field["description"] = text
        return described

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def normalize_name(self, name: str) -> str:
        words = name.removeprefix("ropeway.server.").removeprefix("llm.").split(".")
        return super().normalize_name("_".join(word.lstrip("_") for word in words))


@cache
def _docstrings(owner: type) -> dict[str, str]:
    if not owner.__module__.startswith("ropeway."):
        return {}
    return {
        ast.unparse(field.target): " ".join(str(text.value.value).split())
        for node in _statements(owner.__module__)
        if isinstance(node, ast.ClassDef) and node.name == owner.__name__
        for field, text in pairwise(node.body)
        if isinstance(field, ast.AnnAssign)
        and isinstance(text, ast.Expr)
        and isinstance(text.value, ast.Constant)
    }


@cache
def _statements(module: str) -> list[ast.stmt]:
    return ast.parse(inspect.getsource(import_module(module))).body
