"""How large a body may be: `MAX_BODY_BYTES` for its text, and more for its images."""

from collections.abc import Mapping
from typing import Any

from ropeway.chat.images import is_image_part, source_of
from ropeway.server.http.json_io import MAX_BODY_BYTES
from ropeway.server.http.request_body import BodyTooLargeError

MAX_BYTES_WITH_IMAGES = 64 << 20  # A chat sends all its photos again with each turn.

# What holds parts. In anything else, such as a call's arguments, an image would be read as text.
_HOLDERS = (
    *(None, "message", "tool_result"),
    *("function_call_output", "custom_tool_call_output", "computer_call_output"),
)
_APART = ", not counting images"


def check_unparsed(body: bytes) -> None:
    """Parsing takes memory for each value, so a body has no more of them for having images."""
    if len(body) > MAX_BODY_BYTES and body.count(b",") > MAX_BODY_BYTES // 2:
        raise BodyTooLargeError(MAX_BODY_BYTES, _APART)


def check_text(fields: Mapping[str, Any], size_bytes: int) -> None:
    """For a parsed body, whose nesting has been checked."""
    if size_bytes > MAX_BODY_BYTES:
        chat = [fields.get("messages"), fields.get("input"), {"images": fields.get("images")}]
        if size_bytes - (found_bytes := image_bytes(chat)) > MAX_BODY_BYTES:
            raise BodyTooLargeError(MAX_BODY_BYTES, _APART if found_bytes else "")


def image_bytes(value: object) -> int:
    """The length of the images' base64 in these messages or items, of any dialect."""
    if isinstance(value, list):
        return sum(image_bytes(each) for each in value if isinstance(each, list | dict))
    if not isinstance(value, dict):
        return 0
    if is_image_part(value) or value.get("type") == "computer_screenshot":
        return len(source) if isinstance(source := source_of(value), str) else 0
    if value.get("type") not in _HOLDERS:
        return 0
    images = value["images"] if isinstance(value.get("images"), list) else ()  # Ollama's
    own_bytes = sum(len(each) for each in images if isinstance(each, str))
    return own_bytes + image_bytes(value.get("content")) + image_bytes(value.get("output"))
