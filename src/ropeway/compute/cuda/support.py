"""What this back end cannot run yet. It imports neither PyTorch nor Triton."""

from ropeway.compute.cuda.layout import TILE_QUERIES
from ropeway.compute.program import Attention, Experts, Program, Recurrent, Scale

_MAX_HEAD_DIM = 256


def lacking_for(program: Program) -> str | None:
    if program.pools:
        return "pooling for embeddings or reranking"
    if program.logit_cap:
        return "capped logits"
    for op in program.ops:
        if isinstance(op, Scale):
            return "layers that scale their output"
        if isinstance(op, Experts):
            return "a mixture of experts"
        if isinstance(op, Recurrent):
            return "recurrent layers"
        if isinstance(op, Attention) and (lacking := _lacking_for_attention(op)):
            return lacking
    return None


def _lacking_for_attention(op: Attention) -> str | None:
    needs = {
        f"attention heads of over {_MAX_HEAD_DIM} dimensions": op.head_dim > _MAX_HEAD_DIM,
        # Decode has one tile for them.
        f"over {TILE_QUERIES} query heads to a key head": (
            op.head_count > TILE_QUERIES * op.kv_head_count
        ),
        "attention sinks": op.sinks,
        "a norm of attention's values": op.value_norm,
        "queries scaled by position": op.query_growth,
        "layers that share keys and values": op.source,
    }
    return next((name for name, is_needed in needs.items() if is_needed), None)
