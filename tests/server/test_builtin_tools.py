"""OpenAI's `shell`, `local_shell` and `apply_patch`, against its SDK's types."""

import json

import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from ropeway.server.llm.openai.builtin_tools import call_fields
from tests.server.test_agents_requests import calling, events_of, saying  # noqa: F401
from tests.server.test_dialects import HELLO, prompt_of

EXITED = [{"stdout": "blue", "stderr": "", "outcome": {"type": "exit", "exit_code": 0}}]
PATCH = {"path": "a", "diff": "+b"}


@pytest.mark.parametrize(
    ("name", "arguments", "fields", "output"),
    [
        ("shell", {"commands": ["ls", "pwd"]}, {"commands": ["ls", "pwd"]}, EXITED),
        ("local_shell", {"command": ["ls"]}, {"type": "exec", "command": ["ls"]}, "blue"),
        (
            "apply_patch",
            {"operation": "create_file"} | PATCH,
            {"type": "create_file"} | PATCH,
            "blue",
        ),
    ],
)
def test_a_call_goes_out_and_comes_back(saying, name, arguments, fields, output):  # noqa: F811
    server = saying(calling((name, arguments)))
    body = {"input": HELLO, "tools": [{"type": name}], "tool_choice": {"type": name}}
    if name == "local_shell":  # which OpenAI's `tool_choice` can't name
        body["tool_choice"] = "required"
    events = events_of(server, "/v1/responses", body)
    adapter = pydantic.TypeAdapter(ResponseStreamEvent)
    for event in events:
        adapter.validate_json(json.dumps(event), strict=True)
    assert [e["item"]["status"] for e in events if "item" in e] == ["in_progress", "completed"]
    for response in (events[-1]["response"], server.http.post("/v1/responses", json=body).json()):
        Response.model_validate(response)
        (call,) = response["output"]
        assert call["type"] == f"{name}_call"
        assert fields.items() <= (call.get("action") or call["operation"]).items()
    key = "id" if name == "local_shell" else "call_id"
    result = {"type": f"{name}_call_output", key: call["call_id"], "output": output}
    prompt = prompt_of(server, "/v1/responses", body | {"input": [*HELLO, call, result]})
    assert json.dumps(arguments) in prompt
    assert "blue" in prompt.rpartition("<tool_response>")[2]


def test_a_call_that_broke_off_asks_for_nothing():
    assert call_fields("shell", '{"commands": ["rm a')["action"]["commands"] == []
    assert call_fields("apply_patch", '{"path": "a", "diff": "-')["operation"]["path"] == ""
