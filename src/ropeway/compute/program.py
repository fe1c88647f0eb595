"""A model's forward pass, recorded once as a few coarse ops for any back end to run."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

Activation = Literal["none", "silu", "gelu", "gelu_tanh", "relu"]


@dataclass(frozen=True)
class Weight:
    """A checkpoint's tensor, not read until a back end wants it."""

    name: str
    shape: tuple[int, ...]
    read: Callable[[], NDArray[Any]] = field(compare=False)

    def transposed(self) -> "Weight":
        return Weight(f"{self.name}.T", self.shape[::-1], lambda: self.read().T)


@dataclass(frozen=True)
class Matrix:
    """Weights shaped [outputs, inputs] that read one input, stacked. Equal ones are stored once."""

    weights: tuple[Weight, ...]
    biases: tuple[Weight, ...] = ()
    gated: bool = False
    """The first half of the outputs, once activated, multiplies the second."""

    @property
    def input_width(self) -> int:
        return self.weights[0].shape[1]

    @property
    def output_width(self) -> int:
        return sum(weight.shape[0] for weight in self.weights) // (2 if self.gated else 1)


@dataclass(frozen=True)
class Norm:
    """RMSNorm, or LayerNorm if it subtracts the mean."""

    gain: Weight
    epsilon: float
    bias: Weight | None = None
    subtract_mean: bool = False


@dataclass(frozen=True, eq=False)
class Value:
    """A row of floats for each token."""

    width: int


@dataclass(frozen=True)
class Embed:
    output: Value
    table: Matrix
    by_position: bool
    accumulate: bool


@dataclass(frozen=True)
class Angles:
    output: Value
    frequencies: NDArray[np.float32]
    scale: float


@dataclass(frozen=True)
class Linear:
    output: Value
    input: Value
    matrix: Matrix
    norm: Norm | None
    activation: Activation
    accumulate: bool


@dataclass(frozen=True)
class Attention:
    """Causal attention. Each one declares a paged cache of its own."""

    output: Value
    input: Value
    angles: Value | None
    head_count: int
    kv_head_count: int
    head_dim: int
    scale: float


Op = Embed | Angles | Linear | Attention


class Program:
    """Records ops in the order they run. The last must be the `linear` that gives the logits."""

    def __init__(self, max_positions: int) -> None:
        self.max_positions = max_positions
        self.ops: list[Op] = []

    @property
    def vocab_size(self) -> int:
        return self.ops[-1].output.width

    def embed(self, table: Weight, positions: Weight | None = None) -> Value:
        """Each token's row of `table`, plus its position's row of `positions`."""
        hidden = Value(table.shape[1])
        self.ops.append(Embed(hidden, Matrix((table,)), by_position=False, accumulate=False))
        if positions:
            self.ops.append(Embed(hidden, Matrix((positions,)), by_position=True, accumulate=True))
        return hidden

    def angles(self, frequencies: NDArray[np.float32], scale: float) -> Value:
        """Rotary position angles, for `attention`."""
        return self._record(Angles(Value(2 * len(frequencies)), frequencies, scale))

    def linear(
        self,
        value: Value,
        matrix: Matrix,
        *,
        norm: Norm | None = None,
        activation: Activation = "none",
        add_to: Value | None = None,
    ) -> Value:
        """`activation(matrix @ norm(value))`, added in place to `add_to` if that is given."""
        output = add_to or Value(matrix.output_width)
        return self._record(Linear(output, value, matrix, norm, activation, add_to is not None))

    def attention(
        self,
        heads: Value,
        *,
        head_count: int,
        kv_head_count: int,
        scale: float,
        angles: Value | None = None,
    ) -> Value:
        """`heads` holds the query, key and value heads, in that order."""
        head_dim = heads.width // (head_count + 2 * kv_head_count)
        output = Value(head_count * head_dim)
        return self._record(
            Attention(output, heads, angles, head_count, kv_head_count, head_dim, scale)
        )

    def attention_break_even_tokens(self) -> int:
        """The context length at which a token's attention has as many products as its layers."""
        layer_products = sum(
            op.matrix.input_width * sum(weight.shape[0] for weight in op.matrix.weights)
            for op in self.ops[:-1]
            if isinstance(op, Linear)
        )
        products_per_key = sum(2 * op.output.width for op in self.ops if isinstance(op, Attention))
        return max(1, layer_products // max(1, products_per_key))

    def _record(self, op: Op) -> Value:
        self.ops.append(op)
        return op.output
