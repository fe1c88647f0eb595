"""What the engine is told of a model, on whichever device it is loaded."""

from collections.abc import Sequence

from ropeway.compute.program import Program
from ropeway.models.checkpoint.folder import Checkpoint
from ropeway.models.language_model import LanguageModel
from ropeway.models.loading.fingerprint import deferred_fingerprint, deferred_identity
from ropeway.models.loading.generation_config import read_generation_defaults
from ropeway.text.tokenizer import Tokenizer


def describe(
    name: str,
    checkpoint: Checkpoint,
    program: Program,
    tokenizer: Tokenizer,
    max_model_len: int,
    arithmetic: Sequence[object],
) -> LanguageModel:
    """`arithmetic` has the formats and the kernels: all but the model that decides its bits."""
    identity = deferred_identity(checkpoint)
    return LanguageModel(
        name,
        tokenizer,
        program.vocab_size,
        max_model_len,
        read_generation_defaults(checkpoint, tokenizer.eos_token_id, program.vocab_size),
        deferred_fingerprint(checkpoint, program, arithmetic, identity),
        identity,
    )
