"""The docs keep up with the declared sampling fields."""

from pathlib import Path

import pytest

from ropeway.core.sampling import SAMPLING_FIELDS

DOCS = Path(__file__).parents[2] / "docs"


@pytest.mark.parametrize("page", ["http-api.md", "state.md", "models.md"])
def test_the_docs_list_every_field(page):
    text = (DOCS / page).read_text(encoding="utf-8")
    due = [name for name, f in SAMPLING_FIELDS.items() if f.in_checkpoint or page != "models.md"]
    assert [name for name in due if f"`{name}`" not in text] == []
