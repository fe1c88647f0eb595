"""The tools that OpenAI defines and the client runs: as functions, and as Responses' items."""

import json
from contextlib import suppress
from typing import Any

from ropeway.chat.conversation import Json

_TEXT = {"type": "string"}
_TEXTS = {"type": "array", "items": _TEXT, "minItems": 1}
_COUNT = {"type": "integer", "minimum": 1}


def _function(name: str, description: str, required: Json, **optional: Json) -> Json:
    parameters = {"type": "object", "properties": required | optional, "required": [*required]}
    # Strict, because their items are typed and have no place for arguments that don't fit.
    return {"name": name, "description": description, "parameters": parameters, "strict": True}


FUNCTIONS = {
    "shell": _function(
        "shell",
        "Runs shell command lines in order, and returns each one's output and exit code.",
        {"commands": _TEXTS},
        timeout_ms=_COUNT,
        max_output_length=_COUNT,
    ),
    "local_shell": _function(
        "local_shell",
        'Runs a program with its arguments, such as ["bash", "-c", "ls"], and returns its output.',
        {"command": _TEXTS},
        working_directory=_TEXT,
        timeout_ms=_COUNT,
        env={"type": "object", "additionalProperties": _TEXT},
    ),
    "apply_patch": _function(
        "apply_patch",
        "Creates, updates or deletes one file. To create, `diff` has every line after a `+`. To "
        "update, it has hunks without line numbers: a line `@@`, then lines that start with a "
        "space (context), `-` (removed) or `+` (added). To delete, it is empty.",
        {
            "operation": {"type": "string", "enum": ["create_file", "update_file", "delete_file"]},
            "path": _TEXT,
            "diff": _TEXT,
        },
    ),
}


def is_run_by_client(tool: Json) -> bool:
    """A shell in a container is OpenAI's to run."""
    match tool.get("environment"):
        case None | {"type": "local"}:
            return tool["type"] in FUNCTIONS
    return False


def call_fields(name: str, arguments: str) -> Json:
    """What a call's item has for its arguments. If they broke off, it asks for nothing."""
    given: Json = {}
    with suppress(ValueError):
        given = parsed if isinstance(parsed := json.loads(arguments), dict) else {}
    if name == "shell":
        action: Json = {"commands": [], "timeout_ms": None, "max_output_length": None}
        return {"action": action | given, "environment": None}
    if name == "local_shell":
        return {"action": {"type": "exec", "command": [], "env": {}} | given}
    operation = {"type": given.get("operation", "update_file"), "path": given.get("path", "")}
    if operation["type"] != "delete_file":
        operation["diff"] = given.get("diff", "")
    return {"operation": operation}


def call_arguments(name: str, fields: Json) -> Json:
    """The arguments that a call's `action` or `operation` stands for."""
    if name == "apply_patch":
        path, diff = fields.get("path"), fields.get("diff", "")
        return {"operation": fields.get("type"), "path": path, "diff": diff}
    return {
        key: value for key, value in fields.items() if key != "type" and value not in (None, {})
    }


def output_text(item: Json) -> str:
    """What a model reads of a call's output."""
    output: Any = item.get("output") or ""
    if item["type"] == "apply_patch_call_output":
        return f"{item.get('status', 'completed')}\n{output}".strip()
    return output if isinstance(output, str) else json.dumps(output, ensure_ascii=False)
