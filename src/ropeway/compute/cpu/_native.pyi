import enum
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ropeway.compute.batch import Segment

PAGE_TOKENS: int
MAX_HEAD_DIM: int

def instruction_sets() -> list[str]: ...

class Cpu:
    def __init__(self, instruction_set: str, thread_count: int) -> None: ...
    @property
    def instruction_set(self) -> str: ...
    @property
    def thread_count(self) -> int: ...
    def read_memory(self, words: NDArray[np.uint32], stream_count: int) -> None: ...
    def repeat_dots(self, int8: bool, rounds: int) -> float: ...

class Format(enum.Enum):
    float32 = 0
    bfloat16 = 1
    int8 = 2
    int4 = 3

class Activation(enum.Enum):
    none = 0
    silu = 1
    gelu = 2
    gelu_tanh = 3
    relu = 4

class MatrixShape:
    def __init__(
        self, format: Format, input_width: int, output_width: int, gated: bool
    ) -> None: ...
    def byte_count(self, cpu: Cpu) -> int: ...

class Matrix:
    def __init__(self, cpu: Cpu, shape: MatrixShape, memory: NDArray[np.uint8]) -> None: ...
    def pack(
        self,
        cpu: Cpu,
        tensors: Sequence[NDArray[Any]],
        biases: NDArray[np.float32] | None = None,
        input_means: NDArray[np.float32] | None = None,
        input_scales: NDArray[np.float32] | None = None,
    ) -> None: ...

class Embed:
    def __init__(self, table: Matrix, output: int, by_position: bool, accumulate: bool) -> None: ...

class Angles:
    def __init__(self, frequencies: Sequence[float], scale: float, output: int) -> None: ...

class Norm:
    def __init__(
        self, gains: Sequence[float], biases: Sequence[float], epsilon: float, subtract_mean: bool
    ) -> None: ...

class Linear:
    def __init__(
        self,
        matrix: Matrix,
        input: int,
        output: int,
        norm: Norm | None,
        activation: Activation,
        accumulate: bool,
    ) -> None: ...

class Attention:
    def __init__(
        self,
        input: int,
        output: int,
        angles: int | None,
        head_count: int,
        kv_head_count: int,
        head_dim: int,
        scale: float,
    ) -> None: ...

class Program:
    def __init__(
        self,
        cpu: Cpu,
        buffer_widths: Sequence[int],
        steps: Sequence[Embed | Angles | Linear | Attention],
    ) -> None: ...
    def page_bytes(self, kv_format: Format) -> int: ...

class Runner:
    def __init__(
        self, cpu: Cpu, program: Program, kv_format: Format, kv_memory: NDArray[np.uint8]
    ) -> None: ...
    def run(
        self,
        segments: list[Segment],
        observer: Callable[[int, NDArray[np.float32]], None] | None = None,
    ) -> tuple[list[int], list[float], list[list[tuple[int, float]]]]: ...
