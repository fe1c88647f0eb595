"""A reader's working folder, and the server that the docs' examples talk to."""

import json
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download

from ropeway import InferenceEngine
from tests.support.doc_pages import ROOT
from tests.support.http_server import serve_process
from tests.support.onnx_models import write_onnx

NAMED_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
STAND_IN = "HuggingFaceTB/SmolLM2-135M-Instruct"
POOLING_MODELS = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
TOTAL = "g (int32[N,1] X, int32[N,1] OLD) => (int32[N,1] SUM, int32[N,1] NEW) {"
TOTAL += " SUM = Add(X, OLD) NEW = Identity(SUM) }"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A folder wins over a Hub id, so here the docs' model is a smaller one of few words."""
    folder = tmp_path_factory.mktemp("reader")
    (model := folder / NAMED_MODEL).mkdir(parents=True)
    files = ["config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"]
    snapshot = Path(snapshot_download(STAND_IN, allow_patterns=files))
    for name in files:
        (model / name).symlink_to(snapshot / name)
    defaults = {"do_sample": False, "max_new_tokens": 4}
    (model / "generation_config.json").write_text(json.dumps(defaults))
    (folder / "examples").symlink_to(ROOT / "examples")
    (folder / "ropeway.toml").touch()
    write_onnx(folder, None, TOTAL, file_name="total.onnx")
    return folder


@pytest.fixture(autouse=True)
def _work_in_folder(folder, monkeypatch):
    monkeypatch.chdir(folder)
    monkeypatch.setenv("ROPEWAY_PACKED_CACHE_GB", "0")  # The folder is new in every run.


@pytest.fixture(scope="module")
def address(folder):
    """What stands for 127.0.0.1:8000."""
    models = NAMED_MODEL, *POOLING_MODELS, "1/total.onnx"
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setenv("ROPEWAY_PACKED_CACHE_GB", "0")
        with serve_process(*models, "--state=OLD=NEW", "--grpc-port=0") as (_, url, _):
            yield url.removeprefix("http://")


@pytest.fixture
def engine():
    with InferenceEngine.from_pretrained(NAMED_MODEL) as engine:
        yield engine
