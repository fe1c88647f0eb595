"""The language model on Triton's protocol. It has no network, but depends on all of its context."""

import asyncio
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, asynccontextmanager, contextmanager
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tritonclient.utils import InferenceServerException
from websockets.sync.client import connect

from ropeway import InferenceEngine
from ropeway.server.triton import language_model
from ropeway.storage.directory import StateDirectory
from tests.support.fake_executor import TOKENIZER, FakeExecutor, run_alone
from tests.support.http_server import serving, wait_until
from tests.support.repository_server import fetch, steer
from tests.support.services import service_of
from tests.support.triton_in_process import LANGUAGE_MODEL, kserve

SAMPLING = {"max_tokens": 5, "seed": 0, "ignore_eos": True}
START_ERROR = "must specify the START flag"


def answers_to(*texts):
    """What each text gets, if it is appended to those before it and their answers."""
    context, answers = [], []
    for text in texts:
        context += TOKENIZER.encode(text)
        answer = run_alone(context, SAMPLING["max_tokens"])
        context += answer
        answers.append(TOKENIZER.decode(answer))
    return answers


def generate(server, text, sequence_id=0, flags="", **fields):
    """The output or, for an error, its status and message."""
    body = {"text_input": text, "parameters": SAMPLING | steer(sequence_id, flags) | fields}
    status, answer = fetch(f"{server.url}/v2/models/{LANGUAGE_MODEL}/generate", body)
    return json.loads(answer)["text_output"] if status == 200 else f"{status} {answer}"


def tensors(text, **more):
    texts = {"text_input": text, "sampling_parameters": json.dumps(SAMPLING)}
    arrays = {name: np.array([value.encode()], object) for name, value in texts.items()}
    return arrays | {name: np.array([value]) for name, value in more.items()}


def new_engine():
    return InferenceEngine(
        FakeExecutor(vocab_size=1000, max_model_len=128, identity=lambda: b"fake")
    )


@contextmanager
def steps_held(engine):
    """Yields an event that is set once a step waits."""
    entered, released = threading.Event(), threading.Event()
    engine._executor.before_step = lambda _: (entered.set(), released.wait(30))
    try:
        yield entered
    finally:
        released.set()


@pytest.fixture(scope="module")
def language_server():
    with kserve(engine=new_engine()) as server:
        yield server


@pytest.fixture
def server(language_server):
    yield language_server
    language_server.wait_for_metric("ropeway_sequence_open", LANGUAGE_MODEL, 0)


def test_it_is_in_the_index_under_a_name_with_a_slash(client):
    index = client.triton.get_model_repository_index()
    assert LANGUAGE_MODEL in str(index)
    assert client.triton.is_model_ready(LANGUAGE_MODEL, "1")
    assert "text_output" in str(client.triton.get_model_metadata(LANGUAGE_MODEL))
    with pytest.raises(InferenceServerException, match="as long as the server runs"):
        client.triton.unload_model(LANGUAGE_MODEL)


def test_a_request_without_an_id_stands_alone_on_every_route(server, client):
    (expected,) = answers_to("red green")
    result = client.infer(LANGUAGE_MODEL, tensors("red green"))
    assert result.as_numpy("text_output").item().decode() == expected
    assert result.as_numpy("finish_reason").item() == b"length"
    assert result.as_numpy("num_output_tokens").item() == 5
    assert generate(server, "red green", exclude_input_in_output=False) == f"red green{expected}"


@pytest.mark.parametrize("seed", [None, 7, -7, 2**64 - 2])
def test_the_last_outputs_tell_the_fingerprint_and_a_seed_that_repeats_it(server, client, seed):
    def ask(**sampling):
        parameters = json.dumps(SAMPLING | {"temperature": 1} | sampling)
        inputs = tensors("red") | {"sampling_parameters": np.array([parameters.encode()], object)}
        result = client.infer(LANGUAGE_MODEL, inputs)
        return [result.as_numpy(name) for name in ("text_output", "system_fingerprint", "seed")]

    [text], [fingerprint], [told] = ask(seed=seed)
    assert fingerprint.decode() == server.engine.model.system_fingerprint()
    assert seed is None or int(told) == seed % 2**64
    assert ask(seed=int(told))[0] == text != ask(seed=int(told) ^ 1)[0]
    assert ask(temperature=0)[2] is None


def test_the_first_releases_outputs_keep_their_places(server):
    response = server.grpc.infer(LANGUAGE_MODEL, tensors("red")).get_response()
    counts = [f"num_{kind}_tokens" for kind in ("input", "cached", "output")]
    assert [output.name for output in response.outputs[:5]] == [
        "text_output",
        "finish_reason",
        *counts,
    ]
    assert len(response.raw_output_contents) == len(response.outputs)


def test_streams_join_to_the_whole_answer(server, stream):
    (expected,) = answers_to("red green")
    body = {"text_input": "red green", **SAMPLING}
    lines = server.fetch(f"/v2/models/{LANGUAGE_MODEL}/generate_stream", body)[1].split("\n\n")
    events = [json.loads(line.removeprefix("data: ")) for line in lines[:-1]]
    assert "".join(event["text_output"] for event in events) == expected
    assert [event.get("finish_reason") for event in events][-1] == "length"

    stream.send(LANGUAGE_MODEL, tensors("red green", stream=True))
    results = [stream.receive()]
    while results[-1].as_numpy("finish_reason") is None:
        results.append(stream.receive())
    assert b"".join(r.as_numpy("text_output").item() for r in results).decode() == expected


def test_the_requests_of_a_sequence_append_in_order_though_sent_at_once(stream):
    turns = {"a": ("one", " two", " three"), 7: ("uno", " dos", " tres")}
    for turn, flags in enumerate(["S", "", "E"]):
        for key, texts in turns.items():
            stream.send(LANGUAGE_MODEL, tensors(texts[turn]), key, flags, request_id=str(key))
    results = [stream.receive() for _ in range(6)]
    for key, texts in turns.items():
        own = [r for r in results if r.get_response().id == str(key)]
        assert [r.as_numpy("text_output").item().decode() for r in own] == answers_to(*texts)


def test_a_sequence_lives_as_the_batchers_do(server):
    assert START_ERROR in generate(server, "one", "a")
    assert "non-empty correlation ID" in generate(server, "one", 0, "S")
    generate(server, "forgotten", "a", "S")
    first = generate(server, "one", "a", "S")
    assert generate(server, "雨" * 42, "a").startswith("400")  # It fits only without the context.
    assert [first, generate(server, " two", "a")] == answers_to("one", " two")
    assert generate(server, "", "a", "E") == ""
    assert START_ERROR in generate(server, " three", "a")


def test_a_cancelled_request_leaves_the_context_as_it_was(server):
    first = generate(server, "one", "a", "S")
    with steps_held(server.engine) as entered:
        with server.stream() as stream:
            stream.send(LANGUAGE_MODEL, tensors(" never mind"), "a")
            assert entered.wait(30)
        wait_until(lambda: 'reason="CANCELED",version="1"} 1' in server.fetch("/metrics")[1])
    assert [first, generate(server, " two", "a", "E")] == answers_to("one", " two")


def test_a_start_sent_behind_other_requests_begins_anew_after_them(stream):
    for text, flags in (("one", "S"), (" two", ""), ("three", "S"), (" four", "E")):
        stream.send(LANGUAGE_MODEL, tensors(text), "a", flags)
    expected = answers_to("one", " two") + answers_to("three", " four")
    assert [text.decode() for text in stream.values(4, "text_output")] == expected


def test_open_sequences_are_bounded(server, monkeypatch):
    monkeypatch.setattr(language_model, "MAX_OPEN_SEQUENCES", 1)
    generate(server, "one", "a", "S")
    assert generate(server, "one", "b", "S").startswith("503")
    generate(server, "", "a", "E")
    assert [generate(server, "one", "b", "SE")] == answers_to("one")


NAMES = st.sampled_from(
    [
        "max_tokens",
        "min_tokens",
        "top_k",
        "seed",
        "temperature",
        "top_p",
        "min_p",
        "repetition_penalty",
        "presence_penalty",
        "stop",
        "stop_token_ids",
        "ignore_eos",
        "skip_special_tokens",
        "cache_salt",
        "stream",
        "n",
        "text_input",
    ]
)
SCALARS = st.sampled_from([None, True, 0, 1, -1, 0.5, 2**63, 1e300, "", "3", "nan", "\0雨"])
VALUES = SCALARS | st.lists(SCALARS | st.just([]), max_size=2) | st.just({"a": 1})


@settings(derandomize=True, deadline=None, max_examples=200, database=None)
@given(fields=st.dictionaries(NAMES, VALUES, min_size=1, max_size=2), nested=st.booleans())
def test_no_parameter_is_a_server_error(language_server, fields, nested):
    body = {"text_input": "one", "max_tokens": 1}
    body |= {"sampling_parameters": fields} if nested else fields
    assert language_server.fetch(f"/v2/models/{LANGUAGE_MODEL}/generate", body)[0] in (200, 400)


def test_with_no_repository_or_grpc_it_starts_on_demand_and_idle_sequences_expire():
    with new_engine() as engine:
        service = service_of(engine, [LANGUAGE_MODEL], max_sequence_idle_s=0.05)
        with serving(service) as url:
            server = type("Server", (), {"url": url})
            assert "nv_inference" not in fetch(f"{url}/metrics")[1]
            assert [generate(server, "one", "a", "S")] == answers_to("one")
            expired = f'ropeway_sequence_expired_total{{model="{LANGUAGE_MODEL}",version="1"}} 1'
            wait_until(lambda: expired in fetch(f"{url}/metrics")[1])
            assert START_ERROR in generate(server, " two", "a")


def test_a_websocket_holds_a_context_and_starts_the_protocol_on_demand():
    def say(socket, text):
        given = {"name": "text_input", "datatype": "BYTES", "shape": [1], "data": [text]}
        socket.send(json.dumps({"inputs": [given], "parameters": {"max_tokens": 1}}))
        return {o["name"]: o["data"][0] for o in json.loads(socket.recv(20))["outputs"]}

    with (
        new_engine() as engine,
        serving(service_of(engine, [LANGUAGE_MODEL])) as url,
        connect(f"ws{url[4:]}/v2/models/{LANGUAGE_MODEL}/stream", proxy=None) as socket,
    ):
        first, second = say(socket, "one"), say(socket, "one")
    assert second["num_input_tokens"] > first["num_input_tokens"]


def test_a_start_that_the_engine_refuses_is_answered():
    with kserve(engine=new_engine()) as server:
        server.engine.drain()
        assert generate(server, "one", "a", "S").startswith("503")


@pytest.mark.parametrize("exit_timeout_s", [0, 30], ids=["cut short", "given time"])
def test_a_stop_saves_the_context_as_of_the_last_answer(tmp_path, exit_timeout_s):
    texts = ["one", " two", " three"] if exit_timeout_s else ["one", " three"]
    with StateDirectory.open(tmp_path) as directory, ThreadPoolExecutor() as threads:
        engine = new_engine()
        with kserve(
            engine=engine, state_directory=directory, exit_timeout_s=exit_timeout_s
        ) as server:
            generate(server, "one", "a", "S")
            entered, released = threading.Event(), threading.Event()
            engine._executor.before_step = lambda _: (entered.set(), released.wait(30))
            running = threads.submit(generate, server, " two", "a")
            assert entered.wait(30)

            def release():
                wait_until(lambda: not engine.is_accepting if exit_timeout_s else running.done())
                released.set()

            threads.submit(release)
        assert running.result().startswith("503") == (not exit_timeout_s)
        with kserve(engine=new_engine(), state_directory=directory) as server:
            assert generate(server, " three", "a") == answers_to(*texts)[-1]


@pytest.mark.parametrize(
    ("name", "most", "extra"),
    [
        ("stop", ["\0"] * 64, ["\0"]),
        ("stop", "\0" * 1024, "\0"),
        ("stop_token_ids", [1] * 1024, [1]),
        ("cache_salt", "s" * 1024, "s"),
    ],
    ids=["stop strings", "a stop string", "stop token ids", "salt"],
)
def test_the_limits_are_those_of_the_other_apis(language_server, name, most, extra):
    def ask(value):
        body = {"text_input": "one", "sampling_parameters": json.dumps(SAMPLING | {name: value})}
        return fetch(f"{language_server.url}/v2/models/{LANGUAGE_MODEL}/generate", body)

    assert ask(most)[0] == 200
    status, answer = ask(most + extra)
    assert status == 400
    assert f"{name} must have at most {len(most)}" in answer


def test_requests_get_503_for_as_long_as_another_service_drains():
    may_stop = threading.Event()

    @asynccontextmanager
    async def slow_to_drain():
        async with service.lifespan():
            yield
        await asyncio.to_thread(may_stop.wait, 30)

    with new_engine() as engine, ThreadPoolExecutor() as threads, ExitStack() as running:
        service = service_of(engine, ["m"])
        url = running.enter_context(serving(replace(service, lifespan=slow_to_drain)))
        assert fetch(f"{url}/v2/models/m")[0] == 200
        threads.submit(running.pop_all().close)
        running.callback(may_stop.set)
        wait_until(lambda: fetch(f"{url}/v2/models/m")[0] != 200)
        assert fetch(f"{url}/v2/models/m/generate", {"text_input": "one"})[0] == 503
