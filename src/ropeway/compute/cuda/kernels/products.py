"""Matrix products, with bias, activation, gate and residual fused into their output.

Weights are the left side of each tensor-core product and tokens the right. So one token and a
thousand meet the same instruction, in the same order along the inputs, and tiles may differ
between batch sizes without changing a bit.

A narrow matrix has too few tiles to fill the GPU in decode, so its sum is cut into splits. Their
number follows from the matrix's shape alone, and they are always added in order: from memory when
they ran side by side, and in registers when they did not.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from ropeway.compute.cuda.kernels.launch import launch
from ropeway.compute.program import Activation

TILE_TOKENS = 128
"""Buffers have a multiple of this many rows, so no tile needs to mask its tokens."""
MAX_SPREAD_TOKENS = 256
"""Up to here splits run side by side. More tokens fill the GPU by themselves."""

_STEP_INPUTS = 64
_NARROW_TILE_OUTPUTS, _WIDE_TILE_OUTPUTS = 64, 128
_ENOUGH_TILES = 192  # Over one for each multiprocessor of an H100.
_MAX_SPLITS, _LEAST_SPLIT_INPUTS = 8, 256


@dataclass(frozen=True)
class DeviceMatrix:
    weights: torch.Tensor
    """[outputs, inputs]. If it is gated, each gate's row is followed by the row that it gates."""
    biases: torch.Tensor | None
    gated: bool

    @property
    def split_count(self) -> int:
        outputs, inputs = self.weights.shape
        count = 1
        while (
            count < _MAX_SPLITS
            and count * triton.cdiv(outputs, _NARROW_TILE_OUTPUTS) < _ENOUGH_TILES
            and inputs % (2 * count * _STEP_INPUTS) == 0
            and inputs // (2 * count) >= _LEAST_SPLIT_INPUTS
        ):
            count *= 2
        return count

    @property
    def partial_floats(self) -> int:
        splits = self.split_count
        return 0 if splits == 1 else splits * MAX_SPREAD_TOKENS * self.weights.shape[0]


def multiply(
    matrix: DeviceMatrix,
    inputs: torch.Tensor,
    output: torch.Tensor,
    partials: torch.Tensor,
    token_count: int,
    activation: Activation = "none",
    accumulate: bool = False,
) -> None:
    """Start a product. It may write rows after the last token, to a multiple of `TILE_TOKENS`."""
    output_count, input_count = matrix.weights.shape
    if token_count > MAX_SPREAD_TOKENS:
        tokens, outputs, warps, stages = TILE_TOKENS, _WIDE_TILE_OUTPUTS, 8, 3
    else:
        tokens = min(64, max(16, triton.next_power_of_2(token_count)))
        outputs, warps, stages = _NARROW_TILE_OUTPUTS, 4, 6
    if matrix.weights.dtype == torch.float32:
        tokens, outputs, warps, stages = min(tokens, 64), _NARROW_TILE_OUTPUTS, 4, 2
    splits = matrix.split_count
    spreads = splits > 1 and token_count <= MAX_SPREAD_TOKENS
    grid = triton.cdiv(token_count, tokens), triton.cdiv(output_count, outputs)
    finishing = {
        "OUTPUT_COUNT": output_count,
        "SPLITS": splits,
        "SPLIT_FLOATS": MAX_SPREAD_TOKENS * output_count,
        "TOKENS": tokens,
        "OUTPUTS": outputs,
        "ACTIVATION": activation,
        "GATED": matrix.gated,
        "ACCUMULATE": accumulate,
    }
    launch(
        _multiply,
        (*grid, splits if spreads else 1),
        *(matrix.weights, inputs, partials, matrix.biases, output),
        **finishing,
        INPUT_COUNT=input_count,
        STEP=_STEP_INPUTS,
        SPREADS=spreads,
        num_warps=warps,
        num_stages=stages,
    )
    if spreads:
        launch(_add_splits, grid, partials, matrix.biases, output, **finishing)


@triton.jit
def _multiply(
    weights: tl.tensor,
    inputs: tl.tensor,
    partials: tl.tensor,
    biases: tl.tensor,
    output: tl.tensor,
    OUTPUT_COUNT: tl.constexpr,
    SPLITS: tl.constexpr,
    SPLIT_FLOATS: tl.constexpr,
    TOKENS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    INPUT_COUNT: tl.constexpr,
    STEP: tl.constexpr,
    SPREADS: tl.constexpr,
) -> None:
    tokens = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)
    outputs = tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)
    weight_rows = weights + (outputs % OUTPUT_COUNT).to(tl.int64)[:, None] * INPUT_COUNT
    input_rows = inputs + tokens[None, :] * INPUT_COUNT
    if SPREADS:
        split = tl.program_id(2)
        sums = _sum_split(weight_rows, input_rows, split, INPUT_COUNT // SPLITS, STEP)
        places = split * SPLIT_FLOATS + tokens[None, :] * OUTPUT_COUNT + outputs[:, None]
        tl.store(partials + places, sums, mask=outputs[:, None] < OUTPUT_COUNT)
    else:
        sums = tl.zeros((OUTPUTS, TOKENS), tl.float32)
        for split in range(SPLITS):
            sums += _sum_split(weight_rows, input_rows, split, INPUT_COUNT // SPLITS, STEP)
        _finish(tl.trans(sums), biases, output, OUTPUT_COUNT, ACTIVATION, GATED, ACCUMULATE)


@triton.jit
def _add_splits(
    partials: tl.tensor,
    biases: tl.tensor,
    output: tl.tensor,
    OUTPUT_COUNT: tl.constexpr,
    SPLITS: tl.constexpr,
    SPLIT_FLOATS: tl.constexpr,
    TOKENS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    ACCUMULATE: tl.constexpr,
) -> None:
    tokens = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)
    outputs = tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)
    places = partials + tokens[:, None] * OUTPUT_COUNT + outputs[None, :]
    sums = tl.zeros((TOKENS, OUTPUTS), tl.float32)
    for split in tl.static_range(SPLITS):
        sums += tl.load(places + split * SPLIT_FLOATS, outputs[None, :] < OUTPUT_COUNT, 0.0)
    _finish(sums, biases, output, OUTPUT_COUNT, ACTIVATION, GATED, ACCUMULATE)


@triton.jit
def _sum_split(
    weight_rows: tl.tensor,
    input_rows: tl.tensor,
    split: tl.tensor,
    SPLIT_INPUTS: tl.constexpr,
    STEP: tl.constexpr,
) -> tl.tensor:
    along = tl.arange(0, STEP)
    weight_places = weight_rows + split * SPLIT_INPUTS + along[None, :]
    input_places = input_rows + split * SPLIT_INPUTS + along[:, None]
    sums = tl.zeros((weight_rows.shape[0], input_rows.shape[1]), tl.float32)
    for start in range(0, SPLIT_INPUTS, STEP):
        if SPLIT_INPUTS % STEP == 0:
            left, right = tl.load(weight_places + start), tl.load(input_places + start)
        else:
            left = tl.load(weight_places + start, along[None, :] < SPLIT_INPUTS - start, 0.0)
            right = tl.load(input_places + start, along[:, None] < SPLIT_INPUTS - start, 0.0)
        sums = tl.dot(left, right.to(left.dtype), sums, input_precision="ieee")
    return sums


@triton.jit
def _finish(
    sums: tl.tensor,
    biases: tl.tensor,
    output: tl.tensor,
    OUTPUT_COUNT: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    ACCUMULATE: tl.constexpr,
) -> None:
    """The epilogue of a product, whose `sums` are [token, output]."""
    if biases is not None:
        outputs = tl.program_id(1) * sums.shape[1] + tl.arange(0, sums.shape[1])
        sums += tl.load(biases + outputs, outputs < OUTPUT_COUNT, 0.0)[None, :]
    if GATED:
        gates, gated = tl.split(tl.reshape(sums, (sums.shape[0], sums.shape[1] // 2, 2)))
        _write(_activate(gates, ACTIVATION) * gated, output, OUTPUT_COUNT // 2, ACCUMULATE)
    else:
        _write(_activate(sums, ACTIVATION), output, OUTPUT_COUNT, ACCUMULATE)


@triton.jit
def _write(
    values: tl.tensor, output: tl.tensor, WIDTH: tl.constexpr, ACCUMULATE: tl.constexpr
) -> None:
    tokens = tl.program_id(0) * values.shape[0] + tl.arange(0, values.shape[0])
    columns = tl.program_id(1) * values.shape[1] + tl.arange(0, values.shape[1])
    places, inside = output + tokens[:, None] * WIDTH + columns[None, :], columns[None, :] < WIDTH
    if ACCUMULATE:
        values += tl.load(places, inside, 0.0)
    tl.store(places, values, inside)


@triton.jit
def _activate(x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "silu":
        x = x * tl.sigmoid(x)
    elif ACTIVATION == "gelu":
        x = 0.5 * x * (1 + tl.erf(x * 0.7071067811865476))
    elif ACTIVATION == "gelu_tanh":
        x = x * tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    elif ACTIVATION == "relu":
        x = tl.where(x < 0, 0.0, x)
    elif ACTIVATION == "sigmoid":
        x = tl.sigmoid(x)
    return x
