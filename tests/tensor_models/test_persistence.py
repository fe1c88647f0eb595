"""What is on the disk at each moment, which is what a kill would leave."""

import asyncio

import pytest
from google.protobuf import text_format

from ropeway.storage.directory import StateDirectory
from ropeway.tensor_models.config.messages import ModelConfig
from ropeway.tensor_models.persistence.identity import identity_of
from ropeway.tensor_models.persistence.store import Folder, SequenceStore
from ropeway.tensor_models.scheduling import sequence_scheduler
from ropeway.tensor_models.tensors import join_strings
from tests.support.sequence_rig import STATE, row, sequence_rig

OLD = {"OLD": row(1, 2), "WORDS\n": ("BYTES", (1, 2), join_strings(["雨\n", ""]))}


@pytest.fixture
def records(tmp_path):
    with StateDirectory.open(tmp_path) as directory:
        yield directory.records("sequences")


@pytest.mark.parametrize("moment", ["before the write", "during it", "after it"])
def test_a_record_is_gone_by_the_time_its_state_is_handed_over(records, moment):
    async def put_and_take():
        store, taken = SequenceStore(Folder(records)), asyncio.Future()
        store.put(5, OLD, pytest.fail)
        if moment != "before the write":
            await (asyncio.sleep(0) if moment == "during it" else store.settle())
        assert (store.holds(5), store.holds("5")) == (True, False)
        store.take(5, lambda state: taken.set_result((state, len(records))))
        assert await taken == (OLD, 0)
        await store.settle()
        assert not store.holds(5)

    asyncio.run(put_and_take())


def test_too_many_resting_sequences_are_parked_before_the_idle_limit(monkeypatch):
    monkeypatch.setattr(sequence_scheduler, "MAX_RESTING", 2)
    rig = sequence_rig(STATE, slots=1)
    rig.scheduler.park_when_idle()
    for sequence_id in (1, 2, 3):
        rig.send(sequence_id, "S")
        assert rig.step() == [[sequence_id]]
    rig.plan()
    assert list(rig.parked) == [1]


@pytest.mark.parametrize(
    ("file", "settings", "is_same"),
    [
        (None, "instance_group { count: 3 } max_batch_size: 9", True),
        (None, "sequence_batching { oldest {} max_sequence_idle_microseconds: 5 }", True),
        (None, 'parameters { key: "park_idle_sequences" value { string_value: "true" } }', True),
        ("1/__pycache__/model.pyc", "", True),
        (".DS_Store", "", True),
        ("2/model.py", "", True),
        ("1/model.py.bak", "", True),
        ("1/model.py~", "", True),
        ("1/model_old.py", "", True),
        ("config.pbtxt.orig", "", True),
        ("README.md", "", True),
        ("1/ideas.txt", "", True),
        ("1/model.py", "", False),
        ("1/weights/encoder.bin", "", False),
        ("initial_state/h", "", False),
        (None, 'parameters { key: "gain" value { string_value: "2" } }', False),
        (None, 'sequence_batching { state { input_name: "H" data_type: TYPE_FP32 } }', False),
    ],
)
def test_a_model_is_the_same_until_its_files_or_its_interface_change(
    tmp_path, file, settings, is_same
):
    config = text_format.Parse(f"max_batch_size: 4 sequence_batching {{ {STATE} }}", ModelConfig())
    (tmp_path / "1").mkdir()
    (tmp_path / "1" / "model.py").write_text("old")
    before = identity_of(config, tmp_path, 1)
    if file:
        (tmp_path / file).parent.mkdir(exist_ok=True)
        (tmp_path / file).write_text("new")
    assert (identity_of(text_format.Merge(settings, config), tmp_path, 1) == before) == is_same


@pytest.mark.parametrize(
    ("main", "contents", "file", "counts"),
    [
        ("model.py", "from . import helper", "1/helper.py", True),
        ("model.py", "import helper", "1/deeper.py", True),
        ("model.py", "import json, numpy as np, helper", "1/unused.py", False),
        ("model.py", "open(folder + '/prompt.md')", "1/prompt.md", True),
        ("model.py", "open(folder + name)", "1/vocabulary.txt", True),
        ("model.py", "open(folder + name)", "1/run.log", False),
        ("model.py", "from a_library import TritonPythonModel", "1/plugin.py", True),
        ("model.onnx", "location weights.data", "1/weights.data", True),
        ("model.onnx", "location weights.data", "1/earlier.onnx", False),
    ],
)
def test_a_file_counts_if_the_model_may_run_from_it(tmp_path, main, contents, file, counts):
    backend = "python" if main == "model.py" else "onnxruntime"
    config = ModelConfig(backend=backend, default_model_filename=main)
    (tmp_path / "1").mkdir()
    (tmp_path / "1" / main).write_text(contents)
    (tmp_path / "1" / "helper.py").write_text("import deeper")
    (tmp_path / "1" / "deeper.py").touch()
    before = identity_of(config, tmp_path, 1)
    (tmp_path / file).write_text("new")
    assert (identity_of(config, tmp_path, 1) != before) == counts
