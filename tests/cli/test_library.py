"""`pull`, `list`, `show` and `rm`, through the real Hub client and a cache of the test's own."""

import json

import pytest

from tests.support.gguf_files import model_config, random_tensors, write_folder, write_gguf
from tests.support.local_hub import local_hub
from tests.support.tokenizers import byte_level_backend

# One process for all the commands, each with what is typed in answer after a bar.
RUN = """
import json, sys
from typer.testing import CliRunner
from ropeway.cli.main import app

for line in sys.argv[1:]:
    command, _, typed = line.partition("|")
    result = CliRunner().invoke(app, command.split(), input=typed)
    failure = f"failed: {result.exception} {result.stderr}"
    print(json.dumps(failure if result.exit_code else result.stdout))
"""


@pytest.fixture
def run(tmp_path):
    config = model_config("llama", vocab_size=512)
    folder = write_folder(tmp_path / "tiny", config, random_tensors(config))
    byte_level_backend().save(str(folder / "tokenizer.json"))
    write_gguf(tmp_path / "q4.gguf", type_of=lambda _: "Q4_0")
    gguf = (tmp_path / "q4.gguf").read_bytes()
    files = {path.name: path.read_bytes() for path in folder.iterdir()}
    # Equal contents, so that the two quants share a blob.
    repositories = {"acme/tiny": files | {"t-Q4_0.gguf": gguf, "t-UD-Q4_0.gguf": gguf}}
    with local_hub(tmp_path / "home", repositories) as hub:

        def run(*commands):
            hub.paths.clear()
            cache = str(tmp_path / "cache")
            lines = hub.run_python("-c", RUN, *commands, ROPEWAY_CACHE_DIR=cache).stdout
            return [*map(json.loads, lines.splitlines())], hub.paths

        yield run


def names(listing):
    return [line.split()[0] for line in listing.splitlines()[1:]]


def test_each_name_is_pulled_listed_and_removed_by_itself(run, tmp_path):
    (absent, ready, _, listing, shown, *_, refused, unasked, unknown, unchanged), _ = run(
        "show acme/tiny",
        "pull acme/tiny --quantize int8",
        "pull acme/tiny:Q4_0",
        "list",
        "show acme/tiny:int8",
        "rm acme/tiny:int8 acme/tiny|n",
        "rm acme/tiny",
        "rm acme/tiny:int8 acme/tiyn",
        "list",
    )
    assert "ropeway pull acme/tiny" in absent
    assert ready.startswith("acme/tiny:int8 is ready (")
    assert names(listing) == ["acme/tiny", "acme/tiny:int8", "acme/tiny:Q4_0"]
    assert {"llama", "int8", "128"} <= set(shown.split())
    assert "other programs share" in refused
    assert "will need" not in refused
    assert "acme/tiny:int8 will need acme/tiny again after an upgrade" in unasked
    assert "Aborted" in unasked
    assert "no acme/tiyn" in unknown
    assert unchanged == listing

    (*_, listing, _, left), _ = run(
        "pull acme/tiny:UD-Q4_0", "rm acme/tiny|y", "list", "rm -y acme/tiny:Q4_0", "list"
    )
    assert names(listing) == ["acme/tiny:int8", "acme/tiny:Q4_0", "acme/tiny:UD-Q4_0"]
    assert names(left) == ["acme/tiny:int8", "acme/tiny:UD-Q4_0"]

    generate = "generate acme/tiny{} red --max-tokens=4 --seed=1"
    (shown, by_name, by_flag, *_), requests = run(
        "show acme/tiny:UD-Q4_0",
        generate.format(":int8"),
        generate.format(" --quantize=int8"),
        "rm acme/tiny:int8",
        "rm -y acme/tiny:UD-Q4_0",
    )
    assert ("Q4_0" in shown, by_name, requests) == (True, by_flag, [])
    assert not by_name.startswith("failed")
    assert not [*tmp_path.glob("cache/*-int8-*"), *tmp_path.glob("home/hub/**/*.gguf")]
