"""A GGUF file has one fingerprint on two instruction sets only if they give the same bits."""

import numpy as np
import pytest

from ropeway.compute.cpu import _native
from ropeway.models.loading.loader import load_executor
from tests.support.gguf_files import logprobs, write_gguf


@pytest.mark.parametrize("table_type", ["Q4_0", "BF16"])
def test_it_names_the_set_where_the_embeddings_stay_bfloat16(tmp_path, monkeypatch, table_type):
    path = write_gguf(
        tmp_path / "m.gguf", type_of=lambda name: table_type if "token_embd" in name else "Q4_0"
    )
    seen = {}
    for instruction_set in _native.instruction_sets():
        monkeypatch.setenv("ROPEWAY_INSTRUCTION_SET", instruction_set)
        fingerprint, result = load_executor(path).model.system_fingerprint(), logprobs(path)
        np.testing.assert_array_equal(seen.setdefault(fingerprint, result), result)
    assert len(seen) == (len(_native.instruction_sets()) if table_type == "BF16" else 1)
