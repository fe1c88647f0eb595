"""A state directory through seeded lives of a server, with the real repository, model and store.

Only the disk's faults are made up. A kill is a copy of the directory, for the next life to use.
"""

import asyncio
import errno
import os
import re
import shutil
from collections import Counter
from contextlib import suppress
from random import Random

import numpy as np
import pytest
from onnx import TensorProto, helper

from ropeway.core.errors import EngineClosedError
from ropeway.core.sequence import UnknownSequenceError
from ropeway.server.access import ANYONE, ApiKeys
from ropeway.server.triton.common.calls import submit_as
from ropeway.serving.response_store import ResponseStore
from ropeway.storage import files
from ropeway.storage.directory import StateDirectory
from ropeway.storage.errors import StorageError
from ropeway.tensor_models.repository import Repository
from ropeway.tensor_models.request import Request
from ropeway.tensor_models.settings import RepositorySettings
from ropeway.tensor_models.tensors import from_array, to_array

KEY_SETS = [[], ["k1"], ["k2"], ["k1", "k2"], ["k2", "k3", "k1"]]
IDS = [1, 2, "1", "long" * 32]
CONFIG = """
backend: "onnxruntime"
max_batch_size: 16
input [{ name: "X" data_type: TYPE_INT32 dims: [1] }]
output [{ name: "SUM" data_type: TYPE_INT32 dims: [1] }]
sequence_batching {
  max_sequence_idle_microseconds: 600000000
  state [{ input_name: "OLD" output_name: "NEW" data_type: TYPE_INT32 dims: [1] }]
}
"""


def running_sum(edition):
    def tensors(*names):
        return [helper.make_tensor_value_info(n, TensorProto.INT32, ["rows", 1]) for n in names]

    nodes = [helper.make_node("Add", ["X", "OLD"], [name]) for name in ("SUM", "NEW")]
    graph = helper.make_graph(nodes, edition, tensors("X", "OLD"), tensors("SUM", "NEW"))
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])
    return model.SerializeToString()


class Disk:
    """Has room for so many files, and while `is_flaky` fails some reads and syncs."""

    def __init__(self, monkeypatch, seed):
        self.path, self.room, self.is_flaky = None, 10**6, False
        self.before_write = lambda: None
        random, open_private, read_checked = Random(seed), files.open_private, files.read_checked

        def fail_at_times(*_):
            if self.is_flaky and random.random() < 0.3:
                number = random.choice([errno.EIO, errno.EMFILE])
                raise OSError(number, os.strerror(number))

        def open_if_room(path, flags):
            self.before_write()
            if self.count("cache/*") + self.count("records/*/*") >= self.room:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            return open_private(path, flags)

        monkeypatch.setattr(files, "open_private", open_if_room)
        monkeypatch.setattr(files, "read_checked", lambda *a: fail_at_times() or read_checked(*a))
        monkeypatch.setattr(os, "fsync", fail_at_times)

    def count(self, pattern):
        return len(list(self.path.glob(pattern)))


class World:
    def __init__(self, folder, disk, seed):
        self.folder, self.disk, self.random = folder, disk, Random(seed)
        self.totals = {}  # By model, caller and id: the last sum that a client was told.
        self.live = set()  # In memory, so that a kill may end them.
        self.may_be_gone = set()
        self.responses = {}  # By caller and id: the conversation.
        self.seen = Counter()
        disk.path = folder / "state"
        (folder / "models/sum/1").mkdir(parents=True)
        (folder / "models/sum/config.pbtxt").write_text(CONFIG)

    async def start(self, keys, edition):
        self.edition, self.disk.is_flaky = edition, False
        (self.folder / "models/sum/1/model.onnx").write_bytes(running_sum(edition))
        (self.folder / "models/sum/1/model.onnx.bak").write_bytes(self.random.randbytes(4))
        self.callers = ApiKeys(keys).callers or [ANYONE]
        self.directory = StateDirectory.open(self.disk.path)
        secrets = {caller.id: caller.secret for caller in self.callers if caller.id}
        self.repository = Repository(
            RepositorySettings(
                [self.folder / "models"],
                exit_timeout_s=self.random.choice([0, 30]),
                callers=secrets,
                state_directory=self.directory,
            )
        )
        await self.repository.start()
        self.store = ResponseStore(self.directory)
        self.store.sweep()

    async def send(self, caller, sequence_id, flags=""):
        name, value = (self.edition, caller.id, sequence_id), self.random.randrange(1, 10**6)
        answer = asyncio.Future()
        request = Request(
            {"X": from_array(np.array([[value]], np.int32))},
            sequence_id=sequence_id,
            start="S" in flags,
            end="E" in flags,
            respond=answer.set_result,
        )
        try:
            submit_as(caller, self.repository, self.repository.find("sum"), request)
            if error := (await answer).error:
                raise error
        except UnknownSequenceError:
            assert name not in self.totals or name in self.may_be_gone, "a sequence was lost"
            self.totals.pop(name, None)
        except StorageError:
            assert self.disk.is_flaky
            self.seen["read errors"] += 1
            await self.repository.find("sum").store.settle()
            if self.repository.find("sum").store.write_error:  # It could not be put back.
                self.live.add(name)
        except EngineClosedError:
            self.seen["requests cut off"] += 1
            if name in self.totals:
                self.live.add(name)
        else:
            assert request.start or name in self.totals, "served from another's sequence"
            total = value + (0 if request.start else self.totals[name])
            assert to_array(answer.result().outputs["SUM"]).item() == total
            self.seen["resumed"] += not request.start and name not in self.live
            self.may_be_gone.discard(name)
            self.totals[name] = total
            self.live.add(name)
            if request.end:
                del self.totals[name]

    def respond(self, caller):
        own = [id_ for owner, id_ in self.responses if owner == caller.id]
        new_id, previous_id = f"resp_{self.random.random()}", self.random.choice([None, *own])
        response = {"id": new_id, "previous_response_id": previous_id, "output": [new_id]}
        earlier = self.responses.get((caller.id, previous_id), [])
        try:
            self.store.put(
                caller.id, {"response": response, "input": ["?"], "cache_salt": None}, earlier
            )
        except StorageError:
            assert self.disk.is_flaky or not self.disk.count("cache/*"), "cache outranked a record"
            self.seen["responses refused"] += 1
        else:
            self.responses[caller.id, new_id] = [*earlier, "?", new_id]

    def recall(self, caller, response_id):
        try:
            found = self.store.history(caller.id, response_id)
        except StorageError:
            assert self.disk.is_flaky
        else:
            assert found == self.responses.get((caller.id, response_id))

    async def act(self):
        random, disk = self.random, self.disk
        caller = random.choice(self.callers)
        _, response_id = random.choice([*self.responses, (None, "resp_none")])
        match random.choices(["send", "cache", "store", "recall", "delete"], [8, 2, 2, 2, 1])[0]:
            case "send":
                flags = random.choices(["", "S", "E"], [6, 3, 1])[0]
                await self.send(caller, random.choice(IDS), flags)
            case "cache":
                for _ in range(4):
                    self.directory.cache.put(random.randbytes(32), b"a page")
            case "store":
                self.respond(caller)
            case "recall":
                self.recall(caller, response_id)
            case "delete" if not disk.is_flaky:
                was_there = self.responses.pop((caller.id, response_id), None) is not None
                assert self.store.delete(caller.id, response_id) == was_there

    async def stop(self, how):
        disk, left_by_kill = self.disk, self.folder / "killed"
        disk.is_flaky = False
        writes_to_kill = self.random.randrange(3)

        def kill():
            if not left_by_kill.exists():
                shutil.copytree(disk.path, left_by_kill)

        def count_down():
            nonlocal writes_to_kill
            if (writes_to_kill := writes_to_kill - 1) < 0:
                kill()

        if how == "kill":
            kill()
        elif how == "kill while saving":
            disk.before_write = count_down
        sending = []
        if "kill" not in how:
            sending = [asyncio.create_task(self.send(self.callers[0], id_)) for id_ in IDS * 3]
        closing = asyncio.create_task(self.repository.close())
        while how == "signals" and not closing.done():
            await asyncio.sleep(0)
            closing.cancel()
        unsaved_count = 0
        try:
            with suppress(asyncio.CancelledError):
                await closing
        except StorageError as error:
            assert not disk.count("cache/*"), "cache outranked a sequence"
            unsaved_count = int(re.match(r"\d+", str(error))[0])
            self.seen["failed stops"] += 1
        await asyncio.gather(*sending)
        self.directory.close()
        disk.before_write = lambda: None
        if left_by_kill.exists():
            shutil.rmtree(disk.path)
            left_by_kill.rename(disk.path)
            self.may_be_gone |= self.live
        elif unsaved_count:
            self.may_be_gone |= self.live
        sure_count = len(self.totals.keys() - self.may_be_gone)
        assert sure_count <= disk.count("records/sequences-*/*") <= len(self.totals)
        self.live = set()

    async def run(self, life_count):
        random, disk = self.random, self.disk
        for _ in range(life_count):
            await self.start(random.choice(KEY_SETS), random.choice(["old", "old", "new"]))
            disk.room = disk.count("records/*/*") + random.choice([1, 12, 12, 1000])
            for _ in range(25):
                disk.is_flaky = random.random() < 0.25
                await self.act()
            await self.stop(random.choice(["signal", "signals", "kill", "kill while saving"]))
        disk.room = 10**6
        for keys, edition in [(k, e) for k in (KEY_SETS[0], KEY_SETS[-1]) for e in ("old", "new")]:
            await self.start(keys, edition)
            for caller in self.callers:
                for sequence_id in IDS:
                    await self.send(caller, sequence_id, "E")
                for _, response_id in self.responses:
                    self.recall(caller, response_id)
            await self.stop("signal")
        assert self.totals == {}


def test_no_record_is_lost_and_none_goes_to_another_key_or_model(tmp_path):
    seen = Counter()
    for seed in range(3):
        with pytest.MonkeyPatch.context() as monkeypatch:
            world = World(tmp_path / str(seed), Disk(monkeypatch, seed), seed)
            asyncio.run(world.run(life_count=20))
        seen += world.seen
    met = {"resumed", "read errors", "requests cut off", "responses refused", "failed stops"}
    assert set(seen) == met
