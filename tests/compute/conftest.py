"""These tests also run on built wheels, so they need only pytest and the package itself."""

import pytest

from ropeway.compute.cpu import _native


@pytest.fixture(scope="module", params=_native.instruction_sets())
def instruction_set(request):
    return request.param


@pytest.fixture(scope="module", params=list(_native.Format.__members__))
def weight_format(request):
    return request.param
