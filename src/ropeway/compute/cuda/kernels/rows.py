"""What is done to each token's row alone: embedding, rotary angles and norms."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from ropeway.compute.cuda.kernels.launch import launch
from ropeway.compute.cuda.kernels.records import (
    IS_LONG,
    OUTCOME_WORDS,
    POSITION,
    ROW,
    ROW_WORDS,
    TARGET_WORDS,
    TOKEN_ID,
)


@dataclass(frozen=True)
class DeviceNorm:
    gains: torch.Tensor
    biases: torch.Tensor | None
    epsilon: float
    subtract_mean: bool


def embed(
    table: torch.Tensor,
    rows: torch.Tensor,
    outcomes: torch.Tensor,
    output: torch.Tensor,
    *,
    by_position: bool,
    accumulate: bool,
    scale: float,
) -> None:
    """Look up embeddings. A negative id is the complement of the `outcomes` row that has it."""
    width = table.shape[1]
    launch(
        _embed,
        (len(rows),),
        *(table, rows, outcomes, output, float(scale)),
        WIDTH=width,
        BLOCK=triton.next_power_of_2(width),
        BY_POSITION=by_position,
        ACCUMULATE=accumulate,
    )


def angles(
    frequencies: torch.Tensor, scale: float, rows: torch.Tensor, output: torch.Tensor
) -> None:
    """Write each row's cosines, and then its sines. `frequencies` is [short or long, pair]."""
    count = frequencies.shape[1]
    arguments = frequencies, rows, output, float(scale)
    block = triton.next_power_of_2(count)
    launch(_angles, (len(rows),), *arguments, COUNT=count, BLOCK=block, num_warps=1)


def normalize(
    norm: DeviceNorm,
    inputs: torch.Tensor,
    output: torch.Tensor,
    row_count: int,
    *,
    accumulate: bool = False,
    targets: torch.Tensor | None = None,
) -> None:
    """Normalize each row or, with `targets`, gather and normalize theirs."""
    width = len(norm.gains)
    block = triton.next_power_of_2(width)
    launch(
        _normalize,
        (row_count,),
        *(inputs, targets, norm.gains, norm.biases, output, float(norm.epsilon)),
        WIDTH=width,
        BLOCK=block,
        SUBTRACT_MEAN=norm.subtract_mean,
        ACCUMULATE=accumulate,
        num_warps=min(8, max(1, block // 256)),
    )


@triton.jit
def _embed(
    table: tl.tensor,
    rows: tl.tensor,
    outcomes: tl.tensor,
    output: tl.tensor,
    scale: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    BY_POSITION: tl.constexpr,
    ACCUMULATE: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0), tl.arange(0, BLOCK)
    if BY_POSITION:
        index = tl.load(rows + row * ROW_WORDS + POSITION)
    else:
        index = tl.load(rows + row * ROW_WORDS + TOKEN_ID)
        if index < 0:  # If none was sampled, any token will do: nobody asks for that result.
            index = tl.maximum(tl.load(outcomes + (-1 - index) * OUTCOME_WORDS), 0)
    values = tl.load(table + index.to(tl.int64) * WIDTH + columns, columns < WIDTH)
    values = values.to(tl.float32) * scale
    if ACCUMULATE:
        values += tl.load(output + row * WIDTH + columns, columns < WIDTH)
    tl.store(output + row * WIDTH + columns, values, columns < WIDTH)


@triton.jit
def _angles(
    frequencies: tl.tensor,
    rows: tl.tensor,
    output: tl.tensor,
    scale: tl.tensor,
    COUNT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, pairs = tl.program_id(0), tl.arange(0, BLOCK)
    position = tl.load(rows + row * ROW_WORDS + POSITION).to(tl.float32)
    first = tl.load(rows + row * ROW_WORDS + IS_LONG) * COUNT
    turns = position * tl.load(frequencies + first + pairs, pairs < COUNT, 0.0)
    tl.store(output + 2 * row * COUNT + pairs, tl.cos(turns) * scale, pairs < COUNT)
    tl.store(output + (2 * row + 1) * COUNT + pairs, tl.sin(turns) * scale, pairs < COUNT)


@triton.jit
def _normalize(
    inputs: tl.tensor,
    targets: tl.tensor,
    gains: tl.tensor,
    biases: tl.tensor,
    output: tl.tensor,
    epsilon: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    SUBTRACT_MEAN: tl.constexpr,
    ACCUMULATE: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0), tl.arange(0, BLOCK)
    inside, source = columns < WIDTH, row
    if targets is not None:
        source = tl.load(targets + row * TARGET_WORDS + ROW)
    values = tl.load(inputs + source * WIDTH + columns, inside, 0.0).to(tl.float32)
    if SUBTRACT_MEAN:
        values = tl.where(inside, values - tl.sum(values) / WIDTH, 0.0)
    values *= tl.rsqrt(tl.sum(values * values) / WIDTH + epsilon)
    values *= tl.load(gains + columns, inside, 0.0)
    if biases is not None:
        values += tl.load(biases + columns, inside, 0.0)
    if ACCUMULATE:
        values += tl.load(output + row * WIDTH + columns, inside, 0.0)
    tl.store(output + row * WIDTH + columns, values, inside)
