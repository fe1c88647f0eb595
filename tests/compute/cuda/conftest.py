from importlib.util import find_spec

import pytest

# Those that remain need neither Triton nor a GPU.
collect_ignore_glob = [] if find_spec("triton") else ["test_[!d]*.py"]


@pytest.fixture
def on_device():
    import torch

    from ropeway.compute.cuda.device import Gpu

    return lambda values, dtype=None: torch.as_tensor(values, dtype=dtype).to(Gpu().torch)


@pytest.fixture(autouse=True)
def products_without_regard_to_place(monkeypatch):
    """The interpreter leaves `tl.dot` to BLAS, whose rounding, unlike a tensor core's, depends on
    where in the tile an output lies. Summed in float64, that rounds away."""
    if find_spec("triton"):
        from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

        def dot(_, left, right, sums, *options):
            exact = left.data.astype(float) @ right.data.astype(float) + sums.data
            return TensorHandle(exact.astype(sums.data.dtype), sums.dtype.scalar)

        monkeypatch.setattr(InterpreterBuilder, "create_dot", dot)
