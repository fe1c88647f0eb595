"""What of a response is on disk, and for how long, as its client and the directory's owner see."""

import errno
import os
import shutil
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import httpx
import orjson
import pytest

from ropeway import InferenceEngine
from ropeway.storage import files
from ropeway.storage.directory import StateDirectory
from tests.support.fake_executor import TOKENIZER, ScriptedExecutor
from tests.support.http_server import serving
from tests.support.services import service_of

CHAIN_OF_FORMAT_1 = Path(__file__).parents[1] / "data/response-chain-format-1"
RED, BLUE, PINK = (f"{word} " * 50 for word in ("red", "blue", "pink"))


class Client(httpx.Client):
    def respond(self, text, after=None, **fields):
        body = {"input": text, "previous_response_id": after and after["id"], **fields}
        return self.post("/responses", json=body).raise_for_status().json()

    def remove(self, response):
        self.delete(f"/responses/{response['id']}").raise_for_status()

    def status_of(self, response):
        return self.get(f"/responses/{response['id']}").status_code


@contextmanager
def started(folder=None, size=None, **model):
    with ExitStack() as stack:
        directory = folder and stack.enter_context(StateDirectory.open(folder, size))
        executor = ScriptedExecutor(TOKENIZER.encode("one"), **model)
        engine = InferenceEngine(executor, state_dir=folder)
        url = stack.enter_context(serving(service_of(engine, state_directory=directory)))
        yield stack.enter_context(Client(base_url=f"{url}/v1", timeout=30))


def records_in(folder):
    return sorted((folder / "records").glob("*/*"))


def pages_in(folder):
    return sorted((folder / "cache").iterdir())


def texts_in(folder):
    contents = b"".join(path.read_bytes() for path in records_in(folder))
    return [text for text in (RED, BLUE, PINK) if text.encode() in contents]


def cached_tokens(response):
    return response["usage"]["input_tokens_details"]["cached_tokens"]


def test_without_a_directory_a_response_outlasts_many_larger_ones():
    with started() as client:
        first = client.respond(RED)
        for _ in range(10):
            client.respond(BLUE, metadata={"filler": "x" * (7 << 20)})
        assert client.respond(PINK, first)["usage"]["input_tokens"] > 100
        message = client.get("/responses/resp_1").json()["error"]["message"]
    assert "30 days" in message
    assert "--state-dir" in message


def test_a_chain_takes_bytes_in_proportion_to_its_length(tmp_path):
    item = {"role": "user", "content": "red", "note": "x" * 2000}
    with started(tmp_path) as client:
        response, sizes = None, []
        for _ in range(12):
            response = client.respond([item], response)
            sizes.append(sum(path.stat().st_size for path in records_in(tmp_path)))
    assert sizes[-1] < 13 * sizes[0]


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
def test_what_cannot_be_stored_is_an_error(tmp_path, stream):
    with started(tmp_path, 40_000) as client:
        kept = client.respond(RED)
        body = {"input": BLUE, "metadata": {"filler": "x" * 50_000}, "stream": stream}
        answer = client.post("/responses", json=body)
        if stream:
            event = orjson.loads(answer.text.strip().rpartition("data: ")[2])
            assert event["type"] == "response.failed"
            assert client.status_of(event["response"]) == 404
        else:
            assert answer.status_code == 503
        assert "The response was not stored" in answer.text
        assert (client.status_of(kept), texts_in(tmp_path)) == (200, [RED])


def test_a_passing_read_error_can_be_retried(tmp_path, monkeypatch):
    def fail(*_):
        raise OSError(errno.EIO, os.strerror(errno.EIO))

    with started(tmp_path) as client:
        response = client.respond(RED)
        with monkeypatch.context() as patch:
            patch.setattr(files, "read_checked", fail)
            body = {"input": BLUE, "previous_response_id": response["id"]}
            assert client.post("/responses", json=body).status_code == 503
            assert client.status_of(response) == 503
        assert client.status_of(response) == 200


@pytest.mark.parametrize("model", [{}, {"slot_count": 4}], ids=["attention", "hybrid"])
def test_words_and_pages_go_once_no_response_needs_them(tmp_path, model):
    with started(tmp_path, **model) as client:
        first = client.respond(RED * 3, instructions=PINK)
        second = client.respond(BLUE, first)
        tokens = client.respond("green", second, store=False)["usage"]["input_tokens"]
    page_count = len(pages_in(tmp_path))
    with started(tmp_path, fingerprint=lambda: b"another model") as client:
        client.remove(first)
        assert texts_in(tmp_path) == [RED, BLUE]
        assert 0 < len(pages_in(tmp_path)) < page_count
        assert client.respond("green", second, store=False)["usage"]["input_tokens"] == tokens
        client.remove(second)
        assert records_in(tmp_path) == pages_in(tmp_path) == []


def test_a_deletion_leaves_the_pages_of_others(tmp_path):
    with started(tmp_path) as client:
        kept = client.respond(RED)
        client.post("/completions", json={"prompt": PINK}).raise_for_status()
    pages = pages_in(tmp_path)
    with started(tmp_path) as client:
        client.remove(client.respond(BLUE, kept))
    assert pages_in(tmp_path) == pages
    with started(tmp_path) as client:
        assert cached_tokens(client.respond(BLUE, kept)) >= 48


def test_an_expired_response_goes_as_a_deleted_one_does(tmp_path):
    def age_by_20_days():
        for path in records_in(tmp_path):
            os.utime(path, (time.time(), path.stat().st_mtime - 20 * 86_400))

    with started(tmp_path) as client:
        first = client.respond(RED, instructions=PINK)
    age_by_20_days()
    with started(tmp_path) as client:
        second = client.respond(BLUE, first)
    age_by_20_days()
    with started(tmp_path) as client:
        assert "30 days" in client.get(f"/responses/{first['id']}").json()["error"]["message"]
        assert client.respond("green", second, store=False)["usage"]["input_tokens"] > 100
    assert texts_in(tmp_path) == [RED, BLUE]
    age_by_20_days()
    with started(tmp_path):
        pass
    assert records_in(tmp_path) == pages_in(tmp_path) == []


def test_store_false_writes_nothing_and_still_hits_in_memory(tmp_path):
    fields = {"store": False, "prompt_cache_retention": "24h"}
    with started(tmp_path, page_count=16) as client:
        for text in (RED, BLUE, PINK):
            chat = {"messages": [{"role": "user", "content": text * 2}], **fields}
            client.post("/chat/completions", json=chat).raise_for_status()
            client.respond(text * 3, **fields)
        assert cached_tokens(client.respond(PINK * 3, **fields)) >= 144
    assert records_in(tmp_path) == pages_in(tmp_path) == []


def test_a_chain_of_the_first_release_opens_goes_on_and_is_deleted(tmp_path):
    """It has RED, and BLUE after that, and their pages."""
    folder = shutil.copytree(CHAIN_OF_FORMAT_1, tmp_path / "state", copy_function=shutil.copyfile)
    saved = [orjson.loads(path.read_bytes()[:-16]) for path in records_in(folder)]
    first, second = (each["response"] for each in sorted(saved, key=lambda s: len(s["input"])))
    with started(folder) as client:
        for response in (first, second):
            assert client.get(f"/responses/{response['id']}").json() == response
        third = client.respond(PINK, second)
        assert third["usage"]["input_tokens"] > second["usage"]["total_tokens"] + 50
        tokens = client.respond("green", third, store=False)["usage"]["input_tokens"]
        client.remove(first)
        assert not {p.name for p in pages_in(CHAIN_OF_FORMAT_1)} & set(os.listdir(folder / "cache"))
        client.remove(second)
        assert client.respond("green", third, store=False)["usage"]["input_tokens"] == tokens
        client.remove(third)
    assert records_in(folder) == pages_in(folder) == []
