"""The docs' examples run, their commands are valid, and their links lead somewhere.

Blocks are found by their language, so a new one needs no test of its own.
"""

import json
import re
import subprocess
import tomllib
from pathlib import Path

import pytest
from typer import BadParameter
from typer.main import get_command
from typer.testing import CliRunner

from ropeway import GenerationRequest, InferenceEngine
from ropeway.cli.main import app
from tests.support.doc_pages import MANUAL, PAGES, ROOT, page_at

ADDRESS = "127.0.0.1:8000"
MOST_WORDS = 21_000
ROPEWAY = get_command(app)


def flags_of(command):
    return {flag for parameter in command.params for flag in parameter.opts}


def pages_with(language):
    pages = [page for page in MANUAL if page.blocks(language)]
    return pytest.mark.parametrize("page", pages, ids=str)


def commands_of(page, *programs):
    blocks = [block for block in page.blocks("sh") if block.can_run]
    return [w for block in blocks for w in block.commands() if Path(w[0]).name in programs]


def pages_that_call(*programs):
    return pytest.mark.parametrize("page", [p for p in PAGES if commands_of(p, *programs)], ids=str)


@pages_with("python")
def test_python_examples_run(page, address, request):
    """A page's blocks run in order, as one program. One that makes no engine may use `engine`."""
    blocks, names = page.blocks("python"), {"__name__": "example"}
    program = "".join(block.text for block in blocks)
    if "engine." in program and "InferenceEngine" not in program:
        names |= {"engine": request.getfixturevalue("engine")}
        names |= {"GenerationRequest": GenerationRequest}
    try:
        for block in blocks:
            source = "\n" * block.line + block.text.replace(ADDRESS, address)
            code = compile(source, page.path, "exec")
            if block.can_run:
                exec(code, names)
    finally:
        for value in names.values():
            if isinstance(value, InferenceEngine):
                value.close()


@pages_that_call("curl")
def test_curl_commands_succeed(page, address):
    for words in commands_of(page, "curl"):
        assert any(ADDRESS in word for word in words), "It must go to the docs' own server."
        command = [word.replace(ADDRESS, address) for word in words]
        done = subprocess.run([*command, "--fail-with-body"], capture_output=True, timeout=120)
        assert done.returncode == 0, (words, done.stdout)


def parse(command, arguments):
    """Raises what the command line would. A file or folder of the reader's gets a stand-in."""
    try:
        command.make_context(command.name, list(arguments))
    except BadParameter as error:
        if not (missing := re.match(r"(\w+) '(.+)' does not exist", error.message)):
            raise
        stand_in = "." if missing[1].lower().startswith("dir") else "ropeway.toml"
        parse(
            command,
            [
                re.sub(rf"(^|=){re.escape(missing[2])}$", rf"\1{stand_in}", word)
                for word in arguments
            ],
        )


@pages_that_call("ropeway")
def test_ropeway_commands_parse(page):
    for _, name, *arguments in commands_of(page, "ropeway"):
        if name.startswith("-"):
            assert name in flags_of(ROPEWAY)
        else:
            parse(ROPEWAY.commands[name], [a for a in arguments if a not in ("-h", "--help")])


@pages_that_call("python")
def test_scripts_exist_and_have_the_flags(page):
    for _, script, *arguments in commands_of(page, "python"):
        if script == "-m":
            script = arguments.pop(0).replace(".", "/") + ".py"
        if script.startswith(("benchmarks/", "examples/", "tests/")):
            # Some pass their flags on, to another script or to `ropeway serve`.
            scripts = [script, *(word for word in arguments if word.endswith(".py"))]
            source = "".join((ROOT / path).read_text() for path in scripts)
            known = {*re.findall(r'"(--[\w-]+)"', source), *flags_of(ROPEWAY.commands["serve"])}
            assert {a.partition("=")[0] for a in arguments if a.startswith("--")} <= known, script


def test_the_extras_exist():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    named = re.findall(r'"(?:\.|ropeway)\[([\w,]+)\]', "".join(page.text for page in PAGES))
    assert set(",".join(named).split(",")) <= extras["optional-dependencies"].keys()


@pages_with("json")
def test_json_examples_are_json(page):
    for block in page.blocks("json"):
        assert json.loads(block.text)


@pages_with("toml")
def test_toml_examples_are_toml_and_serve_takes_its_own(page, tmp_path):
    for block in page.blocks("toml"):
        if tables := tomllib.loads(block.text).get("models"):
            (config := tmp_path / "ropeway.toml").write_text(block.text)
            served = []
            result = CliRunner().invoke(
                app,
                ["serve", "--config", str(config)],
                obj=lambda settings, _, served=served: served.extend(settings.models),
            )
            assert (result.exit_code, len(served)) == (0, len(tables)), result.output


@pytest.mark.parametrize("page", PAGES, ids=str)
def test_links_lead_somewhere(page):
    def is_sound(link):
        file, _, anchor = link.partition("#")
        path = (page.path.parent / file).resolve() if file else page.path
        return path.exists() and (not anchor or anchor in page_at(path).anchors)

    assert [link for link in page.links if "://" not in link and not is_sound(link)] == []


def test_the_manual_stays_short():
    assert sum(len(page.text.split()) for page in MANUAL) <= MOST_WORDS


def test_the_readme_links_to_every_page():
    readme, *others = MANUAL
    linked = {link.partition("#")[0] for link in readme.links}
    assert set(map(str, others)) <= linked
