"""What this back end cannot run yet. It imports neither PyTorch nor Triton."""

from ropeway.compute.cuda.layout import TILE_QUERIES
from ropeway.compute.program import Attention, Convolution, DeltaRule, Experts, Program

_MAX_HEAD_DIM = 256


def lacking_for(program: Program) -> str | None:
    if program.pools:
        return "pooling for embeddings or reranking"
    for op in program.ops:
        if isinstance(op, Experts):
            return "a mixture of experts"
        if isinstance(op, Convolution | DeltaRule):
            return "recurrent layers"
        if getattr(op, "head_dim", 0) > _MAX_HEAD_DIM:
            return f"attention heads of over {_MAX_HEAD_DIM} dimensions"
        if isinstance(op, Attention) and op.head_count > TILE_QUERIES * op.kv_head_count:
            return f"over {TILE_QUERIES} query heads to a key head"  # Decode has one tile for them.
    return None
