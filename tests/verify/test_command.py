"""`ropeway verify` on the files that `ropeway batch` writes."""

import hashlib
import json
from datetime import datetime

import llguidance
import pytest
import tokenizers
from openai.types.chat import ChatCompletion
from typer.testing import CliRunner

from ropeway import GenerationRequest, InferenceEngine
from ropeway.cli.main import app
from ropeway.engine.pipeline import RequestPipeline
from ropeway.models.language_model import PIPELINE_VERSION, GenerationDefaults
from ropeway.models.loading.loader import load_executor
from ropeway.text.tokenizer import Tokenizer
from tests.support.chat_models import TOOLS, TWO_CALLS, WEATHER, ChatExecutor
from tests.support.fake_executor import TOKENIZER, FakeExecutor, ScriptedExecutor
from tests.support.random_embedders import save_random_embedder, text_of

CHAT = {"messages": [{"role": "user", "content": "red"}]}
COMPLETION = "/v1/completions", {"prompt": "red", "max_tokens": 30}


def endless(**fields):
    """A model with no end token, or a drawn seed could end an answer at once."""
    return FakeExecutor(vocab_size=1000, generation_defaults=GenerationDefaults(), **fields)


class Files:
    """A batch's two files, and the model that the commands load."""

    def __init__(self, folder, monkeypatch):
        self.requests, self.answers = folder / "in.jsonl", folder / "out.jsonl"
        self.load = lambda: endless()
        monkeypatch.setattr(
            InferenceEngine, "from_pretrained", lambda *_, **__: InferenceEngine(self.load())
        )
        monkeypatch.setattr(
            "ropeway.models.loading.loader.load_executor", lambda *_, **__: self.load()
        )

    def record(self, *requests):
        lines = [
            {"custom_id": f"r{i}", "url": url, "body": body}
            for i, (url, body) in enumerate(requests)
        ]
        write(self.requests, lines)
        ran = CliRunner().invoke(app, ["batch", "m", str(self.requests), str(self.answers)])
        assert ", 0 failed" in ran.output, self.answers.read_text()
        self.results = [json.loads(line) for line in self.answers.read_bytes().splitlines()]
        return [result["response"]["body"] for result in self.results]

    def verify(self, *paths, flags=()):
        """The status and the output, with any edits to the bodies that `record` returned."""
        write(self.answers, self.results)
        paths = paths or (self.requests, self.answers)
        ran = CliRunner().invoke(app, ["verify", "m", *map(str, paths), *flags])
        return ran.exit_code, ran.output if ran.exit_code != 1 else str(ran.exception)


def write(path, lines):
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))


@pytest.fixture
def files(tmp_path, monkeypatch):
    return Files(tmp_path, monkeypatch)


def says(text, **fields):
    return lambda: ScriptedExecutor(TOKENIZER.encode(text), **fields)


def test_every_dialects_sampled_answers_are_verified_and_a_change_is_not(files):
    options = {"options": {"num_predict": 30}}
    bodies = files.record(
        ("/v1/completions", {"prompt": ["red", "red"], "n": 2, "echo": True, "logprobs": 2}),
        ("/v1/chat/completions", CHAT | {"n": 2, "seed": 3, "max_tokens": 30, "logprobs": True}),
        ("/v1/responses", {"input": "red", "max_output_tokens": 30}),
        ("/v1/messages", CHAT | {"max_tokens": 30}),
        ("/api/chat", CHAT | options),
        ("/api/generate", {"prompt": "red"} | options),
    )
    bodies[1] |= ChatCompletion.model_validate(bodies[1]).model_dump()  # as a client saves it
    bodies[1]["choices"][0]["my_score"] = 5
    del bodies[5]["context"]
    status, output = files.verify()
    assert (status, output[:37]) == (0, "6 verified, 0 different, 0 can't tell"), output
    bodies[0]["choices"][3]["text"] += "x"
    bodies[1]["choices"][1]["logprobs"]["content"][7]["logprob"] -= 1e-7
    bodies[2]["output"][0]["content"][0]["text"] += "x"
    bodies[3]["seed"] += 1
    bodies[4]["message"]["content"] = ""
    bodies[5]["eval_count"] += 1
    status, output = files.verify()
    assert (status, "0 verified, 6 different" in output) == (3, True), output
    assert "Line 2 ('r1'): token 8 " in output


def test_each_changed_token_is_named(files):
    words = ["one", "two", "red", "green", "one", "red", "two", "green"]
    files.load = says(" ".join(words))
    assert len(TOKENIZER.encode(" ".join(words))) == len(words)
    for index, body in enumerate(files.record(*[COMPLETION] * len(words))):
        body["choices"][0]["text"] = " ".join([*words[:index], "four", *words[index + 1 :]])
    *lines, _ = files.verify()[1].splitlines()
    assert [line.split()[4] for line in lines] == [str(n + 1) for n in range(len(words))]
    assert lines[2].endswith(
        "in choices[0].text: after 'one two' the record has ' four green one red two ', but the "
        "model gives ' red green one red two g'."
    )


@pytest.mark.parametrize("model", ["hermes", "mistral"])
def test_thoughts_and_calls(files, model):
    def load():
        executor = ChatExecutor(model)
        executor.say(TWO_CALLS[model])
        return executor

    files.load, chat = load, CHAT | {"tools": TOOLS, "max_tokens": 200}
    bodies = files.record(
        ("/v1/chat/completions", chat),
        ("/v1/chat/completions", chat | {"thinking_token_budget": 1, "tool_choice": "required"}),
        (
            "/v1/messages",
            chat | {"tools": [{"name": "weather", "input_schema": WEATHER["parameters"]}]},
        ),
    )
    assert files.verify()[0] == 0
    bodies[0]["choices"][0]["message"]["tool_calls"][0]["function"]["arguments"] = '{"city": "B"}'
    del bodies[1]["choices"][0]["message"]
    next(b for b in bodies[2]["content"] if "input" in b)["input"]["id"] = 0
    status, output = files.verify()
    assert (status, "3 different" in output) == (3, True), output
    assert ") differs, in choices[0].message.tool_calls[0].function.arguments" in output


def test_what_it_cannot_tell(files):
    bodies = files.record(*[COMPLETION] * 5)
    bodies[0]["system_fingerprint"] = "fp_other"
    del bodies[1]["system_fingerprint"], bodies[2]["seed"]
    files.results[3]["custom_id"] = "unknown"
    status, output = files.verify()
    assert (status, "1 verified, 0 different, 4 can't tell" in output) == (4, True), output
    for reason in ("is 'fp_other'", "no system_fingerprint", "has the seed", "No requests have"):
        assert reason in output


@pytest.mark.parametrize(
    ("then", "now", "reason"), [(20, 64, "--max-model-len 20"), (64, 20, "longer")]
)
def test_another_context_makes_no_true_answer_false(files, then, now, reason):
    files.load = lambda: endless(max_model_len=then)
    files.record(("/v1/completions", {"prompt": [[5], [6, 7]], "n": 2, "max_tokens": 40}))
    files.load = lambda: endless(max_model_len=now)
    status, output = files.verify()
    assert (status, reason in output) == (4, True), output


def test_a_seed_that_its_dialect_ignores_makes_no_true_answer_false(files):
    [body] = files.record((COMPLETION[0], COMPLETION[1] | {"options": {"seed": 3}}))
    assert body["seed"] != 3
    assert files.verify()[0] == 0


@pytest.mark.parametrize("key", ["refusal", "reasoning", "reasoning_content"])
def test_words_put_in_the_models_mouth(files, key):
    [body] = files.record(("/v1/chat/completions", CHAT | {"max_tokens": 3}))
    body["choices"][0]["message"][key] = "No."
    assert files.verify()[0] == 3


def test_a_servers_sampling_defaults(files):
    cooler = endless()
    cooler.model = cooler.model.with_sampling_defaults({"temperature": 0.5})
    files.load = lambda: cooler
    files.record(COMPLETION)
    files.load = lambda: endless()
    assert files.verify()[0] == 4
    assert files.verify(flags=["--override-generation-config", '{"temperature": 0.5}'])[0] == 0


def test_a_librarys_release_counts_only_for_requests_that_use_it(files, monkeypatch):
    files.load = lambda: FakeExecutor(vocab_size=1000)
    chosen = COMPLETION[1] | {"structured_outputs": {"choice": ["1", "2"]}}
    files.record(COMPLETION, (COMPLETION[0], chosen))
    assert files.verify()[0] == 0
    monkeypatch.setattr(llguidance, "__version__", "0")
    output = files.verify()[1]
    assert "Line 2 ('r1'): can't tell" in output
    assert "1 verified" in output
    monkeypatch.setattr(tokenizers, "__version__", "0")
    assert "2 can't tell" in files.verify()[1]


def test_vectors(files, tmp_path):
    save_random_embedder(folder := tmp_path / "bert", "bert")
    files.load = lambda: load_executor(folder, threads=1)
    texts = {"input": [text_of(3), text_of(20)]}
    bodies = files.record(
        ("/v1/embeddings", texts),
        ("/v1/embeddings", texts | {"encoding_format": "base64"}),
        ("/api/embed", texts),
    )
    assert files.verify(flags=["--default-chat-template-kwargs", '{"a": 1}'])[0] == 0
    bodies[0]["data"][1]["embedding"][2] *= 1.000001
    bodies[1]["data"][0]["embedding"] = bodies[1]["data"][1]["embedding"]
    bodies[2]["embeddings"].pop()
    status, output = files.verify()
    assert (status, "3 different" in output) == (3, True), output
    assert "data[1].embedding[2] differs" in output
    files.load = lambda: load_executor(folder, threads=1, max_model_len=10)
    assert "3 can't tell" in files.verify()[1]


def test_a_dated_prompt_is_replayed_on_its_day(files, monkeypatch):
    then = datetime(2025, 3, 1, 23)
    tokenizer = Tokenizer(
        TOKENIZER.backend, {}, "{{ strftime_now('%F') }}{{ messages[0].content }}"
    )
    files.load = lambda: endless(tokenizer=tokenizer)
    monkeypatch.setattr("ropeway.chat.template.datetime", type("Then", (), {"now": lambda: then}))
    [body] = files.record(("/v1/chat/completions", CHAT | {"max_tokens": 9}))
    monkeypatch.setattr("ropeway.chat.template.datetime", datetime)
    body["created"] = 1740898800  # 07:00 UTC on the next day
    assert files.verify()[0] == 0
    del body["created"]
    assert files.verify()[0] == 4


def test_one_file_a_sorted_batch_and_files_that_are_neither(files, tmp_path):
    bodies = files.record(COMPLETION, COMPLETION)
    url, request = COMPLETION
    write(
        both := tmp_path / "both.jsonl",
        [{"url": url, "body": request, "response": b} for b in bodies],
    )
    assert files.verify(both)[0] == 0
    files.requests.write_text("\n".join(files.requests.read_text().splitlines()[::-1]))
    assert files.verify()[0] == 0
    for paths in ([files.requests], [files.answers, files.requests], [files.answers]):
        status, output = files.verify(*paths)
        assert (status, "input and then its output" in output) == (1, True), output


@pytest.mark.parametrize("value", [None, 5, -1, "x", [], [7], [{"text": 1}], {"a": 1}], ids=str)
def test_a_record_of_any_shape_gets_a_verdict(files, value):
    keys = ["choices", "usage", "created", "seed", "text", "token_ids", "logprobs", "finish_reason"]
    bodies = files.record(*[(COMPLETION[0], COMPLETION[1] | {"logprobs": 1})] * len(keys))
    for key, body in zip(keys, bodies, strict=True):
        (body if key in body else body["choices"][0])[key] = value
    status, output = files.verify()
    assert status == 3, output


def test_prompts_change_only_with_the_pipelines_version():
    """Or a true answer from an earlier release would be called different."""
    digest = hashlib.sha256()
    for model in ("no tools", "hermes", "always thinks", "llama", "mistral"):
        request = GenerationRequest(**CHAT, tools=TOOLS)
        prepared = RequestPipeline(ChatExecutor(model).model).prepare(request)
        digest.update(str(prepared.prompt_token_ids).encode())
    assert (PIPELINE_VERSION, digest.hexdigest()[:16]) == (1, "a4c054430b6c64b0")
