"""Runs a `Program` on the CPU, in one native call per tick with the GIL released."""

import logging
import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import NamedTuple, TypeVar

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from ropeway.compute.adapter import LowRank
from ropeway.compute.batch import Batch, Segment, StepResult
from ropeway.compute.cache_groups import group_caches
from ropeway.compute.cpu import _native, calibration
from ropeway.compute.cpu.device import DEVICE, ThreadPool
from ropeway.compute.cpu.lowering import lower
from ropeway.compute.cpu.machine import default_thread_count
from ropeway.compute.cpu.memory import allocate
from ropeway.compute.cpu.memory_budget import Reservation
from ropeway.compute.cpu.stages import CpuJob, StagedProgram
from ropeway.compute.cpu.weight_cache import CachedWeights
from ropeway.compute.cpu.weights import PackedWeights, for_kernels, matrix_shapes
from ropeway.compute.program import Attention, Program
from ropeway.compute.step_executor import StepExecutor
from ropeway.compute.tower import Job, TileEncoder
from ropeway.core.errors import EngineClosedError, ModelLoadError
from ropeway.core.priority import Priority

_log = logging.getLogger(__name__)

ModelT = TypeVar("ModelT")
ResultT = TypeVar("ResultT")

# How much faster a multiplication is in a matrix than in attention over floats.
_MATRIX_SPEED_UPS = {"int8": 2.2, "int4": 3.0, "grouped": 1.4}
_AVX2_MATRIX_SPEED_UPS = _MATRIX_SPEED_UPS | {"bfloat16": 1.7, "int8": 2.7}


class CpuProgram:
    """A program laid out for the kernels. It knows its sizes before any weight is read."""

    def __init__(
        self,
        program: Program,
        cpu: _native.Cpu,
        weight_format: str,
        dtype: str,
        kv_format: str | None = None,
    ) -> None:
        """`dtype` is the format of adapters and, by default, of the KV cache."""
        widest_head = max(
            (op.head_dim for op in program.ops if isinstance(op, Attention)), default=0
        )
        if widest_head > _native.MAX_HEAD_DIM:
            raise ModelLoadError(
                f"Attention heads of {widest_head} dimensions are not supported: the most is "
                f"{_native.MAX_HEAD_DIM}."
            )
        self.program = program
        self.cpu = cpu
        self.kv_format = _native.Format[kv_format or dtype]
        self._adapter_type = np.float32 if dtype == "float32" else ml_dtypes.bfloat16
        self._weights = PackedWeights(cpu, matrix_shapes(program, _native.Format[weight_format]))
        self.cached: CachedWeights | None = None
        self.lowered = lower(program, self._weights)
        self.weight_bytes = self._weights.memory.nbytes
        self.page_bytes = self.lowered.page_bytes(self.kv_format)
        self.state_slot_bytes = self.lowered.state_slot_bytes()
        self.cache_windows = group_caches(program).windows
        self.is_grouped = any(shape.is_grouped for shape in self._weights.shapes.values())
        speed_ups = _AVX2_MATRIX_SPEED_UPS if cpu.instruction_set == "avx2" else _MATRIX_SPEED_UPS
        speed_up = speed_ups.get("grouped" if self.is_grouped else weight_format, 1)
        self.attention_break_even_tokens = math.ceil(
            program.attention_break_even_tokens() / speed_up
        )

    def add_low_rank(self, adapter: int, op_index: int, term: LowRank) -> None:
        """Adapters come in order."""
        down, up = (for_kernels(factor.astype(self._adapter_type)) for factor in term)
        self.lowered.add_low_rank(adapter, op_index, down, up)
        self.weight_bytes += down.nbytes + int(np.count_nonzero(up)) * up.itemsize

    def load_weights(self, cached: CachedWeights | None = None) -> None:
        if cached and self._restore(cached):
            return
        for matrix in self._weights.matrices:
            self._weights.pack(matrix)
        if cached:
            cached.save_later(self._weights.memory)

    def load_quantized_weights(
        self, samples: Sequence[Sequence[int]], cached: CachedWeights
    ) -> None:
        if self._restore(cached):
            return
        _log.info("Quantizing the weights. Later starts will read them from %s", cached.path)
        calibration.quantize(self.program, self.lowered, self._weights, samples)
        cached.save(self._weights.memory)

    def place_weights(self) -> None:
        """Moves each part of the loaded weights to the NUMA node whose threads multiply it."""
        for matrix in self._weights.matrices.values():
            matrix.place_on_nodes(self.cpu)

    def _restore(self, cached: CachedWeights) -> bool:
        self.cached = cached
        if not cached.restore(self._weights.memory, self.cpu.thread_count):
            return False
        for matrix in self._weights.matrices.values():
            matrix.restore()
        return True


def _allocate_rows(count: int, row_bytes: int) -> NDArray[np.uint8]:
    return allocate(count * row_bytes).reshape(count, row_bytes)


class _Binding(NamedTuple):
    """The pool that an executor last used, and its runner for that pool."""

    pool: ThreadPool
    runner: _native.Runner
    new_runner: Callable[[_native.Cpu], _native.Runner]


class CpuExecutor(StepExecutor[ModelT]):
    """A program with its pools of pages and slots. It borrows threads for each step."""

    page_tokens = _native.PAGE_TOKENS

    def __init__(
        self,
        model: ModelT,
        program: CpuProgram,
        page_count: int,
        state_slot_count: int = 0,
        reservation: Reservation | None = None,
        pool: ThreadPool | None = None,
        tower: TileEncoder | None = None,
    ) -> None:
        self._core_share = program.cpu.thread_count / default_thread_count()
        self._reservation = reservation
        self._cached = program.cached
        self.memory_bytes = reservation.firm_bytes if reservation else 0
        self._output_width = program.program.ops[-1].output.width
        self.model = model
        self.tower = tower
        self._staged = StagedProgram(program.program) if tower and not state_slot_count else None
        self.page_count = page_count
        self.cache_windows = program.cache_windows
        self.state_slot_count = state_slot_count
        self.state_slot_bytes = program.state_slot_bytes
        self.max_guess_count = _native.MAX_STATE_GUESSES if state_slot_count else None
        self.page_memory = _allocate_rows(page_count, program.page_bytes)
        self.slot_memory = _allocate_rows(state_slot_count, program.state_slot_bytes)
        self.attention_break_even_tokens = program.attention_break_even_tokens
        self.expert_sparsity = program.program.expert_sparsity()
        self.short_context_tokens = program.program.short_context_tokens
        program.place_weights()
        pool = pool or ThreadPool(program.cpu)
        new_runner = partial(  # It keeps the weights alive, and not their files.
            _native.Runner,
            program=program.lowered,
            kv_format=program.kv_format,
            kv_memory=self.page_memory.ravel(),
            state_memory=self.slot_memory.ravel(),
        )
        self._binding: _Binding | None = _Binding(pool, new_runner(pool.cpu), new_runner)

    def turn(self, priority: Priority) -> AbstractContextManager[None]:
        return DEVICE.turns.take(self._core_share, priority)

    def step(self, batch: Batch) -> StepResult:
        def run(runner: _native.Runner) -> StepResult:
            copies = batch.slot_copies
            if not all(0 <= slot < self.state_slot_count for pair in copies for slot in pair):
                raise ValueError("state slot out of range")
            for source, destination in copies:
                self.slot_memory[destination] = self.slot_memory[source]
            return StepResult(*runner.run(batch.segments))

        return self._on_idle_threads(run)

    def pool(self, segments: list[Segment]) -> NDArray[np.float32]:
        vectors = self._on_idle_threads(lambda runner: runner.run_pooled(segments))
        return np.frombuffer(vectors, np.float32).reshape(-1, self._output_width)

    def prefill_in_pieces(self, segment: Segment) -> Job:
        assert self._staged
        assert self._binding
        start, cpu = (
            partial(self._staged.run, segment, self._binding.new_runner),
            self._binding.pool.cpu,
        )
        return CpuJob(start, cpu.instruction_set, cpu.thread_count)

    def _on_idle_threads(self, run: Callable[[_native.Runner], ResultT]) -> ResultT:
        if self._binding is None:
            raise EngineClosedError("The executor is closed.")
        pool, runner, new_runner = self._binding
        # Models that take turns gather in one pool again after a load has split them, or one pool's
        # threads would still be spinning while the other's work.
        may_rejoin = self._core_share > 0.5 and DEVICE.has_several_pools
        if may_rejoin or not pool.in_use.acquire(blocking=False):
            pool = DEVICE.acquire_pool(pool.cpu.instruction_set, pool.cpu.thread_count)
        try:
            if pool is not self._binding.pool:
                runner = new_runner(pool.cpu)
                self._binding = _Binding(pool, runner, new_runner)
            return run(runner)
        finally:
            pool.in_use.release()

    def close(self) -> None:
        if self._cached:
            self._cached.close()
        self.page_memory = self.slot_memory = np.empty((0, 0), np.uint8)
        self.tower = None
        self._binding = None  # It holds the last references to the weights and the pages.
        if self._reservation:
            self._reservation.release()
