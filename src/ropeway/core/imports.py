"""Makes the imports at the start of a command cheaper."""

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def importing() -> Iterator[None]:
    """A block that makes only what lasts as long as the process, so no collection need visit it."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def import_numpy_without_threads() -> None:
    """Its BLAS, which no model uses, would start a spinning thread on each core.

    The variable is taken back, so that it does not reach a Python model's process.
    """
    name = "OPENBLAS_NUM_THREADS"
    is_chosen = name in os.environ
    os.environ.setdefault(name, "1")
    try:
        import numpy  # noqa: F401
    finally:
        if not is_chosen:
            del os.environ[name]
