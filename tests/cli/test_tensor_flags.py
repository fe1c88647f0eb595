"""The flags of `ropeway serve` for a lone ONNX file, and tritonserver's command lines."""

import logging

import pytest
from typer.testing import CliRunner

from ropeway.cli.main import app
from ropeway.tensor_models.settings import OnnxFile


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(logging.getLogger(), "handlers", [])
    (tmp_path / "net.onnx").touch()


def serve(line):
    """The settings that it would start with, or else what it printed."""
    started = []
    result = CliRunner().invoke(app, f"serve {line}", obj=lambda one, _: started.append(one))
    return started[0] if started else result.output


def test_an_onnx_file_needs_no_repository(tmp_path):
    settings = serve("net.onnx --state h=h2 --state c=c2 --constant-input sr=8000")
    file = OnnxFile(tmp_path / "net.onnx", {"h": "h2", "c": "c2"}, {"sr": "8000"})
    assert (settings.repository.files, list(settings.models)) == ([file], [])
    assert settings.grpc_address == ("127.0.0.1", 8001)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("absent.onnx", "is not a file"),
        ("--model-repository . --state h=g", "exactly one .onnx"),
        ("net.onnx --state h=a --state h=b", "more than once"),
        ("net.onnx --log-file absent/log", "No such file"),
        ("net.onnx --grpc-use-ssl=1", "invalid choice"),
    ],
)
def test_a_mistake_is_named(line, cause):
    assert cause in serve(line)


def test_tritons_command_line(tmp_path):
    settings = serve(
        "--model-repository=. --model-control-mode=EXPLICIT --log-file=log --allow-http=True "
        "--allow-sagemaker=false --trace-config level=OFF --model-load-retry-count 2"
    )
    assert settings.repository.explicit_control
    logging.getLogger("ropeway").warning("Größe")
    logging.getLogger().handlers[-1].close()
    assert "WARNING Größe" in (tmp_path / "log").read_text("utf-8")
