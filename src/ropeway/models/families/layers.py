"""Pieces that model families share."""

import numpy as np
from numpy.typing import NDArray

from ropeway.compute.program import Activation, Weight
from ropeway.models.checkpoint.folder import Checkpoint

ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
}

_HEADS = ("lm_head.weight", "language_model.lm_head.weight")


def embedding_and_head(
    checkpoint: Checkpoint, embedding_name: str, shape: tuple[int, int], is_tied: bool
) -> tuple[Weight, Weight]:
    """Both tables. A tied pair is saved under either name or both; two that differ are untied."""
    head_name = next((name for name in _HEADS if name in checkpoint), _HEADS[0])
    if not (is_tied or checkpoint.has_modules):  # An embedder has no use for a head.
        return checkpoint.weight(embedding_name, *shape), checkpoint.weight(head_name, *shape)
    if checkpoint.has_modules and embedding_name in checkpoint:
        head_name = embedding_name
    names = [name for name in (embedding_name, head_name) if name in checkpoint] or [embedding_name]
    embedding, head = checkpoint.weight(names[0], *shape), checkpoint.weight(names[-1], *shape)
    if embedding == head or np.array_equal(_bytes(embedding), _bytes(head)):
        return embedding, embedding
    return embedding, head


def scaled(weight: Weight, factor: float) -> Weight:
    return weight.derived("scaled", weight.shape, lambda stored: stored.astype(np.float32) * factor)


def _bytes(weight: Weight) -> NDArray[np.uint8]:
    return weight.read().view(np.uint8)
