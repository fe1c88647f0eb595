"""Serves a language model and an ONNX file from an install that is outside the checkout.

python -m tests.packaging.try_install ENVIRONMENT
"""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np

from tests.support.http_server import serve_process
from tests.support.onnx_models import write_onnx
from tests.support.repository_server import Server

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SOURCE = Path(__file__).parents[2] / "src"
TOTAL = "g (int32[N,1] X, int32[N,1] OLD) => (int32[N,1] SUM, int32[N,1] NEW) {"
TOTAL += " SUM = Add(X, OLD) NEW = Identity(SUM) }"


def check_contents(environment):
    [packages] = environment.glob("lib/*/site-packages")
    sources = [p for p in SOURCE.rglob("*") if p.is_file() and p.suffix != ".pyc"]
    missing = [p for p in sources if not (packages / p.relative_to(SOURCE)).exists()]
    assert not missing, missing
    for name in ("torch", "transformers", "tritonclient", "grpc"):
        assert not (packages / name).exists(), f"Ropeway must run without {name}."


def check_serving(environment, folder):
    write_onnx(folder, None, TOTAL, file_name="total.onnx")
    arguments = [MODEL, str(folder / "1/total.onnx"), "--state=OLD=NEW", "--grpc-port=0"]
    with (
        serve_process(*arguments, program=[environment / "bin/ropeway"]) as started,
        Server(*started) as server,
    ):
        body = {"model": MODEL, "prompt": "The capital of France is", "temperature": 0}
        status, text = server.fetch("/v1/completions", body | {"max_tokens": 8})
        assert status == 200, text
        assert "Paris" in json.loads(text)["choices"][0]["text"]
        two = {"X": np.array([[2]], np.int32)}
        assert [server.grpc.total("total", two, 1, flags) for flags in "SE"] == [2, 4]
        assert server.fetch("/dashboard")[0] == 200


if __name__ == "__main__":
    check_contents(Path(sys.argv[1]))
    with tempfile.TemporaryDirectory() as scratch:
        check_serving(Path(sys.argv[1]), Path(scratch))
