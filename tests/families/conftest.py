import functools

import pytest

from tests.support.random_families import save_random_model


@pytest.fixture(scope="session")
def saved_model(tmp_path_factory):
    """Gives a case's folder, and transformers' model."""

    @functools.cache
    def save(case):
        folder = tmp_path_factory.mktemp(case)
        return folder, save_random_model(case, folder)

    return save


@pytest.fixture(autouse=True)
def private_weight_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ROPEWAY_CACHE_DIR", str(tmp_path / "cache"))
