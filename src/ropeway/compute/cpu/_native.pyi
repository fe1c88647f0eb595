import enum
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ropeway.compute.batch import Segment

PAGE_TOKENS: int
MAX_HEAD_DIM: int
MAX_STATE_GUESSES: int
KERNEL_VERSION: str

def instruction_sets() -> list[str]: ...

class Node:
    def __init__(self, id: int, cpus: Sequence[int], thread_count: int) -> None: ...

class LoggedJob:
    name: str
    serial_seconds: float
    task_seconds: list[float]

class Cpu:
    def __init__(
        self, instruction_set: str, thread_count: int, nodes: Sequence[Node] = ()
    ) -> None: ...
    def start_log(self) -> None: ...
    def end_log(self) -> list[LoggedJob]: ...
    @property
    def instruction_set(self) -> str: ...
    @property
    def thread_count(self) -> int: ...
    def read_memory(
        self, words: NDArray[np.uint32], stream_count: int, ahead_bytes: int
    ) -> None: ...
    def repeat_float_dots(self, rounds: int) -> float: ...
    def repeat_bits16_dots(self, rounds: int) -> float: ...
    def repeat_int8_dots(self, rounds: int) -> float: ...

class Format(enum.Enum):
    float32 = 0
    bfloat16 = 1
    int8 = 2
    int4 = 3
    int16 = 5

class Activation(enum.Enum):
    none = 0
    silu = 1
    gelu = 2
    gelu_tanh = 3
    relu = 4
    sigmoid = 5
    tanh = 6

class Pooling(enum.Enum):
    first = 0
    mean = 1
    max = 2

class BlockType(enum.Enum):
    Q4_0 = 0
    Q4_1 = 1
    Q5_0 = 2
    Q5_1 = 3
    Q8_0 = 4
    Q2_K = 5
    Q3_K = 6
    Q4_K = 7
    Q5_K = 8
    Q6_K = 9
    IQ4_NL = 10
    IQ4_XS = 11
    MXFP4 = 12

class Band:
    def __init__(self, type: BlockType, row_count: int) -> None: ...

def dequantize(
    type: BlockType, blocks: NDArray[np.uint8], width: int, values: NDArray[np.float32]
) -> bool: ...

class MatrixShape:
    def __init__(
        self, format: Format, input_width: int, output_width: int, gated: bool
    ) -> None: ...
    @staticmethod
    def grouped(
        bands: Sequence[Band],
        input_width: int,
        output_width: int,
        gated: bool,
        group_places: Sequence[int],
    ) -> MatrixShape: ...
    @property
    def is_grouped(self) -> bool: ...
    @property
    def is_int4(self) -> bool: ...
    def byte_count(self, cpu: Cpu) -> int: ...

class ErrorFeedback:
    def __init__(
        self,
        cpu: Cpu,
        samples: NDArray[np.float32],
        input_width: int,
        weights: NDArray[np.float32],
        damping: float,
    ) -> None: ...

class Matrix:
    def __init__(self, cpu: Cpu, shape: MatrixShape, memory: NDArray[np.uint8]) -> None: ...
    def restore(self) -> None: ...
    def place_on_nodes(self, cpu: Cpu) -> list[int]: ...
    def pack_blocks(
        self,
        cpu: Cpu,
        tensors: Sequence[NDArray[np.uint8]],
        biases: NDArray[np.float32] | None = None,
    ) -> bool: ...
    def pack(
        self,
        cpu: Cpu,
        tensors: Sequence[NDArray[Any]],
        biases: NDArray[np.float32] | None = None,
        input_means: NDArray[np.float32] | None = None,
        input_scales: NDArray[np.float32] | None = None,
        feedback: ErrorFeedback | None = None,
    ) -> None: ...

class Embed:
    def __init__(
        self,
        table: Matrix,
        output: int,
        by_position: bool,
        accumulate: bool,
        scale: float,
        by_type: bool = False,
    ) -> None: ...

class Angles:
    def __init__(
        self,
        frequencies: Sequence[float],
        scale: float,
        output: int,
        long_frequencies: Sequence[float] | None = None,
        axes: Sequence[int] = (),
    ) -> None: ...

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

class QueryGrowth:
    def __init__(self, rate: float, period_tokens: int) -> None: ...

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
        cache_group: int,
        query_norm: Norm | None,
        key_norm: Norm | None,
        is_causal: bool = True,
        distance_biases: Sequence[float] = (),
        reach: int = 0,
        value_norm: Norm | None = None,
        sinks: Sequence[float] = (),
        query_growth: QueryGrowth | None = None,
        source: int | None = None,
    ) -> None: ...

class Normalize:
    def __init__(self, input: int, output: int, norm: Norm, accumulate: bool) -> None: ...

class Multiply:
    def __init__(self, input: int, output: int, first_column: int = 0) -> None: ...

class Scale:
    def __init__(self, output: int, factor: float) -> None: ...

class ClampedGate:
    def __init__(self, limit: float, alpha: float) -> None: ...

class Experts:
    def __init__(
        self,
        input: int,
        scores: int,
        output: int,
        expansions: Sequence[Linear],
        contractions: Sequence[Linear],
        active_count: int,
        renormalize: bool,
        softmax: bool,
        selection_biases: Sequence[float],
        scales: Sequence[float],
        clamped_gate: ClampedGate | None,
        accumulate: bool,
    ) -> None: ...

class Convolution:
    def __init__(
        self,
        input: int,
        output: int,
        tap_count: int,
        taps: Sequence[float],
        biases: Sequence[float],
        activation: Activation,
    ) -> None: ...

class StateSpace:
    def __init__(
        self,
        input: int,
        steps: int,
        output: int,
        state_dim: int,
        decay_rates: Sequence[float],
        step_biases: Sequence[float],
        skip_gains: Sequence[float],
    ) -> None: ...

class DeltaRule:
    def __init__(
        self,
        input: int,
        controls: int,
        output: int,
        key_head_count: int,
        key_dim: int,
        value_dim: int,
        decay_rates: Sequence[float],
        step_biases: Sequence[float],
    ) -> None: ...

class Given:
    def __init__(self, output: int) -> None: ...

class Pool:
    def __init__(self, input: int, output: int, mode: Pooling) -> None: ...

# For annotations only: the module has no such name.
Step: TypeAlias = (
    Embed
    | Angles
    | Linear
    | Attention
    | Normalize
    | Multiply
    | Scale
    | Experts
    | Convolution
    | DeltaRule
    | StateSpace
    | Pool
    | Given
)

class Program:
    logit_cap: float | None
    def __init__(
        self,
        cpu: Cpu,
        buffer_widths: Sequence[int],
        steps: Sequence[Step],
        cache_windows: Sequence[int | None],
    ) -> None: ...
    def add_low_rank(
        self, adapter: int, step: int, down: NDArray[Any], up: NDArray[Any]
    ) -> None: ...
    def state_slot_bytes(self) -> int: ...
    def page_bytes(self, kv_format: Format) -> int: ...

def row_stride(width: int) -> int: ...

class Runner:
    def __init__(
        self,
        cpu: Cpu,
        program: Program,
        kv_format: Format,
        kv_memory: NDArray[np.uint8],
        state_memory: NDArray[np.uint8] | None = None,
    ) -> None: ...
    def run(
        self,
        segments: list[Segment],
        observer: Callable[[int, NDArray[np.float32]], None] | None = None,
    ) -> tuple[list[int], list[float], list[list[tuple[int, float]]]]: ...
    def run_piece(
        self,
        segment: Segment,
        steps: tuple[int, int],
        rows: tuple[int, int],
        lasting_buffers: Sequence[NDArray[np.float32]],
    ) -> None: ...
    def run_pooled(
        self,
        segments: list[Segment],
        observer: Callable[[int, NDArray[np.float32]], None] | None = None,
    ) -> bytes: ...
