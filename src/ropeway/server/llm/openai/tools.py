"""OpenAI's kinds of tool, each as the plain function that a model is shown."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import pydantic_core

from ropeway.chat.conversation import Json, ToolChoice
from ropeway.core.errors import refusal
from ropeway.server.llm.message_parts import function_definition
from ropeway.server.llm.openai import builtin_tools
from ropeway.server.llm.unsupported import skip_tool

_GRAMMAR_HINT = " It must match this {} grammar:\n{}"


class DeclaredTool(NamedTuple):
    """A tool as the client knows it."""

    name: str
    namespace: str | None = None
    is_custom: bool = False
    """It takes free text, which the model writes as the one argument `input`."""
    is_builtin: bool = False
    """OpenAI defines it, and its name is its type."""


class ToolSet:
    """A request's callable tools, and the way back from the name that a model calls.

    Chat nests each definition under its type, and Responses does not.
    """

    def __init__(self, tools: Sequence[object]) -> None:
        self.functions: list[Json] = []
        self.callable: list[Json] = []
        """Those of `tools` that were not skipped."""
        self._declared: dict[str, DeclaredTool] = {}
        self._members: dict[str, list[str]] = {}
        self._by_bare_name: dict[str, str] = {}
        self._loaded: dict[str, Json] = {}
        for index, tool in enumerate(tools):
            if functions := self._read(tool, f"tools[{index}]"):
                assert isinstance(tool, dict)
                self.functions += functions
                is_function = tool["type"] == "function"
                self.callable.append({"type": "function", **functions[0]} if is_function else tool)

    def load(self, tools: Sequence[object], field: str) -> list[Json]:
        """Adds tools that an input item brings, and returns their functions."""
        loaded = [f for i, tool in enumerate(tools) for f in self._read(tool, f"{field}[{i}]")]
        self._loaded |= {function["name"]: function for function in loaded}
        return loaded

    @property
    def loaded_functions(self) -> list[Json]:
        """Those that only input items have brought."""
        listed = {function["name"] for function in self.functions}
        return [function for name, function in self._loaded.items() if name not in listed]

    def declared(self, function_name: str) -> DeclaredTool:
        return self._declared.get(function_name) or DeclaredTool(function_name)

    def choice(self, choice: object, *, parallel: bool | None) -> ToolChoice:
        match choice:
            case "none" | "auto" | "required":
                return ToolChoice(choice, None, parallel)
            case "any":  # Mistral's word
                return ToolChoice("required", None, parallel)
            case {"type": "allowed_tools", "allowed_tools": dict(nested)}:
                return self.choice({**nested, "type": "allowed_tools"}, parallel=parallel)
            case {"type": "allowed_tools", "mode": "auto" | "required" as mode, "tools": [*tools]}:
                return ToolChoice(mode, [n for tool in tools for n in self._named(tool)], parallel)
        if names := self._named(choice):
            return ToolChoice("required", names, parallel=False)
        raise refusal("tool_choice", "must be none, auto, required, a function, or allowed_tools")

    def _named(self, reference: object) -> list[str]:
        """The functions that a reference in `tool_choice` stands for."""
        match reference:
            case {"function": {"name": str(name)}} | {"custom": {"name": str(name)}}:
                return [name]
            case {"type": "namespace", "name": str(namespace)}:
                return self._members.get(namespace, [namespace])
            case {"type": "function" | "custom", "name": str(name), **rest}:
                name = function_name(rest.get("namespace"), name)
                return [name if name in self._declared else self._by_bare_name.get(name, name)]
            case {"type": str(kind)} if self.declared(kind).is_builtin:
                return [kind]
        return []

    def _read(self, tool: Any, field: str, namespace: str | None = None) -> list[Json]:
        match tool:
            case {"type": "function" | "custom" as kind}:
                fields = tool
                if isinstance(tool.get(kind), dict):
                    fields, field = tool[kind], f"{field}.{kind}"
                if kind == "custom":
                    fields = _as_function(fields)
                function = function_definition(fields, field, "parameters")
                declared = DeclaredTool(function["name"], namespace, kind == "custom")
                name = function["name"] = function_name(namespace, declared.name)
                self._declared[name] = declared
                if namespace:
                    self._members.setdefault(namespace, []).append(name)
                    self._by_bare_name.setdefault(declared.name, name)
                return [function]
            case {"type": "namespace", "tools": [*members]} if namespace is None:
                group = function_definition(tool, field, "parameters")
                functions = [
                    function
                    for index, member in enumerate(members)
                    for function in self._read(member, f"{field}.tools[{index}]", group["name"])
                ]
                if functions and (about := group.get("description")):  # Once is enough.
                    own = functions[0].get("description", "")
                    functions[0]["description"] = f"{own}\n\nAbout {group['name']}: {about}".strip()
                return functions
            case {"type": str(kind)} if builtin_tools.is_run_by_client(tool):
                self._declared[kind] = DeclaredTool(kind, is_builtin=True)
                return [dict(builtin_tools.FUNCTIONS[kind])]
            case {"type": str(kind)}:
                skip_tool(kind)
                return []
        raise refusal(field, "must have a `type`")


def function_name(namespace: object, name: str) -> str:
    """The name that a model calls. Not every call format could hold a dot."""
    return f"{str(namespace).removesuffix('__')}__{name}" if namespace else name


def custom_input(arguments: str) -> str:
    """The free text in a custom tool's arguments, even if they broke off."""
    with suppress(ValueError):
        match pydantic_core.from_json(arguments, allow_partial="trailing-strings"):
            case {"input": str(text)}:
                return text
    return arguments


def _as_function(custom: Json) -> Json:
    text: Json = {"type": "string", "description": "The tool's whole input, as plain text."}
    function = {key: custom.get(key) for key in ("name", "description")}
    match custom.get("format"):
        case {"grammar": dict(grammar)} | dict(grammar) if "definition" in grammar:
            syntax, rules = grammar.get("syntax"), grammar["definition"]
            text["description"] += _GRAMMAR_HINT.format(syntax, rules)
            if syntax == "regex":  # A schema has no keyword for Lark.
                text["pattern"], function["strict"] = f"^(?:{rules})$", True
    parameters = {"type": "object", "properties": {"input": text}, "required": ["input"]}
    return function | {"parameters": parameters}
