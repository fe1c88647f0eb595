import functools

import pytest

from tests.support.random_vision import save_vision_model


@pytest.fixture(scope="session")
def vision_model(tmp_path_factory):
    """Gives a family's folder, which is shared, and transformers' model and processor."""

    @functools.cache
    def save(family):
        folder = tmp_path_factory.mktemp(family)
        return folder, *save_vision_model(family, folder)

    return save
