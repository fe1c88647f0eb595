import subprocess
import sys

import pytest

import ropeway


def test_every_public_name_resolves_and_the_step_interface_is_private():
    assert [getattr(ropeway, name).__name__ for name in ropeway.__all__] == ropeway.__all__
    for name in ("Batch", "Program", "StepExecutor"):
        with pytest.raises(AttributeError):
            getattr(ropeway, name)


def test_building_a_request_loads_no_heavy_library():
    script = "import sys, ropeway; ropeway.GenerationRequest('hi'); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"numpy", "tokenizers", "rich"} & set(loaded)
