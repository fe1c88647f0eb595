"""The state directory's lock, format, permissions and size, and what damage and a full disk do."""

import errno
import os
import resource
import subprocess
import sys
import time
from contextlib import contextmanager
from hashlib import sha256

import numpy as np
import pytest

from ropeway.storage import files
from ropeway.storage.directory import StateDirectory
from ropeway.storage.errors import StorageError

BLOCK = 4096
BLOB = bytes(range(250)) * 16  # With its checksum, it takes one block.


def key(number):
    return sha256(str(number).encode()).digest()


def cached(directory, count=10):
    return [number for number in range(count) if key(number) in directory.cache]


def damage(path, how):
    data = path.read_bytes()
    flipped = data[:5] + bytes([data[5] ^ 1]) + data[6:]
    changed = {"flip": flipped, "cut": data[:-1], "empty": b"", "grow": data + b"\0"}
    path.write_bytes(changed[how])


@contextmanager
def limited(kind, most):
    limits = resource.getrlimit(kind)
    resource.setrlimit(kind, (most, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(kind, limits)


def test_blobs_and_records_come_back_after_reopening(tmp_path):
    pages = np.arange(600, dtype=np.uint16).reshape(2, 300)
    with StateDirectory.open(tmp_path / "new" / "state") as directory:
        assert directory.cache.put(key(0), pages[0].data, pages[1].data)
        directory.records("notes").put("../雨", b"first")
        directory.records("notes").put("../雨", b"second")
        directory.records("notes").put("gone", b"")
        assert directory.records("notes").delete("gone")
    with StateDirectory.open(tmp_path / "new" / "state") as directory:
        read = np.zeros_like(pages)
        assert directory.cache.read_into(key(0), read.data)
        assert (read == pages).all()
        assert not directory.cache.read_into(key(1), read.data)
        notes = directory.records("notes")
        assert (notes.get("../雨"), notes.get("gone"), len(notes)) == (b"second", None, 1)
        assert not notes.delete("gone")
    for path in (tmp_path / "new").rglob("*"):
        assert path.stat().st_mode & 0o077 == 0, path


def test_one_process_shares_the_directory_and_another_is_refused(tmp_path):
    def open_elsewhere():
        code = "import sys, ropeway.storage.directory as d; d.StateDirectory.open(sys.argv[1])"
        return subprocess.run([sys.executable, "-c", code, tmp_path], capture_output=True)

    with StateDirectory.open(tmp_path) as first:
        with StateDirectory.open(f"{tmp_path}/.") as second:
            assert second is first
        assert b"in use by another Ropeway process" in open_elsewhere().stderr
    assert open_elsewhere().returncode == 0
    assert not first.cache.put(key(0), BLOB)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("format", "ropeway state directory, format 2\n", "has format 2"),
        ("format", "\xff\0", "is damaged"),
        ("thesis.txt", "Chapter 1", "holds 'thesis.txt'"),
    ],
)
def test_a_directory_of_another_kind_is_refused_and_left_alone(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    for _ in range(2):  # The first refusal must not keep the lock.
        with pytest.raises(StorageError, match=message):
            StateDirectory.open(tmp_path)
    assert os.listdir(tmp_path) == [name]
    with pytest.raises(StorageError, match="Cannot use"):
        StateDirectory.open(tmp_path / name)


def test_eviction_takes_the_least_recently_used_and_tails_first(tmp_path):
    with StateDirectory.open(tmp_path, 4 * BLOCK) as directory:
        directory.cache.put(key(0), BLOB, keep_s=60)
        for number in (1, 2, 3):
            directory.cache.put(key(number), BLOB)
        directory.cache.touch([key(0), key(1), key(2)])
        directory.cache.put(key(4), BLOB)
        assert cached(directory) == [0, 1, 2, 4]
        assert not directory.cache.put(key(5), BLOB * 5)
    with StateDirectory.open(tmp_path, 3 * BLOCK) as directory:
        assert cached(directory) == [0, 1, 4]
    with StateDirectory.open(tmp_path, BLOCK) as directory:
        assert not directory.cache.put(key(6), BLOB)
        assert cached(directory) == [0]
    assert len(os.listdir(tmp_path / "cache")) == 1


def test_records_push_out_blobs_and_are_never_pushed_out(tmp_path):
    with StateDirectory.open(tmp_path, 2 * BLOCK) as directory:
        notes = directory.records("notes")
        directory.cache.put(key(0), BLOB, keep_s=60)
        notes.put("a", BLOB)
        notes.put("b", BLOB)
        assert not directory.cache.put(key(1), BLOB, keep_s=600)
        assert cached(directory) == []
        with pytest.raises(StorageError, match="is full"):
            notes.put("c", BLOB)
    with StateDirectory.open(tmp_path, BLOCK) as directory:
        notes = directory.records("notes")
        assert notes.get("a") == notes.get("b") == BLOB
        assert notes.delete("a", "b")
        assert directory.cache.put(key(1), BLOB)


def test_old_records_are_deleted(tmp_path):
    with StateDirectory.open(tmp_path) as directory:
        directory.records("notes").put("old", b"1")
        (old,) = (tmp_path / "records" / "notes").iterdir()
        os.utime(old, (0, time.time() - 100))
        directory.records("notes").put("new", b"2")
    with StateDirectory.open(tmp_path) as directory:
        notes = directory.records("notes", max_age_s=50)
        assert (notes.get("old"), notes.get("new"), old.exists()) == (None, b"2", False)
        assert directory.cache.reserved_bytes == BLOCK


@pytest.mark.parametrize("how", ["flip", "cut", "empty", "grow"])
def test_damage_is_a_miss_and_a_log_line(tmp_path, caplog, how):
    with StateDirectory.open(tmp_path) as directory:
        directory.cache.put(key(0), BLOB)
        directory.records("notes").put("a", BLOB)
        for path in [*tmp_path.glob("cache/*"), *tmp_path.glob("records/*/*")]:
            damage(path, how)
        assert not directory.cache.read_into(key(0), bytearray(len(BLOB)))
        assert directory.records("notes").get("a") is None
        assert caplog.text.count("is damaged") == 2
        assert (cached(directory), directory.cache.used_bytes) == ([], 0)


def test_a_file_under_the_name_of_another_is_not_believed(tmp_path):
    with StateDirectory.open(tmp_path) as directory:
        directory.cache.put(key(0), BLOB)
    (tmp_path / "cache" / key(0).hex()).rename(tmp_path / "cache" / key(1).hex())
    (tmp_path / "cache" / "stray.txt").write_text("not an entry")
    (tmp_path / "drafts" / "7").write_bytes(BLOB)
    with StateDirectory.open(tmp_path) as directory:
        assert cached(directory) == [1]
        assert not directory.cache.read_into(key(1), bytearray(len(BLOB)))
    assert os.listdir(tmp_path / "drafts") == []


def test_a_disk_that_takes_no_more_stops_only_the_saving(tmp_path):
    with StateDirectory.open(tmp_path) as directory:
        notes = directory.records("notes")
        notes.put("a", b"kept")
        notes.put("b", b"")
        directory.cache.put(key(0), BLOB)
        with limited(resource.RLIMIT_FSIZE, 100):
            assert not directory.cache.put(key(1), BLOB)
            with pytest.raises(StorageError, match="could not save"):
                notes.put("a", BLOB)
            assert notes.delete("b")
        assert not directory.cache.is_saving
        assert directory.cache.read_into(key(0), bytearray(len(BLOB)))
        assert notes.get("a") == b"kept"
        assert (directory.cache.used_bytes, directory.cache.reserved_bytes) == (BLOCK, BLOCK)
        assert os.listdir(tmp_path / "drafts") == []


def test_a_lack_of_descriptors_is_an_error_that_changes_nothing(tmp_path):
    with StateDirectory.open(tmp_path) as directory:
        notes = directory.records("notes")
        notes.put("a", b"kept")
        directory.cache.put(key(0), BLOB)
        for attempt in (notes.get, notes.delete, lambda name: notes.put(name, b"new")):
            with pytest.raises(StorageError, match="open"), limited(resource.RLIMIT_NOFILE, 0):
                attempt("a")
        with limited(resource.RLIMIT_NOFILE, 0):
            is_hit = directory.cache.read_into(key(0), bytearray(len(BLOB)))
        assert (is_hit, notes.get("a"), cached(directory)) == (False, b"kept", [0])


@pytest.mark.parametrize("holder", ["router", "replica-0"])
def test_on_a_full_disk_cache_gives_way_to_records(tmp_path, monkeypatch, holder):
    def open_if_room(path, flags, open_private=files.open_private):
        if len([*tmp_path.glob("*/cache/*"), *tmp_path.glob("*/records/*/*")]) >= 3:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return open_private(path, flags)

    group = {} if holder == "router" else {"group": tmp_path}
    with (
        StateDirectory.open(tmp_path / "router", **group) as directory,
        StateDirectory.open(tmp_path / holder) as other,
    ):
        monkeypatch.setattr(files, "open_private", open_if_room)
        assert [other.cache.put(key(number), BLOB) for number in range(4)] == [True] * 3 + [False]
        notes = directory.records("notes")
        for left_count, name in [(2, "a"), (1, "b"), (0, "c")]:
            notes.put(name, BLOB)
            assert len(os.listdir(other.path / "cache")) == left_count
        with pytest.raises(StorageError, match="No space"):
            notes.put("d", BLOB)
        assert [notes.get(name) for name in "abcd"] == [BLOB] * 3 + [None]
