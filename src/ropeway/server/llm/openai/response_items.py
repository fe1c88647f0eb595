"""The items of a Responses conversation: as messages for a template, and as they are listed."""

import base64
from contextlib import suppress
from typing import Any

from ropeway.chat.conversation import Json, as_text, joined_text
from ropeway.chat.images import image_part_text, refuse_images
from ropeway.core.errors import refusal
from ropeway.server.llm.message_parts import tool_call
from ropeway.server.llm.openai.builtin_tools import call_arguments, output_text
from ropeway.server.llm.openai.tools import ToolSet, function_name

_TEXT_TYPES = ("input_text", "output_text", "text", "reasoning_text", "summary_text")
_UNREADABLE = ("image_generation_call", "compaction")  # The work of OpenAI's own models.
_OF_ASSISTANT = ("_call", "mcp_approval_request", "mcp_list_tools", "program")
_OF_USER = ("_output", "mcp_approval_response", "current_time_reminder")
_PACKED = "ropeway:"


def message_of(item: Any, field: str, tools: ToolSet) -> Json:
    """The message for one item. Tools that it brings are loaded into `tools`."""
    match item:
        case {"type": "function_call", "name": str(), "arguments": str(arguments)}:
            return _call(item, arguments, field)
        case {"type": "custom_tool_call", "name": str(), "input": str(text)}:
            return _call(item, {"input": text}, field)
        case {"type": "function_call_output" | "custom_tool_call_output", "output": output}:
            content = joined_text(output, f"{field}.output", _TEXT_TYPES)
            return {"role": "tool", "tool_call_id": item.get("call_id"), "content": content}
        case {"type": "shell_call" | "local_shell_call", "action": dict(fields)} | {
            "type": "apply_patch_call",
            "operation": dict(fields),
        }:
            name = item["type"].removesuffix("_call")
            return _call(item | {"name": name}, call_arguments(name, fields), field)
        case {"type": "shell_call_output" | "local_shell_call_output" | "apply_patch_call_output"}:
            call_id = item.get("call_id") or item.get("id")  # A local shell's has only `id`.
            return {"role": "tool", "tool_call_id": call_id, "content": output_text(item)}
        case {"type": "reasoning", **rest}:
            parts = rest.get("content") or _unpacked(rest.get("encrypted_content"))
            text = joined_text(parts or rest.get("summary") or "", f"{field}.content", _TEXT_TYPES)
            refuse_images(text, "reasoning holds only text")
            return {"role": "assistant", "content": "", "reasoning_content": text}
        case {"type": "computer_call_output"}:
            screenshot = item["output"] if isinstance(item.get("output"), dict) else {}
            return {"role": "user", "content": image_part_text(screenshot, f"{field}.output")}
        case {"type": "additional_tools" | "tool_search_output", "tools": [*definitions]}:
            functions = tools.load(definitions, f"{field}.tools")
            return {"role": "system", "content": as_text({"type": "new_tools", "tools": functions})}
        case {"role": "system" | "developer" | "user" | "assistant" as role, "content": parts}:
            content = joined_text(parts, f"{field}.content", _TEXT_TYPES)
            return {"role": "system" if role == "developer" else role, "content": content}
        case {"type": str(kind)} if kind in _UNREADABLE:
            raise refusal(field, f"has the type {kind!r}, which this model cannot read")
        case {"type": str(kind)} if not kind.startswith(("function_call", "custom_tool_call")):
            if kind.endswith(_OF_ASSISTANT + _OF_USER):  # The work of a tool that is not served.
                role = "assistant" if kind.endswith(_OF_ASSISTANT) else "user"
                return {"role": role, "content": as_text(item)}
    raise refusal(field, "must be a whole message, call, call's output or reasoning item")


def packed_reasoning(text: str) -> str:
    """A reasoning item's `encrypted_content`, which is all that some clients send back.

    It is only encoded: the client gets the same text in the clear.
    """
    return _PACKED + base64.b64encode(text.encode()).decode()


def listed(item: Json, item_id: str) -> Json:
    """An input item in its full form."""
    if "role" not in item or "content" not in item:
        return {"status": "completed", **item, "id": item_id}
    content = item["content"]
    if isinstance(content, str):
        part = {"type": "input_text", "text": content}
        answer = {"type": "output_text", "annotations": []}
        content = [part | answer if item["role"] == "assistant" else part]
    return {"status": "completed", **item, "type": "message", "id": item_id, "content": content}


def _unpacked(content: object) -> str:
    if isinstance(content, str) and content.startswith(_PACKED):
        with suppress(ValueError):
            return base64.b64decode(content.removeprefix(_PACKED)).decode()
    return ""


def _call(item: Json, arguments: object, field: str) -> Json:
    name = function_name(item.get("namespace"), item["name"])
    call = tool_call(item.get("call_id"), name, arguments, field)
    return {"role": "assistant", "content": "", "tool_calls": [call]}
