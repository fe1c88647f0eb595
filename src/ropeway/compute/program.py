"""A model's forward pass, recorded once as a few coarse ops for any back end to run."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

Activation = Literal["none", "silu", "gelu", "gelu_tanh", "relu", "sigmoid", "tanh"]
Pooling = Literal["first", "mean", "max"]


@dataclass(frozen=True)
class Blocks:
    """A tensor's own bytes, in one of GGUF's quantized types."""

    type_name: str
    read: Callable[[], NDArray[np.uint8]]
    """Gives a row of bytes for each of its rows."""
    group_places: tuple[int, ...] = ()
    """Where a row has each group of 32 weights, if not in order."""

    def picked(self, rows: Sequence[int]) -> "Blocks":
        return replace(self, read=lambda: self.read()[np.asarray(rows)])


@dataclass(frozen=True)
class Module:
    """The linear module that a weight's rows come from, as an adapter knows it."""

    name: str
    output_width: int
    rows: Sequence[int]


@dataclass(frozen=True)
class Weight:
    """A checkpoint's tensor, not read until a back end wants it."""

    name: str
    shape: tuple[int, ...]
    read: Callable[[], NDArray[Any]] = field(compare=False)
    blocks: Blocks | None = field(default=None, compare=False)
    """The same values, for a back end that can use them without making floats of them."""
    needs_float32: bool = False
    """It loses too much in bfloat16. Integers, which are calibrated, may still hold it."""
    module: Module | None = field(default=None, compare=False)

    def of_module(self, name: str) -> "Weight":
        return replace(self, module=Module(name, self.shape[0], range(self.shape[0])))

    def transposed(self) -> "Weight":
        return self.derived("T", self.shape[::-1], np.transpose)

    def rows(self, start: int, end: int) -> "Weight":
        return self.picked(f"{start}:{end}", range(start, end))

    def picked(self, label: str, rows: Sequence[int]) -> "Weight":
        """These rows. Unlike any other derived weight, it still takes its module's adapters."""
        shape = (len(rows), *self.shape[1:])
        weight = self.derived(label, shape, lambda tensor: tensor[np.asarray(rows)])
        blocks = self.blocks.picked(rows) if self.blocks and len(shape) == 2 else None
        weight = replace(weight, blocks=blocks, needs_float32=self.needs_float32)
        if not (module := self.module):
            return weight
        return replace(weight, module=replace(module, rows=[module.rows[row] for row in rows]))

    def derived(
        self, label: str, shape: tuple[int, ...], change: Callable[[NDArray[Any]], NDArray[Any]]
    ) -> "Weight":
        """This weight after `change`. `label` tells it from the others derived from this one."""
        return Weight(f"{self.name}.{label}", shape, lambda: change(self.read()).reshape(shape))


@dataclass(frozen=True)
class Matrix:
    """Weights shaped [outputs, inputs] that read one input, stacked. Equal ones are stored once."""

    weights: tuple[Weight, ...]
    biases: tuple[Weight, ...] = ()
    gated: bool = False
    """The first half of the outputs, once activated, multiplies the second."""
    quantizable: bool = True
    """False for a small matrix whose outputs steer much larger ones."""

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
    """Looks up each token's id, its position or its type in a table."""

    output: Value
    table: Matrix
    by_position: bool
    accumulate: bool
    scale: float = 1.0
    by_type: bool = False


@dataclass(frozen=True)
class Given:
    """Rows that the caller supplies. A program that starts with these ends in rows, not logits."""

    output: Value


@dataclass(frozen=True)
class Angles:
    output: Value
    frequencies: NDArray[np.float32]
    scale: float
    long_frequencies: NDArray[np.float32] | None = None
    """For a text of more than the program's `short_context_tokens`."""
    axes: tuple[int, ...] = ()
    """What each frequency follows within a grid: 0 for time, 1 for the row, 2 for the column."""


@dataclass(frozen=True)
class Linear:
    output: Value
    input: Value
    matrix: Matrix
    norm: Norm | None
    activation: Activation
    accumulate: bool


@dataclass(frozen=True)
class QueryGrowth:
    """Multiplies queries by `1 + rate * ln(1 + position // period_tokens)`, as Llama 4 does."""

    rate: float
    period_tokens: int


@dataclass(frozen=True)
class Attention:
    """Attention over a paged cache. Unless it is causal, a token sees its whole text.

    Query and key heads are normalized, then their first `angles.width` dimensions are rotated. A
    token sees the last `window` keys, its own included.
    """

    output: Value
    input: Value
    angles: Value | None
    head_count: int
    kv_head_count: int
    head_dim: int
    scale: float
    window: int | None
    query_norm: Norm | None
    key_norm: Norm | None
    is_causal: bool = True
    distance_biases: Weight | None = None
    """Added to scores: [head, key's position less the query's], with 0 in the middle."""
    value_norm: Norm | None = None
    sinks: Weight | None = None
    """By head, the score of one more key, whose value is zero."""
    query_growth: QueryGrowth | None = None
    source: "Attention | None" = None
    """The earlier layer whose keys and values it reads. `input` then holds the queries alone."""


@dataclass(frozen=True)
class Normalize:
    output: Value
    input: Value
    norm: Norm
    accumulate: bool


@dataclass(frozen=True)
class Multiply:
    output: Value
    input: Value
    first_column: int = 0
    """Of `input`, which may be the wider. One that has a single column multiplies them all."""


@dataclass(frozen=True)
class Scale:
    output: Value
    factor: Weight
    """One number."""


@dataclass(frozen=True)
class ClampedGate:
    """`gate * sigmoid(alpha * gate) * (up + 1)`, after cutting `gate` off at `limit` and `up` at
    `limit` either way."""

    limit: float
    alpha: float


@dataclass(frozen=True)
class Experts:
    """The weighted sum of the `active_count` heaviest MLPs, in the order of their numbers.

    The weights are the softmax of the scores. If it renormalizes, the chosen ones are divided by
    their sum. Then they are multiplied by `scale` and by their `expert_scales`.
    """

    output: Value
    input: Value
    scores: Value
    expansions: tuple[Matrix, ...]
    contractions: tuple[Matrix, ...]
    activation: Activation
    active_count: int
    renormalize: bool
    softmax: bool = True
    """False takes the scores as the weights, and adds 1e-6 to the sum that renormalizes them."""
    selection_biases: Weight | None = None
    """Added to the weights while choosing, and only then."""
    scale: float = 1.0
    expert_scales: Weight | None = None
    clamped_gate: ClampedGate | None = None
    """Stands in for `activation`."""
    accumulate: bool = True


@dataclass(frozen=True)
class Convolution:
    """Each channel's causal convolution over tokens. Its last inputs are kept in the state slot."""

    output: Value
    input: Value
    taps: Weight
    """[channels, 1, taps], the oldest token's first."""
    bias: Weight | None = None
    activation: Activation = "none"


@dataclass(frozen=True)
class DeltaRule:
    """The gated delta rule. Each value head keeps a matrix S in the state slot, and at each token:

        S *= exp(-exp(log_decay_rate) * softplus(step + step_bias))
        S += outer(key, sigmoid(strength) * (value - key @ S))
        output = query @ S / sqrt(key_dim)

    `input` holds the query, key and value heads, and the first two are scaled to length 1.
    `controls` holds every value head's strength, and then every one's step.
    """

    output: Value
    input: Value
    controls: Value
    key_head_count: int
    key_dim: int
    log_decay_rates: Weight
    step_biases: Weight


@dataclass(frozen=True)
class StateSpace:
    """Mamba-2's recurrence. Each head keeps a matrix S in the state slot, and at each token:

        step = softplus(step + step_bias)
        S = S * exp(-exp(log_decay_rate) * step) + outer(key, step * value)
        output = query @ S + skip_gain * value

    `input` holds every head's value, and then one key and one query: Mamba's x, B and C.
    """

    output: Value
    input: Value
    steps: Value
    log_decay_rates: Weight
    step_biases: Weight
    skip_gains: Weight


@dataclass(frozen=True)
class Pool:
    """Reduces the rows of each segment's targets to one row. Later ops run on those alone."""

    output: Value
    input: Value
    mode: Pooling


Recurrent = Convolution | DeltaRule | StateSpace
Op = (
    Embed
    | Angles
    | Linear
    | Attention
    | Normalize
    | Multiply
    | Experts
    | Scale
    | Recurrent
    | Pool
    | Given
)


def multiplied_matrices(op: Op) -> tuple[Matrix, ...]:
    if isinstance(op, Experts):
        return op.expansions + op.contractions
    return (op.matrix,) if isinstance(op, Linear) else ()


def _products_per_token(op: Op) -> int:
    total = sum(math.prod(w.shape) for matrix in multiplied_matrices(op) for w in matrix.weights)
    return total * op.active_count // op.scores.width if isinstance(op, Experts) else total


class Program:
    """Records ops in the order they run. The last gives logits, unless one pools or is given."""

    def __init__(self, max_positions: int) -> None:
        self.max_positions = max_positions
        self.short_context_tokens: int | None = None
        self.logit_cap: float | None = None
        """Each logit becomes `cap * tanh(logit / cap)`."""
        self.ops: list[Op] = []

    @property
    def pools(self) -> bool:
        """Whether it ends in a vector for each text, in place of logits."""
        return any(isinstance(op, Pool) for op in self.ops)

    @property
    def gives_logits(self) -> bool:
        return not (self.pools or isinstance(self.ops[0], Given))

    @property
    def vocab_size(self) -> int:
        return next(op.table.output_width for op in self.ops if isinstance(op, Embed))

    def embed(
        self,
        table: Weight,
        positions: Weight | None = None,
        scale: float = 1.0,
        types: Weight | None = None,
    ) -> Value:
        """Each token's row of `table` times `scale`, plus its rows of `positions` and `types`."""
        hidden = Value(table.shape[1])
        self.ops.append(
            Embed(hidden, Matrix((table,)), by_position=False, accumulate=False, scale=scale)
        )
        if positions:
            self.ops.append(Embed(hidden, Matrix((positions,)), by_position=True, accumulate=True))
        if types:
            self.ops.append(Embed(hidden, Matrix((types,)), False, accumulate=True, by_type=True))
        return hidden

    def angles(
        self,
        frequencies: NDArray[np.float32],
        scale: float,
        long_frequencies: NDArray[np.float32] | None = None,
    ) -> Value:
        """Rotary position angles, for `attention`."""
        return self.record(
            Angles(Value(2 * len(frequencies)), frequencies, scale, long_frequencies)
        )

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
        return self.record(Linear(output, value, matrix, norm, activation, add_to is not None))

    def attention(
        self,
        heads: Value,
        *,
        head_count: int,
        kv_head_count: int,
        scale: float,
        angles: Value | None = None,
        window: int | None = None,
        head_norms: tuple[Norm, Norm] | None = None,
        value_norm: Norm | None = None,
        sinks: Weight | None = None,
        query_growth: QueryGrowth | None = None,
    ) -> Value:
        """Attention over the query, key and value `heads`. `head_norms` is for the first two."""
        head_dim = heads.width // (head_count + 2 * kv_head_count)
        output = Value(head_count * head_dim)
        query_norm, key_norm = head_norms or (None, None)
        return self.record(
            Attention(
                *(output, heads, angles, head_count, kv_head_count, head_dim, scale, window),
                query_norm=query_norm,
                key_norm=key_norm,
                value_norm=value_norm,
                sinks=sinks,
                query_growth=query_growth,
            )
        )

    def attention_over(
        self, source: Value, queries: Value, *, query_norm: Norm | None = None
    ) -> Value:
        """Attention that stores nothing, and is otherwise like the one that gave `source`."""
        layer = next(op for op in self.ops if isinstance(op, Attention) and op.output is source)
        return self.record(
            replace(
                layer,
                output=Value(queries.width),
                input=queries,
                head_count=queries.width // layer.head_dim,
                query_norm=query_norm,
                key_norm=None,
                value_norm=None,
                source=layer.source or layer,
            )
        )

    def normalize(self, value: Value, norm: Norm, *, add_to: Value | None = None) -> Value:
        """LayerNorm of `value`, or RMSNorm of each stretch that is as wide as the gain."""
        return self.record(Normalize(add_to or Value(value.width), value, norm, add_to is not None))

    def multiply(self, value: Value, factors: Value, first_column: int = 0) -> Value:
        """Multiply `value` by `factors`, element by element and in place."""
        return self.record(Multiply(value, factors, first_column))

    def pool(self, value: Value, mode: Pooling) -> Value:
        return self.record(Pool(Value(value.width), value, mode))

    def attention_break_even_tokens(self) -> int:
        """The context length at which a token's attention has as many products as its layers."""
        layer_products = sum(map(_products_per_token, self.ops[:-1]))
        layers = [op for op in self.ops if isinstance(op, Attention)]
        soonest = layer_products // max(1, sum(2 * op.output.width for op in layers))
        # A layer whose window is full by then costs no more as the context grows.
        growing = [op for op in layers if op.window is None or op.window > soonest]
        return max(1, layer_products // max(1, sum(2 * op.output.width for op in growing)))

    def expert_sparsity(self) -> float:
        mixtures = (op for op in self.ops if isinstance(op, Experts))
        return max((len(op.expansions) / op.active_count for op in mixtures), default=1.0)

    def record(self, op: Op) -> Value:
        self.ops.append(op)
        return op.output
