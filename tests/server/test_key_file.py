"""A key file that changes while the server runs."""

import asyncio
import json
from pathlib import Path

import pytest
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect

from ropeway import InferenceEngine, Priority
from ropeway.cli.access import read_keys
from ropeway.server import key_file
from ropeway.server.access import AuthenticationError
from tests.support.fake_executor import FakeExecutor
from tests.support.http_server import wait_until
from tests.support.triton_in_process import LANGUAGE_MODEL, kserve

ANN, BOB = ({"x-api-key": key} for key in ("ann", "bob"))


class Watched:
    """Keys from a flag and a file, which is polled by hand."""

    def __init__(self, path):
        self.path = path
        path.write_text("first\nsecond:normal\n")
        self.keys = read_keys(["given"], path)
        self._watcher = key_file.KeyFileWatcher(self.keys, path)
        self.poll()

    def poll(self, count=2):
        for _ in range(count):
            asyncio.run(self._watcher.poll())

    def priority(self, key):
        try:
            return self.keys.identify(None, key.encode()).highest_priority
        except AuthenticationError:
            return None


@pytest.fixture
def watched(tmp_path):
    return Watched(tmp_path / "keys")


@pytest.mark.parametrize(
    "content",
    [None, b"", b"# none\n", b"fir", b"first\nsecond", b"first\nsecond:no", b"\0\0", b"given:high"],
    ids=repr,
)
def test_a_file_that_cannot_be_used_changes_nothing_and_warns_once(watched, content, caplog):
    watched.path.unlink() if content is None else watched.path.write_bytes(content)
    watched.poll(4)
    found = [watched.priority(key) for key in ("given", "first", "second", "fir", "")]
    assert found == [Priority.CRITICAL, Priority.CRITICAL, Priority.NORMAL, None, None]
    assert ["stay as they were" in message for message in caplog.messages] == [True]
    watched.path.write_text("third")
    watched.poll()
    assert [bool(watched.priority(key)) for key in ("given", "first", "third")] == [1, 0, 1]


def test_a_file_that_is_still_being_written_is_not_taken(watched):
    for text in ("th", "third\n", "third\nfirst\n"):
        watched.path.write_text(text)
        watched.poll(1)
        assert [bool(watched.priority(key)) for key in ("th", "third", "first")] == [0, 0, 1]
    watched.poll(1)
    assert watched.priority("third")


def test_a_caller_is_the_same_whatever_other_keys_come_and_go(watched):
    before = watched.keys.identify(None, b"second")
    for text in ("other\n", "second:high\nmore\n"):
        watched.path.write_text(text)
        watched.poll()
    assert watched.keys.identify(None, b"second") is before
    assert (before.highest_priority, before.is_revoked) == (Priority.HIGH, False)
    alone = read_keys(["second"], None).identify(None, b"second")
    assert (alone.id, alone.secret) == (before.id, before.secret)


def test_every_transport_follows_a_secret_that_kubernetes_swaps(tmp_path, monkeypatch):
    def publish(*names):
        (folder := tmp_path / "-".join(names)).mkdir()
        (folder / "keys").write_text("\n".join(names))
        (tmp_path / "..data_tmp").symlink_to(folder)
        (tmp_path / "..data_tmp").rename(tmp_path / "..data")

    def cached_tokens(key):
        body = {"text_input": "雨" * 20, "max_tokens": 1}
        _, text = server.fetch(f"/v2/models/{LANGUAGE_MODEL}/generate", body, key)
        return json.loads(text)["num_cached_tokens"]

    monkeypatch.setattr(key_file, "POLL_S", 0.01)
    publish("ann")
    (tmp_path / "keys").symlink_to("..data/keys")
    models = [Path(__file__).parent / "triton/models"]
    engine = InferenceEngine(FakeExecutor(vocab_size=1000, max_model_len=128))
    options = {"explicit_control": True, "startup_models": ["total"]}
    with kserve(models, engine, keys=read_keys([], tmp_path / "keys"), **options) as server:
        assert server.grpc.total("total", 1, 7, "S", headers=ANN) == 1
        assert server.fetch("/v1/models", headers=BOB)[0] == 401

        publish("ann", "bob")
        wait_until(lambda: server.fetch("/v1/models", headers=BOB)[0] == 200)
        assert server.grpc.total("total", 10, 7, "S", headers=BOB) == 10
        assert server.http.total("total", 1, 7, headers=ANN) == 2
        assert [cached_tokens(key) > 0 for key in (ANN, BOB, BOB)] == [False, False, True]

        url = server.url.replace("http", "ws") + "/v2/models/total/stream"
        step = {"inputs": [{"name": "X", "shape": [1, 1], "datatype": "INT32", "data": [1]}]}
        with server.stream(ANN) as stream, connect(url, additional_headers=ANN) as socket:
            stream.send("total", 1, 7, "E")
            socket.send(json.dumps(step))
            assert (stream.values(1), "outputs" in socket.recv(20)) == ([3], True)

            publish("bob")
            wait_until(lambda: server.fetch("/v1/models", headers=ANN)[0] == 401)
            stream.send("total", 1, 8, "S")
            assert "UNAUTHENTICATED" in stream.receive().status()
            socket.send(json.dumps(step))
            assert "no longer valid" in socket.recv(20)
            with pytest.raises(ConnectionClosed, match="1008"):
                socket.recv(20)
        assert server.grpc.total("total", 10, 7, "E", headers=BOB) == 20
