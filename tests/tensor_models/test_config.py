import asyncio

import onnxruntime
import pytest

from ropeway import ModelLoadError
from ropeway.tensor_models.config.reading import read_config
from ropeway.tensor_models.repository import Repository, RepositorySettings
from tests.support.onnx_models import write_onnx

IO = """max_batch_size: 4
input { name: "X" data_type: TYPE_FP32 dims: 2 }
output { name: "Y" data_type: TYPE_FP32 dims: 2 }
"""
START = "control { kind: CONTROL_SEQUENCE_START int32_false_true: [0, 1] }"


def batching(text):
    return f"{IO} sequence_batching {{ {text} }}"


def control(text):
    return batching(f'control_input {{ name: "C" control {{ {text} }} }}')


def initial(text):
    state = 'input_name: "S" output_name: "T" data_type: TYPE_FP32 dims: 2'
    return batching(f"state {{ {state} initial_state {text} }}")


def warm_up(text, batch_size=1):
    inputs = f'inputs {{ key: "X" value {{ data_type: TYPE_FP32 {text} }} }}'
    return f'{IO} model_warmup {{ name: "w" batch_size: {batch_size} {inputs} }}'


def ensemble(*steps):
    text = "".join(
        f'step {{ model_name: "{name}" input_map {{ key: "X" value: "{source}" }}'
        f' output_map {{ key: "Y" value: "{target}" }} }}'
        for name, source, target in steps
    )
    return f'platform: "ensemble" {IO} ensemble_scheduling {{ {text} }}'


def load(root, text):
    extra = {"S": (", float[N,2] S", ", float[N,2] T"), "C": (", int32[N,1] C", "")}
    more_in, more_out = next((v for k, v in extra.items() if f'"{k}"' in text), ("", ""))
    body = "Y = Neg(X)" + " T = Neg(S)" * bool(more_out)
    write_onnx(
        root / "m", text, f"g (float[N,2] X{more_in}) => (float[N,2] Y{more_out}) {{{body}}}"
    )
    (root / "m" / "initial_state").mkdir()
    (root / "m" / "initial_state" / "short").write_bytes(bytes(7))

    async def start():
        repository = Repository(RepositorySettings([root]))
        await repository.start()
        await repository.close()

    asyncio.run(start())


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("max_batch_sise: 4", r'1:1 .* no field named "max_batch_sise"'),
        ('name: "other"', "name: 'other' must equal the folder's name"),
        ('platform: "tensorrt_plan"', "platform: 'tensorrt_plan' is not supported"),
        ('backend: "python"', r"default_model_filename: .*model\.py does not exist"),
        ("version_policy { specific { versions: 2 } }", r"specific: asks for \[2\]"),
        ('model_repository_agents { agents { name: "checksum" } }', "model_repository_agents"),
        (IO.replace("TYPE_FP32", "TYPE_FP16"), "input 'X': 'data_type' is FP16, but the graph"),
        (IO.replace("dims: 2", "dims: 3"), r"input 'X': .*\[-1,3\], but the graph has \[-1,2\]"),
        (IO.replace("dims: 2", "dims: 2 reshape { shape: 3 }"), "input 'X': 'reshape'"),
        (IO.replace('"X"', '"W"'), "input: the graph also needs X"),
        (IO + 'parameters { key: "constant_input.sr" value {} }', "the graph has no 'sr'"),
        (IO + 'parameters { key: "state_batch_axis.s" value {} }', "needs a state"),
        (batching("direct {} oldest {}"), '"oldest" is specified along with field "direct"'),
        (batching("") + "response_cache { enable: true }", "response_cache: cannot be enabled"),
        (batching("direct { minimum_slot_utilization: 1.5 }"), "utilization: must be between"),
        (batching("oldest { preferred_batch_size: 5 }"), "preferred_batch_size: 5 must be"),
        (batching("oldest { preferred_batch_size: 0 }"), "preferred_batch_size: 0 must be"),
        (batching(f"control_input {{ {START} }}"), "must have a name"),
        (batching(f'control_input {{ name: "C" {START} }}' * 2), "'C' is named more than once"),
        (control(""), "control_input 'C': must have exactly one of"),
        (control("int32_false_true: [0, 1] fp32_false_true: [0, 1]"), "exactly one of"),
        (control("int32_false_true: [0, 1, 2]"), "exactly 2 entries"),
        (control("kind: CONTROL_SEQUENCE_CORRID data_type: TYPE_FP32"), "'data_type' must be"),
        (control("kind: CONTROL_SEQUENCE_CORRID int32_false_true: [0, 1]"), "not a list"),
        (initial("[{}, {}]"), "state 'S': initial_state: must not be given more than once"),
        (initial("{ data_type: TYPE_FP32 dims: 2 zero_data: true }"), "must specify 'name'"),
        (initial('{ name: "i" data_type: TYPE_INT32 dims: 2 }'), "'data_type' differs"),
        (initial('{ name: "i" data_type: TYPE_FP32 dims: -1 }'), "must be fixed sizes"),
        (initial('{ name: "i" data_type: TYPE_FP32 dims: 2 }'), "must specify 'zero_data"),
        (initial('{ name: "i" data_type: TYPE_FP32 dims: 2 data_file: "no" }'), "No such file"),
        (initial('{ name: "i" data_type: TYPE_FP32 dims: 2 data_file: "short" }'), "has 7 bytes"),
        (control("kind: CONTROL_SEQUENCE_CORRID data_type: TYPE_UINT64"), "graph has INT32"),
        (warm_up("dims: 2"), "model_warmup 'w': input 'X': must specify 'zero_data'"),
        (warm_up("dims: -1 zero_data: true"), "must be fixed sizes"),
        (warm_up("dims: 3 zero_data: true"), "unexpected shape for input 'X'"),
        (warm_up("dims: 2 zero_data: true", 5), "exceeds max_batch_size 4"),
        (warm_up('dims: 2 input_data_file: "no"'), "No such file"),
        (
            warm_up("dims: 2 zero_data: true")
            .replace("dims: 2", "dims: -1", 1)
            .replace("dims: 2 zero", "dims: 3 zero"),
            "failed to run warmup sample: .*dimensions",
        ),
        (ensemble(("m", "X", "Y")), "the ensemble contains itself"),
        (ensemble(("absent", "X", "Y")), "'absent': the repository has no such model"),
    ],
)
def test_a_wrong_config_names_its_file_field_and_cause(tmp_path, text, cause):
    with pytest.raises(ModelLoadError, match=rf"m/config\.pbtxt: .*{cause}"):
        load(tmp_path, text)


@pytest.mark.parametrize(
    ("steps", "cause"),
    [
        ([("X", "Y"), ("X", "Y")], "'Y' has more than one source"),
        ([("nowhere", "Y")], "no input or step supplies ensemble tensor 'nowhere'"),
        ([("Z", "Y"), ("Y", "Z")], "cycle"),
    ],
)
def test_an_ensembles_wiring_is_checked(tmp_path, steps, cause):
    write_onnx(tmp_path / "step", IO, "g (float[N,2] X) => (float[N,2] Y) { Y = Neg(X) }")
    with pytest.raises(ModelLoadError, match=cause):
        load(tmp_path, ensemble(*(("step", *step) for step in steps)))


def test_a_state_that_the_graph_batches_on_another_axis_is_told_how(tmp_path):
    write_onnx(
        tmp_path / "lstm",
        batching('state { input_name: "S" output_name: "T" data_type: TYPE_FP32 dims: [2, 3] }'),
        "g (float[N,2] X, float[2,N,3] S) => (float[N,2] Y, float[2,N,3] T) {Y=Neg(X) T=Neg(S)}",
    )
    with pytest.raises(ModelLoadError, match=r'has \[2,-1,3\].*"state_batch_axis.S".*"1"'):
        load(tmp_path, IO)


@pytest.mark.parametrize(
    ("path", "cause"),
    [("absent", "No such file"), ("config.pbtxt", "cannot read"), ("1", "holds no bin/python")],
)
def test_an_environment_that_is_none_is_refused(tmp_path, path, cause):
    (tmp_path / "p" / "1").mkdir(parents=True)
    (tmp_path / "p" / "1" / "model.py").touch()
    value = f'value {{ string_value: "$$TRITON_MODEL_DIRECTORY/{path}" }}'
    (tmp_path / "p" / "config.pbtxt").write_text(
        f'parameters {{ key: "EXECUTION_ENV_PATH" {value} }}'
    )
    with pytest.raises(ModelLoadError, match=f"EXECUTION_ENV_PATH.*{cause}"):
        load(tmp_path, IO)


def test_settings_without_effect_are_warned_of_by_name(tmp_path, caplog):
    extras = 'metric_tags { key: "a" } instance_group { gpus: 1 } parameters { key: "odd" }'
    load(tmp_path, IO + extras)
    for name in ("metric_tags", "KIND_GPU", "'odd'"):
        assert name in caplog.text


@pytest.mark.parametrize(
    ("installed", "remedy"),
    [([], "with onnxruntime-gpu"), (["CUDAExecutionProvider"], "could not start CUDA")],
)
def test_a_model_that_wants_a_gpu_asks_for_cuda_and_says_if_it_got_none(
    tmp_path, caplog, monkeypatch, installed, remedy
):
    asked, open_session = [], onnxruntime.InferenceSession

    def on_the_cpu(file, options, providers):
        asked.extend(providers[:-1])
        return open_session(file, options, providers=providers[-1:])

    providers = [*installed, "CPUExecutionProvider"]
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: providers)
    monkeypatch.setattr(onnxruntime, "InferenceSession", on_the_cpu)
    load(tmp_path, IO + "instance_group { kind: KIND_GPU gpus: 1 }")
    assert asked == [(name, {"device_id": 1}) for name in installed]
    assert remedy in caplog.text


def test_a_file_saved_on_windows_reads_the_same(tmp_path):
    text = f'# Größe\nbackend: "python"\n\n{IO}'
    (tmp_path / "config.pbtxt").write_text(text, "utf-8")
    clean = read_config(tmp_path)
    (tmp_path / "config.pbtxt").write_text(text, "utf-8-sig", newline="\r\n")
    assert read_config(tmp_path) == clean
    (tmp_path / "config.pbtxt").write_text(text, "utf-16")
    with pytest.raises(ModelLoadError, match="UTF-8"):
        read_config(tmp_path)
