"""What this back end cannot run yet. It imports neither PyTorch nor Triton."""

from ropeway.compute.program import Convolution, DeltaRule, Experts, Program

_MAX_HEAD_DIM = 256


def lacking_for(program: Program) -> str | None:
    for op in program.ops:
        if isinstance(op, Experts):
            return "a mixture of experts"
        if isinstance(op, Convolution | DeltaRule):
            return "recurrent layers"
        if getattr(op, "head_dim", 0) > _MAX_HEAD_DIM:
            return f"attention heads of over {_MAX_HEAD_DIM} dimensions"
    return None
