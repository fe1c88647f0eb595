"""The one way in which kernels are started."""

from typing import Any


def launch(kernel: Any, grid: tuple[int, ...], *arguments: object, **constants: object) -> None:
    # Left to fuse multiplications with additions, two variants of a kernel could round apart.
    kernel[grid](*arguments, **constants, enable_fp_fusion=False)
