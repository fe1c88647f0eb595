"""`ropeway serve --config`, and the flags for several models."""

import math

import pytest
from typer.testing import CliRunner

from ropeway.cli.main import app


@pytest.fixture
def read(tmp_path):
    """Gives the server's settings, or else the error that is printed."""

    def read(text, *flags, **variables):
        seen, path = [], tmp_path / "ropeway.toml"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        arguments = ["serve", *flags, "--config", str(path)]
        result = CliRunner().invoke(app, arguments, env=variables, obj=lambda s, _: seen.append(s))
        assert seen or result.exit_code == 2, result.exception
        return seen[0] if seen else " ".join(result.output.split())

    return read


def test_a_models_table_wins_over_a_flag_a_variable_and_the_top_of_the_file(read, tmp_path):
    (tmp_path / "local").mkdir()
    text = """\ufeff
        port = 1
        threads = 1
        max_in_flight = 1
        max-loaded-models = 2
        state-dir = "state"
        state-dir-size = "2MB"
        api-key = ["a", "b"]
        exit-on-error = false
        [[models]]
        model = "local"
        quantize = "int8"
        threads = 4
        prefix-cache = false
        keep-alive-secs = -1
        default-chat-template-kwargs = { enable_thinking = false }
        [[models]]
        model = "org/name"
        served-model-name = "short"
    """
    settings = read(text, "--threads=2", ROPEWAY_THREADS="3", ROPEWAY_MAX_IN_FLIGHT="3")
    local, hub = settings.models
    assert (settings.http_address[1], settings.max_loaded_models) == (1, 2)
    assert (settings.state_dir, settings.state_dir_size) == (tmp_path / "state", 2_000_000)
    assert len(settings.keys.callers) == 2
    assert not settings.repository.exit_on_error
    assert (local.names, local.settings.model) == (["local"], str(tmp_path / "local"))
    assert (hub.names, hub.settings.model) == (["short"], "org/name")
    assert local.template_arguments == {"enable_thinking": False}
    assert [
        (s.quantize, s.threads, s.max_in_flight, s.prefix_cache, m.keep_alive_s)
        for m in (local, hub)
        for s in [m.settings]
    ] == [("int8", 4, 3, False, math.inf), (None, 2, 3, True, 300)]


def test_only_a_lone_model_is_pinned(read):
    assert [spec.is_pinned for spec in read('model = "org/name"').models] == [True]
    [lone] = read("", ROPEWAY_MODEL="my models/one").models
    assert lone.is_pinned
    assert lone.names == ["my models/one"]
    assert [spec.is_pinned for spec in read('[[models]]\nmodel = "b"', "a").models] == [False] * 2


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("port = ", "Cannot read"),
        ("port = 1".encode("utf-16"), "Cannot read"),
        ("prot = 1", "`prot` is unknown"),
        ("port = 1.5", "'--port'"),
        ("port = [1, 2]", "`port` takes one value"),
        ("max-in-flight = 1\nmax_in_flight = 2", "takes one value"),
        ('[models.a]\nmodel = "a"', "[[models]] table"),
        ("[[models]]\nthreads = 1", "model 1, `model` must be given"),
        ('[[models]]\nmodel = "b"\nport = 1', "`port` is for the whole server"),
        ('[[models]]\nmodel = "b"\nquantize = "int3"', "model 1, `quantize`: "),
        ('[[models]]\nmodel = "a"', "Two models are named 'a'"),
        ('served-model-name = ""', "must not be empty"),
        ("override-generation-config = { top_p = 2 }", "top_p must be a number from 0 to 1"),
        ("override-generation-config = { seed = 2 }", "some of temperature"),
    ],
)
def test_a_mistake_is_named(read, text, words):
    assert words in read(text, "a")
