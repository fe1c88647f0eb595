"""Images through each API's own client."""

import base64
import json
import pickle
import threading
from dataclasses import replace
from types import SimpleNamespace

import anthropic
import httpx
import ollama
import openai
import pytest
from typer.testing import CliRunner

from ropeway import GenerationRequest, InferenceEngine
from ropeway.batch.input_file import Line
from ropeway.batch.runner import run_lines
from ropeway.cli.main import app
from ropeway.cluster.placement import Placement
from ropeway.engine.pipeline import RequestPipeline
from ropeway.models.vision import decoding
from ropeway.server.access import Caller
from ropeway.server.http import request_budget
from ropeway.server.llm.anthropic.messages import count_tokens
from ropeway.serving.served_model import ServedModel
from tests.support.fake_executor import ScriptedExecutor
from tests.support.http_server import serving
from tests.support.random_vision import asking, data_url, picture, saved
from tests.support.services import service_of

FILE = saved(picture(40, 10))
BASE64, URL = base64.b64encode(FILE).decode(), data_url(FILE)
CHAT_PART = {"type": "image_url", "image_url": {"url": URL, "detail": "auto"}}
INPUT_PART = {"type": "input_image", "image_url": URL}
BLOCK = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": BASE64}}
TEXT = {"type": "text", "text": "What?"}


def user(*parts):
    return [{"role": "user", "content": list(parts)}]


@pytest.fixture(scope="module")
def served(vision_model):
    folder = vision_model("idefics3")[0]
    with (
        InferenceEngine.from_pretrained(folder, threads=1, kv_cache_tokens=2048) as engine,
        serving(service_of(engine, [str(folder), "fake"])) as url,
    ):
        submitted, submit = [], engine.backend.submit
        engine.backend.submit = lambda r, *a, **k: submitted.append(r) or submit(r, *a, **k)
        yield SimpleNamespace(
            engine=engine,
            url=url,
            submitted=submitted,
            openai=openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0),
            anthropic=anthropic.Anthropic(base_url=url, api_key="none", max_retries=0),
            ollama=ollama.Client(url),
        )


def chat(served, messages):
    return served.openai.chat.completions.create(model="fake", messages=messages, max_tokens=1)


def test_every_dialect_gives_the_librarys_prompt(served, tmp_path):
    (path := tmp_path / "image.png").write_bytes(FILE)
    expected = served.engine.prepare(GenerationRequest(messages=[asking(path, "What?")]))
    served.submitted.clear()
    chat(served, user(CHAT_PART, TEXT))
    served.openai.responses.create(model="fake", input=user(INPUT_PART, TEXT), max_output_tokens=1)
    served.anthropic.messages.create(model="fake", messages=user(BLOCK, TEXT), max_tokens=1)
    options = {"num_predict": 1}
    served.ollama.chat(
        "fake", [{"role": "user", "content": "What?", "images": [FILE]}], options=options
    )
    generated = served.ollama.generate("fake", "What?", images=[FILE], options=options)
    body = {"messages": user(CHAT_PART, TEXT), "max_tokens": 1}
    line = json.dumps({"custom_id": "a", "url": "/v1/chat/completions", "body": body})
    model = ServedModel("fake", served.engine.pipeline, served.engine.backend)
    assert [each["error"] for each in run_lines(model, [Line(1, "1", line, False)], 1)] == [None]
    prompts = [(request.prompt_token_ids, request.images) for request in served.submitted]
    assert prompts == [(expected.prompt_token_ids, expected.images)] * 6
    counted = served.anthropic.messages.count_tokens(model="fake", messages=user(BLOCK, TEXT))
    assert counted.input_tokens == len(expected.prompt_token_ids)
    assert "vision" in served.ollama.show("fake").capabilities
    with pytest.raises(ollama.ResponseError, match="but not the image"):
        served.ollama.generate("fake", "And?", context=generated.context)


def test_tool_results_and_stored_responses_keep_their_images(served):
    served.submitted.clear()
    call = {"id": "c", "type": "function", "function": {"name": "look", "arguments": "{}"}}
    result = {"role": "tool", "tool_call_id": "c", "content": [TEXT, CHAT_PART]}
    chat(served, [*user(TEXT), {"role": "assistant", "tool_calls": [call]}, result])
    use = {
        "role": "assistant",
        "content": [{"type": "tool_use", "id": "c", "name": "look", "input": {}}],
    }
    result = {"type": "tool_result", "tool_use_id": "c", "content": [BLOCK]}
    served.anthropic.messages.create(
        model="fake", messages=[*user(TEXT), use, *user(result)], max_tokens=1
    )
    respond = served.openai.responses.create
    screenshot = {"type": "computer_screenshot", "image_url": URL}
    respond(
        model="fake",
        input=[{"type": "computer_call_output", "output": screenshot}],
        max_output_tokens=1,
    )
    items = [
        *user(TEXT),
        {"type": "function_call", "call_id": "c", "name": "look", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "c", "output": [INPUT_PART]},
    ]
    first = respond(model="fake", input=items, max_output_tokens=1, temperature=0)
    second = respond(model="fake", input="And?", previous_response_id=first.id, max_output_tokens=1)
    assert [[image.file for image in each.images] for each in served.submitted] == [[FILE]] * 5
    assert second.usage.input_tokens_details.cached_tokens > first.usage.input_tokens - 32


@pytest.mark.parametrize(
    ("url", "problem"),
    [
        ("https://example.invalid/cat.png", "fetches no URL"),
        ("file:///no/such/cat.png", "opens no path"),
        ("/no/such/cat.png", "opens no path"),
        (None, "must hold the image itself"),
        ("data:image/png;base64,é", "not valid base64"),
        (data_url(b"<svg/>"), "is not a PNG"),
        (data_url(FILE[:100]), "is a damaged image"),
    ],
    ids=["url", "file-url", "path", "none", "base64", "svg", "damaged"],
)
def test_a_bad_image_is_refused_by_name(served, url, problem):
    with pytest.raises(openai.BadRequestError, match=problem) as refused:
        chat(served, user(CHAT_PART, {"type": "image_url", "image_url": {"url": url}}))
    assert refused.value.param == "messages[0].content[1]"


def test_limits_and_places(served, monkeypatch):
    with pytest.raises(openai.BadRequestError, match="limit of 100 images"):
        chat(served, user(*[CHAT_PART] * 101))
    with pytest.raises(openai.BadRequestError, match="maximum context length"):
        chat(served, user(*[CHAT_PART] * 20))
    with pytest.raises(openai.BadRequestError, match="a system message can't have"):
        chat(served, [{"role": "system", "content": [CHAT_PART]}, *user(TEXT)])
    monkeypatch.setattr("ropeway.engine.image_reader.MAX_PIXELS_IN_ALL", 799)
    with pytest.raises(openai.BadRequestError, match=r"content\[1\]` takes the request's images"):
        chat(served, user(CHAT_PART, CHAT_PART))


def test_images_may_outgrow_the_limit_on_text(served, monkeypatch):
    for module in ("llm.openai.stored_responses", "llm.routes", "llm.body_size"):
        monkeypatch.setattr(f"ropeway.server.{module}.MAX_BODY_BYTES", 10_000)
        monkeypatch.setattr(f"ropeway.server.{module}.MAX_BYTES_WITH_IMAGES", 50_000)

    def post(path, **body):
        response = httpx.post(f"{served.url}/{path}", json=body, timeout=60)
        return response.status_code, response.text

    data = base64.b64encode(FILE + bytes(15_000)).decode()
    part = {"type": "input_image", "image_url": f"data:image/png;base64,{data}"}
    block = {"type": "image", "source": {"type": "base64", "data": data}}
    result = {"type": "tool_result", "tool_use_id": "c", "content": [block]}
    use = {
        "role": "assistant",
        "content": [{"type": "tool_use", "id": "c", "name": "f", "input": {}}],
    }
    messages = [*user(block), use, *user(result)]
    assert post("v1/messages", messages=messages, max_tokens=1)[0] == 200
    assert post("api/generate", prompt="?", images=[data], options={"num_predict": 1})[0] == 200
    stored = {"input": user(part), "max_output_tokens": 1}
    for _ in range(3):
        stored["previous_response_id"] = json.loads(post("v1/responses", **stored)[1])["id"]
    assert "continues a conversation that is larger" in post("v1/responses", **stored)[1]

    assert post("v1/messages", messages=user(*[block] * 3))[0] == 413
    status, text = post("v1/messages", messages=user(block, {"type": "text", "text": "a" * 10_000}))
    assert (status, "not counting images" in text) == (413, True)
    use["content"][0]["input"] = {"content": [block]}  # This is text to the model.
    assert post("v1/messages", messages=messages[1:])[0] == 413
    monkeypatch.setattr("ropeway.server.llm.routes.LARGE_BYTES", 10_000)
    monkeypatch.delattr("ropeway.server.llm.routes.parse_body")
    assert post("v1/completions", prompt=[1] * 6000)[0] == 413


def test_a_text_model_says_that_it_is_one():
    with InferenceEngine(ScriptedExecutor([1])) as engine, serving(service_of(engine)) as url:
        result = {"type": "tool_result", "tool_use_id": "c", "content": [BLOCK]}
        for path, part in [
            ("chat/completions", CHAT_PART),
            ("messages", BLOCK),
            ("messages", result),
        ]:
            response = httpx.post(f"{url}/v1/{path}", json={"messages": user(part)})
            assert response.status_code == 400
            assert "content[0]` is an image, but this model reads only text" in response.text


def test_images_are_decoded_off_the_loop_and_count_as_bytes_in_flight(served, monkeypatch):
    chat(served, user(TEXT))  # The next short body may be prepared on the loop.
    threads, decode, sizes = [], decoding.decode, []
    resize = request_budget.Lease.resize
    monkeypatch.setattr(
        decoding, "decode", lambda *a: threads.append(threading.current_thread()) or decode(*a)
    )

    def note_size(lease, size, *rest):
        sizes.append((size, threading.current_thread()))
        resize(lease, size, *rest)

    monkeypatch.setattr(request_budget.Lease, "resize", note_size)
    file = saved(picture(8, 8, seed=9))
    chat(served, user({"type": "image_url", "image_url": data_url(file)}))
    loop_thread = sizes[0][1]
    assert (len(threads), loop_thread in threads) == (2, False)
    assert (len(file), loop_thread) in sizes


def test_counting_tokens_does_not_show_what_another_key_has_sent(served, monkeypatch):
    decoded, decode = [], decoding.decode
    monkeypatch.setattr(decoding, "decode", lambda *a: decoded.append(a) or decode(*a))
    model = ServedModel("fake", served.engine.pipeline, served.engine.backend)
    for name in "aab":
        count_tokens(model, {"messages": user(BLOCK)}, Caller(id=name, secret=name.encode()))
    assert len(decoded) == 2


def test_a_router_prepares_what_a_replica_runs_and_spreads_other_images(served):
    def copied(value):
        return pickle.loads(pickle.dumps(value))

    router = RequestPipeline(copied(replace(served.engine.model, fingerprint=None, identity=None)))
    asked = [
        GenerationRequest(messages=[asking(picture(9, 9, s))], max_tokens=4, seed=1) for s in (1, 2)
    ]
    first, second = map(router.prepare, asked)
    adopted = served.engine.backend.adopt(copied(first), "id").result()
    assert adopted.token_ids == served.engine.submit(asked[0]).result().token_ids
    placement = Placement(8)
    for replica in "ab":
        placement.add_replica(replica, 4096)
    assert [placement.choose(r, {"a": 0, "b": 0}) for r in (first, second, second)] == list("abb")


def test_the_terminal_takes_images(vision_model, tmp_path):
    (path := tmp_path / "my image.png").write_bytes(FILE)
    (broken := tmp_path / "broken.png").write_bytes(FILE[:100])
    arguments = [str(vision_model("idefics3")[0]), "--max-tokens", "1", "--threads", "1"]
    lines = f"/image {tmp_path}/none\n/image {broken}\nWhat?\n/image '{path}'\nWhat?\n"
    chatted = CliRunner().invoke(app, ["chat", *arguments], input=lines)
    generated = CliRunner().invoke(app, ["generate", *arguments, "What?", "--image", str(path)])
    assert "Could not read" in chatted.stderr
    assert "damaged image" in chatted.stderr
    assert "[96 tokens in" in chatted.stderr
    assert "[96 tokens in" in generated.stderr
