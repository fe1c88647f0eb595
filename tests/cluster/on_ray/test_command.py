"""`ropeway serve --replicas 2 --ray-address`, through the stock clients."""

import os
import re
import signal
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path

import openai
import pytest
from tritonclient.utils import InferenceServerException

from tests.support.http_server import wait_until
from tests.support.ray_nodes import MODEL, running_replicas
from tests.support.repository_server import repository_server

KEY = {"authorization": "Bearer key"}


@pytest.fixture(scope="module")
def server(ray_address):
    flags = ["--replicas=2", "--threads=1", f"--ray-address={ray_address}", "--api-key=key"]
    flags += ["--max-in-flight=3", "--max-queue-size=2", "--speculate=off"]
    with repository_server(Path(__file__).parents[1] / "models", MODEL, *flags) as started:
        yield started
    assert started.process.returncode == 0, started.log
    assert not running_replicas()


@pytest.fixture
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="key", max_retries=0) as opened:
        yield opened
    wait_until(lambda: not any(metric(server, "ropeway_requests_running").values()))


def metric(server, name):
    """By replica. It is up to a second old."""
    pattern = rf'^{name}(?:{{.*replica="(\w+)".*}})? (\S+)$'
    found = re.findall(pattern, server.fetch("/metrics", headers=KEY)[1], re.MULTILINE)
    return {replica: float(value) for replica, value in found}


def complete(client, prompt, **fields):
    return client.completions.create(model=MODEL, prompt=prompt, **{"max_tokens": 1} | fields)


def test_the_replicas_are_on_two_nodes_behind_one_guarded_address(server):
    assert len({replica["node_id"] for replica in running_replicas().values()}) == 2
    assert server.fetch("/health")[0] == server.fetch("/v2/health/ready")[0] == 200
    for path in ("/v1/models", "/v2/models/whereabouts", "/dashboard/state", "/metrics"):
        assert (server.fetch(path)[0], server.fetch(path, headers=KEY)[0]) == (401, 200)


def test_a_prefix_goes_where_it_is_cached(client):
    prompts = [[100 + topic] * 64 for topic in range(3)]
    for prompt in prompts:
        complete(client, prompt)
    again = [complete(client, [*prompt, 5]).usage for prompt in prompts]
    assert [usage.prompt_tokens_details.cached_tokens for usage in again] == [64] * 3


def test_a_key_stays_with_its_replica_whatever_the_prompt(server, client):
    before = metric(server, "ropeway_generated_tokens_total")

    def new_tokens():
        now = metric(server, "ropeway_generated_tokens_total")
        return sorted(now[replica] - before[replica] for replica in now)

    for number in range(6):
        complete(client, [200 + number], extra_body={"prompt_cache_key": "one"}, max_tokens=50)
    wait_until(lambda: new_tokens()[1] >= 100)
    assert new_tokens()[0] < 10  # Reports lag, so an earlier test's few may be among them.


def test_a_chain_of_responses_is_read_once(client):
    fields = {"model": MODEL, "max_output_tokens": 16, "temperature": 0}
    earlier = client.responses.create(input="Name a colour.", **fields)
    for question in ("Another?", "And a third?"):
        later = client.responses.create(input=question, previous_response_id=earlier.id, **fields)
        assert later.usage.input_tokens_details.cached_tokens > earlier.usage.input_tokens - 16
        earlier = later
    assert client.responses.retrieve(earlier.id).output_text == earlier.output_text


def test_priority_backpressure_and_disconnects_reach_the_replica(server, client):
    fields = {"prompt_cache_key": "busy", "ignore_eos": True, "priority": "background"}

    def stream():
        return complete(client, "Once", stream=True, max_tokens=4000, extra_body=fields)

    with ThreadPoolExecutor(2) as pool, stream(), stream(), stream():
        waiting = [pool.submit(lambda: stream().close()) for _ in range(2)]
        wait_until(lambda: max(metric(server, "ropeway_requests_waiting").values()) == 2)
        with pytest.raises(openai.RateLimitError):
            stream()
        assert complete(client, "Hi", extra_body=fields | {"priority": "high"}).choices
        wait_until(lambda: max(metric(server, "ropeway_preemptions_total").values()))
    # The urgent one took the newer's place in the queue. Those who left made room for the older.
    assert {type(each.exception()) for each in waiting} == {type(None), openai.RateLimitError}


def test_sequences_spread_and_each_stays_put(server):
    ids = [1, 2, "three", "four"]
    for sequence_id in ids:
        server.http.infer("whereabouts", 1, sequence_id, "S", headers=KEY)
    with server.stream(headers=KEY) as stream:
        for flags in ("", "", "E"):
            for sequence_id in ids:
                stream.send("whereabouts", 10, sequence_id, flags, request_id=str(sequence_id))
        answers = {str(sequence_id): [] for sequence_id in ids}
        for _ in range(12):
            answer = stream.receive()
            answers[answer.get_response().id].append(answer)
    assert [[a.as_numpy("SUM").item() for a in each] for each in answers.values()] == [
        [11, 21, 31]
    ] * 4
    holders = [{a.as_numpy("PID").item() for a in each} for each in answers.values()]
    assert ([len(pids) for pids in holders], len(set.union(*holders))) == ([1] * 4, 2)


def test_a_killed_replica_costs_no_text_and_gives_no_wrong_sum(server, client):
    """Three sampled streams are cut: in prose, among characters of several tokens, in a call."""
    note = {"type": "string", "pattern": "^[a-z ]{250}$"}
    schema = {"type": "object", "properties": {"text": note}, "required": ["text"]}
    tool = {"type": "function", "function": {"name": "note", "parameters": schema}}
    kinds = [
        ({"max_tokens": 150}, {"ignore_eos": True}),
        ({}, {"structured_outputs": {"regex": "[🐀-🐿]{50}"}}),
        ({"tools": [tool], "tool_choice": "required"}, {}),
    ]

    def pieces(fields, extra):
        for chunk in client.chat.completions.create(
            model=MODEL,
            messages=[{"role": "user", "content": "Write about animals."}],
            stream=True,
            seed=3,
            temperature=1,
            extra_body=extra | {"prompt_cache_key": "doomed"},
            **fields,
        ):
            delta = chunk.choices[0].delta
            call = delta.tool_calls[0].function if delta.tool_calls else None
            yield (call and (call.name or "") + (call.arguments or "")) or delta.content or ""

    def start(kind):
        stream = pieces(*kind)
        return "".join(islice(stream, 8)), stream

    with ThreadPoolExecutor(3) as pool:
        undisturbed = list(pool.map(lambda kind: "".join(pieces(*kind)), kinds))
        holders = {
            sequence_id: server.grpc.infer("whereabouts", 1, sequence_id, "S", headers=KEY)
            .as_numpy("PID")
            .item()
            for sequence_id in range(10, 14)
        }
        wait_until(lambda: not any(metric(server, "ropeway_requests_running").values()))
        started = list(pool.map(start, kinds))
    wait_until(lambda: any(metric(server, "ropeway_requests_running").values()))
    running = metric(server, "ropeway_requests_running")
    pid = running_replicas()[max(running, key=running.get)]["pid"]
    os.kill(pid, signal.SIGKILL)

    assert [begun + "".join(rest) for begun, rest in started] == undisturbed
    assert metric(server, "ropeway_requests_moved_total") == {"": 3}
    assert len(set(holders.values())) == 2
    for sequence_id, holder in holders.items():
        if holder == pid:
            with pytest.raises(InferenceServerException, match="must specify the START flag"):
                server.grpc.infer("whereabouts", 1, sequence_id, "E", headers=KEY)
        else:
            assert server.grpc.total("whereabouts", 1, sequence_id, "E", headers=KEY) == 2
    wait_until(lambda: metric(server, "ropeway_replicas") == {"": 2}, timeout_s=90)
