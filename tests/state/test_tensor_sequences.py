"""The real server is stopped, killed, damaged and given another model."""

import shutil
import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
from tritonclient.utils import InferenceServerException

from tests.support.http_server import ROPEWAY, wait_until
from tests.support.repository_server import repository_server

NO_START = "must specify the START flag"
PARKING = 'parameters { key: "park_idle_sequences" value { string_value: "true" } }'


class Site:
    def __init__(self, folder):
        self.models = shutil.copytree(Path(__file__).parent / "models", folder / "models")
        self.state = folder / "state"

    def park_after(self, idle_us):
        config = self.models / "sum/config.pbtxt"
        config.write_text(config.read_text().replace("60000000", str(idle_us)) + PARKING)

    @contextmanager
    def serving(self, *flags):
        with repository_server(self.models, f"--state-dir={self.state}", *flags) as server:
            yield server

    def records(self):
        return sorted(self.state.glob("records/sequences-*/*"))


@pytest.fixture
def site(tmp_path):
    return Site(tmp_path)


def go_on(server, sequence_id):
    """The sum after adding 1, or None for the START error."""
    try:
        return server.grpc.total("sum", 1, sequence_id)
    except InferenceServerException as error:
        if NO_START not in str(error):
            raise
    return None


def test_a_stop_saves_and_a_kill_never_brings_back_an_older_state(site):
    with site.serving() as server:
        for sequence_id, value in [(1, 10), ("1", 20), (3, 30)]:
            server.grpc.infer("sum", value, sequence_id, "S")
        server.grpc.infer("sum", 1, 3, "E")
    assert server.process.returncode == 0
    assert {path.stat().st_mode & 0o077 for path in [site.state, *site.state.rglob("*")]} == {0}
    with site.serving() as server:
        assert (go_on(server, 1), go_on(server, 3)) == (11, None)
        second = [*ROPEWAY, "serve", f"--model-repository={site.models}", "--port=0"]
        second += ["--grpc-port=0", f"--state-dir={site.state}"]
        refused = subprocess.run(second, capture_output=True, text=True, timeout=60)
        assert (refused.returncode, len(refused.stderr.splitlines())) == (1, 1)
        assert "in use by another Ropeway process" in refused.stderr
        server.process.kill()
    with site.serving() as server:
        assert (go_on(server, 1), go_on(server, "1")) == (None, 21)


@pytest.mark.slow
def test_ten_thousand_streams_share_four_slots_and_outlast_a_kill(site):
    site.park_after(200_000)
    ids = range(1, 10_001)
    with site.serving() as server, server.stream() as stream:
        for first in ids[::500]:
            for sequence_id in range(first, first + 500):
                stream.send("sum", sequence_id, sequence_id, "S")
            assert sorted(stream.values(500)) == list(range(first, first + 500))
        parked = "ropeway_sequence_parked"
        wait_until(lambda: server.metric(parked, "sum") == len(ids), timeout_s=120)
        server.process.kill()
    with site.serving() as server:
        assert [go_on(server, sequence_id) - 1 for sequence_id in ids[::97]] == list(ids[::97])


def test_a_kill_among_the_writes_leaves_the_last_answer_or_the_start_error(site):
    site.park_after(1000)
    answered, was_cut = {}, threading.Event()

    def keep_adding(server, ids):
        with suppress(InferenceServerException):
            for sequence_id in ids:
                answered[sequence_id] = server.grpc.total("sum", 1, sequence_id, "S")
            while True:
                for sequence_id in ids:
                    answered[sequence_id] = server.grpc.total("sum", 1, sequence_id)
        was_cut.set()

    with site.serving() as server, ThreadPoolExecutor(4) as pool:
        for first in (100, 200, 300, 400):
            pool.submit(keep_adding, server, range(first, first + 25))
        wait_until(lambda: len(answered) == 100 and min(answered.values()) > 3)
        assert not was_cut.is_set()
        server.process.kill()
    with site.serving() as server:
        steps = [(go_on(server, id_) or total) - total for id_, total in answered.items()]
    # A sum of two more would hold a request that the client saw fail, and may send again.
    assert set(steps) <= {0, 1}
    assert steps.count(1) > 50


def test_damage_loses_one_sequence_and_a_changed_model_gets_none(site):
    with site.serving() as server:
        for sequence_id in (1, 2, 3):
            server.grpc.infer("sum", 5, sequence_id, "S")
    damaged = site.records()[0]
    damaged.write_bytes(damaged.read_bytes().replace(b"\x05\0\0\0", b"\x07\0\0\0"))
    with site.serving() as server:
        assert sorted(go_on(server, sequence_id) or 0 for sequence_id in (1, 2, 3)) == [0, 6, 6]
    assert "is damaged" in server.log
    source = site.models / "sum/1/model.py"
    original = source.read_text()
    source.write_text(original + "# Retrained.\n")
    with site.serving() as server:
        assert [go_on(server, sequence_id) for sequence_id in (1, 2, 3)] == [None] * 3
    source.write_text(original)
    source.with_name("model.py.bak").write_text("# Retrained.\n")
    with site.serving() as server:
        assert sorted(go_on(server, sequence_id) or 0 for sequence_id in (1, 2, 3)) == [0, 7, 7]


@pytest.mark.parametrize(
    ("signals", "room"),
    [(["SIGTERM", "SIGINT"], 2000), (["SIGHUP"], 1990)],
    ids=["two signals", "a hang-up with too little room"],
)
def test_a_stop_saves_every_sequence_or_says_how_many_it_could_not(site, signals, room):
    site.park_after(60_000_000)
    with site.serving(f"--state-dir-size={room * 4}KiB") as server:
        with server.stream() as stream:
            for first in range(1, 2001, 500):
                for sequence_id in range(first, first + 500):
                    stream.send("sum", 1, sequence_id, "S")
                stream.values(500)
        for name in signals:  # Two of a kind might arrive as one.
            server.process.send_signal(signal.Signals[name])
        server.process.wait(60)
    assert len(site.records()) == room
    assert server.process.returncode == (0 if room == 2000 else 1)
    assert ("error: 10 live sequences could not be saved" in server.log) == (room < 2000)
