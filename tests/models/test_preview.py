"""What is refused before its weights are downloaded, through the real client and a local Hub."""

import json

import numpy as np
import pytest
from safetensors.numpy import save

from tests.support.gguf_files import TOKENS, Type, model_config, random_tensors, write_gguf
from tests.support.local_hub import local_hub

# Each argument is a way in, a model, and the megabytes free for weights and on disk.
ATTEMPT = """
import json, shutil, sys, types
from ropeway.compute.cpu.device import DEVICE
from ropeway.core.errors import ModelLoadError
from ropeway.models.loading.loader import load_executor
from ropeway.models.loading.opening import open_checkpoint

ways = {"load": load_executor, "pull": lambda model: open_checkpoint(model, None)}
ways["gpu"] = lambda model: load_executor(model, device="cuda")
for way, model, memory_mb, disk_mb in json.loads(sys.argv[1]):
    DEVICE.memory.limit_bytes = int((250 + memory_mb) * 1e6)
    shutil.disk_usage = lambda _: types.SimpleNamespace(free=disk_mb * 1e6)
    try:
        ways[way](model)
        print("done")
    except ModelLoadError as error:
        print(error)
"""


@pytest.fixture
def hub(tmp_path):
    def file(**changes):
        return write_gguf(tmp_path / "model.gguf", type_of=lambda _: "Q4_0", **changes).read_bytes()

    divisors = {"rope_freqs.weight": (np.ones(32, np.float32), Type.F32)}
    gguf_files = {
        "a-good.gguf": file(extra=divisors, fields={"general.description": "long" * 600_000}),
        "a-mamba.gguf": file(config=model_config("mamba")),
        "a-viking.gguf": file(fields={"tokenizer.ggml.pre": "viking"}),
        "a-nvfp4.gguf": file(
            extra={"blk.0.ffn_up.weight": (np.zeros((512, 144), "u1"), Type.NVFP4)}
        ),
        "a-mirostat.gguf": file(fields={"general.sampling.mirostat": 2}),
        "a-short.gguf": file()[:-1],
    }
    config = model_config("llama")
    tensors = random_tensors(config)
    good = {
        "config.json": json.dumps(config).encode(),
        "vocab.json": json.dumps({text: id_ for id_, text in enumerate(TOKENS)}).encode(),
        "merges.txt": b"h e\n",
        "model.safetensors": save(tensors),
    }
    repositories = {
        "acme/files": gguf_files,
        "acme/good": good,
        "acme/extra": good | {"model.safetensors": save(tensors | {"gate": np.ones(1)})},
        "acme/html": good | {"model.safetensors": b"<html>Sign in</html>"},
    }
    with local_hub(tmp_path, repositories) as server:
        yield server


def attempt(hub, expected):
    lines = hub.run_python("-c", ATTEMPT, json.dumps([*expected])).stdout.splitlines()
    for line, words in zip(lines, expected.values(), strict=True):
        assert words in line
    return [name for name in hub.sent_whole if name.endswith((".gguf", ".safetensors"))]


def test_only_what_would_load_is_downloaded(hub):
    downloaded = attempt(
        hub,
        {
            ("pull", "acme/files:mamba", 99, 99): '"general.architecture" is "mamba"',
            ("load", "acme/files:viking", 99, 99): '"viking", but',
            ("load", "acme/files:nvfp4", 99, 99): "is stored as NVFP4",
            ("pull", "acme/files:mirostat", 99, 99): 'mirostat" is 2',
            ("gpu", "acme/files:good", 99, 99): "Q4_0 weights run only on the CPU",
            ("load", "acme/files:short", 99, 99): "damaged or incomplete",
            ("pull", "acme/files:good", 0.5, 99): "Choose a smaller model, or a smaller quant",
            ("pull", "acme/files:good", 99, 2): "set HF_HUB_CACHE",
            ("load", "acme/extra", 99, 99): "has the tensor gate",
            ("load", "acme/html", 99, 99): "model.safetensors is damaged",
            ("load", "acme/good", 2, 99): "With --quantize int8 the weights take",
            ("pull", "acme/good", 0.5, 99): "of memory is available",
            ("load", "acme/good", 99, 2): "set HF_HUB_CACHE",
            ("pull", "acme/good", 2, 99): "done",
            ("load", "acme/files:good", 99, 99): "done",
        },
    )
    assert downloaded == ["model.safetensors", "a-good.gguf"]


def test_a_mirror_that_sends_only_whole_files(hub):
    hub.sends_ranges = False
    expected = {
        ("pull", "acme/files:good", 99, 2): "set HF_HUB_CACHE",
        ("pull", "acme/files:good", 99, 99): "done",
        ("pull", "acme/files:mamba", 99, 99): '"general.architecture" is "mamba"',
    }
    attempt(hub, expected)
