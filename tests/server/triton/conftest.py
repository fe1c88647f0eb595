from pathlib import Path

import pytest

from tests.support.onnx_models import write_onnx
from tests.support.repository_server import repository_server

MODELS = Path(__file__).parent / "models"


def write_onnx_models(root):
    negate = "g (float[N,2] X) => (float[N,2] Y) { Y = Neg(X) }"
    write_onnx(root / "bare", None, negate)
    write_onnx(
        root / "history",
        """platform: "onnxruntime_onnx" default_model_filename: "half.onnx" max_batch_size: 4
        input { name: "X" data_type: TYPE_FP16 dims: [1, 1] reshape { shape: [1] } }
        output { name: "NEW" data_type: TYPE_FP16 dims: [-1] }
        sequence_batching {
          state { input_name: "OLD" output_name: "NEW" data_type: TYPE_FP16 dims: [-1] } }""",
        "g (float16[N,1] X, float16[N,T] OLD) => (float16[N,U] NEW) {NEW = Concat<axis=1>(OLD, X)}",
        file_name="half.onnx",
    )
    write_onnx(
        root / "lookup",
        """max_batch_size: 2 dynamic_batching { max_queue_delay_microseconds: 20000000 }
        input { name: "X" data_type: TYPE_INT32 dims: [1] }
        output { name: "Y" data_type: TYPE_INT32 dims: [1] }""",
        "g (int32[N,1] X) => (int32[N,1] Y) <int32[2] table = {7, 8}> { Y = Gather(table, X) }",
    )
    write_onnx(
        root / "grid",
        'input { name: "X" data_type: TYPE_INT32 dims: [-1, -1, -1] }',
        "g (int32[A,B,C] X) => (int32[A,B,C] Y) { Y = Neg(X) }",
    )
    write_onnx(
        root / "ragged",
        """max_batch_size: 2 dynamic_batching { max_queue_delay_microseconds: 20000000 }
        input { name: "X" data_type: TYPE_INT32 dims: [-1] allow_ragged_batch: true }
        output [{ name: "Y" data_type: TYPE_INT32 dims: [-1] },
                { name: "END" data_type: TYPE_INT32 dims: [1] reshape {} }]
        batch_input { kind: BATCH_ACCUMULATED_ELEMENT_COUNT target_name: "ENDS"
                      data_type: TYPE_INT32 source_input: "X" }
        batch_output { target_name: "Y" source_input: "X" }""",
        "g (int32[T] X, int32[N] ENDS) => (int32[T] Y, int32[N] END) {Y = Neg(X) END = Abs(ENDS)}",
    )


@pytest.fixture(scope="session")
def shared_server(tmp_path_factory):
    root = tmp_path_factory.mktemp("onnx")
    write_onnx_models(root)
    with repository_server(MODELS, f"--model-repository={root}") as server:
        yield server
    assert server.process.returncode == 0
    assert "ropeway/server" not in server.log, f"the server logged a traceback:\n{server.log}"


@pytest.fixture
def server(shared_server):
    """Each test must give back every slot that it took."""
    yield shared_server
    for model in ("probe", "total", "counter"):
        shared_server.wait_for_metric("ropeway_sequence_slots_used", model, 0)


@pytest.fixture(params=["http", "grpc"])
def client(request, server):
    return getattr(server, request.param)


@pytest.fixture
def stream(server):
    with server.stream() as opened:
        yield opened
