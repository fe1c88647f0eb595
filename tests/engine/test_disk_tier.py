"""Pages and snapshots in a real state directory, with the fake model."""

import pytest

from ropeway import InferenceEngine, Priority, RequestAbortedError
from ropeway.storage.directory import StateDirectory
from tests.engine.test_engine import PATIENCE_S, request
from tests.engine.test_kv_cache import cached_tokens
from tests.support.fake_executor import FakeExecutor, run_alone
from tests.support.scheduler_rig import Rig, prompt

MODELS = [{}, {"windows": (20, None)}, {"slot_count": 4}, {"slot_count": 4, "windows": ()}]


@pytest.fixture
def blobs(tmp_path):
    with StateDirectory.open(tmp_path) as directory:
        yield directory.pages


def after_a_start(folder, tokens, model=(), *, state_dir_size=None, **fields):
    """How many tokens a new engine finds on disk."""
    executor = FakeExecutor(**dict(model))
    with InferenceEngine(executor, state_dir=folder, state_dir_size=state_dir_size) as engine:
        result = engine.submit(request(tokens, 40, **fields)).result(PATIENCE_S)
    assert result.token_ids == run_alone(tokens, 40)
    return result.usage.cached_tokens


@pytest.mark.parametrize("model", MODELS)
def test_a_conversation_goes_on_after_a_restart(tmp_path, model):
    reply = run_alone(prompt(205), 40)
    assert after_a_start(tmp_path, prompt(205), model) == 0
    assert after_a_start(tmp_path, prompt(205) + reply + prompt(9), model) == 240
    assert after_a_start(tmp_path, prompt(199) + reply + prompt(9), model) == 192


def test_another_model_another_salt_and_wanted_logprobs_find_nothing(tmp_path):
    after_a_start(tmp_path, prompt(100))
    assert after_a_start(tmp_path, prompt(100), {"fingerprint": lambda: b"other"}) == 0
    assert after_a_start(tmp_path, prompt(100), cache_salt="other") == 0
    assert after_a_start(tmp_path, prompt(100), prompt_logprobs=1) == 0
    assert after_a_start(tmp_path, prompt(100)) == 96


@pytest.mark.parametrize("model", MODELS)
def test_whichever_file_is_damaged_the_answer_is_right_and_the_file_is_mended(
    tmp_path, model, caplog
):
    whole = [after_a_start(tmp_path, prompt(150), model) for _ in range(2)][1]
    found = []
    for path in sorted((tmp_path / "cache").iterdir()):
        contents = path.read_bytes()
        path.write_bytes(contents[:-1] + bytes([contents[-1] ^ 1]))
        caplog.clear()
        found.append(after_a_start(tmp_path, prompt(150), model))
        if found[-1] < whole:
            assert "Dropping a cache entry" in caplog.text
            assert after_a_start(tmp_path, prompt(150), model) >= whole
        path.write_bytes(contents)
    assert min(found) < whole <= max(found)


def test_a_small_directory_keeps_the_start_of_a_text(tmp_path):
    size = 5 * 4096
    found = [after_a_start(tmp_path, prompt(200), state_dir_size=size) for _ in range(3)]
    assert found == [0, 80, 80]


def test_nothing_is_saved_with_the_prefix_cache_off(tmp_path):
    with InferenceEngine(FakeExecutor(), state_dir=tmp_path, prefix_cache=False) as engine:
        engine.submit(request(prompt(100), n=2)).result(PATIENCE_S)
    assert after_a_start(tmp_path, prompt(100)) == 0


def test_evicted_pages_come_back_while_streams_go_on(blobs):
    rig = Rig(FakeExecutor(16), blobs=blobs)
    cached_tokens(rig, prompt(100))
    cached_tokens(rig, prompt(250, 1))
    rig.submit("stream", prompt(3, 2), 50)
    rig.tick()
    resumed = rig.submit("resumed", prompt(100))
    assert [rig.tick() for _ in range(3)] == [{"stream": 1}] * 3
    rig.reader.run()
    assert rig.tick() == {"stream": 1, "resumed": 4}
    rig.run()
    assert resumed.result(0).token_ids == run_alone(prompt(100), 8)
    assert rig.scheduler.cache.stats().disk_hit_tokens == 96


def test_a_page_that_is_reused_before_its_turn_to_be_written_is_left_out(blobs):
    rig = Rig(FakeExecutor(8), blobs=blobs)
    for tokens in (prompt(100), prompt(70, 1)):
        rig.submit("a", tokens, 1)
        rig.tick()
    rig.writer.run()
    assert cached_tokens(Rig(blobs=blobs), prompt(100)) == 48


def test_pages_outlive_an_abort_until_the_read_into_them_ends(blobs):
    cached_tokens(Rig(blobs=blobs), prompt(100))
    rig = Rig(blobs=blobs)
    handle = rig.submit("a", prompt(100))
    rig.tick()
    handle.abort()
    assert isinstance(handle.future.exception(0), RequestAbortedError)
    assert (rig.tick(), rig.used_pages) == ({}, 7)
    rig.run()
    assert rig.used_pages == 0


def test_a_request_that_preempts_a_load_gets_its_pages_when_the_read_ends(blobs):
    cached_tokens(Rig(blobs=blobs), prompt(150))
    rig = Rig(FakeExecutor(20), blobs=blobs)
    rig.submit("loading", prompt(150), 1, priority=Priority.BACKGROUND)
    rig.tick()
    rig.submit("peer", prompt(120, 1), 100, priority=Priority.HIGH)
    rig.tick()
    rig.submit("urgent", prompt(140, 2), 100, priority=Priority.HIGH)
    assert (rig.tick(), rig.scheduler.stats.preemptions) == ({"peer": 1}, 1)
    rig.reader.run()
    assert set(rig.tick()) == {"peer", "urgent"}
