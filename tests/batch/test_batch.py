import json
import subprocess

import pytest
from openai.types.chat import ChatCompletion
from typer.testing import CliRunner

from ropeway.batch.input_file import Line
from ropeway.batch.output_file import OutputFile
from ropeway.batch.runner import run_lines
from ropeway.cli.main import app
from ropeway.engine.engine import InferenceEngine
from ropeway.engine.scheduling.scheduler import StepScheduler
from ropeway.server.http.json_io import MAX_BODY_BYTES
from ropeway.serving.served_model import ServedModel
from tests.support.fake_executor import RAISES, TOKENIZER, ScriptedExecutor
from tests.support.http_server import ROPEWAY, wait_until


def request(custom_id, url="/v1/completions", **body):
    body = body or {"model": "another", "prompt": f"Item {custom_id}:", "max_tokens": 4, "seed": 1}
    return json.dumps({"custom_id": str(custom_id), "method": "POST", "url": url, "body": body})


def lines(count):
    return "".join(f"{request(i)}\n" for i in range(count)).encode()


def results(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def fake_engine(model=None, *, max_in_flight=2, **_):
    return InferenceEngine(ScriptedExecutor(TOKENIZER.encode("one two")), max_in_flight)


@pytest.fixture
def output(tmp_path):
    return tmp_path / "out.jsonl"


@pytest.fixture
def run(tmp_path, output, monkeypatch):
    monkeypatch.setattr(InferenceEngine, "from_pretrained", fake_engine)

    def run(content, model="fake"):
        (tmp_path / "in.jsonl").write_bytes(content)
        return CliRunner().invoke(app, ["batch", model, str(tmp_path / "in.jsonl"), str(output)])

    return run


def test_a_bad_line_gets_an_error_and_the_rest_go_on(run, output):
    chat = request("chat", "/v1/chat/completions", messages=[{"role": "user", "content": "red"}])
    bad = ["{", "[]", '{"url": 1}', request(1, "/v1/moderations"), request(2, prompt=[5] * 2000)]
    bad += [request(3, prompt=[RAISES]), request(4, prompt="x" * MAX_BODY_BYTES), "\udcff"]
    content = "\n".join(["", *bad, chat, request("last", "/v1/responses", input="red")])
    assert "10 results, 8 failed" in run(content.encode(errors="surrogateescape")).output
    *failures, answer, last = results(output)
    assert [f["error"]["message"][:7] for f in failures] == [f"Line {n}:" for n in range(2, 10)]
    assert (failures[4]["custom_id"], failures[4]["error"]["code"]) == (
        "2",
        "context_length_exceeded",
    )
    body = ChatCompletion.model_validate(answer["response"]["body"], strict=True)
    assert (body.choices[0].message.content, last["error"]) == ("one two", None)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (" \n", "holds no request"),
        (f"[{request(1)}, {request(2)}]", "is a JSON array"),
        (f"[\n{request(1)},\n{request(2)}\n]\n", "is a JSON array"),
        (json.dumps([json.loads(request(1))], indent=2), "is a JSON array"),
    ],
    ids=["empty", "on one line", "an item a line", "indented"],
)
def test_a_file_that_is_no_batch_is_refused_before_any_output(run, output, content, cause):
    ended = run(content.encode())
    assert (ended.exit_code, output.exists()) == (1, False)
    assert cause in str(ended.exception)


def test_a_batch_whose_every_line_fails_has_failed_and_still_has_when_resumed(run, output):
    for _ in range(2):
        ended = run(f"{request(1, '/v1/other')}\n{{\n".encode())
        assert (ended.exit_code, len(results(output))) == (1, 2)
        assert "Every request failed. Line 1: " in str(ended.exception)
        assert "url" in str(ended.exception)


def test_lines_that_a_dying_engine_ends_are_left_for_the_next_run(run, output, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(StepScheduler, "commit", lambda *_: 1 / 0)
        assert run(lines(1)).exit_code == 1
    assert "1 results, 0 failed" in run(lines(1)).output


def test_two_models_answers_are_not_mixed(run, output):
    run(lines(1))
    assert "was answered by fake, not other" in str(run(lines(2), "other").exception)
    assert len(results(output)) == 1
    assert "2 results, 0 failed" in run(lines(2), "./fake/").output


def test_a_file_as_people_save_it_is_the_same_batch(run, output):
    run(b"\xef\xbb\xbf" + lines(3).replace(b"\n", b" \r\n\r\n").rstrip())
    assert "3 results, 0 failed, 3 from an earlier run" in run(lines(3)).output
    assert "UTF-16" in str(run(lines(3).decode().encode("utf-16")).exception)


@pytest.mark.parametrize("extra_bytes", [-1, 0, 3, 200])
def test_it_resumes_wherever_the_output_was_cut(run, output, extra_bytes):
    run(lines(5))
    first_two = b"".join(output.read_bytes().splitlines(keepends=True)[:2])
    output.write_bytes(output.read_bytes()[: len(first_two) + extra_bytes])
    assert run(lines(5)).exit_code == 0
    assert [result["custom_id"] for result in results(output)] == list("01234")
    assert output.read_bytes().startswith(first_two) == (extra_bytes >= 0)


def test_an_output_that_is_not_this_batchs_is_left_alone(run, output):
    run(lines(2))
    for saved in (output.read_bytes(), b"my notes"):
        output.write_bytes(saved)
        assert "is not the result" in str(run(lines(2).replace(b"Item 1", b"Other")).exception)
        assert output.read_bytes() == saved


def test_requests_given_as_the_output_are_not_advised_away(run, output):
    output.write_bytes(lines(2))
    assert str(run(lines(2)).exception).endswith("request 1. Name another output file.")


def test_two_runs_cannot_share_an_output(run, output):
    with output.open("a+b") as file:
        OutputFile(file, output)
        assert "Another" in str(run(lines(1)).exception)


def test_it_reads_a_bounded_way_ahead():
    unread = iter(range(300))
    with fake_engine() as engine:
        batch = (Line(i, str(i), request(i), False) for i in unread)
        model = ServedModel("fake", engine.pipeline, engine.backend)
        for written, _ in enumerate(run_lines(model, batch, engine.max_in_flight)):
            assert 300 - unread.__length_hint__() - written <= 64
    assert written == 299


def test_a_killed_run_loses_and_repeats_nothing(tmp_path, output):
    (tmp_path / "in.jsonl").write_bytes(lines(60))
    command = [*ROPEWAY, "batch", "HuggingFaceTB/SmolLM2-135M-Instruct", tmp_path / "in.jsonl"]
    command += [output, "--max-in-flight", "4"]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        try:
            wait_until(lambda: output.exists() and b"\n" in output.read_bytes(), timeout_s=120)
        finally:
            process.kill()
    saved = output.read_bytes().rpartition(b"\n")[0]
    assert saved.count(b"\n") < 59
    subprocess.run(command, check=True, capture_output=True)
    assert output.read_bytes().startswith(saved)
    assert [(r["custom_id"], r["error"]) for r in results(output)] == [
        (str(i), None) for i in range(60)
    ]
