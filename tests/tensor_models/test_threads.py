"""Runtimes start no more threads than this process may keep busy."""

import asyncio

import pytest

from ropeway.compute.cpu import machine
from ropeway.tensor_models.config.messages import ModelConfig
from ropeway.tensor_models.runtimes.onnx_session import open_session
from ropeway.tensor_models.runtimes.python.environment import OWN_COMMAND
from ropeway.tensor_models.runtimes.python.process import ModelProcess
from tests.support.onnx_models import write_onnx


@pytest.fixture(autouse=True)
def quota_of_three_cores(tmp_path, monkeypatch):
    (tmp_path / "cpu.max").write_text("300000 100000\n")
    monkeypatch.setattr(machine, "_core_count", lambda _: 64)
    monkeypatch.setattr(machine, "_control_groups", lambda *_: [tmp_path])


@pytest.mark.parametrize(("asked", "threads"), [(None, 3), ("0", 3), ("5", 5)])
def test_onnx_runtime(tmp_path, asked, threads):
    write_onnx(tmp_path, None, "g (float[2] X) => (float[2] Y) { Y = Neg(X) }")
    config = ModelConfig()
    if asked:
        config.parameters["intra_op_thread_count"].string_value = asked
    options = open_session(tmp_path / "1", config).get_session_options()
    assert (options.intra_op_num_threads, options.inter_op_num_threads) == (threads, 3)


@pytest.mark.parametrize(("own", "threads"), [({}, "3"), ({"OMP_NUM_THREADS": "5"}, "5")])
def test_a_python_models_libraries(tmp_path, monkeypatch, own, threads):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    for name, value in own.items():
        monkeypatch.setenv(name, value)
    seen = tmp_path / "seen"
    (tmp_path / "model.py").write_text(
        "import os, pathlib\n"
        f"pathlib.Path({str(seen)!r}).write_text(os.getenv('OMP_NUM_THREADS', ''))\n"
        "class TritonPythonModel:\n    def execute(self, requests): ...\n"
    )

    async def load():
        process = await ModelProcess.start(OWN_COMMAND, tmp_path / "model.py", print)
        process.kill()
        await process.exited

    asyncio.run(load())
    assert seen.read_text() == threads
