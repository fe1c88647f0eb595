"""All that follows from an option's one declaration."""

import inspect
import pickle
import pydoc
import re
from pathlib import Path

import pytest
from typer.testing import CliRunner

from ropeway import InferenceEngine, RopewayError
from ropeway.cli.main import app
from ropeway.engine.settings import ModelSettings
from ropeway.models.loading.options import LoadOptions

DOCS = Path(__file__).parents[2] / "docs"
DECLARED = ModelSettings.declarations()


def other_value(declared):
    """One that is valid and not the default, as text and as what it means."""
    kind, option = declared.types[0], declared.option
    if option.choices:
        return option.choices[-1], option.choices[-1]
    if declared.names_paths:
        return "a=/other", {"a": "/other"}
    if option.is_size:
        return "2MB", 2_000_000
    if kind is str:
        return "other", Path("other") if declared.default is None else "other"
    return (str(not declared.default), not declared.default) if kind is bool else ("7", 7)


def as_flags(declarations):
    for declared in declarations:
        text, flag = other_value(declared)[0], declared.name.replace("_", "-")
        yield {"True": f"--{flag}", "False": f"--no-{flag}"}.get(text, f"--{flag}={text}")


def as_variables(declarations):
    return {f"ROPEWAY_{d.name.upper()}": other_value(d)[0] for d in declarations}


def expected(declarations):
    return {declared.name: other_value(declared)[1] for declared in declarations}


@pytest.fixture(scope="module")
def serve_help():
    return CliRunner().invoke(app, ["serve", "-h"], env={"COLUMNS": "300"}).output


@pytest.mark.parametrize("declared", DECLARED, ids=lambda declared: declared.name)
def test_an_option_is_in_the_docs_and_in_help(declared, serve_help):
    flag = declared.name.replace("_", "-")
    assert re.search(rf"--(no-)?{flag}\s", serve_help)
    assert f"`{declared.name}`" in (DOCS / "python-api.md").read_text()
    parameter = inspect.signature(InferenceEngine.from_pretrained).parameters[declared.name]
    assert (parameter.annotation, parameter.default) == (declared.annotation, declared.default)
    shown = " ".join(pydoc.render_doc(InferenceEngine.from_pretrained).split())
    assert f"{declared.name}: {declared.option.help}" in shown


def test_flags_and_variables_reach_the_servers_settings():
    def settings(flags, variables):
        seen = []
        arguments = ["serve", "m", *flags]
        CliRunner().invoke(app, arguments, env=variables, obj=lambda got, _: seen.append(got))
        return pickle.loads(pickle.dumps(seen[0].models[0].settings))  # As a replica gets them.

    assert settings([], {}) == ModelSettings("m")
    assert settings(as_flags(DECLARED), {}) == ModelSettings("m", **expected(DECLARED))
    assert settings([], as_variables(DECLARED)) == ModelSettings("m", **expected(DECLARED))


@pytest.mark.parametrize("command", ["chat m", "generate m hi", "batch m in out"])
def test_flags_and_variables_reach_the_engine(command, tmp_path, monkeypatch):
    def from_pretrained(model, **options):
        seen.append({name: options[name] for name in expected(declared)})
        raise RopewayError("Far enough.")

    seen, declared = [], LoadOptions.declarations()
    monkeypatch.setattr(InferenceEngine, "from_pretrained", from_pretrained)
    monkeypatch.chdir(tmp_path)
    Path("in").write_text('{"custom_id": "a", "url": "/v1/completions", "body": {"prompt": "a"}}')
    CliRunner().invoke(app, [*command.split(), *as_flags(declared)])
    CliRunner().invoke(app, command.split(), env=as_variables(declared))
    assert seen == [expected(declared)] * 2


@pytest.mark.parametrize(
    ("name", "value", "words"),
    [
        ("device", "tpu", "one of auto, cpu, cuda"),
        ("dtype", None, "one of bfloat16, float32"),
        ("threads", 0, "an integer from 1 to 1024"),
        ("threads", 10**400, "an integer from 1 to 1024"),
        ("threads", True, "an integer"),
        ("kv_cache_tokens", 1, "an integer, 2 or more"),
        ("max_model_len", 64.5, "an integer"),
        ("admission_timeout_ms", float("nan"), "a number"),
        ("prefix_cache", "false", "True or False"),
        ("speculate", None, "ngram|MODEL|off"),
        ("state_dir", "", "a path"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_value_is_refused_before_anything_is_loaded(name, value, words):
    with pytest.raises(ValueError, match=re.escape(f"{name} must be {words}")):
        InferenceEngine.from_pretrained("/no/such/model", **{name: value})
