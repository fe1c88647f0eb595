"""With any weights but bfloat16, every family gives the same bits on every instruction set."""

import itertools

import numpy as np
import pytest

from ropeway import InferenceEngine
from ropeway.compute.cpu import _native
from ropeway.models.loading import loader
from tests.models.test_families import FAMILIES, TEXT
from tests.support.executor_driver import open_driver
from tests.support.random_embedders import save_random_embedder, text_of

# Every model runs in int4, whose head is int8, and in one of the others by turns.
INT4 = {"quantize": "int4"}
OTHER_FORMATS = [{"dtype": "float32"}, {"quantize": "int8"}]


@pytest.fixture
def assert_same_everywhere(monkeypatch):
    """Each set calibrates for itself, on a few tokens. The runs go through 1 to 16 threads."""
    monkeypatch.setattr(
        loader, "calibration_samples", lambda *_: [[n % 10 for n in TEXT[:19]], [7, 3, 5]]
    )

    def check(run, seed):
        thread_counts = (1 + (seed + 7 * turn) % 16 for turn in itertools.count())
        for options in (INT4, OTHER_FORMATS[seed % 2]):
            results = []
            for instruction_set in _native.instruction_sets():
                monkeypatch.setenv("ROPEWAY_INSTRUCTION_SET", instruction_set)
                results.append(run(threads=next(thread_counts), **options))
            assert np.isfinite(results[0]).all()
            for name, result in zip(_native.instruction_sets(), results, strict=True):
                np.testing.assert_array_equal(result, results[0], f"{name}, {options}")

    return check


@pytest.mark.parametrize("case", FAMILIES)
def test_logprobs(saved_model, case, assert_same_everywhere):
    folder, _ = saved_model(case)

    def run(**options):
        driver = open_driver(folder, kv_cache_tokens=256, max_model_len=64, **options)
        return driver.logprobs([TEXT[:43]], [41], first_target=39)[0]

    assert_same_everywhere(run, FAMILIES.index(case))


@pytest.mark.parametrize(("model_type", "seed"), [("bert", 1), ("mpnet", 2)])
def test_vectors(tmp_path, model_type, seed, assert_same_everywhere):
    save_random_embedder(tmp_path, model_type)

    def run(**options):
        with InferenceEngine.from_pretrained(tmp_path, **options) as engine:
            return engine.embed([text_of(3), text_of(40)])

    assert_same_everywhere(run, seed)
