import functools
import shutil

import pytest

from tests.support.random_families import save_random_model


@pytest.fixture(autouse=True)
def cache_folder(tmp_path_factory, monkeypatch):
    """Keeps quantized weights out of the user's own cache, and gives the space back."""
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("ROPEWAY_CACHE_DIR", str(folder))
    yield folder
    shutil.rmtree(folder)


@pytest.fixture(scope="session")
def saved_model(tmp_path_factory):
    """Gives a case's folder, which is shared, and transformers' model."""

    @functools.cache
    def save(case, **options):
        folder = tmp_path_factory.mktemp(case)
        return folder, save_random_model(case, folder, **options)

    return save


@pytest.fixture
def copy_of(saved_model, tmp_path):
    """Gives a case's folder, for the test to change."""
    return lambda case, **options: shutil.copytree(saved_model(case, **options)[0], tmp_path / case)


@pytest.fixture
def llama(copy_of):
    """A folder with several shards."""
    return copy_of("llama", shard_size="200KB")
