"""The real server and model, over a kill, damage, a stop and a change of weights."""

import json
from contextlib import contextmanager

import httpx

from tests.support.http_server import serve_process, wait_until

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = list(range(1000, 1200))


@contextmanager
def serving(state, model=MODEL, *flags):
    flags = [f"--state-dir={state}", "--served-model-name=smol", *flags]
    with (
        serve_process(model, *flags) as (process, url, _),
        httpx.Client(base_url=url, timeout=120) as client,
    ):
        yield process, client


def complete(client, prompt):
    body = {"prompt": prompt, "max_tokens": 4, "seed": 1, "logprobs": 2}
    answer = client.post("/v1/completions", json=body).raise_for_status().json()
    return answer["choices"], answer["usage"]["prompt_tokens_details"]["cached_tokens"]


def test_pages_come_back_with_the_same_bits_and_never_for_other_weights(tmp_path):
    other = list(range(2000, 2600))
    with serving(tmp_path) as (process, client):
        expected, _ = complete(client, PROMPT)
        wait_until(lambda: len(list(tmp_path.glob("cache/*"))) == 12)
        pages = sorted(tmp_path.glob("cache/*"), key=lambda path: path.stat().st_mtime_ns)
        body = {"prompt": other, "max_tokens": 4, "seed": 1, "logprobs": 2, "stream": True}
        with client.stream("POST", "/v1/completions", json=body) as stream:
            first_line = next(stream.iter_lines())
            process.kill()  # Its pages have just begun to be written.
    with serving(tmp_path) as (_, client):
        assert complete(client, PROMPT) == (expected, 192)
        first_logprob = json.loads(first_line.removeprefix("data: "))["choices"][0]["logprobs"]
        again = complete(client, other)[0][0]["logprobs"]
        assert again["token_logprobs"][0] == first_logprob["token_logprobs"][0]
    pages[5].write_bytes(pages[5].read_bytes()[:-1])
    with serving(tmp_path) as (_, client):
        choices, cached_tokens = complete(client, PROMPT)
        assert (choices, 0 < cached_tokens < 192) == (expected, True)
    with serving(tmp_path, MODEL, "--dtype=float32") as (_, client):
        assert complete(client, PROMPT)[1] == 0


def test_a_sequence_outlasts_a_stop_but_not_a_change_of_model(tmp_path):
    def say(client, text, **parameters):
        parameters |= {"sequence_id": 7, "max_tokens": 2, "temperature": 0}
        body = {"text_input": text, "parameters": parameters}
        return client.post("/v2/models/smol/generate", json=body).json()

    with serving(tmp_path) as (_, client):
        say(client, "Ada's cat is called Pixel. " * 4, sequence_start=True)
    with serving(tmp_path) as (_, client):
        answer = say(client, "\nThe name of Ada's cat is")
        assert ("Pixel" in answer["text_output"], answer["num_cached_tokens"]) == (True, 16 * 2)
    with serving(tmp_path, "distilbert/distilgpt2") as (_, client):
        assert "must specify the START flag" in say(client, "And")["error"]
