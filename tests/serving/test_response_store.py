"""The store of responses by itself: branches, kills, limits, and the pages that go with it."""

import random
import shutil
import time

import pytest

from ropeway.serving import response_store
from ropeway.serving.response_store import ResponseStore
from ropeway.storage.directory import StateDirectory
from ropeway.storage.errors import StorageError

PAGE_KEY = bytes(range(32))


def stored(name, previous=None, filler=""):
    response = {"id": name, "previous_response_id": previous, "output": [f"<{name} out>"]}
    return {"response": response, "input": [f"<{name} in>{filler}"], "cache_salt": None}


def words_in(folder):
    return b"".join(path.read_bytes() for path in folder.glob("records/*/*"))


@pytest.mark.parametrize("seed", range(3))
def test_the_directory_has_just_the_turns_that_live_responses_need(tmp_path, seed):
    rng, live, names = random.Random(seed), {}, []
    with StateDirectory.open(tmp_path) as directory:
        store = ResponseStore(directory)
        for number in range(30):
            if rng.random() < 0.2:
                store = ResponseStore(directory)
            previous = rng.choice([None, *live, *live])
            earlier = store.history("key", previous) if previous else []
            assert earlier == live.get(previous, [])
            while live and rng.random() < 0.45:  # Perhaps the one that is being continued.
                del live[name := rng.choice(list(live))]
                assert not store.delete("other key", name)
                assert store.delete("key", name)
                assert store.get("key", name) is store.history("key", name) is None
            names.append(name := str(number))
            store.put("key", stored(name, previous), earlier)
            live[name] = [*earlier, f"<{name} in>", f"<{name} out>"]
            needed, words = {item for items in live.values() for item in items}, words_in(tmp_path)
            for item in (f"<{name} {side}>" for name in names for side in ("in", "out")):
                assert (item.encode() in words) == (item in needed)


def test_a_sweep_finishes_a_deletion_that_a_kill_cut_short(tmp_path):
    with StateDirectory.open(tmp_path) as directory:
        store = ResponseStore(directory)
        store.put(None, stored("a"))
        store.put(None, stored("b", "a"))
        directory.pages.put(PAGE_KEY, b"page", owner=store.page_owner(None, "b"))
    shutil.rmtree(tmp_path / "records/response-heads")
    with StateDirectory.open(tmp_path) as directory:
        assert PAGE_KEY in directory.pages
        ResponseStore(directory).sweep()
    assert not words_in(tmp_path)
    assert not list(tmp_path.glob("cache/*"))


@pytest.mark.parametrize("is_being_written", [False, True])
def test_a_page_on_its_way_to_the_disk_is_deleted_too(tmp_path, monkeypatch, is_being_written):
    with StateDirectory.open(tmp_path) as directory:
        store, put = ResponseStore(directory), directory.cache.put
        store.put(None, stored("a"))
        if is_being_written:
            monkeypatch.setattr(
                directory.cache, "put", lambda *a, **k: store.delete(None, "a") and put(*a, **k)
            )
        else:
            store.delete(None, "a")
        directory.pages.put(PAGE_KEY, b"page", owner=store.page_owner(None, "a"))
        assert store.get(None, "a") is None
    assert not list(tmp_path.glob("cache/*"))


def test_a_router_lets_no_page_be_saved_that_it_could_not_delete(tmp_path):
    with StateDirectory.open(tmp_path) as directory:
        assert ResponseStore(directory, holds_pages=False).page_owner(None, "a") is None


def test_a_full_temporary_file_refuses_and_loses_nothing(monkeypatch):
    monkeypatch.setattr(response_store, "MAX_TEMPORARY_BYTES", 100_000)
    store, filler = ResponseStore(), "x" * 60_000
    store.put("quiet", stored("a", None, filler))
    with pytest.raises(StorageError, match=r"not stored.* 100000 bytes"):
        store.put("busy", stored("b", None, filler))
    assert store.get("quiet", "a") == stored("a", None, filler)
    assert store.delete("quiet", "a")
    store.put("busy", stored("b", None, filler))


def test_old_responses_give_their_room_back_while_the_server_runs(monkeypatch):
    monkeypatch.setattr(response_store, "MAX_TEMPORARY_BYTES", 100_000)
    store, filler, later_s = ResponseStore(), "x" * 60_000, time.time() + 31 * 86_400
    store.put(None, stored("a", None, filler))
    monkeypatch.setattr(time, "time", lambda: later_s)
    assert store.get(None, "a") is None
    store.sweep()
    store.put(None, stored("b", None, filler))
