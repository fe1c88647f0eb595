"""One server, several real models."""

import json
import shutil
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from datetime import UTC, datetime, timedelta
from unittest import mock

import httpx
import ollama
import pytest
from prometheus_client.parser import text_string_to_metric_families
from typer.testing import CliRunner

from ropeway.cli.main import app
from ropeway.compute.cpu.device import DEVICE
from ropeway.compute.cpu.executor import CpuExecutor
from ropeway.compute.cpu.memory_budget import MemoryBudget
from ropeway.compute.cpu.weights import PackedWeights
from ropeway.core import cancellation
from ropeway.server.startup import Listeners, load_service
from ropeway.serving import registry
from ropeway.storage.directory import StateDirectory
from ropeway.text.tokenizer import Tokenizer
from tests.support.http_server import serving, wait_until
from tests.support.lora_files import write_tiny_adapter
from tests.support.tiny_models import write_tiny_model

REQUEST = {"prompt": "red green", "max_tokens": 12, "seed": 1, "logprobs": 2, "ignore_eos": True}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for name, family in {"a": "llama", "b": "qwen2", "c": "qwen3"}.items():
        write_tiny_model(folder / name, family)
    write_tiny_adapter(folder / "tuned", folder / "a")
    return folder


class Client(httpx.Client):
    def ask(self, model, **fields):
        return self.post("/v1/completions", json=REQUEST | {"model": model} | fields)

    def bits(self, model, **fields):
        return self.ask(model, **fields).raise_for_status().json()["choices"]

    def metric(self, name):
        families = list(text_string_to_metric_families(self.get("/metrics").text))
        assert len(families) == len({family.name for family in families})
        samples = (sample for family in families for sample in family.samples)
        return {s.labels["model"]: s.value for s in samples if s.name == f"ropeway_{name}"}

    def loaded(self):
        return {name for name, value in self.metric("model_loaded").items() if value}


@pytest.fixture
def start(folder, monkeypatch):
    """Runs `ropeway serve` with these arguments in a thread, in place of the one before."""
    monkeypatch.chdir(folder)

    def start(*arguments):
        stack.close()
        seen = []
        arguments = ["serve", *map(str, arguments), "--threads=1", "--exit-timeout-secs=0"]
        result = CliRunner().invoke(app, arguments, obj=lambda got, _: seen.append(got))
        assert seen, result.output
        path = seen[0].state_dir
        directory = path and stack.enter_context(StateDirectory.open(path))
        service = load_service(seen[0], Listeners(None, None, None), directory, stack)
        url = stack.enter_context(serving(service))
        return stack.enter_context(Client(base_url=url, timeout=60))

    with ExitStack() as stack:
        yield start


@pytest.fixture
def hold(monkeypatch):
    """Steps wait while this event is clear."""
    may_step, step = threading.Event(), CpuExecutor.step
    may_step.set()
    monkeypatch.setattr(CpuExecutor, "step", lambda *given: may_step.wait(60) and step(*given))
    yield may_step
    may_step.set()


def test_a_request_has_the_same_bits_whichever_models_are_loaded_or_busy(start):
    alone = {name: start(name).bits(name) for name in "abc"}
    assert alone["a"] != alone["b"] != alone["c"]
    for flags in ([], ["--max-loaded-models=2"]):
        client, names = start("a", "b", "c", *flags), "abc" * 4
        assert client.loaded() == set()
        with ThreadPoolExecutor(6) as pool:
            assert list(pool.map(client.bits, names)) == [alone[name] for name in names]
        assert len(client.loaded()) == (2 if flags else 3)
        assert client.metric("ticks_total").keys() == client.loaded()


def test_a_swap_waits_for_a_stream_and_then_serves_all_who_stayed(start, hold):
    client = start("a", "b", "c", "--max-loaded-models=1")
    expected = client.bits("a")[0]["text"]
    hold.clear()
    with ThreadPoolExecutor() as pool:
        stream = pool.submit(client.ask, "a", stream=True)
        wait_until(lambda: client.metric("requests_running")["a"])
        with socket.create_connection((client.base_url.host, client.base_url.port)) as leaver:
            body = b'{"model": "c", "prompt": "x"}'
            leaver.sendall(b"POST /v1/completions HTTP/1.1\r\nHost: x\r\n")
            leaver.sendall(b"Content-Length: %d\r\n\r\n%s" % (len(body), body))
            wait_until(lambda: client.metric("model_requests_waiting")["c"])
        wait_until(lambda: not client.metric("model_requests_waiting")["c"])
        others = [pool.submit(client.ask, name, user="long " * 1000) for name in "bc"]
        wait_until(lambda: sum(client.metric("model_requests_waiting").values()) == 2)
        assert client.loaded() == {"a"}
        hold.set()
        *events, _ = filter(None, stream.result().text.split("\n\n"))
        assert "".join(json.loads(e[6:])["choices"][0]["text"] for e in events) == expected
        assert [other.result().json()["model"] for other in others] == ["b", "c"]


def test_the_wait_for_a_swap_is_bounded_as_a_queue_is(start, hold):
    client = start("a", "b", "--max-loaded-models=1", "--max-queue-size=1")
    hold.clear()
    with ThreadPoolExecutor() as pool:
        running = pool.submit(client.ask, "a")
        wait_until(lambda: client.metric("requests_running").get("a"))
        waiting = pool.submit(client.ask, "b")
        wait_until(lambda: client.metric("model_requests_waiting")["b"])
        assert client.ask("b").status_code == 429
        hold.set()
        assert running.result().is_success
        assert waiting.result().is_success


def test_memory_decides_what_stays_and_never_a_models_context(start, tmp_path, monkeypatch):
    # Each takes 1 KB a token. The runtime's own share is 250 MB.
    for name in ("x", "y"):
        write_tiny_model(tmp_path / name, "llama", max_position_embeddings=1 << 20)
    monkeypatch.setattr(DEVICE, "memory", MemoryBudget(lambda: 400_000_000))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "c.toml").write_text('[[models]]\nmodel = "./x"\nkv-cache-tokens = 900_000')
    client = start("x", "y", "--config=c.toml")
    client.bits("x"), client.bits("y")
    contexts = [model["max_model_len"] for model in client.get("/v1/models").json()["data"]]
    assert contexts[0] == contexts[1]
    assert client.loaded() == {"y"}
    assert "A KV cache of 900000 tokens needs" in client.ask("./x").text
    assert client.loaded() == {"y"}


def test_an_idle_model_gives_its_memory_back(start, monkeypatch):
    monkeypatch.setattr(DEVICE, "memory", MemoryBudget())
    client = start("a", "--keep-alive-secs=0.05")
    first = client.bits("a")
    wait_until(lambda: not (client.loaded() or DEVICE.memory.firm_bytes))
    assert client.bits("a") == first
    assert start("a").loaded() == {"a"}


def test_a_tokenizer_is_kept_over_an_unload_until_its_files_change(start, folder, tmp_path):
    model = shutil.copytree(folder / "a", tmp_path / "a")
    client = start(model, "--keep-alive-secs=0")

    def token_count():
        body = {"messages": [{"role": "user", "content": "hi"}]}
        count = client.post("/tokenize", json=body).json()["count"]
        wait_until(lambda: not client.loaded())
        return count

    with mock.patch.object(Tokenizer, "from_folder", wraps=Tokenizer.from_folder) as read:
        assert token_count() == token_count() > 2
        assert read.call_count == 1
    (model / "chat_template.jinja").write_text("{{ messages[0].content }}")
    assert token_count() <= 2


def test_a_failed_load_tells_its_clients_and_harms_no_other(start, folder, tmp_path, monkeypatch):
    broken = shutil.copytree(folder / "b", tmp_path / "broken")
    (broken / "model.safetensors").unlink()
    client = start("a", broken, "--max-loaded-models=1")
    client.bits("a")
    monkeypatch.setattr(registry, "RETRY_AFTER_FAILURE_S", 0)
    answer = client.ask(str(broken))
    assert (answer.status_code, answer.json()["error"]["code"]) == (500, "model_load_failed")
    assert "model.safetensors is missing" in answer.text
    assert client.loaded() == {"a"}
    assert client.get("/health").is_success
    shutil.copy(folder / "b" / "model.safetensors", broken)
    assert client.ask(str(broken)).is_success


def test_a_client_can_name_only_what_is_served(start, folder):
    client = start("a", "b")
    for name in ("c", "./a", str(folder / "a"), "org/model"):
        answer = client.ask(name)
        assert (answer.status_code, "This server has 'a', 'b'." in answer.text) == (404, True)
    for headers in ({}, {"anthropic-version": "2023-06-01"}):
        assert [m["id"] for m in client.get("/v1/models", headers=headers).json()["data"]] == [
            *"ab"
        ]
    assert client.loaded() == set()
    assert client.ask("b:latest").json()["model"] == "b"


def test_with_no_model_it_follows_what_is_pulled(start, monkeypatch):
    pulled = ["a"]
    monkeypatch.setattr("ropeway.models.loading.library.runnable_names", lambda: pulled)
    client = start()
    assert client.ask("b").status_code == 404
    pulled[:] = ["b", "c"]
    assert client.ask("b").is_success
    pulled.clear()
    assert [model["id"] for model in client.get("/v1/models").json()["data"]] == ["b"]


def test_each_model_has_its_own_name_context_and_defaults(start, folder):
    (folder / "two.toml").write_text("""
        max-model-len = 64
        [[models]]
        model = "a"
        served-model-name = ["greedy", "alias"]
        max-model-len = 32
        override-generation-config = { temperature = 0 }
        [[models]]
        model = "a"
    """)
    client = start("--config=two.toml")
    assert client.bits("alias") == client.bits("a", temperature=0) != client.bits("a")
    assert [m["max_model_len"] for m in client.get("/v1/models").json()["data"]] == [32, 32, 64]


def test_sequences_responses_and_pages_outlast_swaps_and_a_restart(start, tmp_path):
    def go_on(name, is_start=False):
        parameters = {"sequence_id": 7, "sequence_start": is_start, "max_tokens": 3, "seed": 1}
        body = {"text_input": "red", "parameters": parameters}
        answer = client.post(f"/v2/models/{name}/generate", json=body).raise_for_status()
        return answer.json()["text_output"]

    def cached_tokens(name):
        usage = client.ask(name, prompt=list(range(70))).json()["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    expected = {}
    for name in "ab":
        client = start(name)
        expected[name] = [go_on(name, turn == 0) for turn in range(3)]
    arguments = "a", "b", "--max-loaded-models=1", "--state-dir", tmp_path
    client = start(*arguments)
    for turn in range(2):
        assert [go_on(name, turn == 0) for name in "ab"] == [expected[name][turn] for name in "ab"]
    made = client.post("/v1/responses", json={"model": "b", "input": "hi", "max_output_tokens": 2})
    client = start(*arguments)
    assert [go_on(name) for name in "ab"] == [expected[name][2] for name in "ab"]
    assert client.get(f"/v1/responses/{made.json()['id']}").json()["model"] == "b"
    assert [bool(cached_tokens(name)) for name in "aba"] == [False, False, True]


def test_ollamas_clients_see_load_and_unload_models(start):
    server = start("a", "b")
    url = str(server.base_url)
    client = ollama.Client(url)
    listed = [(m.model, m.details.family, m.size > 0) for m in client.list().models]
    assert listed == [("a:latest", "llama", True), ("b:latest", "qwen2", True)]
    assert client.show("b").modelinfo["qwen2.context_length"] > 0
    assert client.generate("b", keep_alive=0).done_reason == "unload"
    assert client.ps().models == []

    assert client.chat("a:latest", keep_alive=-1).done_reason == "load"
    server.bits("a")  # It names no `keep_alive`, so the one before holds.
    assert client.generate("b", "red", options={"num_predict": 1}, keep_alive="1h").load_duration
    left = client.ps().models[1].expires_at - datetime.now(UTC)
    assert timedelta(minutes=55) < left <= timedelta(hours=1)
    _, first, second = map(str.split, CliRunner().invoke(app, ["ps", url]).stdout.splitlines())
    assert (first[0], first[-1], second[0]) == ("a:latest", "forever", "b:latest")

    client.generate("a", keep_alive=0)
    client.generate("b", "red", options={"num_predict": 1}, keep_alive=0)
    wait_until(lambda: not client.ps().models)


def test_an_adapter_is_a_model_in_every_dialect(start):
    def texts(model):
        messages = [{"role": "user", "content": "red"}]
        greedy = {"model": model, "temperature": 0, "max_tokens": 16}
        chat, message, response, said, generated = (
            client.post(path, json=body).raise_for_status().json()
            for path, body in {
                "/v1/chat/completions": greedy | {"messages": messages},
                "/v1/messages": greedy | {"messages": messages},
                "/v1/responses": {"model": model, "temperature": 0, "max_output_tokens": 16}
                | {"input": "red"},
                "/api/chat": {"model": model, "messages": messages, "stream": False}
                | {"options": {"temperature": 0, "num_predict": 16}},
                f"/v2/models/{model}/generate": {"text_input": "red"}
                | {"parameters": {"temperature": 0, "max_tokens": 16}},
            }.items()
        )
        assert {one["model"] for one in (chat, message, response, said)} == {model}
        return [
            chat["choices"][0]["message"]["content"],
            message["content"],
            response["output"][0]["content"],
            said["message"]["content"],
            generated["text_output"],
        ]

    client = start("a", "--lora=t=tuned")
    assert [model["id"] for model in client.get("/v1/models").json()["data"]] == ["a", "t"]
    assert client.get("/api/tags").json()["models"][1]["name"] == "t:latest"
    assert all(base != tuned for base, tuned in zip(texts("a"), texts("t"), strict=True))


def test_an_adapter_comes_from_a_table_or_a_batchs_flag(start, folder, tmp_path):
    (folder / "lora.toml").write_text(
        '[[models]]\nmodel = "b"\n[[models]]\nmodel = "a"\nlora = ["t=tuned"]'
    )
    client = start("--config", folder / "lora.toml")
    served = [client.bits(name) for name in ("t", "a")]
    assert (client.loaded(), served[0] != served[1]) == ({"a"}, True)
    lines = [
        {"custom_id": name, "url": "/v1/completions", "body": REQUEST | {"model": name}}
        for name in ("t", "another")
    ]
    for count in (1, 2):  # The second run resumes.
        (tmp_path / "in").write_text("\n".join(map(json.dumps, lines[:count])))
        files = [str(tmp_path / "in"), str(tmp_path / "out")]
        CliRunner().invoke(app, ["batch", "a", *files, "--lora=t=tuned", "--threads=1"])
    results = map(json.loads, (tmp_path / "out").read_text().splitlines())
    assert [result["response"]["body"]["choices"] for result in results] == served


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("serve a --lora tuned", "NAME=PATH"),
        ("serve a --lora t=x --lora t=y", "Two adapters"),
        ("serve a --lora a=x", "both named"),
        ("serve a b --lora t=x", "Several models"),
        ("serve --lora t=x", "needs the MODEL"),
        ("generate a hi --lora s=x --lora t=y", "one adapter"),
    ],
)
def test_adapters_must_be_told_apart(arguments, words):
    assert words in CliRunner().invoke(app, arguments.split(), obj=lambda *_: None).output


def test_a_server_that_stops_calls_off_a_load(start, monkeypatch):
    packed, is_loading, pack = [], threading.Event(), PackedWeights.pack

    def slow_pack(*given):
        is_loading.set()
        assert cancellation._cancelled.get().wait(60)
        packed.append(pack(*given))

    monkeypatch.setattr(PackedWeights, "pack", slow_pack)
    url = start("a", "b").base_url.join("/v1/completions")
    reserved_bytes = DEVICE.memory.firm_bytes
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(httpx.post, url, json=REQUEST | {"model": "a"}, timeout=60)
        assert is_loading.wait(60)
        start("b", "c")
        assert waiting.result().status_code == 503
    assert packed == []
    assert DEVICE.memory.firm_bytes <= reserved_bytes
