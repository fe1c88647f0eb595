"""MPNet: RoBERTa with no token types, and a bias on each score by the two tokens' distance."""

import numpy as np
from numpy.typing import NDArray

from ropeway.compute.program import Program
from ropeway.models.checkpoint.folder import Checkpoint
from ropeway.models.families.encoder import Encoder

_BUCKETS_EACH_WAY = 16  # transformers uses so many, whatever the size of the table.
_EXACT_DISTANCES = 8


def build(checkpoint: Checkpoint) -> Program:
    encoder = Encoder(checkpoint, "mpnet.", {"vocab_size": 30527})
    encoder.embed(first_position=2, has_types=False)
    by_bucket = checkpoint.weight(
        f"{encoder.prefix}encoder.relative_attention_bias.weight",
        encoder.config.size("relative_attention_num_buckets", 32, minimum=2 * _BUCKETS_EACH_WAY),
        encoder.head_count,
    )
    buckets = _buckets(encoder.program.max_positions - 1)
    shape = encoder.head_count, len(buckets)
    biases = by_bucket.derived("by_distance", shape, lambda table: table[buckets].T)
    for layer in encoder.layers:
        inputs = [f"{layer}.attention.attn.{name}" for name in "qkv"]
        encoder.attention(inputs, f"{layer}.attention.attn.o", f"{layer}.attention", biases)
        encoder.mlp(layer)
    return encoder.finish()


def _buckets(reach: int) -> NDArray[np.intp]:
    """The bucket of each key's position less the query's. Far ones have two to a doubling."""
    offsets = np.arange(-reach, reach + 1)
    distances = np.abs(offsets)
    _, exponents = np.frexp(np.square(np.maximum(distances / _EXACT_DISTANCES, 1)))
    far = np.minimum(_EXACT_DISTANCES + exponents - 1, _BUCKETS_EACH_WAY - 1)
    near_or_far = np.where(distances < _EXACT_DISTANCES, distances, far)
    return np.where(offsets > 0, near_or_far + _BUCKETS_EACH_WAY, near_or_far)
