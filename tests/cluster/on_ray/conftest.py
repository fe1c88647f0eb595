import pytest

from tests.support.ray_nodes import two_nodes


@pytest.fixture(scope="session")
def ray_address():
    with two_nodes() as address:
        yield address
