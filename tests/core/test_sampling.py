"""All that follows from a sampling field's declaration."""

import json
from pathlib import Path

import pytest

from ropeway import GenerationRequest, InferenceEngine
from ropeway.core.sampling import SAMPLING_FIELDS
from tests.support.fake_executor import FakeExecutor
from tests.support.triton_in_process import LANGUAGE_MODEL, kserve

DOCS = Path(__file__).parents[2] / "docs"
# Within every range, and no field's default.
VALUES = {name: {int: 3, float: 0.25}[f.range.kind] for name, f in SAMPLING_FIELDS.items()}


@pytest.mark.parametrize("page", ["python-api.md", "http-api.md", "state.md", "models.md"])
def test_the_docs_tables_list_every_field(page):
    lines = (DOCS / page).read_text(encoding="utf-8").splitlines()
    tables = "".join(line for line in lines if line.startswith("|"))
    due = [name for name, f in SAMPLING_FIELDS.items() if f.in_checkpoint or page != "models.md"]
    assert [name for name in due if f"`{name}`" not in tables] == []


def test_every_field_reaches_the_kernel_from_the_library_and_from_tritons_protocol():
    executor, seen = FakeExecutor(vocab_size=1000), []
    executor.before_step = lambda batch: seen.extend(s.sampling for s in batch.segments)
    engine = InferenceEngine(executor)
    with kserve(engine=engine) as server:
        engine.submit(GenerationRequest("red", max_tokens=1, **VALUES)).result()
        parameters = {name: str(value) for name, value in VALUES.items()} | {"max_tokens": 1}
        body = {"text_input": "red", "parameters": parameters}
        assert "error" not in json.loads(
            server.fetch(f"/v2/models/{LANGUAGE_MODEL}/generate", body)[1]
        )
    assert [{name: getattr(sampling, name) for name in VALUES} for sampling in seen] == [VALUES] * 2
