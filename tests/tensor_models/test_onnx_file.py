"""An ONNX file that is served with no repository."""

import asyncio

import numpy as np
import onnx
import pytest

from ropeway import ModelLoadError
from ropeway.storage.directory import StateDirectory
from ropeway.tensor_models.persistence.identity import identity_of_file
from ropeway.tensor_models.repository import Repository
from ropeway.tensor_models.request import Request
from ropeway.tensor_models.runtimes.onnx_file import config_from_graph
from ropeway.tensor_models.settings import OnnxFile, RepositorySettings
from ropeway.tensor_models.tensors import from_array, to_array
from tests.support.onnx_models import write_onnx

SUM = "{ h_next = Add(h, x) y = Identity(h_next) }"
LSTM = """(float[N,1] x, float[2,N,1] h) => (float[N,1] y, float[2,N,1] h_next)
    <int64[1] first = {0}> { h_next = Add(h, x) y = ReduceMax<keepdims=0>(h_next, first) }"""


def write(folder, graph, states=(("h", "h_next"),), **options):
    write_onnx(folder, None, f"g {graph}", file_name="net.onnx")
    return OnnxFile(folder / "1" / "net.onnx", dict(states), **options)


def run(file, shape, *rounds, **settings):
    """Each round sends {sequence id: x} at once. Gives the model, and the last round's outputs."""

    async def infer(model, sequence_id, x):
        answer = asyncio.Future()
        inputs = {"x": from_array(np.full(shape, x, np.float32))}
        start = not model.has_sequence(sequence_id)
        model.submit(Request(inputs, (), "", sequence_id, start, respond=answer.set_result))
        assert (await answer).error is None
        (output,) = (await answer).outputs.values()
        return to_array(output).ravel().tolist()

    async def serve():
        repository = Repository(RepositorySettings((), files=[file], exit_timeout_s=0, **settings))
        await repository.start()
        model = repository.find("net")
        for sent in rounds:
            outputs = await asyncio.gather(*(infer(model, *pair) for pair in sent.items()))
        await repository.close()
        return model, outputs

    return asyncio.run(serve())


@pytest.mark.parametrize(
    ("graph", "shape", "batch_size"),
    [
        (f"(float[N,1] x, float[N,1] h) => (float[N,1] y, float[N,1] h_next) {SUM}", (1, 1), 2),
        (f"(float[N] x, float[N] h) => (float[N] y, float[N] h_next) {SUM}", (1, 1), 2),
        ("(float[N,1] x, float[N,1] h) => (float[N,1] h_next) { h_next = Add(h, x) }", (1, 1), 2),
        (LSTM, (1, 1), 2),
        (LSTM.replace("N", "?"), (1, 1), 2),
        (LSTM.replace("N", "1"), (1, 1), 1),
        (f"(float x, float h) => (float y, float h_next) {SUM}", (1,), 1),
        # Time comes first, so rows that were stacked there would be one sequence's steps.
        (
            """(float[T,N,1] x, float[1,N,1] h) => (float[T,N,1] y, float[1,N,1] h_next)
            <int64 zero = {0}, int64[1] first = {0}>
            { s = CumSum(x, zero) y = Add(s, h) h_next = ReduceMax(y, first) }""",
            (1, 1, 1),
            1,
        ),
    ],
)
def test_states_and_their_batch_axes_come_from_the_graph(tmp_path, graph, shape, batch_size):
    model, outputs = run(write(tmp_path, graph), shape, {1: 1, 2: 10}, {1: 2, 2: 20})
    assert outputs == [[3], [30]]
    assert list(model.statistics.executions) == [batch_size]


def test_a_cache_starts_empty(tmp_path):
    graph = """(float[N,T] x, float[N,past] h) => (float[N,all] y, float[N,all] h_next)
        { h_next = Concat<axis=1>(h, x) y = Identity(h_next) }"""
    assert run(write(tmp_path, graph), (1, 1), {1: 1, 2: 5}, {1: 2, 2: 6})[1] == [[1, 2], [5, 6]]


def test_a_scalar_input_keeps_requests_apart_unless_it_is_constant(tmp_path, caplog):
    graph = """(float[N,1] x, float[N,1] h, float k) => (float[N,1] y, float[N,1] h_next)
        { h_next = Add(h, x) y = Mul(h_next, k) }"""
    assert config_from_graph(write(tmp_path, graph)).max_batch_size == 0
    assert "'k' is a scalar. If it is fixed, give it with --constant-input" in caplog.text
    file = write(tmp_path, graph, constants={"k": "2"})
    model, outputs = run(file, (1, 1), {1: 1, 2: 10}, {1: 2, 2: 20})
    assert (outputs, list(model.statistics.executions)) == ([[6], [60]], [2])


def test_with_no_state_it_takes_the_graphs_own_shapes(tmp_path):
    file = write(tmp_path, "(float[N,1] x) => (float[N,1] y) { y = Neg(x) }", ())
    assert run(file, (9, 1), {0: 1})[1] == [[-1] * 9]


@pytest.mark.parametrize(
    ("state", "cause"),
    [
        (("c", "h_next"), "no input 'c'"),
        (("h", "hn"), "no output 'hn'"),
        (("h_next", "h"), "the input comes first, as in --state h=h_next"),
        (("h", "y"), "differ in type or shape"),
    ],
)
def test_a_mistake_lists_the_graphs_inputs_and_outputs(tmp_path, state, cause):
    with pytest.raises(ModelLoadError, match=cause) as caught:
        run(write(tmp_path, LSTM, [state]), ())
    assert "x FP32[N,1], h FP32[2,N,1]\nIts outputs: y FP32[N,1], h_next" in str(caught.value)


def test_sequences_outlast_a_restart_whatever_lies_beside_the_file(tmp_path):
    file = write(tmp_path, LSTM)
    for x, total in ((1, 1), (2, 3)):
        (file.path.parent / "x").write_text(str(x))
        directory = StateDirectory.open(tmp_path / "state", None)
        try:
            assert run(file, (1, 1), {1: x}, state_directory=directory)[1] == [[total]]
        finally:
            directory.close()


def test_external_weights_are_part_of_the_model(tmp_path):
    file = write(tmp_path, "(float[1] x) => (float[1] y) <float[1] w = {2}> { y = Mul(x, w) }", ())
    model = onnx.load(file.path)
    model.graph.initializer[0].CopyFrom(onnx.numpy_helper.from_array(np.float32([2]), "w"))
    onnx.save(model, file.path, save_as_external_data=True, location="w" * 200, size_threshold=0)
    config = config_from_graph(file)
    before = identity_of_file(config, file.path)
    (file.path.parent / ("w" * 200)).write_bytes(np.float32(3).tobytes())
    assert identity_of_file(config, file.path) != before
