"""`repo:quant`, through the command line and the real Hub client, against a local Hub."""

import pytest

from ropeway.models.loading.gguf_hub import _matches, _models
from tests.support.gguf_files import write_gguf
from tests.support.local_hub import local_hub

OPEN = """
import sys
from ropeway.core.errors import ModelLoadError
from ropeway.models.loading.opening import open_checkpoint

for model in sys.argv[1:]:
    try:
        open_checkpoint(model, None)
    except ModelLoadError as error:
        print(error)
"""


@pytest.fixture
def hub(tmp_path):
    write_gguf(tmp_path / "tiny-Q4_0.gguf", type_of=lambda _: "Q4_0", split_max_tensors=12)
    files = {f"Q4_0/{path.name}": path.read_bytes() for path in tmp_path.iterdir()}
    files |= {"tiny-Q8_0.gguf": b"unwanted", "README.md": b"unwanted"}
    with local_hub(tmp_path, {"acme/tiny-GGUF": files}) as server:
        yield server


def test_a_quant_is_fetched_once(hub):
    def generate(model):
        return hub.run_python(
            "-m", "ropeway", "generate", model, "hi", "--max-tokens=4", "--seed=1"
        )

    first = generate("acme/tiny-GGUF:q4_0")
    assert not any("Q8_0" in path or "README" in path for path in hub.paths)
    hub.paths.clear()
    assert (generate("acme/tiny-GGUF:Q4_0").stdout, hub.paths) == (first.stdout, [])


def test_a_wrong_name_is_explained(hub):
    hints = {
        "acme/tiny-GGUF:Q6_K": "tiny-Q8_0.gguf",
        "acme/other:Q4_0": "spelling",
        "acme/tiny-GGUF": "acme/tiny-GGUF:Q4_K_M",
    }
    lines = hub.run_python("-c", OPEN, *hints).stdout.splitlines()
    for line, hint in zip(lines, hints.values(), strict=True):
        assert hint in line


@pytest.mark.parametrize(
    ("quant", "expected"),
    [
        ("F16", ["m.f16.gguf"]),
        ("Q4_0", ["m-Q4_0.gguf"]),
        ("Q6_K", ["m-Q6_K.gguf"]),
        ("UD-Q6_K", ["m-UD-Q6_K.gguf"]),
        ("m-BF16.gguf", ["m-BF16.gguf"]),
        ("Q4", []),
    ],
)
def test_a_quant_names_the_end_of_a_file_name(quant, expected):
    stems = ["m.f16", "m-BF16", "mmproj-F16", "m-Q4_0", "m-Q4_0_4_4", "m-Q6_K", "m-UD-Q6_K"]
    assert _matches(_models(f"{stem}.gguf" for stem in stems), quant) == expected
