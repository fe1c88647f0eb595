"""Tensor sequences through restarts: the real router and replicas, with plain calls for Ray."""

import asyncio
import errno
import pickle
import shutil
from contextlib import asynccontextmanager, suppress
from dataclasses import replace

import numpy as np
import pytest

from ropeway.core.sequence import UnknownSequenceError
from ropeway.engine.settings import EngineSettings
from ropeway.server.access import ANYONE
from ropeway.server.settings import ServerSettings
from ropeway.server.triton.common.calls import only_response
from ropeway.storage import files
from ropeway.storage.directory import StateDirectory
from ropeway.storage.errors import StorageError
from ropeway.tensor_models.request import Request
from ropeway.tensor_models.settings import RepositorySettings
from ropeway.tensor_models.tensors import from_array, to_array
from tests.state.test_simulation import CONFIG, running_sum

pytest.importorskip("ray", reason="The cluster extra is not installed.")

from ropeway.cluster import replica as replica_module
from ropeway.cluster.fleet import Fleet
from ropeway.cluster.messages import Describe
from ropeway.cluster.remote_repository import RemoteRepository


class Replica(replica_module.Replica):
    stop = replica_module.Replica.__del__

    def __del__(self):
        """Serve would await it. The collector cannot."""


class Handle:
    """What `Fleet` uses of Serve's handle."""

    app_name = "test"

    def __init__(self):
        self.replicas = {}

    def options(self, stream):
        return self

    def remote(self, replica_id, order):
        return Answers(self.replicas[replica_id](replica_id, pickle.loads(pickle.dumps(order))))


class Answers:
    def __init__(self, answers):
        self._answers = answers

    def __aiter__(self):
        return self._answers

    def cancel(self):
        pass


class Cluster:
    """Each node has a disk of its own, on which its replica's folder is `replica-0`."""

    def __init__(self, root):
        self.root = root
        self.settings = RepositorySettings([root / "models"])

    @asynccontextmanager
    async def running(self, nodes, owns_fleet=True):
        self.handle = Handle()
        self.fleet = Fleet(self.handle, EngineSettings())
        for node in nodes:
            await self.add(node)
        catalogue = await self.fleet.ask(self.fleet.serving[0], Describe())
        try:
            with StateDirectory.open(self.root / "router") as directory:
                settings = replace(self.settings, state_directory=directory)
                self.router = RemoteRepository(
                    self.fleet, catalogue, settings, owns_fleet=owns_fleet
                )
                yield
                await self.router.close()
        finally:
            await self.fleet.aclose()
            for replica in self.handle.replicas.values():
                with suppress(StorageError):  # Serve only logs it.
                    await replica.stop()

    async def add(self, node):
        replica = self.handle.replicas[f"{node}-{id(self.handle)}"] = Replica.__new__(Replica)
        settings = ServerSettings(repository=self.settings, state_dir=self.root / node)
        await replica.__init__(settings, 2)
        self.fleet.on_listed(set(self.handle.replicas))
        await self.fleet.next_joining()

    async def total(self, sequence_id, value, flags=""):
        inputs = {"X": from_array(np.array([[value]], np.int32))}
        request = Request(inputs, sequence_id=sequence_id, start="S" in flags, end="E" in flags)
        response = await only_response(ANYONE, self.router, self.router.find("sum"), request)
        return to_array(response.outputs["SUM"]).item()

    def saved_count(self, node):
        return len(list((self.root / node).glob("**/sequences-*/*")))


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    monkeypatch.setattr(replica_module, "log_to_stderr", lambda _: None)
    folder = tmp_path / "models" / "sum"
    (folder / "1").mkdir(parents=True)
    (folder / "config.pbtxt").write_text(CONFIG)
    (folder / "1" / "model.onnx").write_bytes(running_sum("first"))
    return Cluster(tmp_path)


def test_each_sequence_goes_on_where_it_was_saved(cluster):
    async def lives():
        ids = [1, 2, "1", "two"]
        async with cluster.running("ab"):
            for value, sequence_id in enumerate(ids):
                await cluster.total(sequence_id, value, "S")
        assert [cluster.saved_count(node) for node in ("a", "b", "router")] == [2, 2, 4]
        async with cluster.running("ba"):
            assert await cluster.total(2, 10) == 11
        async with cluster.running("ab"):
            assert [await cluster.total(id_, 100, "E") for id_ in ids] == [100, 111, 102, 103]
        assert [cluster.saved_count(node) for node in ("a", "b", "router")] == [0, 0, 0]

    asyncio.run(lives())


@pytest.mark.parametrize("newer", ["saved", "ended", "away", "copied", "router killed"])
def test_a_stale_copy_on_another_replica_is_never_resumed(cluster, newer):
    async def lives():
        root = cluster.root
        async with cluster.running("a"):
            await cluster.total(7, 1, "S")
        async with cluster.running("b"):
            await cluster.total(7, 20, "SE" if newer == "ended" else "S")
            shutil.copytree(root / "router", root / "router before its stop")
        if newer == "router killed":
            shutil.rmtree(root / "router")
            (root / "router before its stop").rename(root / "router")
        shutil.copytree(root / "b", root / "c")
        assert cluster.saved_count("a") == 1
        async with cluster.running({"away": "a", "copied": "abc"}.get(newer, "ab")):
            if newer == "saved":
                assert await cluster.total(7, 300) == 320
            else:
                with pytest.raises(UnknownSequenceError):
                    await cluster.total(7, 300)

    asyncio.run(lives())


@pytest.mark.parametrize("flags", ["S", "E"])
def test_a_request_whose_saved_state_cannot_be_read_moves_no_sequence(cluster, monkeypatch, flags):
    read_checked = files.read_checked

    def fail_on_replicas(path, name):
        if "replica-0" in str(path):
            raise OSError(errno.EIO, "Input/output error")
        return read_checked(path, name)

    async def lives():
        async with cluster.running("a"):
            await cluster.total(7, 1, "S")
        if flags == "S":  # Makes that copy stale.
            async with cluster.running("b"):
                await cluster.total(7, 20, "SE")
        async with cluster.running("a"):
            monkeypatch.setattr(files, "read_checked", fail_on_replicas)
            with pytest.raises(StorageError):
                await cluster.total(7, 300, flags)
            monkeypatch.setattr(files, "read_checked", read_checked)
            if flags == "E":
                assert await cluster.total(7, 300, "E") == 301
            else:
                with pytest.raises(UnknownSequenceError):
                    await cluster.total(7, 4000)

    asyncio.run(lives())


def test_a_sequence_waits_for_a_replica_that_starts_after_the_router(cluster):
    async def lives():
        async with cluster.running("a", owns_fleet=False):
            await cluster.total(7, 1, "S")
        async with cluster.running("b", owns_fleet=False):
            total = asyncio.create_task(cluster.total(7, 20))
            await cluster.router.find("sum").store.settle()
            await cluster.add("a")
            assert await total == 21

    asyncio.run(lives())


def test_the_router_saves_nothing_of_a_sequence_that_has_expired(cluster):
    config = cluster.root / "models" / "sum" / "config.pbtxt"
    config.write_text(CONFIG.replace("600000000", "1"))

    async def life():
        async with cluster.running("a"):
            await cluster.total(7, 1, "S")
            await asyncio.sleep(0.01)

    asyncio.run(life())
    assert cluster.saved_count("router") == 0


def test_a_replica_that_cannot_save_fails_the_stop(cluster, monkeypatch):
    open_private = files.open_private

    def open_unless_full(path, flags):
        if "replica-0" in str(path):
            raise OSError(errno.ENOSPC, "No space left on device")
        return open_private(path, flags)

    async def life():
        async with cluster.running("a"):
            await cluster.total(7, 1, "S")
            monkeypatch.setattr(files, "open_private", open_unless_full)

    with pytest.raises(StorageError, match=r"1 live sequences could not be saved: .*No space"):
        asyncio.run(life())
