"""Help, completion, the log's level, and variables that stand for no flag."""

import logging
import re
from pathlib import Path

import pytest
from typer.main import get_command
from typer.testing import CliRunner

import ropeway
from ropeway.cli.environment import WITHOUT_A_FLAG
from ropeway.cli.main import app

COMMANDS = get_command(app).commands
# As a pod gets them from the Services ropeway and ropeway-grpc.
SERVICE_LINKS = {
    **dict.fromkeys(("ROPEWAY_PORT", "ROPEWAY_PORT_80_TCP"), "tcp://10.0.0.1:80"),
    **dict.fromkeys(("ROPEWAY_SERVICE_HOST", "ROPEWAY_PORT_80_TCP_ADDR"), "10.0.0.1"),
    **dict.fromkeys(("ROPEWAY_SERVICE_PORT", "ROPEWAY_SERVICE_PORT_HTTP"), "80"),
    "ROPEWAY_PORT_80_TCP_PORT": "80",
    "ROPEWAY_PORT_80_TCP_PROTO": "tcp",
    "ROPEWAY_GRPC_PORT": "tcp://10.0.0.2:8001",
    "ROPEWAY_GRPC_SERVICE_HOST": "10.0.0.2",
}


@pytest.fixture(autouse=True)
def _restore_level():
    level = logging.getLogger("ropeway").level
    yield
    logging.getLogger("ropeway").setLevel(level)


def settings_of(*flags, **variables):
    seen = []
    arguments = ["serve", "m", *flags]
    result = CliRunner().invoke(app, arguments, env=variables, obj=lambda s, _: seen.append(s))
    assert result.exit_code == 0, result.output
    return seen[0]


@pytest.mark.parametrize("name", COMMANDS)
def test_every_flag_has_a_meaning_and_a_default(name):
    shown = CliRunner().invoke(app, [name, "-h"], prog_name="ropeway").output
    entries = {e.split()[0].rstrip(","): " ".join(e.split()) for e in re.split(r"\n  (?=-)", shown)}
    for flag in COMMANDS[name].params:
        assert flag.help.endswith("."), flag.name
        if flag.param_type_name == "option":
            [entry] = [entries[spelling] for spelling in flag.opts if spelling in entries]
            assert "default: " in entry


def test_flags_are_in_groups_and_show_their_units():
    shown = CliRunner().invoke(app, ["serve", "-h"]).output
    groups = dict(re.findall(r"^(\w.*):\n((?: .*\n)+)", shown, re.MULTILINE))
    assert "--api-key-file" in groups["Access"]
    assert "--threads" in groups["Loading a model"]
    assert "--step-timeout-ms MILLISECONDS" in groups["Scheduling"]
    assert "serve" in CliRunner().invoke(app, ["-h"]).output


@pytest.mark.parametrize(
    ("line", "offered"),
    [("se", "serve"), ("serve --max-in", "--max-in-flight"), ("chat m --log-level w", "warning")],
)
def test_a_shell_completes_commands_flags_and_values(line, offered):
    variables = {"COMP_WORDS": f"ropeway {line}", "COMP_CWORD": str(len(line.split()))}
    variables["_ROPEWAY_COMPLETE"] = "complete_bash"
    assert CliRunner().invoke(app, env=variables, prog_name="ropeway").output.split() == [offered]


def test_the_log_level_comes_from_a_flag_a_variable_or_a_file(tmp_path, caplog):
    (tmp_path / "serve.toml").write_text('log-level = "warning"')
    assert settings_of().log_level == logging.INFO
    assert settings_of("--config", str(tmp_path / "serve.toml")).log_level == logging.WARNING
    assert settings_of(ROPEWAY_LOG_LEVEL="DEBUG").log_level == logging.DEBUG
    settings_of("--log-level=error", "--log-verbose=1", ROPEWAY_THREDS="1")
    assert (logging.getLogger("ropeway.requests").getEffectiveLevel(), caplog.text) == (40, "")


def test_an_unknown_variable_gets_the_nearest_name(caplog):
    settings_of(ROPEWAY_APIKEY="private", ROPEWAY_CACHEDIR="x")
    assert caplog.messages == [
        "The variable 'ROPEWAY_APIKEY' has no effect. The nearest name is ROPEWAY_API_KEY",
        "The variable 'ROPEWAY_CACHEDIR' has no effect. The nearest name is ROPEWAY_CACHE_DIR",
    ]


def test_other_commands_variables_and_those_of_kubernetes_pass_in_silence(caplog):
    settings = settings_of(**SERVICE_LINKS, ROPEWAY_TEMPERATURE="0", ROPEWAY_MODEL="m")
    assert (settings.http_address[1], settings.grpc_address, caplog.text) == (8000, None, "")


def test_every_variable_that_the_source_names_is_known():
    sources = (path.read_text() for path in Path(ropeway.__file__).parent.rglob("*.py"))
    named = {name for text in sources for name in re.findall(r'"(ROPEWAY_\w+)"', text)}
    flags = {f"ROPEWAY_{flag.name.upper()}" for flag in COMMANDS["serve"].params}
    assert named - flags == WITHOUT_A_FLAG.keys() - flags
