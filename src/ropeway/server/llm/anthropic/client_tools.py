"""Tools that a client runs but declares only by type, since Claude knows their schemas by heart."""

from ropeway.chat.conversation import Json

_TEXT = {"type": "string"}
_VIEW_RANGE = {
    "type": "array",
    "items": {"type": "integer"},
    "minItems": 2,
    "maxItems": 2,
    "description": "The first and last line to show, counted from 1. -1 is the file's last.",
}
_FILE_ARGUMENTS = dict.fromkeys(("path", "file_text", "old_str", "new_str"), _TEXT) | {
    "insert_line": {"type": "integer", "description": "The line to insert after. 0 is the top."},
    "view_range": _VIEW_RANGE,
}
_FILE_COMMANDS = {
    "view": "shows the file or lists the folder at `path`",
    "create": "writes `file_text` to `path`",
    "str_replace": "replaces `old_str`, which must occur exactly once in `path`, with `new_str`",
    "insert": "puts `insert_text` into `path` after `insert_line`",
}


def _file_tool(about: str, commands: dict[str, str], arguments: Json, *required: str) -> Json:
    uses = (f"`{command}` {effect}." for command, effect in commands.items())
    properties = {"command": {"type": "string", "enum": [*commands]}, **_FILE_ARGUMENTS}
    schema = {"type": "object", "properties": properties | arguments}
    return {
        "description": " ".join([about, *uses]),
        "input_schema": schema | {"required": ["command", *required]},
    }


_BASH = {
    "description": "Runs a command in a bash session, which keeps its state between calls.",
    "input_schema": {
        "type": "object",
        "properties": {
            "command": _TEXT,
            "restart": {"type": "boolean", "description": "Starts a new session instead."},
        },
    },
}
_ABOUT_EDITOR = "Reads and edits text files."
_EDITOR = _file_tool(_ABOUT_EDITOR, _FILE_COMMANDS, {"insert_text": _TEXT}, "path")
_EARLY_COMMANDS = _FILE_COMMANDS | {"insert": "puts `new_str` into `path` after `insert_line`"}
_UNDO = {"undo_edit": "takes back the last edit of `path`"}
_EDITOR_WITH_UNDO = _file_tool(_ABOUT_EDITOR, _EARLY_COMMANDS | _UNDO, {}, "path")
_MEMORY = _file_tool(
    "Keeps notes between conversations, as files under /memories. View that folder before a task.",
    _FILE_COMMANDS | {"delete": "removes `path`", "rename": "moves `old_path` to `new_path`"},
    dict.fromkeys(("insert_text", "old_path", "new_path"), _TEXT),
)

CLIENT_TOOLS: dict[str, Json] = {
    "bash_20241022": _BASH,
    "bash_20250124": _BASH,
    "text_editor_20241022": _EDITOR_WITH_UNDO,
    "text_editor_20250124": _EDITOR_WITH_UNDO,
    "text_editor_20250429": _file_tool(_ABOUT_EDITOR, _EARLY_COMMANDS, {}, "path"),
    "text_editor_20250728": _EDITOR,
    "memory_20250818": _MEMORY,
}
"""Each type's `description` and `input_schema`."""
