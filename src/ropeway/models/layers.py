"""Pieces that model families share."""

import numpy as np

from ropeway.compute.program import Activation, Weight
from ropeway.models.checkpoint import Checkpoint

ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
}

_HEAD = "lm_head.weight"


def embedding_and_head(
    checkpoint: Checkpoint, embedding_name: str, shape: tuple[int, int], tied_by_default: bool
) -> tuple[Weight, Weight]:
    """A tied pair may be saved under either name or both. Two that differ are not tied."""
    if not checkpoint.config.flag("tie_word_embeddings", tied_by_default):
        return checkpoint.weight(embedding_name, *shape), checkpoint.weight(_HEAD, *shape)
    names = [name for name in (embedding_name, _HEAD) if name in checkpoint] or [embedding_name]
    embedding, head = checkpoint.weight(names[0], *shape), checkpoint.weight(names[-1], *shape)
    if embedding == head or np.array_equal(*(w.read().view(np.uint8) for w in (embedding, head))):
        return embedding, embedding
    return embedding, head
