"""Hub ids, through the real Hub client and a small local stand-in for the Hub."""

import json

import pytest

from tests.support.local_hub import local_hub

FIND = """
import sys
from ropeway.core.errors import ModelLoadError
from ropeway.models.loading.hub import find_model_folder

for hub_id in sys.argv[1:]:
    try:
        print(*sorted(path.name for path in find_model_folder(hub_id).iterdir()))
    except ModelLoadError as error:
        print(error)
"""


@pytest.fixture
def hub(tmp_path):
    """Its files are found and never loaded, so they need hold no model."""
    shards = {f"layer{n}": f"model-0000{n}-of-00002.safetensors" for n in (1, 2)}
    files = {
        "config.json": b'{"model_type": "llama"}',
        "tokenizer.json": b"{}",
        "model.safetensors.index.json": json.dumps({"weight_map": shards}).encode(),
        **{name: name.encode() for name in shards.values()},
    }
    with local_hub(tmp_path, {"acme/tiny": files}) as server:
        yield server


def find(hub, *hub_ids, **variables):
    return hub.run_python("-c", FIND, *hub_ids, **variables).stdout.splitlines()


def test_only_what_is_needed_is_fetched_and_only_once(hub, tmp_path):
    files = hub.repositories["acme/tiny"]
    needed = [" ".join(sorted(files))]
    files |= {"pytorch_model.bin": b"pickle", "consolidated.safetensors": b"a second copy"}
    assert find(hub, "acme/tiny") == needed

    hub.paths.clear()
    assert find(hub, "acme/tiny") == needed
    assert hub.paths == []

    max(tmp_path.glob("hub/*/snapshots/*/model-*.safetensors")).unlink()
    assert find(hub, "acme/tiny") == needed


def test_a_mirror_that_lists_a_commit_which_it_lacks(hub):
    hub.listed_commit = "cd" * 20
    assert find(hub, "acme/tiny") == [" ".join(sorted(hub.repositories["acme/tiny"]))]


def test_each_failure_is_one_short_line(hub):
    config = hub.repositories["acme/tiny"]["config.json"]
    hub.repositories |= {"acme/pickled": {"config.json": config}, "acme/bare": {"a.txt": b"a"}}
    expected = {
        "acme/tiyn": "acme/tiyn is neither a folder nor a model",
        "acme/gated": "acme/gated is gated",
        "acme/forbidden": "HTTP 403. Check the spelling",
        "acme/pickled": "no safetensors weights",
        "acme/bare": "has no config.json",
    }
    for line, words in zip(find(hub, *expected), expected.values(), strict=True):
        assert words in line
        assert len(line) < 160


def test_what_cannot_run_is_refused_from_its_config_alone(hub):
    files = hub.repositories["acme/tiny"]
    changes = {
        "acme/mamba": {"model_type": "mamba"},
        "acme/awq": {"quantization_config": {"quant_method": "awq"}},
    }
    for hub_id, fields in changes.items():
        config = json.dumps(json.loads(files["config.json"]) | fields).encode()
        hub.repositories[hub_id] = files | {"config.json": config}
    unknown, quantized = find(hub, *changes)
    assert '"model_type" is "mamba"' in unknown
    assert "already quantized (awq)" in quantized
    assert {path.rpartition("/")[2] for path in hub.paths if "/resolve/" in path} == {"config.json"}


def test_an_adapter_is_refused_before_any_weights_are_fetched(hub):
    adapter = {"adapter_config.json": b"{}"}
    hub.repositories |= {
        "acme/tuned": hub.repositories["acme/tiny"] | adapter,
        "acme/lora": adapter,
    }
    lines = find(hub, "acme/tuned", "acme/lora")
    assert ["has an adapter (adapter_config.json)" in line for line in lines] == [True, True]
    assert not any(path.endswith(".safetensors") for path in hub.paths)


def test_offline_with_nothing_cached(hub):
    [line] = find(hub, "acme/tiny", HF_HUB_OFFLINE="1")
    assert line.endswith("could not be fetched from the Hugging Face Hub: HF_HUB_OFFLINE is set.")
    assert hub.paths == []
