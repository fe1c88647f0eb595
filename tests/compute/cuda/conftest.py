from dataclasses import replace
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


@pytest.fixture(autouse=True)
def interpreter_without_waste(monkeypatch):
    """Skips two things on which the interpreter spends over half its time, to no effect."""
    if not find_spec("triton"):
        return
    from triton.runtime import interpreter

    # It works out whether each integer op overflows, but looks at the answer only in debug mode.
    builder = interpreter.interpreter_builder
    options = replace(builder.options, sanitize_overflow=builder.options.debug)
    monkeypatch.setattr(builder, "options", options)

    # It patches the language again at each call within a kernel. Once for each module is enough.
    patch, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def patch_once(function):
        if function.__module__ not in patched:
            patched.add(function.__module__)
            return patch(function)
        return None

    def launch_afresh(*arguments, **constants):
        patched.clear()
        return launch(*arguments, **constants)

    monkeypatch.setattr(interpreter, "_patch_lang", patch_once)
    monkeypatch.setattr(interpreter.GridExecutor, "__call__", launch_afresh)
