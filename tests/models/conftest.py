import shutil

import pytest

from tests.support.checkpoints import save_random_model


@pytest.fixture(autouse=True)
def cache_folder(tmp_path_factory, monkeypatch):
    """Keeps quantized weights out of the user's own cache, and gives the space back."""
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("ROPEWAY_CACHE_DIR", str(folder))
    yield folder
    shutil.rmtree(folder)


@pytest.fixture(scope="session")
def pristine_llama(tmp_path_factory):
    return save_random_model(tmp_path_factory.mktemp("llama"), shard_size="200KB")


@pytest.fixture
def llama(pristine_llama, tmp_path):
    """The folder of a small sharded model, for the test to change."""
    return shutil.copytree(pristine_llama, tmp_path / "llama")
