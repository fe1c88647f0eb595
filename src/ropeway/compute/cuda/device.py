"""The GPU, or under TRITON_INTERPRET=1 the CPU memory that Triton's interpreter works on."""

import gc
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
import triton
import xxhash
from numpy.typing import NDArray

from ropeway.compute.cpu.machine import usable_memory_bytes

_LEAST_CAPABILITY = (8, 0)  # For bfloat16.
_INTERPRETED_MEMORY_BYTES = 1 << 30


def is_interpreted() -> bool:
    return bool(triton.knobs.runtime.interpret)


def why_unusable(dtype: str) -> str | None:
    if is_interpreted():
        return None if dtype == "float32" else "Triton's interpreter needs --dtype float32"
    if not torch.cuda.is_available():
        return f"PyTorch {torch.__version__} finds no NVIDIA GPU"
    if torch.cuda.get_device_capability() < _LEAST_CAPABILITY:
        return f"the {torch.cuda.get_device_name()} is older than Ampere"
    return None


class Gpu:
    """The first visible GPU. All work, from any thread, goes in order on its default stream."""

    def __init__(self) -> None:
        self._is_real = not is_interpreted()
        self.torch = torch.device("cuda:0" if self._is_real else "cpu")
        self.name = torch.cuda.get_device_name() if self._is_real else "Triton's interpreter"

    def kernel_version(self) -> list[str]:
        """The GPU, Triton's version and a digest of these sources: all that decides bits here."""
        sources = sorted(Path(__file__).parent.rglob("*.py"))
        digest = xxhash.xxh3_128_hexdigest(b"".join(path.read_bytes() for path in sources))
        return [self.name, triton.__version__, digest]

    def free_bytes(self) -> int:
        if not self._is_real:
            return min(_INTERPRETED_MEMORY_BYTES, usable_memory_bytes())
        self.release_unused()
        return torch.cuda.mem_get_info()[0]

    def release_unused(self) -> None:
        if self._is_real:
            gc.collect()
            torch.cuda.empty_cache()

    def copy_in(self, words: NDArray[np.int32], destination: torch.Tensor) -> None:
        staged = torch.empty(len(words), dtype=torch.int32, pin_memory=self._is_real)
        staged.numpy()[:] = words
        destination[: len(words)].copy_(staged, non_blocking=True)

    def copy_out(self, source: torch.Tensor) -> Callable[[], NDArray[np.int32]]:
        """Start a copy to the host. Returns a function that waits for it alone, without the GIL."""
        staged = torch.empty(source.shape, dtype=source.dtype, pin_memory=self._is_real)
        staged.copy_(source, non_blocking=True)
        copied = torch.cuda.current_stream().record_event() if self._is_real else None

        def wait() -> NDArray[np.int32]:
            if copied is not None:
                copied.synchronize()
            return staged.numpy()

        return wait

    def recorded(self, run: Callable[[], None]) -> Callable[[], None]:
        """`run` as a CUDA graph. It must allocate nothing."""
        if not self._is_real:
            return run
        run()  # Compiles and loads its kernels, which a capture may not.
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            run()
        return graph.replay

    def warm_up(self, run: Callable[[], None]) -> None:
        """Compiles kernels now, so that no request waits for that."""
        if self._is_real:
            run()
