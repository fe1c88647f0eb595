"""Reads the publisher's generation settings."""

from ropeway.models.checkpoint import Checkpoint
from ropeway.models.language_model import GenerationDefaults


def read_generation_defaults(
    checkpoint: Checkpoint, tokenizer_eos: int | None, vocab_size: int
) -> GenerationDefaults:
    config = checkpoint.read_generation_config()
    listed = config.fields.get("eos_token_id")
    eos_ids = [*(listed if isinstance(listed, list) else [listed]), tokenizer_eos]
    if not all(token_id is None or type(token_id) is int for token_id in eos_ids):
        raise config.refusal("eos_token_id", "must be a token id or a list of them")
    # Configs hold placeholders such as -1, and a tokenizer may have more tokens than its model.
    known_ids = [id_ for id_ in eos_ids if id_ is not None and 0 <= id_ < vocab_size]
    return GenerationDefaults(
        eos_token_ids=tuple(dict.fromkeys(known_ids)),
        # A checkpoint that says nothing of sampling gets the default of OpenAI's API.
        temperature=config.number("temperature", 1) if config.flag("do_sample", True) else 0.0,
        top_k=config.size("top_k", 0, minimum=0),
        top_p=config.share("top_p", 1),
        min_p=config.share("min_p", 0),
        repetition_penalty=config.positive("repetition_penalty", 1),
        max_tokens=config.size("max_new_tokens") if "max_new_tokens" in config else None,
    )
