"""What repositories that were written for Triton count on."""

import json
import sys
import tarfile
from pathlib import Path

import numpy as np
import pytest
from tritonclient.utils import InferenceServerException

from ropeway import ModelLoadError
from ropeway.tensor_models.config.reading import read_config
from tests.support.onnx_models import write_onnx
from tests.support.triton_in_process import kserve

X = 'input { name: "X" data_type: TYPE_INT32 dims: 1 }'
IO = f'max_batch_size: 4 {X} output {{ name: "Y" data_type: TYPE_INT32 dims: 1 }}'
NEGATE = "g (int32[N,1] X) => (int32[N,1] Y) { Y = Neg(X) }"
# It does what the request's X says, and answers with a 0-d array, as WeNet's decoder does.
SPEAKER = """
import json, os, sys, time
import numpy as np
import triton_python_backend_utils as pb_utils

pb_utils.is_model_ready(b"negate")  # A question at import gets its answer.

class TritonPythonModel:
    def initialize(self, args):
        self.batches = []
        self.facts = {
            "kind": args["model_instance_kind"],
            "device": args["model_instance_device_id"],
            "group": json.loads(args["model_config"])["instance_group"][0]["kind"],
            "activated": os.getenv("ACTIVATED"),
            "has_ml_dtypes": "ml_dtypes" in sys.modules,
            "batches": self.batches,
        }
        Family = pb_utils.MetricFamily
        self.rows = Family("rows_seen", "Rows.", Family.COUNTER).Metric({"model": "a\\"b"})
        self.sizes = Family("sizes", "Sizes.", Family.HISTOGRAM).Metric({}, buckets=[1, 2])

    def execute(self, requests):
        xs = [pb_utils.get_input_tensor_by_name(r, "X") for r in requests]
        self.batches.append([x.as_numpy().tolist() for x in xs])
        self.rows.increment(len(xs))
        self.sizes.observe(len(xs))
        texts = [np.array(self.say(x), object) for x in xs]
        return [pb_utils.InferenceResponse([pb_utils.Tensor(b"TEXT", text)]) for text in texts]

    def say(self, x):
        order = x.as_numpy().item()
        if order == 1:
            inputs = [pb_utils.Tensor(b"X", x.as_numpy())]
            call = pb_utils.InferenceRequest(
                model_name=b"negate", requested_output_names=[b"Y"], inputs=inputs
            )
            return str(pb_utils.get_output_tensor_by_name(call.exec(), "Y").as_numpy().item())
        if order == 2:
            self.rows.set(0)
        if order == 3:
            pb_utils.MetricFamily("sizes", "", pb_utils.MetricFamily.GAUGE).Metric({})
        if order == 4:
            time.sleep(0.05)
        return json.dumps(self.facts | {"rows": self.rows.value()})
"""
TEXT = 'output { name: "TEXT" data_type: TYPE_STRING dims: 1 reshape { shape: [] } }'


def warm_up(data, batch_size=1, more=""):
    return f"""model_warmup {{ name: "w" batch_size: {batch_size} {more}
        inputs {{ key: "X" value {{ data_type: TYPE_INT32 dims: 1 {data} }} }} }}"""


def write_speaker(folder, more):
    (folder / "1").mkdir(parents=True)
    (folder / "1" / "model.py").write_text(SPEAKER)
    (folder / "config.pbtxt").write_text(f"max_batch_size: 4 {X} {TEXT} {more}")


def write_ensemble(folder, output, *steps):
    text = "".join(
        f'step {{ model_name: "{name}" input_map {{ key: "X" value: "{source}" }}'
        f' output_map {{ key: "{made}" value: "{target}" }} }}'
        for name, source, made, target in steps
    )
    folder.mkdir()
    (folder / "config.pbtxt").write_text(
        f"max_batch_size: 4 {X} output {{ {output} dims: 1 }} ensemble_scheduling {{ {text} }}"
    )


def environment(path):
    return f'parameters {{ key: "EXECUTION_ENV_PATH" value {{ string_value: "{path}" }} }}'


def pack_environment(root, archive):
    """A Python that has NumPy, once it is activated, and nothing else."""
    (root / "bin").mkdir(parents=True)
    (root / "bin" / "python").symlink_to(Path(sys.executable).resolve())
    (root / "bin" / "activate").write_text(
        'export ACTIVATED=yes PYTHONPATH="$(dirname "$BASH_SOURCE")/../packages"'
    )
    (root / "packages").mkdir()
    (root / "packages" / "numpy").symlink_to(Path(np.__file__).parent)
    for libraries in Path(np.__file__).parents[1].glob("numpy.libs"):
        (root / "packages" / libraries.name).symlink_to(libraries)
    with tarfile.open(archive, "w:gz") as packed:
        packed.add(root, ".")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    write_speaker(
        root / "speaker",
        "instance_group { kind: KIND_GPU gpus: 1 }"
        + environment("$$TRITON_MODEL_DIRECTORY/env.tar.gz")
        + warm_up("zero_data: true", 3, "count: 2")
        + warm_up('input_data_file: "nine"'),
    )
    pack_environment(tmp_path_factory.mktemp("env"), root / "speaker" / "env.tar.gz")
    (root / "speaker" / "warmup").mkdir()
    (root / "speaker" / "warmup" / "nine").write_bytes(np.int32(9).tobytes())
    write_onnx(root / "negate", IO + warm_up("random_data: true"), NEGATE)
    ordered = "oldest { max_candidate_sequences: 1 preserve_ordering: true }"
    idle = "max_sequence_idle_microseconds"
    write_onnx(root / "ordered", f"{IO} sequence_batching {{ {ordered} {idle}: 60000000 }}", NEGATE)
    write_onnx(root / "brief", f"{IO} sequence_batching {{ {idle}: 1000 }}", NEGATE)
    write_onnx(
        root / "twice",
        f'max_batch_size: 4 {X} output {{ name: "Y" data_type: TYPE_INT32 dims: -1 }}',
        "g (int32[N,1] X) => (int32[N,2] Y) { Y = Concat<axis=1>(X, X) }",
    )
    write_onnx(
        root / "lookup",
        IO,
        "g (int32[N,1] X) => (int32[N,1] Y) <int32[1] t = {7}> {Y = Gather(t, X)}",
    )
    write_onnx(
        root / "scalar",
        f'{X} output {{ name: "Y" data_type: TYPE_INT32 dims: 1 }}',
        "g (int32[1] X) => (int32 Y) { Y = ReduceSum<keepdims=0>(X) }",
    )
    text, y = 'name: "SAID" data_type: TYPE_STRING', 'name: "Y" data_type: TYPE_INT32'
    write_ensemble(root / "says", text, ("negate", "X", "Y", "A"), ("speaker", "A", "TEXT", "SAID"))
    write_ensemble(root / "misfit", y, ("twice", "X", "Y", "A"), ("negate", "A", "Y", "Y"))
    write_ensemble(root / "forgets", y, ("brief", "X", "Y", "Y"))
    with kserve([root]) as served:
        yield served


def say(server, order):
    return server.grpc.infer("speaker", order).as_numpy("TEXT")[0].decode()


def refusal(server, *arguments):
    with pytest.raises(InferenceServerException) as caught:
        server.grpc.infer(*arguments)
    return caught.value.message()


def statistics(server, model):
    return json.loads(server.fetch(f"/v2/models/{model}/stats")[1])["model_stats"][0]


def test_an_output_of_no_dimensions_gets_the_configured_ones(server):
    for client in (server.grpc, server.http):
        assert client.infer("says", 0).as_numpy("SAID").shape == (1,)
        assert client.infer("scalar", {"X": np.int32([5])}).as_numpy("Y").tolist() == [5]


def test_names_may_be_bytes(server):
    assert say(server, 1) == "-1"


def test_a_python_model_sees_its_kind_and_runs_in_its_environment(server):
    facts = json.loads(say(server, 0))
    assert (facts["kind"], facts["device"], facts["group"]) == ("GPU", "1", "KIND_GPU")
    assert (facts["activated"], facts["has_ml_dtypes"]) == ("yes", False)


def test_warm_up_runs_first_and_is_not_counted(server):
    batches = json.loads(say(server, 0))["batches"]
    assert batches[:3] == [[[[0]]] * 3, [[[0]]] * 3, [[[9]]]]
    assert statistics(server, "speaker")["execution_count"] == len(batches) - 3


def test_custom_metrics(server):
    assert "A counter does not support `set`" in refusal(server, "speaker", 2)
    assert "'sizes' is already a histogram" in refusal(server, "speaker", 3)
    facts = json.loads(say(server, 0))
    rows, count = sum(map(len, facts["batches"])), len(facts["batches"])
    assert facts["rows"] == rows
    assert {
        f'rows_seen{{model="a\\"b"}} {rows}.0',
        f'sizes_bucket{{le="1.0"}} {count - 2}.0',
        f'sizes_bucket{{le="+Inf"}} {count}.0',
        f"sizes_sum {rows}.0",
    } <= set(server.fetch("/metrics")[1].splitlines())


def test_executions_are_timed_in_phases_and_an_ensemble_adds_up_its_steps(server):
    phases = "compute_input", "compute_infer", "compute_output"

    def times_ns():
        stats = [statistics(server, model) for model in ("says", "negate", "speaker")]
        requests = [[one["inference_stats"][phase]["ns"] for phase in phases] for one in stats]
        batches = [[sum(b[p]["ns"] for b in one["batch_stats"]) for p in phases] for one in stats]
        return np.array([requests, batches])

    before = times_ns()
    server.grpc.infer("says", -4)
    for ensemble, onnx, python in times_ns() - before:
        assert min(*onnx, *python) > 0
        assert python[1] >= 50e6
        assert ensemble == pytest.approx(onnx + python, abs=4)


def test_a_graphs_failed_execution_is_not_counted(server):
    refusal(server, "lookup", 5)
    server.grpc.infer("lookup", 0)
    stats = statistics(server, "lookup")
    assert (stats["execution_count"], stats["inference_stats"]["fail"]["count"]) == (1, 1)


def test_preserve_ordering_holds_with_a_backlog(server):
    with server.stream() as stream:
        for value, (sequence_id, flags) in enumerate([(1, "S"), (2, "S"), (1, ""), (2, "E")]):
            stream.send("ordered", value, sequence_id, flags)
        server.wait_for_metric("nv_inference_count", "ordered", 2)
        stream.send("ordered", 4, 1, "E")
        assert stream.values(5, "Y") == [0, -1, -2, -3, -4]


def test_an_ensemble_names_the_step_at_fault(server):
    message = refusal(server, "misfit", 1)
    assert message.startswith("in ensemble 'misfit', unexpected shape for input 'X'")
    assert message.endswith("(in step 'negate'; its input 'X' is output 'Y' of step 'twice')")


def test_a_sequence_that_is_over_says_why(server):
    assert refusal(server, "brief", 1, 5).endswith("on the first request of the sequence")
    server.grpc.infer("brief", 1, 5, "SE")
    assert refusal(server, "brief", 1, 5).endswith("the sequence. It has had its END")
    server.grpc.infer("forgets", 1, 5, "S")
    server.wait_for_metric("ropeway_sequence_open", "brief", 0)
    message = refusal(server, "forgets", 1, 5)
    assert message.startswith("in ensemble 'forgets', inference request for sequence 5")
    assert "expired after 0.001 s with no request. To allow more, raise max_seq" in message


@pytest.mark.parametrize(
    "more",
    [
        {"parameters": {"EXECUTION_ENV_PATH": {"string_value": "/usr"}}},
        {"parameters": {"EXECUTION_ENV_PATH": {"string_value": "$$TRITON_MODEL_DIRECTORY/.."}}},
        {"model_warmup": [{"inputs": {"X": {"input_data_file": "../../other"}}}]},
    ],
)
def test_a_clients_config_stays_in_the_models_folder(tmp_path, more):
    with pytest.raises(ModelLoadError, match=r"must begin with|leads out of"):
        read_config(tmp_path, json.dumps({"backend": "python"} | more))
